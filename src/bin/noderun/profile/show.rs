//! Figures and lists, as the summary and the report word them.

use std::time::Duration;

use noderun_actors::units::show_duration;

pub fn time(ns: f64) -> String {
    show_duration(Duration::from_nanos(ns as u64))
}

pub fn signed_time(ns: i64) -> String {
    let sign = ["-", "", "+"][(ns.signum() + 1) as usize];
    format!("{sign}{}", time(ns.unsigned_abs() as f64))
}

pub fn percent(fraction: f64) -> String {
    format!("{:.0} %", fraction * 100.0)
}

/// `1 event`, `2 events`.
pub fn count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// `ranks 0-3, 7 on gpu1`, from sorted ranks. Either part may be unknown.
pub fn ranks_on(ranks: &[usize], host: &str) -> String {
    let run = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let runs: Vec<_> = ranks.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(run).collect();
    let who = match ranks {
        [] => "its ranks".into(),
        [only] => format!("rank {only}"),
        _ => format!("ranks {}", runs.join(", ")),
    };
    if host.is_empty() { who } else { format!("{who} on {host}") }
}
