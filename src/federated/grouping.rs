//! Splitting clients into one group per rank. The results are EasyFL's, to the order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::str::FromStr;

use rand_mt::Mt;

use super::Fault;
use crate::fault::require;
use crate::{Error, Result};

/// A client, and how long its round takes.
#[derive(Clone, Debug, PartialEq)]
pub struct ClientTime {
    /// Breaks ties, as text, under [`Grouping::Slowest`].
    pub id: String,
    /// 0 if it has not been measured.
    pub seconds: f64,
}

/// How clients are spread over ranks. It changes how long a round takes, never an exact result.
///
/// Parses from `greedy`, `random` and `slowest`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Grouping {
    /// The longest client first, each onto the group with the least work so far.
    Greedy {
        /// The time assumed for a client that has not been measured. [`Rounds`](super::Rounds)
        /// moves it toward the measured times, and with 0 takes it from the first round.
        default_seconds: f64,
    },
    /// A shuffle, cut into groups of even size.
    Random {
        /// Seeds the shuffle. [`Rounds`](super::Rounds) adds the round's number.
        key: u32,
    },
    /// Sorted by time, cut into groups of even size. This is the worst case, for comparisons.
    Slowest,
}

impl Default for Grouping {
    fn default() -> Self {
        Self::Greedy { default_seconds: 0.0 }
    }
}

impl FromStr for Grouping {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.to_ascii_lowercase().as_str() {
            "greedy" => Ok(Self::default()),
            "random" => Ok(Self::Random { key: 0 }),
            "slowest" => Ok(Self::Slowest),
            _ => Err(Error::invalid(format!(
                "`{name}` is no grouping; choose greedy, random or slowest"
            ))),
        }
    }
}

impl Grouping {
    pub(super) fn check(self) -> Result<(), Fault> {
        match self {
            Self::Greedy { default_seconds: seconds } => {
                require("default_seconds", seconds, seconds >= 0.0, "at least 0")
            }
            Self::Random { .. } | Self::Slowest => Ok(()),
        }
    }
}

/// Splits `clients` into exactly `groups` lists of indices, some of which may be empty.
///
/// ```
/// use noderun::federated::{ClientTime, Grouping, group_clients};
///
/// let clients = [3.0, 1.0, 2.0].map(|seconds| ClientTime { id: String::new(), seconds });
/// let groups = group_clients(&clients, 2, Grouping::Greedy { default_seconds: 5.0 })?;
/// assert_eq!(groups, [vec![0], vec![2, 1]]);
/// # Ok::<(), noderun::Error>(())
/// ```
///
/// # Errors
///
/// If `groups` is 0, or a time is negative or not finite.
pub fn group_clients(
    clients: &[ClientTime],
    groups: usize,
    grouping: Grouping,
) -> Result<Vec<Vec<usize>>> {
    if groups == 0 {
        return Err(Error::invalid("clients cannot be split into 0 groups; ask for at least 1"));
    }
    if let Some(ClientTime { id, seconds }) =
        clients.iter().find(|client| !(0.0..f64::INFINITY).contains(&client.seconds))
    {
        return Err(Error::invalid(format!(
            "client `{id}` takes {seconds} s; give a finite time, or 0 if it is not known"
        )));
    }
    grouping.check()?;

    let mut order: Vec<usize> = (0..clients.len()).collect();
    match grouping {
        Grouping::Greedy { default_seconds } => {
            let assume = |seconds| if seconds == 0.0 { default_seconds } else { seconds };
            let seconds: Vec<f64> = clients.iter().map(|client| assume(client.seconds)).collect();
            return Ok(longest_first(order, &seconds, groups));
        }
        Grouping::Random { key } => shuffle(&mut order, key),
        Grouping::Slowest => {
            order.sort_by_key(|&index| (ordinal(clients[index].seconds), &clients[index].id));
        }
    }
    Ok(cut_evenly(&order, groups))
}

/// An integer that sorts as a time does, since times are never negative.
fn ordinal(seconds: f64) -> u64 {
    seconds.abs().to_bits()
}

fn longest_first(mut order: Vec<usize>, seconds: &[f64], count: usize) -> Vec<Vec<usize>> {
    order.sort_unstable_by_key(|&client| Reverse((ordinal(seconds[client]), client)));
    let mut groups = vec![Vec::new(); count];
    let mut lightest = BinaryHeap::with_capacity(count);
    for (position, client) in order.into_iter().enumerate() {
        let opened = if position < count { None } else { lightest.pop() };
        let Reverse((load, group)) = opened.unwrap_or(Reverse((0, position)));
        groups[group].push(client);
        lightest.push(Reverse((ordinal(f64::from_bits(load) + seconds[client]), group)));
    }
    groups
}

/// Consecutive slices, of which the last ones take the remainder.
fn cut_evenly(order: &[usize], count: usize) -> Vec<Vec<usize>> {
    let (least, short_groups) = (order.len() / count, count - order.len() % count);
    let start = |group: usize| group * least + group.saturating_sub(short_groups);
    (0..count).map(|group| order[start(group)..start(group + 1)].to_vec()).collect()
}

/// What `numpy.random.seed(key)` and then `numpy.random.shuffle` do.
fn shuffle(order: &mut [usize], key: u32) {
    let mut twister = Mt::new(key);
    for last in (1..order.len()).rev() {
        let mask = usize::MAX >> last.leading_zeros();
        let other = loop {
            let draw = twister.next_u32() as usize & mask;
            if draw <= last {
                break draw;
            }
        };
        order.swap(last, other);
    }
}
