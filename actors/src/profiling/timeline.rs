//! A rank's events, and their form in a Chrome trace.

use std::fmt;
use std::io::{self, Write};

use super::Memory;

/// One thing that happened on one thread. Times are on the monotonic clock.
pub(super) struct Event {
    pub(super) thread: i32,
    pub(super) start_ns: i64,
    pub(super) end_ns: i64,
    pub(super) what: What,
}

pub(super) enum What {
    /// The first event of each thread.
    Thread {
        name: String,
    },
    Step {
        number: u64,
    },
    Phase {
        name: String,
        memory: Option<Memory>,
    },
    /// `fields` is a JSON object.
    Span {
        name: &'static str,
        fields: String,
    },
    Call {
        kind: &'static str,
        algorithm: &'static str,
        label: String,
        tensor: String,
        group: u64,
        number: u64,
        bytes: u64,
        wait_ns: i64,
        background: bool,
    },
    /// The program waited for a call in the background.
    Blocked,
}

/// Nanoseconds, shown as the exact decimal microseconds of a Chrome trace.
pub struct Micros(pub i64);

impl fmt::Display for Micros {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sign, ns) = (if self.0 < 0 { "-" } else { "" }, self.0.unsigned_abs());
        write!(formatter, "{sign}{}.{:03}", ns / 1000, ns % 1000)
    }
}

/// Text, shown as a JSON string.
pub struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&serde_json::to_string(self.0).map_err(|_| fmt::Error)?)
    }
}

impl Event {
    /// Writes the event as one line of a `traceEvents` array, after a comma.
    pub(super) fn write(&self, out: &mut impl Write) -> io::Result<()> {
        write!(out, ",\n{{\"pid\":1,\"tid\":{},", self.thread)?;
        let mut slice = |category: &str, name: &str, args: fmt::Arguments<'_>| {
            let (ts, dur) = (Micros(self.start_ns), Micros(self.end_ns - self.start_ns));
            let name = Quoted(name);
            write!(out, r#""ph":"X","cat":"{category}","name":{name},"ts":{ts},"dur":{dur},"#)?;
            write!(out, r#""args":{args}}}"#)
        };
        match &self.what {
            What::Thread { name } => {
                write!(out, r#""ph":"M","name":"thread_name","args":{{"name":{}}}}}"#, Quoted(name))
            }
            What::Step { number } => {
                slice("step", &format!("ProfilerStep#{number}"), format_args!("{{}}"))
            }
            What::Phase { name, memory: None } => slice("phase", name, format_args!("{{}}")),
            What::Phase { name, memory } => {
                slice("phase", name, format_args!("{}", serde_json::to_string(memory)?))
            }
            What::Span { name, fields } => slice("span", name, format_args!("{fields}")),
            What::Call {
                kind,
                algorithm,
                label,
                tensor,
                group,
                number,
                bytes,
                wait_ns,
                background,
            } => {
                let (label, tensor, wait) = (Quoted(label), Quoted(tensor), Micros(*wait_ns));
                let args = format_args!(
                    "{{\"label\":{label},\"tensor\":{tensor},\"group\":\"{group:x}\",\
                     \"call\":{number},\"bytes\":{bytes},\"algorithm\":\"{algorithm}\",\
                     \"wait_us\":{wait}}}"
                );
                slice(if *background { "background_call" } else { "call" }, kind, args)
            }
            What::Blocked => slice("blocked", "wait", format_args!("{{}}")),
        }
    }
}
