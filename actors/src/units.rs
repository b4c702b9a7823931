//! Sizes and durations as people type and read them.

use std::fmt::Display;
use std::time::Duration;

/// The longest duration that an option takes, which keeps deadline arithmetic from overflowing.
pub const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

/// Parses digits with an optional `K`, `M` or `G` (powers of 1024).
pub fn parse_size(text: &str) -> Result<u64, String> {
    let (digits, shift) = [('K', 10), ('M', 20), ('G', 30)]
        .into_iter()
        .find_map(|(suffix, shift)| Some((text.strip_suffix(suffix)?, shift)))
        .unwrap_or((text, 0));
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(format!("{text:?} is not a size; write digits and K, M or G, as in 128K"));
    }
    let bytes = digits.parse::<u64>().ok().and_then(|count| count.checked_mul(1 << shift));
    bytes.ok_or_else(|| format!("{text:?} is too large; a size must fit in 64 bits"))
}

/// Parses a positive number with `ms`, `s`, `m` or `h`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let (number, unit_seconds) = [("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0)]
        .into_iter()
        .find_map(|(suffix, seconds)| Some((text.strip_suffix(suffix)?, seconds)))
        .unwrap_or((text, 1.0));
    let number: f64 = number.trim().parse().map_err(|_| {
        format!("{text:?} is not a duration; write a number and ms, s, m or h, as in 30s")
    })?;
    Duration::try_from_secs_f64(number * unit_seconds)
        .ok()
        .filter(|duration| (Duration::from_millis(1)..=MAX_DURATION).contains(duration))
        .ok_or_else(|| format!("{text:?} is out of range; a duration is from 1ms to a year"))
}

/// `1536` as `1.5 KiB`.
pub fn show_size(bytes: u64) -> String {
    const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];
    let power = (bytes.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
    format!("{} {}", one_decimal(bytes as f64 / (1u64 << (10 * power)) as f64), UNITS[power])
}

/// A duration in its most readable unit, as `250 µs` or `1.5 s`.
pub fn show_duration(duration: Duration) -> String {
    let seconds = duration.as_secs_f64();
    let (count, unit) = match seconds {
        ..1e-3 => (seconds * 1e6, "µs"),
        ..1.0 => (seconds * 1e3, "ms"),
        ..120.0 => (seconds, "s"),
        ..7200.0 => (seconds / 60.0, "min"),
        _ => (seconds / 3600.0, "h"),
    };
    format!("{} {unit}", one_decimal(count))
}

/// `1 rank`, `2 ranks`.
pub fn counted<N: Display + PartialEq + From<u8>>(number: N, noun: impl Display) -> String {
    format!("{number} {noun}{}", if number == N::from(1) { "" } else { "s" })
}

fn one_decimal(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_powers_of_1024() {
        assert_eq!(parse_size("8"), Ok(8));
        assert_eq!(parse_size("4K"), Ok(4096));
        assert_eq!(parse_size("3G"), Ok(3 << 30));
        for bad in ["", "K", "4k", "-1", "+1", "1.5M", "17179869184G"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn durations_take_four_units() {
        assert_eq!(parse_duration("250ms"), Ok(Duration::from_millis(250)));
        assert_eq!(parse_duration("1.5m"), Ok(Duration::from_secs(90)));
        assert_eq!(parse_duration("2"), Ok(Duration::from_secs(2)));
        for bad in ["", "0s", "-1s", "nans", "infs", "1d", "99999h"] {
            assert!(parse_duration(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn values_are_shown_in_their_nearest_unit() {
        assert_eq!(show_size(0), "0 B");
        assert_eq!(show_size(1536), "1.5 KiB");
        assert_eq!(show_duration(Duration::from_micros(250)), "250 µs");
        assert_eq!(show_duration(Duration::from_secs(1800)), "30 min");
    }
}
