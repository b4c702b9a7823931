//! Parsers for options that take a number within a range.

pub type Parsed<T> = Result<T, &'static str>;

fn number(text: &str, allowed: fn(f64) -> bool, advice: &'static str) -> Parsed<f64> {
    text.parse()
        .ok()
        .filter(|&value: &f64| (value as f32).is_finite() && allowed(value))
        .ok_or(advice)
}

pub fn share(text: &str) -> Parsed<f64> {
    number(text, |value| value > 0.0 && value <= 1.0, "give a share above 0 and up to 1, as 0.97")
}

pub fn inner_share(text: &str) -> Parsed<f64> {
    number(text, |value| value > 0.0 && value < 1.0, "give a share between 0 and 1, as 0.2")
}

pub fn below_one(text: &str) -> Parsed<f64> {
    number(text, |value| (0.0..1.0).contains(&value), "give a number from 0 and below 1")
}

pub fn positive(text: &str) -> Parsed<f64> {
    number(text, |value| value > 0.0, "give a finite number above 0")
}

pub fn not_negative(text: &str) -> Parsed<f64> {
    number(text, |value| value >= 0.0, "give a finite number from 0")
}
