//! A progress bar on stderr. A launcher on a terminal gives its ranks one too, so it works there.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;

use super::printable;

/// The bar on this process's terminal, which other output must step around.
static SHOWN: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// A one-line bar with the time left. It shows only on a terminal, and goes when it is dropped.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(label: &str, total: u64) -> Self {
        let style =
            ProgressStyle::with_template("{prefix} {bar:20} {pos}/{len}, {eta} left  {wide_msg}")
                .expect("the template is valid")
                .progress_chars("━╸·");
        let bar = ProgressBar::new(total).with_style(style).with_prefix(label.to_owned());
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(500));
            *SHOWN.lock() = Some(bar.clone());
        }
        Self(bar)
    }

    /// For code that every rank runs, of which only one draws.
    pub fn shown_if(is_shown: bool, label: &str, total: u64) -> Self {
        if is_shown { Self::new(label, total) } else { Self(ProgressBar::hidden()) }
    }

    pub fn set(&self, done: u64, message: &str) {
        self.0.set_position(done);
        self.0.set_message(printable(message).into_owned());
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
        SHOWN.lock().take_if(|bar| bar.is_finished());
    }
}

/// Lifts the bar while `write` prints whole lines, on either stream.
pub fn above<T>(write: impl FnOnce() -> T) -> T {
    let shown = SHOWN.lock().clone();
    match shown {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}
