//! What the starter and a launcher that it started say to each other.
//!
//! The starter writes a [`Request`] to the launcher's standard input, so no argument, variable or
//! secret passes through a shell. The launcher checks its host and prints [`Ready`]. From then on
//! its output is its ranks', and its input is [`Order`]s; the end of that input stops it.

use std::ffi::OsString;
use std::io::{self, BufRead, Read, Write};
use std::net::IpAddr;

use noderun_actors::environment::Address;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::children::Terminals;

/// The one argument of a `noderun` that reads its request from standard input.
pub const REQUEST_FLAG: &str = "--launch-from-stdin";
/// Starts the [`Ready`] line, which may come after a login script's chatter.
pub const READY_MARK: &str = "noderun is ready: ";
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Far more than the kernel allows for arguments and variables.
const MAX_MESSAGE_BYTES: u64 = 64 << 20;

/// Sent after a line that holds the starter's [`VERSION`], which every version can read.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub directory: OsString,
    pub variables: Vec<(OsString, OsString)>,
    pub words: Vec<OsString>,
}

/// A launcher's part in the job, which overrides what its other options say.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Assignment {
    pub node_rank: usize,
    pub nnodes: usize,
    /// `None` leaves it to `--nproc-per-node`.
    pub slots: Option<usize>,
    pub terminals: Terminals,
}

/// A host's answer once all its checks have passed.
#[derive(Serialize, Deserialize)]
pub struct Ready {
    /// Where the others may reach it, should it be host 0.
    pub addresses: Vec<IpAddr>,
    pub free_port: u16,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    /// Every host is ready: meet at these addresses.
    Go(Vec<Address>),
    /// Act as if this signal had come.
    Signal(i32),
    /// Another launcher has given up, so do not wait for it at the rendezvous.
    Abandon,
    /// This many bytes for rank 0's standard input follow. None means its end.
    Input(u32),
}

/// Writes a message as one line of JSON.
pub fn send(to: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    to.write_all(format!("{}\n", serde_json::to_string(message)?).as_bytes())
}

pub fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<T> {
    Ok(serde_json::from_slice(&read_line(from)?)?)
}

pub fn read_line(from: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    from.take(MAX_MESSAGE_BYTES).read_until(b'\n', &mut line)?;
    match line.pop() {
        Some(b'\n') => Ok(line),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}
