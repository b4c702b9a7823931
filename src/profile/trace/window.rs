//! A sliding window of text over a stream of any size.

use std::io::Read;

use encoding_rs::{Decoder, UTF_8};

const CHUNK_BYTES: usize = 256 << 10;
/// The largest single JSON value: an event, or a top-level value other than the events.
const MAX_VALUE_BYTES: usize = 16 << 20;

pub struct Window<R> {
    source: R,
    decoder: Decoder,
    chunk: Vec<u8>,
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
        let (decoder, chunk, text) = (UTF_8.new_decoder_with_bom_removal(), vec![], String::new());
        Self { source, decoder, chunk, text, position: 0, ended: false, bytes: 0, error: None }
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
        let wanted = CHUNK_BYTES.max(self.text.len());
        self.chunk.clear();
        self.error = (&mut self.source).take(wanted as u64).read_to_end(&mut self.chunk).err();
        self.bytes += self.chunk.len() as u64;
        self.ended = self.chunk.len() < wanted;
        self.text.reserve(self.decoder.max_utf8_buffer_length(self.chunk.len()).unwrap_or(0));
        let _ = self.decoder.decode_to_string(&self.chunk, &mut self.text, self.ended);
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
