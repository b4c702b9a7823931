//! A launcher's side of being started from another host.

use std::convert::Infallible;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use noderun_actors::Settings;
use noderun_actors::environment::Address;
use noderun_actors::procfs::host_name;
use noderun_transport::address::local_ips;

use super::protocol::{self, Order, READY_MARK, Ready, Request, VERSION};
use crate::ports;
use crate::program::Program;

/// How many chunks of 64 KiB may wait for rank 0 to read them. Later orders queue behind the rest.
const INPUT_BACKLOG: usize = 256;

/// Reads the starter's request, and replaces this process with the launcher that it describes.
pub fn become_launcher() -> Result<Infallible> {
    // The starter is silent from its request until the answer, so stdin's buffer hides nothing.
    let mut input = io::stdin().lock();
    let wanted: String = protocol::receive(&mut input).context("no request on standard input")?;
    ensure!(
        wanted == VERSION,
        "{} has noderun {VERSION}, and the job was started with {wanted}; install one version on \
         all hosts, or pick it with --remote-noderun",
        host_name()
    );
    let Request { directory, variables, words } = protocol::receive(&mut input)?;
    let mut command = Program::noderun(&words)?.command();
    std::env::set_current_dir(&directory).with_context(|| {
        format!("{} cannot enter {}, which every host needs", host_name(), directory.display())
    })?;
    Err(command.envs(variables).env("PWD", directory).exec().into())
}

/// Tells the starter that this host is ready, and waits until all are. Gives the rendezvous and
/// rank 0's standard input, or nothing if the starter has called the job off.
pub fn await_start(
    settings: &Settings,
    abandon: impl Fn() + Send + 'static,
    disconnect: impl Fn() + Clone + Send + 'static,
) -> Result<Option<(Vec<Address>, PipeReader)>> {
    let addresses = local_ips(settings.interface.as_deref(), &[])?;
    let ready = Ready { addresses, free_port: ports::free_for_both(settings)? };
    writeln!(io::stdout(), "{READY_MARK}{}", serde_json::to_string(&ready)?)?;
    let Ok(Order::Go(rendezvous)) = protocol::receive(&mut io::stdin().lock()) else {
        return Ok(None);
    };

    let (for_rank_0, mut writer) = io::pipe()?;
    let (chunks, backlog) = mpsc::sync_channel::<Vec<u8>>(INPUT_BACKLOG);
    std::thread::spawn(move || -> io::Result<()> {
        for chunk in backlog.iter().take_while(|chunk| !chunk.is_empty()) {
            writer.write_all(&chunk)?;
        }
        Ok(())
    });
    let after_last_order = disconnect.clone();
    std::thread::spawn(move || {
        let Err(_) = obey(abandon, &chunks);
        after_last_order();
    });
    // The thread above does not see the end of its input while the backlog is full.
    std::thread::spawn(move || {
        let input = io::stdin();
        while poll(&mut [PollFd::new(input.as_fd(), PollFlags::empty())], PollTimeout::NONE)
            .is_err()
        {}
        disconnect();
    });
    Ok(Some((rendezvous, for_rank_0)))
}

fn obey(abandon: impl Fn(), chunks: &mpsc::SyncSender<Vec<u8>>) -> io::Result<Infallible> {
    let mut input = io::stdin().lock();
    loop {
        match protocol::receive(&mut input)? {
            Order::Go(_) => {}
            Order::Signal(number) => kill(Pid::this(), Signal::try_from(number)?)?,
            Order::Abandon => abandon(),
            Order::Input(count) => {
                let mut chunk = Vec::new();
                input.by_ref().take(count.into()).read_to_end(&mut chunk)?;
                let _ = chunks.send(chunk);
            }
        }
    }
}
