//! Adds calls, phases and spans to a rank's totals, in bounded memory.

use super::record::{ClockOffset, Communication, NodeRecord, RankRecord};

/// The most names in any one list of totals. Further names share the entry [`OTHER`].
pub(super) const MAX_NAMES: usize = 128;
/// Names and values are cut to this length.
pub(super) const MAX_TEXT_BYTES: usize = 256;
const OTHER: &str = "(other)";

/// `text`, cut to the length that a record keeps.
pub fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}

/// The position in `list` of the entry called `name`, which is added if it is new.
pub(super) fn position<T: Default>(
    list: &mut Vec<T>,
    name: &str,
    name_of: impl Fn(&mut T) -> &mut String,
) -> usize {
    let name = clip(name);
    list.iter_mut().position(|entry| name_of(entry) == name).unwrap_or_else(|| {
        if list.len() <= MAX_NAMES {
            let mut entry = T::default();
            *name_of(&mut entry) = if list.len() < MAX_NAMES { name } else { OTHER }.to_owned();
            list.push(entry);
        }
        list.len() - 1
    })
}

pub(super) fn add_calls(totals: &mut Vec<Communication>, label: &str, calls: &Communication) {
    let index = position(totals, label, |total| &mut total.label);
    let total = &mut totals[index];
    total.calls = total.calls.saturating_add(calls.calls);
    total.bytes = total.bytes.saturating_add(calls.bytes);
    total.seconds += calls.seconds;
    total.wait_seconds += calls.wait_seconds;
    total.overlap_seconds += calls.overlap_seconds;
}

/// The record of a node that holds `ranks`.
pub fn node_record(
    node: usize,
    host: String,
    clock: Vec<ClockOffset>,
    mut ranks: Vec<RankRecord>,
) -> NodeRecord {
    ranks.sort_by_key(|record| record.rank);
    let mut communication = Vec::new();
    for calls in ranks.iter().flat_map(|record| &record.communication) {
        add_calls(&mut communication, &calls.label, calls);
    }
    NodeRecord {
        node,
        host,
        stage: ranks.iter().map(|record| record.stage).max().unwrap_or(0),
        settings: ranks.first().map(|record| record.settings.clone()).unwrap_or_default(),
        clock,
        communication,
        ranks,
    }
}
