//! Slurm's compressed lists. Nothing is expanded, so time and memory follow the text's length.

use super::address::is_host_name;

/// What a job needs to know of a list such as `gpu[03-06,09],login1`.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct NodeList {
    pub first: String,
    pub count: u64,
}

impl NodeList {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let mut depth = 0i64;
        let between_hosts = |c| {
            depth += i64::from(c == '[') - i64::from(c == ']');
            c == ',' && depth == 0
        };
        let patterns: Option<Vec<_>> = text.split(between_hosts).map(Self::pattern).collect();
        let join =
            |list: Self, next: Self| Self { count: list.count.saturating_add(next.count), ..list };
        patterns
            .and_then(|patterns| patterns.into_iter().reduce(join))
            .ok_or_else(|| format!("{text:?} is not a list of nodes, such as gpu[03-06,09],login1"))
    }

    /// One name with any number of bracketed parts, as `r[1-2]n[3-4]-ib`.
    fn pattern(mut rest: &str) -> Option<Self> {
        let (mut first, mut count) = (String::new(), 1u64);
        while let Some((fixed, after)) = rest.split_once('[') {
            let (ranges, after) = after.split_once(']')?;
            first.extend([fixed, ranges.split([',', '-']).next()?]);
            let add = |sum: u64, range| Some(sum.saturating_add(range_length(range)?));
            count = count.saturating_mul(ranges.split(',').try_fold(0, add)?);
            rest = after;
        }
        first.push_str(rest);
        is_host_name(&first).then_some(Self { first, count })
    }
}

fn range_length(range: &str) -> Option<u64> {
    let number = |text: &str| text.parse::<u64>().ok().filter(|_| !text.starts_with('+'));
    let (low, high) = range.split_once('-').unwrap_or((range, range));
    number(high)?.checked_sub(number(low)?)?.checked_add(1)
}

/// The number of tasks on node `index`, from a list such as `2(x3),1`.
pub(super) fn tasks_on_node(list: &str, mut index: usize) -> Option<usize> {
    for item in list.split(',') {
        let (tasks, nodes) = item.split_once("(x").unwrap_or((item, "1)"));
        match index.checked_sub(nodes.strip_suffix(')')?.parse().ok()?) {
            Some(further) => index = further,
            None => return tasks.parse().ok(),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_first_node_keeps_its_padding_and_suffix() {
        for (list, first, count) in [
            ("gpu[03-06,09]", "gpu03", 5),
            ("a1,a2", "a1", 2),
            ("a1,b[2-3]", "a1", 3),
            ("r[1-2]n[3-4]", "r1n3", 4),
            ("n[01-02]-ib", "n01-ib", 2),
            ("a.b[1-2]", "a.b1", 2),
            ("n[0-9999999999999]x[0-9999999999999]", "n0x0", u64::MAX),
        ] {
            assert_eq!(NodeList::parse(list), Ok(NodeList { first: first.into(), count }));
        }
    }

    #[test]
    fn a_malformed_list_is_refused_wherever_the_flaw_is() {
        for list in
            ["", "a,", "a[", "a]", "a[]", "a[2-1]", "a[1-]", "a[x]", "a[[1]]", "a,b[1", "a b"]
        {
            assert!(NodeList::parse(list).is_err(), "{list}");
        }
    }

    #[test]
    fn task_counts_are_looked_up_by_node() {
        let counts: Vec<_> = (0..5).map(|node| tasks_on_node("2(x3),1", node)).collect();
        assert_eq!(counts, [Some(2), Some(2), Some(2), Some(1), None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_list_causes_a_panic(text in r"(\[|\]|,|-|n|é|0|18446744073709551615|\(x|\)){0,12}") {
            prop_assert!(NodeList::parse(&text).map_or(true, |list| list.count > 0));
            tasks_on_node(&text, 1);
        }
    }
}
