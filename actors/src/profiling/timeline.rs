//! A rank's events, and their form in a Chrome trace.

use std::fmt;
use std::io::{self, Write};

use serde_json::json;

use super::Memory;

/// One thing that happened on one thread. Times are on the monotonic clock.
pub(super) struct Event {
    pub(super) thread: i32,
    pub(super) start_ns: i64,
    pub(super) end_ns: i64,
    pub(super) what: What,
}

/// A `Thread` is the first event of each thread, and in `Blocked` the program waited for a call in
/// the background. A span's `fields` are a JSON object.
pub(super) enum What {
    Thread { name: String },
    Step { number: u64 },
    Phase { name: String, memory: Option<Memory> },
    Span { name: &'static str, fields: String },
    Call { kind: &'static str, background: bool, args: CallArgs },
    Blocked,
}

pub(super) struct CallArgs {
    pub label: String,
    pub tensor: String,
    pub group: u64,
    pub number: u64,
    pub bytes: u64,
    pub algorithm: &'static str,
    pub wait_ns: i64,
}

/// Nanoseconds, shown as the exact decimal microseconds of a Chrome trace.
pub struct Micros(pub i64);

impl fmt::Display for Micros {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sign, ns) = (if self.0 < 0 { "-" } else { "" }, self.0.unsigned_abs());
        write!(formatter, "{sign}{}.{:03}", ns / 1000, ns % 1000)
    }
}

impl Event {
    /// Writes the event as one line of a `traceEvents` array, after a comma.
    pub(super) fn write(&self, out: &mut impl Write) -> io::Result<()> {
        write!(out, ",\n{{\"pid\":1,\"tid\":{},", self.thread)?;
        let (category, name, args) = match &self.what {
            What::Thread { name } => {
                let args = json!({ "name": name });
                return write!(out, r#""ph":"M","name":"thread_name","args":{args}}}"#);
            }
            What::Step { number } => ("step", &*format!("ProfilerStep#{number}"), "{}".into()),
            What::Phase { name, memory: None } => ("phase", &**name, "{}".into()),
            What::Phase { name, memory } => ("phase", &**name, serde_json::to_string(memory)?),
            What::Span { name, fields } => ("span", *name, fields.clone()),
            What::Call { kind, background, args } => {
                let CallArgs { label, tensor, group, number, bytes, algorithm, wait_ns } = args;
                let (label, tensor, wait) = (json!(label), json!(tensor), Micros(*wait_ns));
                let args = format!(
                    "{{\"label\":{label},\"tensor\":{tensor},\"group\":\"{group:x}\",\
                     \"call\":{number},\"bytes\":{bytes},\"algorithm\":\"{algorithm}\",\
                     \"wait_us\":{wait}}}"
                );
                (if *background { "background_call" } else { "call" }, *kind, args)
            }
            What::Blocked => ("blocked", "wait", "{}".into()),
        };
        let (name, ts, dur) =
            (json!(name), Micros(self.start_ns), Micros(self.end_ns - self.start_ns));
        write!(out, r#""ph":"X","cat":"{category}","name":{name},"ts":{ts},"dur":{dur},"#)?;
        write!(out, r#""args":{args}}}"#)
    }
}
