//! A sliding window of text over a stream of any size.

use std::io::Read;

const CHUNK_BYTES: usize = 256 << 10;
/// The largest single JSON value: an event, or a top-level value other than the events.
const MAX_VALUE_BYTES: usize = 16 << 20;

pub struct Window<R> {
    source: R,
    /// Bytes that have been read and not yet decoded: the start of a character, at most.
    undecoded: Vec<u8>,
    text: String,
    position: usize,
    ended: bool,
    /// How many bytes the stream has given.
    pub bytes: u64,
    /// Why the stream ended early, as a gzip file that was cut off does.
    pub error: Option<std::io::Error>,
}

impl<R: Read> Window<R> {
    pub fn new(source: R) -> Self {
        let (undecoded, text) = Default::default();
        Self { source, undecoded, text, position: 0, ended: false, bytes: 0, error: None }
    }

    pub fn rest(&self) -> &str {
        &self.text[self.position..]
    }

    pub fn advance(&mut self, bytes: usize) {
        self.position += bytes;
    }

    /// Lengthens [`Window::rest`], unless the stream has ended or the rest is at its limit.
    /// Invalid UTF-8, which PyTorch has been known to write, becomes U+FFFD.
    pub fn extend(&mut self) -> bool {
        if self.ended || self.rest().len() >= MAX_VALUE_BYTES {
            return false;
        }
        self.text.drain(..std::mem::take(&mut self.position));
        let (wanted, kept) = (CHUNK_BYTES.max(self.text.len()), self.undecoded.len());
        self.undecoded.reserve(wanted);
        self.error = (&mut self.source).take(wanted as u64).read_to_end(&mut self.undecoded).err();
        self.bytes += (self.undecoded.len() - kept) as u64;
        self.ended = self.undecoded.len() - kept < wanted;

        let from_end = self.undecoded.iter().rev().take(3).take_while(|byte| !byte.is_ascii());
        let last_lead = from_end.enumerate().find(|(_, byte)| **byte >= 0xc0);
        let held_back = last_lead.filter(|_| !self.ended).map_or(0, |(index, _)| index + 1);
        let whole = &self.undecoded[..self.undecoded.len() - held_back];
        match str::from_utf8(whole) {
            Ok(text) => self.text.push_str(text),
            Err(_) => self.text.push_str(&String::from_utf8_lossy(whole)),
        }
        self.undecoded.drain(..whole.len());
        true
    }

    /// Moves to the first byte for which `stop` holds, and returns it. `stop` must treat all
    /// bytes above ASCII alike.
    pub fn seek(&mut self, stop: impl Fn(u8) -> bool) -> Option<u8> {
        loop {
            let found = self.rest().bytes().enumerate().find(|&(_, byte)| stop(byte));
            self.advance(found.map_or(self.rest().len(), |(index, _)| index));
            if found.is_some() || !self.extend() {
                return found.map(|(_, byte)| byte);
            }
        }
    }
}
