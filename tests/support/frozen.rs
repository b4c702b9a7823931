//! Checks today's output against the fixtures of a frozen format.

use serde_json::Value;

/// Checks that `now` says all that `frozen` does. Its objects may have gained fields.
#[track_caller]
pub fn assert_keeps(now: &Value, frozen: &Value) {
    if let Some(place) = first_change(now, frozen) {
        panic!("{place} was {:?} and is {:?}", frozen.pointer(&place), now.pointer(&place));
    }
}

/// As a JSON pointer.
fn first_change(now: &Value, frozen: &Value) -> Option<String> {
    match (now, frozen) {
        (Value::Object(now), Value::Object(frozen)) => frozen.iter().find_map(|(key, frozen)| {
            let rest = now.get(key).map_or(Some(String::new()), |now| first_change(now, frozen))?;
            Some(format!("/{key}{rest}"))
        }),
        (Value::Array(now), Value::Array(frozen)) if now.len() == frozen.len() => (0..now.len())
            .find_map(|index| {
                Some(format!("/{index}{}", first_change(&now[index], &frozen[index])?))
            }),
        _ => (now != frozen).then(String::new),
    }
}
