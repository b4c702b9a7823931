//! The process's resident memory at the start of a phase, and its peak during it.
//!
//! The kernel keeps one high-water mark per process. Each meter resets it as it starts, after
//! crediting the old mark to the meters already open, so phases may nest and overlap.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// The memory that a phase used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Memory {
    /// In use when the phase began.
    pub start_bytes: u64,
    /// The most in use at any moment of the phase.
    pub peak_bytes: u64,
    /// Claimed from the system at its end, whether in use or not.
    pub reserved_bytes: u64,
}

impl Memory {
    /// Figures from another source, such as a GPU's allocator.
    pub fn new(start_bytes: u64, peak_bytes: u64, reserved_bytes: u64) -> Self {
        Self { start_bytes, peak_bytes, reserved_bytes }
    }
}

struct Gauge {
    status: Option<File>,
    reset: Option<File>,
    peaks: Vec<Weak<AtomicU64>>,
}

static GAUGE: LazyLock<Mutex<Gauge>> = LazyLock::new(|| {
    Mutex::new(Gauge {
        status: File::open("/proc/self/status").ok(),
        reset: File::options().write(true).open("/proc/self/clear_refs").ok(),
        peaks: Vec::new(),
    })
});

impl Gauge {
    /// Credits the peak so far to every open meter, and returns resident and reserved bytes.
    fn read(&mut self) -> (u64, u64) {
        let mut buffer = [0; 4096];
        let length = self.status.as_ref().and_then(|file| file.read_at(&mut buffer, 0).ok());
        let status = String::from_utf8_lossy(&buffer[..length.unwrap_or(0)]);
        let bytes = |key: &str| {
            let kib = status.split_once(key)?.1.split_whitespace().next()?.parse::<u64>().ok();
            Some(kib? * 1024)
        };
        let resident = bytes("VmRSS:").unwrap_or(0);
        // A mark that cannot be reset belongs to the whole run, not to any phase.
        let peak = self.reset.as_ref().and(bytes("VmHWM:")).unwrap_or(resident);
        self.peaks
            .retain(|open| open.upgrade().map(|open| open.fetch_max(peak, Relaxed)).is_some());
        (resident, bytes("VmData:").unwrap_or(0).max(resident))
    }
}

pub(super) struct PeakMeter {
    start_bytes: u64,
    peak: Arc<AtomicU64>,
}

impl PeakMeter {
    pub(super) fn start() -> Self {
        let mut gauge = GAUGE.lock();
        let (start_bytes, _) = gauge.read();
        gauge.reset.take_if(|file| file.write_at(b"5", 0).is_err());
        let peak = Arc::new(AtomicU64::new(start_bytes));
        gauge.peaks.push(Arc::downgrade(&peak));
        Self { start_bytes, peak }
    }

    pub(super) fn stop(self) -> Memory {
        let (_, reserved_bytes) = GAUGE.lock().read();
        Memory::new(self.start_bytes, self.peak.load(Relaxed), reserved_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_freed_within_a_phase_counts_for_it_and_not_for_the_next() {
        const BYTES: u64 = 256 << 20;
        let outer = PeakMeter::start();
        drop(std::hint::black_box(vec![1u8; BYTES as usize]));
        let later = PeakMeter::start().stop();
        let outer = outer.stop();
        assert!(outer.peak_bytes >= BYTES, "{outer:?}");
        assert!(later.peak_bytes + BYTES / 2 < outer.peak_bytes, "{later:?} {outer:?}");
    }
}
