//! Scales, ticks and colours for inline SVG charts. The macros of `chart.html` draw them.

use serde::Serialize;

/// Maps values onto the pixels from `start` to `end`. A y axis starts at the bottom, so its
/// `start` is the larger.
#[derive(Debug, Clone, Serialize)]
pub struct Axis {
    pub start: f64,
    pub end: f64,
    pub ticks: Vec<Tick>,
    /// The values at both ends.
    span: (f64, f64),
}

#[derive(Debug, Clone, Serialize)]
pub struct Tick {
    pub at: f64,
    pub label: String,
}

impl Axis {
    /// Covers the finite `values`, from one round number to another.
    pub fn linear(values: impl IntoIterator<Item = f64>, start: f64, end: f64) -> Self {
        Self::stepped(extent(values), 0.0, start, end)
    }

    /// Like [`Axis::linear`], with ticks on whole numbers only: for rounds, steps and ranks.
    pub fn whole(values: impl IntoIterator<Item = f64>, start: f64, end: f64) -> Self {
        Self::stepped(extent(values), 1.0, start, end)
    }

    fn stepped((low, high): (f64, f64), least_step: f64, start: f64, end: f64) -> Self {
        let rough = ((high - low) / 6.0).max(least_step);
        let decade = 10f64.powf(rough.log10().floor());
        let step =
            decade * [1.0, 2.0, 5.0].into_iter().find(|m| m * decade >= rough).unwrap_or(10.0);
        let (first, last) = ((low / step + 1e-9).floor(), (high / step - 1e-9).ceil());
        let span = (first * step, last * step);
        let mut axis = Self { start, end, ticks: Vec::new(), span };
        let values = (first as i64..=last as i64).map(|count| count as f64 * step);
        axis.ticks = values.map(|value| axis.tick(value, step.log10())).collect();
        axis
    }

    fn tick(&self, value: f64, log_step: f64) -> Tick {
        let decimals = (-(log_step + 1e-9).floor()) as usize;
        let label = if decimals > 6 || value.abs() >= 1e7 {
            format!("{value:.1e}")
        } else {
            format!("{value:.decimals$}")
        };
        Tick { at: self.at(value), label }
    }

    /// The pixel of `value`, to a tenth. A value beyond the axis lands on its end.
    pub fn at(&self, value: f64) -> f64 {
        let share = ((value - self.span.0) / (self.span.1 - self.span.0)).clamp(0.0, 1.0);
        let share = if share.is_nan() { 0.0 } else { share };
        ((self.start + share * (self.end - self.start)) * 10.0).round() / 10.0
    }
}

/// The least and greatest finite value, moved apart if they are all but equal.
fn extent(values: impl IntoIterator<Item = f64>) -> (f64, f64) {
    let drawable = values.into_iter().filter(|value| value.abs() < 1e300);
    match drawable.map(|value| (value, value)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))) {
        None => (0.0, 1.0),
        Some((low, high)) if high - low > 1e-9 * high.abs().max(1e-290) => (low, high),
        Some((low, _)) => (low, low + (low.abs() / 10.0).max(1.0)),
    }
}

/// The `points` attribute of a `<polyline>`, without the points that are not finite.
pub fn polyline(x: &Axis, y: &Axis, points: impl IntoIterator<Item = (f64, f64)>) -> String {
    let finite = points.into_iter().filter(|(a, b)| a.is_finite() && b.is_finite());
    finite.map(|(a, b)| format!("{},{}", x.at(a), y.at(b))).collect::<Vec<_>>().join(" ")
}

/// The colours of one cell of a heat map.
#[derive(Debug, Clone, Serialize)]
pub struct Heat {
    pub fill: String,
    /// For text on that fill.
    pub ink: &'static str,
}

/// One hue from pale (0) to dark (1), so that lightness alone carries the value.
pub fn heat(share: f64) -> Heat {
    let share = share.clamp(0.0, 1.0);
    let [red, green, blue] = [(240.0, 4.0), (247.0, 82.0), (252.0, 140.0)]
        .map(|(pale, dark)| (pale + share * (dark - pale)) as u8);
    let ink = if share > 0.68 { "#fff" } else { "#1b2430" };
    Heat { fill: format!("#{red:02x}{green:02x}{blue:02x}"), ink }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(axis: &Axis) -> Vec<&str> {
        axis.ticks.iter().map(|tick| tick.label.as_str()).collect()
    }

    #[test]
    fn ticks_are_round_and_cover_the_values() {
        let y = Axis::linear([0.13, 0.97], 200.0, 0.0);
        assert_eq!(labels(&y), ["0.0", "0.2", "0.4", "0.6", "0.8", "1.0"]);
        assert_eq!(y.at(0.25), 150.0);
        assert_eq!(labels(&Axis::whole([1.0, 3.0], 0.0, 1.0)), ["1", "2", "3"]);
    }

    #[test]
    fn degenerate_values_still_give_an_axis() {
        for values in [&[][..], &[0.0], &[5.0, 5.0], &[f64::NAN], &[1e18, 1e18], &[f64::MIN, 1.0]] {
            let axis = Axis::linear(values.iter().copied(), 0.0, 100.0);
            assert!((2..=9).contains(&axis.ticks.len()), "{values:?}");
            assert!(values.iter().all(|&value| (0.0..=100.0).contains(&axis.at(value))));
        }
    }
}
