//! Statistics that a few wild values do not move.

/// The median, or 0 of nothing.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_unstable_by(f64::total_cmp);
    middle(values.len(), |index| values[index])
}

/// For each value, the median of the others.
pub fn medians_of_others(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_unstable_by(f64::total_cmp);
    let without = |value: &f64| {
        let own = sorted.partition_point(|other| other < value);
        middle(sorted.len() - 1, |index| sorted[index + usize::from(index >= own)])
    };
    values.iter().map(without).collect()
}

/// The standard deviation that normal values with this median absolute deviation would have.
pub fn spread(values: &[f64]) -> f64 {
    let centre = median(values.iter().copied());
    1.4826 * median(values.iter().map(|value| (value - centre).abs()))
}

fn middle(count: usize, sorted: impl Fn(usize) -> f64) -> f64 {
    if count == 0 { 0.0 } else { sorted((count - 1) / 2).midpoint(sorted(count / 2)) }
}
