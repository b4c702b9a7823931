//! Dates and times in a table, as days since 1970.

use serde::{Deserialize, Serialize};
use time::{Date, Month};

const JULIAN_DAY_OF_1970: i32 = 2_440_588;
const SECONDS_A_DAY: f64 = 86_400.0;
/// No date is written with more bytes.
const LONGEST: usize = 48;

/// How 01/02/2024 is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum DateOrder {
    Dmy,
    Mdy,
}

/// A text's value under each order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Days {
    day_first: Option<f64>,
    month_first: Option<f64>,
}

impl Days {
    /// `None` unless `text` is a date, a time of day or both.
    pub fn parse(text: &str) -> Option<Self> {
        if text.len() > LONGEST || !text.is_ascii() {
            return None;
        }
        let (date, time) = match text.find(':') {
            Some(colon) => {
                let date = text[..colon].trim_end_matches(|c: char| c.is_ascii_digit());
                (date.trim_end_matches([' ', 'T', ',']), seconds(&text[date.len()..])?)
            }
            None if text.is_empty() => return None,
            None => (text, 0.0),
        };
        let under = |order| {
            let day = if date.is_empty() { 0 } else { day(date, order)? };
            Some(f64::from(day) + time / SECONDS_A_DAY)
        };
        let days = Self { day_first: under(DateOrder::Dmy), month_first: under(DateOrder::Mdy) };
        days.day_first.or(days.month_first).map(|_| days)
    }

    /// The order, if only one makes this a date.
    pub fn shown_order(self) -> Option<DateOrder> {
        match (self.day_first, self.month_first) {
            (Some(_), None) => Some(DateOrder::Dmy),
            (None, Some(_)) => Some(DateOrder::Mdy),
            _ => None,
        }
    }

    /// `None` if `order` does not fit, or is needed and not known.
    pub fn under(self, order: Option<DateOrder>) -> Option<f64> {
        match order {
            Some(DateOrder::Dmy) => self.day_first,
            Some(DateOrder::Mdy) => self.month_first,
            None => self.day_first.filter(|_| self.day_first == self.month_first),
        }
    }
}

fn day(text: &str, order: DateOrder) -> Option<i32> {
    let parts = Vec::from_iter(text.split(['-', '/', '.', ' ', ',']).filter(|p| !p.is_empty()));
    let is_named = |part: &str| part.starts_with(|c: char| c.is_ascii_alphabetic());
    let (year, month, day) = match parts[..] {
        [year, month, day] if year.len() == 4 && !is_named(year) => (year, month, day),
        [year, month] if year.len() == 4 && month.len() == 2 => (year, month, "1"),
        [month, year] if year.len() == 4 && is_named(month) => (year, month, "1"),
        [month, day, year] if is_named(month) => (year, month, day),
        // Where dates are written with full stops, the day always comes first.
        [day, month, year] if is_named(month) || text.contains('.') => (year, month, day),
        [day, month, year] if order == DateOrder::Dmy => (year, month, day),
        [month, day, year] => (year, month, day),
        _ => return None,
    };
    // Two digits are read as POSIX reads them.
    let year = match (year.len(), year.parse::<u16>().ok()?) {
        (4, year) => year,
        (2, year @ 69..) => 1900 + year,
        (2, year) => 2000 + year,
        _ => return None,
    };
    let date = Date::from_calendar_date(year.into(), month_of(month)?, day.parse().ok()?).ok()?;
    Some(date.to_julian_day() - JULIAN_DAY_OF_1970)
}

/// A month by its number, or by three or more letters of its English name.
fn month_of(text: &str) -> Option<Month> {
    if let Ok(number) = text.parse::<u8>() {
        return number.try_into().ok();
    }
    let begins_with_text = |month: &Month| {
        let name = month.to_string();
        text.len() >= 3 && name.get(..text.len()).is_some_and(|n| n.eq_ignore_ascii_case(text))
    };
    (0..12).map(|months| Month::January.nth_next(months)).find(begins_with_text)
}

/// Seconds since midnight in UTC, of `14:05`, `2:05:30 PM` or `14:05:30.25+01:00`.
fn seconds(text: &str) -> Option<f64> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != ':' && c != '.');
    let (clock, rest) = text.split_at(end.unwrap_or(text.len()));
    let (hours, minutes, seconds) = match Vec::from_iter(clock.split(':'))[..] {
        [hours, minutes] if minutes.len() == 2 => (hours, minutes, "0"),
        [hours, minutes, seconds] => (hours, minutes, seconds),
        _ => return None,
    };
    let hours = i32::from(hours.parse::<u8>().ok().filter(|&hours| hours <= 24)?);
    let minutes = i32::from(minutes.parse::<u8>().ok().filter(|&minutes| minutes < 60)?);
    let seconds = seconds.parse::<f64>().ok().filter(|&seconds| seconds < 61.0)?;
    let (hours, minutes_ahead) = match &*rest.trim().to_ascii_uppercase() {
        "" | "Z" | "UTC" | "GMT" => (hours, 0),
        "AM" => (hours % 12, 0),
        "PM" => (hours % 12 + 12, 0),
        zone => match (zone.len(), zone.replace(':', "").parse::<i16>().ok().map(i32::from)?) {
            (3, ahead) => (hours, ahead * 60),
            (5 | 6, ahead) => (hours, ahead / 100 * 60 + ahead % 100),
            _ => return None,
        },
    };
    Some(f64::from((hours * 60 + minutes - minutes_ahead) * 60) + seconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_of_a_day_gives_its_number() {
        let spellings = "2024-03-14|2024/3/14|14.03.2024|14/3/24|03/14/2024|14-Mar-24|March 14, 2024\
            |14 march 2024|2024-03-14T00:00:00Z|2024-03-14 01:30:00.0+01:30|3/13/2024 19:00 -0500\
            |3/14/2024 12:00 AM";
        for text in spellings.split('|') {
            let days = Days::parse(text).expect(text);
            assert_eq!(days.under(days.shown_order()), Some(19_796.0), "{text}");
        }
        for (text, value) in [("1969-12", -31.0), ("June 1970", 151.0), ("6:00 PM", 0.75)] {
            assert_eq!(Days::parse(text).unwrap().under(None), Some(value), "{text}");
        }
    }

    #[test]
    fn an_ambiguous_date_needs_an_order() {
        let days = Days::parse("01/02/1970").unwrap();
        let orders = [None, Some(DateOrder::Dmy), Some(DateOrder::Mdy)];
        assert_eq!(orders.map(|order| days.under(order)), [None, Some(31.0), Some(1.0)]);
    }

    #[test]
    fn codes_and_ranges_are_not_dates() {
        for text in ["", "10-19", "1-2-3", "2023-02-29", "1000-1999", "1:2", "May", "a:b", "25:00"]
        {
            assert_eq!(Days::parse(text), None, "{text}");
        }
    }
}
