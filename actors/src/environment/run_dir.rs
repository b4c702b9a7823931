//! The names of run folders.

use std::path::{Path, PathBuf};

/// `noderun-runs/fedavg-20261225-033245-9f3a`, in UTC. Hosts that pass the roster's founding time
/// and random id all derive the same name.
pub fn new_run_dir(job: &str, unix_s: u64, random: u64) -> PathBuf {
    Path::new("noderun-runs").join(format!("{job}-{}-{:04x}", timestamp(unix_s), random as u16))
}

fn timestamp(unix_s: u64) -> String {
    // The calendar repeats every 400 years, which bounds the loop.
    const CYCLE_DAYS: u64 = 146_097;
    let (days, second) = (unix_s / 86_400, unix_s % 86_400);
    let (mut year, mut month, mut day) = (1970 + days / CYCLE_DAYS * 400, 1, days % CYCLE_DAYS);
    loop {
        let is_leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
        let length =
            [31, 28 + u64::from(is_leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month - 1];
        let Some(later) = day.checked_sub(length) else { break };
        (year, month, day) = (year + month as u64 / 12, month % 12 + 1, later);
    }
    let (hour, minute) = (second / 3600, second / 60 % 60);
    format!("{year}{month:02}{:02}-{hour:02}{minute:02}{:02}", day + 1, second % 60)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timestamps_follow_the_calendar() {
        assert_eq!(timestamp(0), "19700101-000000");
        assert_eq!(timestamp(951_868_799), "20000229-235959");
        assert_eq!(timestamp(4_107_542_400), "21000301-000000");
    }
}
