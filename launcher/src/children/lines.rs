//! Merges the output of many sources into whole lines, and keeps progress bars moving. No I/O.
//!
//! A line is normally held until its newline. One that is redrawn with `\r`, or a prompt, is shown
//! unfinished. If another source then needs the screen, the line is shown again when it goes on.

use std::sync::atomic::{AtomicU64, Ordering};

/// The longest line that is held back. Another source may break into a longer one.
pub(super) const MAX_LINE_BYTES: usize = 64 << 20;
const ERASE_LINE: &[u8] = b"\r\x1b[K";

/// One destination that several sources share.
#[derive(Default)]
pub(super) struct Screen {
    pub is_terminal: bool,
    /// What is to be written next.
    pub output: Vec<u8>,
    unfinished: Option<Unfinished>,
}

struct Unfinished {
    source: u64,
    is_bar: bool,
}

impl Screen {
    pub(super) fn new(is_terminal: bool) -> Self {
        Self { is_terminal, ..Self::default() }
    }

    /// Gets an unfinished line out of the way.
    pub(super) fn start_line(&mut self) {
        match self.unfinished.take() {
            Some(line) if line.is_bar && self.is_terminal => self.output.extend(ERASE_LINE),
            Some(_) => self.output.push(b'\n'),
            None => {}
        }
    }
}

/// One source's place in its current line.
pub(super) struct Lines {
    source: u64,
    tag: Vec<u8>,
    /// The current line, or the latest drawing of a bar.
    line: Vec<u8>,
    /// How much of `line` is on the screen, unless another source has written since.
    shown: usize,
    is_bar: bool,
    needs_tag: bool,
}

impl Lines {
    pub(super) fn new(tag: &str) -> Self {
        static SOURCES: AtomicU64 = AtomicU64::new(0);
        let source = SOURCES.fetch_add(1, Ordering::Relaxed);
        Self { source, tag: tag.into(), line: Vec::new(), shown: 0, is_bar: false, needs_tag: true }
    }

    /// Whether part of a line is held back.
    pub(super) fn is_holding(&self) -> bool {
        self.shown < self.line.len()
    }

    pub(super) fn push(&mut self, bytes: &[u8], screen: &mut Screen) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let unseen = self.line.len().saturating_sub(1);
            self.line.extend(piece);
            if piece.ends_with(b"\n") {
                self.show(screen);
                screen.unfinished = None;
                self.forget();
                continue;
            }
            // A final `\r` may yet turn out to be half of a line ending.
            let body = &self.line[unseen..self.line.len() - 1];
            let redraw = body.iter().rposition(|&byte| byte == b'\r');
            self.is_bar |= redraw.is_some();
            if self.line.len() > MAX_LINE_BYTES {
                self.is_bar = false;
                self.show(screen);
                self.forget();
            } else if self.is_bar {
                self.show(screen);
                self.line.drain(..redraw.map_or(0, |at| unseen + at));
                self.shown = self.line.len();
            }
        }
    }

    /// Shows the current line as far as it goes.
    pub(super) fn show(&mut self, screen: &mut Screen) {
        if !self.has(screen) {
            screen.start_line();
            (self.shown, self.needs_tag) = (0, true);
        }
        let unshown = &self.line[self.shown..];
        if self.tag.is_empty() {
            screen.output.extend(unshown);
        } else {
            for drawing in unshown.split_inclusive(|&byte| byte == b'\r') {
                let is_bare = drawing == b"\r" || (drawing == b"\n" && self.line.len() > 1);
                if self.needs_tag && !is_bare {
                    screen.output.extend(&self.tag);
                }
                screen.output.extend(drawing);
                self.needs_tag = drawing.ends_with(b"\r");
            }
        }
        self.shown = self.line.len();
        screen.unfinished = Some(Unfinished { source: self.source, is_bar: self.is_bar });
    }

    /// Shows a last line that has no newline, and gives it one if `terminate`.
    pub(super) fn finish(&mut self, terminate: bool, screen: &mut Screen) {
        if self.line.is_empty() && !self.has(screen) {
            return;
        }
        if terminate {
            self.push(b"\n", screen);
        } else {
            self.is_bar = false;
            self.show(screen);
        }
    }

    fn has(&self, screen: &Screen) -> bool {
        screen.unfinished.as_ref().is_some_and(|line| line.source == self.source)
    }

    fn forget(&mut self) {
        self.line.clear();
        self.line.shrink_to(1 << 16);
        (self.shown, self.is_bar) = (0, false);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn merge(is_terminal: bool, writes: &[(usize, &str)]) -> String {
        let mut screen = Screen::new(is_terminal);
        let mut sources = [Lines::new("[0] "), Lines::new("[1] ")];
        for (source, text) in writes {
            sources[*source].push(text.as_bytes(), &mut screen);
        }
        for source in &mut sources {
            source.finish(true, &mut screen);
        }
        String::from_utf8(screen.output).unwrap()
    }

    #[test]
    fn fragments_wait_for_their_newline() {
        let writes = [(0, "a"), (1, "x\r"), (0, "b\n\nlast"), (1, "\n")];
        assert_eq!(merge(false, &writes), "[0] ab\n[0] \n[1] x\r\n[0] last\n");
    }

    #[test]
    fn a_bar_moves_at_once_and_comes_back_after_another_line() {
        let writes = [(0, "\r10%"), (0, "\r20%"), (1, "note\n"), (0, "\n")];
        assert_eq!(merge(false, &writes), "\r[0] 10%\r[0] 20%\n[1] note\n\r[0] 20%\n");
        assert_eq!(merge(true, &writes), "\r[0] 10%\r[0] 20%\r\x1b[K[1] note\n\r[0] 20%\n");
    }

    #[test]
    fn an_endless_line_is_not_held_without_limit() {
        let (mut screen, mut lines) = (Screen::default(), Lines::new("> "));
        for _ in 0..65 {
            lines.push(&vec![b'x'; 1 << 20], &mut screen);
        }
        assert!(lines.line.is_empty());
        lines.finish(true, &mut screen);
        assert_eq!(screen.output.len(), "> \n".len() + (65 << 20));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn lines_stay_whole_and_in_order(writes in prop::collection::vec((0..2usize, "[ab\n]{1,6}"), 0..30)) {
            let borrowed: Vec<_> = writes.iter().map(|(source, text)| (*source, &text[..])).collect();
            let merged = merge(false, &borrowed);
            for source in 0..2 {
                let own = borrowed.iter().filter(|write| write.0 == source);
                let written: String = own.map(|write| write.1).collect();
                let tag = format!("[{source}] ");
                prop_assert!(merged.lines().filter_map(|l| l.strip_prefix(&tag)).eq(written.lines()));
            }
        }

        #[test]
        fn a_sole_untagged_source_passes_unchanged(writes in prop::collection::vec("[a\r\n]{1,6}", 0..30)) {
            let (mut screen, mut lines) = (Screen::default(), Lines::new(""));
            for text in &writes {
                lines.push(text.as_bytes(), &mut screen);
            }
            lines.finish(false, &mut screen);
            prop_assert_eq!(screen.output, writes.concat().into_bytes());
        }
    }
}
