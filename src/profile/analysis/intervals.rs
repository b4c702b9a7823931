//! Sets of moments, as sorted spans that do not touch.

/// From a start to an end, in nanoseconds.
pub type Span = (i64, i64);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Intervals(Vec<Span>);

/// Collects spans in any order, in memory that follows the size of their union.
#[derive(Default)]
pub struct Union(Vec<Span>);

impl Union {
    pub fn add(&mut self, span: Span) {
        if self.0.len() == self.0.capacity() && self.0.len() >= 1024 {
            coalesce(&mut self.0);
            self.0.reserve_exact(self.0.len() / 2);
        }
        self.0.push(span);
    }

    /// Moves in the spans of `other`, with their times converted.
    pub fn absorb(&mut self, other: Self, place: impl Fn(i64) -> i64) {
        self.0.extend(other.0.into_iter().map(|(start, end)| (place(start), place(end))));
    }

    pub fn finish(mut self) -> Intervals {
        coalesce(&mut self.0);
        self.0.shrink_to_fit();
        Intervals(self.0)
    }
}

fn coalesce(spans: &mut Vec<Span>) {
    spans.retain(|(start, end)| start < end);
    spans.sort_unstable();
    spans.dedup_by(|next, kept| {
        let touches = next.0 <= kept.1;
        if touches {
            kept.1 = kept.1.max(next.1);
        }
        touches
    });
}

impl FromIterator<Span> for Intervals {
    fn from_iter<I: IntoIterator<Item = Span>>(spans: I) -> Self {
        Union(spans.into_iter().collect()).finish()
    }
}

impl Intervals {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn length(&self) -> i64 {
        self.0.iter().map(|(start, end)| end - start).sum()
    }

    /// From the first start to the last end.
    pub fn extent(&self) -> Option<Span> {
        Some((self.0.first()?.0, self.0.last()?.1))
    }

    /// The spans within `window`, cut to it.
    pub fn within(&self, (from, to): Span) -> impl Iterator<Item = Span> {
        let later = &self.0[self.0.partition_point(|span| span.1 <= from)..];
        let inside = later.iter().take_while(move |span| span.0 < to && from < to);
        inside.map(move |span| (span.0.max(from), span.1.min(to)))
    }

    pub fn length_within(&self, window: Span) -> i64 {
        self.within(window).map(|(start, end)| end - start).sum()
    }

    pub fn union(&self, other: &Self) -> Self {
        self.0.iter().chain(&other.0).copied().collect()
    }

    pub fn intersection(&self, other: &Self) -> Self {
        Self(self.0.iter().flat_map(|&span| other.within(span)).collect())
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut kept = Vec::new();
        for &(mut from, to) in &self.0 {
            for (start, end) in other.within((from, to)).chain([(to, to)]) {
                kept.extend((from < start).then_some((from, start)));
                from = end;
            }
        }
        Self(kept)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn moments(spans: &[Span]) -> BTreeSet<i64> {
        spans.iter().flat_map(|&(start, end)| start..end).collect()
    }

    fn spans() -> impl Strategy<Value = Vec<Span>> {
        prop::collection::vec((0..9000i64, 0..9i64).prop_map(|(at, n)| (at, at + n)), 0..2000)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 32, rng_seed: RngSeed::Fixed(7), ..Default::default()
        })]
        #[test]
        fn intervals_behave_as_sets(a in spans(), b in spans()) {
            let mut union = Union::default();
            for &span in &a {
                union.add(span);
            }
            let (x, y): (_, Intervals) = (union.finish(), b.iter().copied().collect());
            let (a, b) = (moments(&a), moments(&b));
            prop_assert_eq!(x.length(), a.len() as i64);
            prop_assert_eq!(x.length_within((100, 900)), a.range(100..900).count() as i64);
            prop_assert_eq!(moments(&x.union(&y).0), &a | &b);
            prop_assert_eq!(moments(&x.intersection(&y).0), &a & &b);
            prop_assert_eq!(moments(&x.without(&y).0), &a - &b);
        }
    }
}
