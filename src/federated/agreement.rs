//! How one rank's fault becomes every rank's error.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Fault;
use crate::{Error, Group, Result};

/// Gathers every rank's value, or fails on all of them with the lowest rank's fault.
///
/// A rank that meets a fault brings it to the next of these calls. Returning at once would leave
/// the others waiting there.
#[track_caller]
pub(super) fn agree<T>(group: &Group, own: Result<T, Fault>) -> Result<Vec<T>>
where
    T: Serialize + DeserializeOwned,
{
    let offers = group.all_gather_value(&own)?;
    offers.into_iter().collect::<Result<_, _>>().map_err(|fault| fail_together(group, fault))
}

/// The error for a fault that every rank finds at the same point.
pub(super) fn fail_together(group: &Group, fault: Fault) -> Error {
    // The first rank to return may exit and so end the job. Until the others have the fault too,
    // they would report that exit in its place. For the same reason, it outranks an error here.
    let _ = group.barrier();
    fault.into()
}

/// The rank of this process in the job, which is how faults and reports name it.
pub(super) fn job_rank(group: &Group) -> usize {
    group.members()[group.rank()]
}

/// The first key on which two maps differ, with the value in each.
pub(super) fn first_difference<'a>(
    one: &'a BTreeMap<String, String>,
    other: &'a BTreeMap<String, String>,
) -> Option<(&'a str, &'a str, &'a str)> {
    let key = one.keys().chain(other.keys()).find(|&key| one.get(key) != other.get(key))?;
    let value = |map: &'a BTreeMap<String, String>| map.get(key).map_or("missing", String::as_str);
    Some((key, value(one), value(other)))
}
