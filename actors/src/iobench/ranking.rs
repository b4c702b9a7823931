//! Orders settings by speed, and says which of them noise cannot tell from the best.

use std::collections::BTreeMap;

use super::{Direction, Setting};

/// Speeds this close are a tie, however steady the repeats were.
const LEAST_NOISE: f64 = 0.01;

/// What ranking needs to know of a run.
#[derive(Debug, Clone, Copy)]
pub struct Speed<'a> {
    /// Whether the run read or wrote.
    pub direction: Direction,
    /// How it issued its I/O.
    pub setting: &'a Setting,
    /// Its first measurement.
    pub gib_per_s: f64,
    /// Its later ones.
    pub repeats: &'a [f64],
}

/// Settings in order of read plus write speed.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Ranking {
    /// The best first. Settings that were measured again come before those that were not.
    pub places: Vec<Place>,
    /// The least gap between two leaders that is more than noise, as a share of the best speed.
    /// It takes two repeats to know.
    pub noise: Option<f64>,
}

/// One setting in a [`Ranking`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Place {
    /// The setting.
    pub setting: Setting,
    /// Its read speed in GiB/s, if reads were timed.
    pub read_gib_per_s: Option<f64>,
    /// Its write speed in GiB/s, if writes were timed.
    pub write_gib_per_s: Option<f64>,
    /// How often it was measured again. If at all, its speeds are the means of those measurements
    /// alone: the first was picked for being high, so it flatters.
    pub repeats: usize,
    /// Whether it is another setting than the best, and within noise of it.
    pub tied: bool,
}

impl Place {
    fn score(&self) -> f64 {
        self.read_gib_per_s.unwrap_or(0.0) + self.write_gib_per_s.unwrap_or(0.0)
    }
}

/// Ranks the settings that were measured in every direction that occurs in `speeds`.
pub fn rank<'a>(speeds: impl IntoIterator<Item = Speed<'a>>) -> Ranking {
    let mut by_setting = BTreeMap::<_, [Option<Speed>; 2]>::new();
    let mut measured = [false; 2];
    for speed in speeds {
        by_setting.entry(speed.setting.key()).or_default()[speed.direction as usize] = Some(speed);
        measured[speed.direction as usize] = true;
    }
    let complete =
        by_setting.into_values().filter(|pair| pair.map(|speed| speed.is_some()) == measured);
    let (mut places, squares): (Vec<_>, Vec<_>) = complete.filter_map(place).unzip();
    // The sort is stable, so exact ties stay in the order of their keys.
    places.sort_by(|a, b| {
        (b.repeats > 0).cmp(&(a.repeats > 0)).then(b.score().total_cmp(&a.score()))
    });

    let freedom: usize = places.iter().map(|place| place.repeats.saturating_sub(1)).sum();
    let Some((best, others)) = places.split_first_mut().filter(|_| freedom > 0) else {
        return Ranking { places, noise: None };
    };
    // A two-sample t test at 95 %, on the variance pooled over all the leaders.
    let deviation = (squares.iter().sum::<f64>() / freedom as f64).sqrt();
    let standard_error = deviation * (2.0 / best.repeats as f64).sqrt();
    let margin = (student_t(freedom) * standard_error).max(LEAST_NOISE * best.score());
    // A setting with one run gets no wider margin, or it could tie where a faster leader does not.
    for other in others {
        other.tied = best.score() - other.score() <= margin;
    }
    let noise = Some(margin / best.score());
    Ranking { places, noise }
}

/// A setting's place, and the sum of the squared deviations of its repeats.
fn place(pair: [Option<Speed>; 2]) -> Option<(Place, f64)> {
    let speeds = || pair.iter().flatten();
    let repeats = speeds().map(|speed| speed.repeats.len()).min()?;
    let [read_gib_per_s, write_gib_per_s] = pair.map(|speed| {
        speed.map(|speed| match repeats {
            0 => speed.gib_per_s,
            _ => speed.repeats[..repeats].iter().sum::<f64>() / repeats as f64,
        })
    });
    let setting = speeds().next()?.setting.clone();
    let place = Place { setting, read_gib_per_s, write_gib_per_s, repeats, tied: false };
    let scores = (0..repeats).map(|index| speeds().map(|speed| speed.repeats[index]).sum::<f64>());
    let squares = scores.map(|score| (score - place.score()).powi(2)).sum();
    Some((place, squares))
}

/// The 97.5th percentile of Student's t distribution.
fn student_t(freedom: usize) -> f64 {
    const FIRST: [f64; 8] = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306];
    // Past the table, this is within 0.5 %.
    FIRST.get(freedom - 1).copied().unwrap_or(1.96 + 2.7 / freedom as f64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use Direction::{Read, Write};

    /// Each row is a queue depth, a direction, a first speed and its repeats.
    fn ranked(rows: &[(u32, Direction, f64, &[f64])]) -> Ranking {
        let settings: Vec<_> =
            rows.iter().map(|row| Setting { queue_depth: row.0, ..Setting::default() }).collect();
        rank(rows.iter().zip(&settings).map(|(&(_, direction, gib_per_s, repeats), setting)| {
            Speed { direction, setting, gib_per_s, repeats }
        }))
    }

    fn order(ranking: &Ranking) -> Vec<(u32, bool)> {
        ranking.places.iter().map(|place| (place.setting.queue_depth, place.tied)).collect()
    }

    #[test]
    fn only_settings_with_both_directions_compete_and_equals_keep_the_summary_order() {
        let ranking = ranked(&[
            (8, Read, 1.0, &[]),
            (8, Write, 2.0, &[]),
            (4, Read, 2.0, &[]),
            (4, Write, 1.0, &[]),
            (2, Read, 9.0, &[]),
            (1, Read, 2.5, &[]),
            (1, Write, 0.25, &[]),
        ]);
        assert_eq!(order(&ranking), [(4, false), (8, false), (1, false)]);
        assert_eq!(ranking.noise, None);
    }

    #[test]
    fn a_lucky_first_run_loses_its_lead_and_close_settings_tie() {
        let ranking = ranked(&[
            (1, Read, 9.0, &[0.9, 1.0, 1.1]),
            (2, Read, 2.1, &[1.9, 2.0, 2.1]),
            (3, Read, 2.0, &[1.8, 1.9, 2.0]),
            (4, Read, 1.85, &[]),
            (5, Read, 1.75, &[]),
        ]);
        assert_eq!(order(&ranking), [(2, false), (3, true), (1, false), (4, true), (5, false)]);
        // 2.447 × 0.1 × √(2/3), of a best speed of 2.
        assert!((ranking.noise.unwrap() - 0.0999).abs() < 1e-4);
    }
}
