//! Mean curves with a band of one standard deviation, as an SVG file that stands alone.

use anyhow::Result;
use serde_json::json;

use super::groups::{Group, Spread};
use crate::fedavg::record::Row;
use crate::output::chart::{Axis, polyline};
use crate::output::{page, printable};

/// A band is cut off at 0 and at `most`, between which `value` lies.
pub fn draw(
    groups: &[Group],
    title: &str,
    most: f64,
    value: impl Fn(&Row) -> Option<f64>,
) -> Result<String> {
    let curves: Vec<_> = groups.iter().map(|group| curve(group, &value)).collect();
    let edge = |side: f64| {
        move |&(round, spread): &(f64, Spread)| {
            (round, (spread.mean + side * spread.deviation.unwrap_or(0.0)).clamp(0.0, most))
        }
    };
    let all = || curves.iter().flatten();
    let x = Axis::whole(all().map(|point| point.0).chain([0.0]), 64.0, 620.0);
    let y =
        Axis::linear(all().map(edge(-1.0)).chain(all().map(edge(1.0))).map(|p| p.1), 340.0, 16.0);
    let series = groups.iter().zip(&curves).map(|(group, curve)| {
        let band = curve.iter().map(edge(1.0)).chain(curve.iter().rev().map(edge(-1.0)));
        json!({
            "name": printable(&group.name),
            "runs": group.runs.len(),
            "line": polyline(&x, &y, curve.first().into_iter().chain(curve).map(edge(0.0))),
            "band": polyline(&x, &y, band),
        })
    });
    let longest = groups.iter().map(|group| printable(&group.name).chars().count()).max();
    let width = (160 + 7 * longest.unwrap_or(0)).max(640);
    let data =
        json!({ "x": x, "y": y, "title": title, "width": width, "series": Vec::from_iter(series) });
    page(include_str!("figure.svg"), &data)
}

/// The rounds that every run of the group has tested. Past the shortest run, the mean would be of
/// the slower runs only.
fn curve(group: &Group, value: &impl Fn(&Row) -> Option<f64>) -> Vec<(f64, Spread)> {
    let rounds = group.runs.iter().map(|run| run.rows.len()).min().unwrap_or(0);
    let point = |index: usize| {
        let values: Option<Vec<f64>> =
            group.runs.iter().map(|run| value(&run.rows[index])).collect();
        Some(((index + 1) as f64, Spread::of(&values?)?))
    };
    (0..rounds).filter_map(point).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compare::groups::Run;
    use crate::fedavg::record::Outcome;

    #[test]
    fn a_band_does_not_stretch_the_axis_past_what_is_possible() {
        let run = |accuracy: f64| {
            let row = json!({ "round": 1, "accuracy": accuracy, "seconds": 1, "world_size": 1, "selected": 1, "averaged": 1 });
            let rows = vec![serde_json::from_value(row).unwrap()];
            Run {
                seed: 0,
                outcome: Outcome::of(&rows, None, String::new()),
                rows,
                folder: "".into(),
            }
        };
        let group =
            Group { name: "a".into(), settings: [].into(), runs: vec![run(1.0), run(99.0)] };
        let svg = draw(&[group], "accuracy", 100.0, |row| row.accuracy).unwrap();
        assert!(svg.contains(">100<") && !svg.contains(">120<") && !svg.contains(">-"), "{svg}");
    }
}
