//! One event of a trace, with every field still as it was written.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;

/// Times lie between these, in 1933 and 2116, so that no difference of two overflows.
pub const MIN_TIME_NS: i64 = -(1 << 60);
pub const MAX_TIME_NS: i64 = 1 << 62;
/// A little over a year.
const MAX_LENGTH_NS: i64 = 1 << 55;

/// Writers disagree on which fields are numbers and which are strings, so none is typed.
type Field<'a> = Option<&'a RawValue>;

/// The fields of the Trace Event Format, but for stack frames, which refer to a file's own table.
#[derive(Deserialize)]
pub struct Event<'a> {
    pub ph: &'a str,
    #[serde(borrow)]
    pub name: Field<'a>,
    pub cat: Field<'a>,
    pub pid: Field<'a>,
    pub tid: Field<'a>,
    pub ts: Field<'a>,
    pub dur: Field<'a>,
    pub args: Field<'a>,
    pub id: Field<'a>,
    pub id2: Field<'a>,
    pub bind_id: Field<'a>,
    pub s: Field<'a>,
    pub bp: Field<'a>,
    pub cname: Field<'a>,
    pub scope: Field<'a>,
    pub tts: Field<'a>,
    pub tdur: Field<'a>,
    pub flow_in: Field<'a>,
    pub flow_out: Field<'a>,
}

impl<'a> Event<'a> {
    pub fn name(&self) -> Cow<'a, str> {
        text(self.name)
    }

    /// Start and end in nanoseconds, if the event has times that make sense.
    pub fn times(&self) -> Option<(i64, i64)> {
        let start = parse_micros(&text(self.ts))?;
        let length = match self.ph {
            "X" if self.dur.is_some() => parse_micros(&text(self.dur))?,
            _ => 0,
        };
        let sensible =
            (MIN_TIME_NS..MAX_TIME_NS).contains(&start) && (0..MAX_LENGTH_NS).contains(&length);
        sensible.then(|| (start, start + length))
    }

    /// The `args`, if they have the shape of `T`.
    pub fn args<T: Deserialize<'a>>(&self) -> Option<T> {
        serde_json::from_str(self.args?.get()).ok()
    }
}

/// A string's contents, or any other value's JSON. An absent field is empty.
pub fn text(field: Field<'_>) -> Cow<'_, str> {
    let json = field.map_or("", RawValue::get);
    match json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(raw) if raw.contains('\\') => {
            serde_json::from_str(json).map_or(raw.into(), Cow::Owned)
        }
        Some(plain) => plain.into(),
        None => json.into(),
    }
}

/// Decimal microseconds as nanoseconds. An f64 would be up to 125 ns off at today's Unix times.
pub fn parse_micros(text: &str) -> Option<i64> {
    let (sign, text) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let (mut digits, mut count, mut point, mut exponent) = (0u128, 0, None, 0);
    for (index, byte) in text.bytes().enumerate() {
        match byte {
            // Beyond 30 digits a fraction adds nothing, and a whole number is too large.
            b'0'..=b'9' if count >= 30 => _ = point?,
            b'0'..=b'9' => (digits, count) = (digits * 10 + u128::from(byte - b'0'), count + 1),
            b'.' if point.is_none() => point = Some(count),
            b'e' | b'E' => {
                exponent = i32::from(text[index + 1..].parse::<i16>().ok()?);
                break;
            }
            _ => return None,
        }
    }
    let power = 3 + exponent - (count - point.unwrap_or(count));
    let ns = match 10u128.checked_pow(power.unsigned_abs()) {
        scale if power >= 0 => digits.checked_mul(scale?)?,
        scale => scale.map_or(0, |scale| (digits + scale / 2) / scale),
    };
    i64::try_from(ns).ok().filter(|_| count > 0).map(|ns| sign * ns)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_keep_every_nanosecond() {
        for (text, ns) in [
            ("1712195495519703.772", 1_712_195_495_519_703_772),
            ("19", 19_000),
            ("-0.5", -500),
            ("13.080000000000002", 13_080),
            ("0.0006", 1),
            ("1.7121954955197e15", 1_712_195_495_519_700_000),
            ("5E-3", 5),
            ("1e-400", 0),
        ] {
            assert_eq!(parse_micros(text), Some(ns), "{text}");
        }
        for bad in ["", "-", ".", "1.2.3", "abc", "1e", "1e400", "9223372036854776", "1,5"] {
            assert_eq!(parse_micros(bad), None, "{bad}");
        }
    }
}
