//! Runs the vendors' tools, under a time limit.

use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::{Found, smi};
use crate::environment::Variables;
use crate::units::show_duration;

const NVIDIA_TIME_LIMIT: Duration = Duration::from_secs(3);
const XPU_TIME_LIMIT: Duration = Duration::from_secs(10);

/// The GPUs that `nvidia-smi` shows; none if it is not installed.
pub fn nvidia_smi() -> Found {
    ask("nvidia-smi", &[["topo", "-m"]], NVIDIA_TIME_LIMIT)
}

/// The XPUs that `xpu-smi` shows. Kunlun and Intel each have a tool of that name.
pub fn xpu_smi(variables: &Variables) -> Found {
    let by_module = variables.get("CUDA_DEVICE_ORDER") == Some("OAM_ID");
    let kunlun = ["topo", if by_module { "-mo" } else { "-m" }];
    ask("xpu-smi", &[kunlun, ["topology", "-m"]], XPU_TIME_LIMIT)
}

/// Tries each spelling of the arguments until one prints a matrix.
fn ask(tool: &str, spellings: &[[&str; 2]], limit: Duration) -> Found {
    let deadline = Instant::now() + limit;
    for arguments in spellings {
        match output(Command::new(tool).args(arguments), deadline).map(|text| smi::parse(&text)) {
            Ok(Ok(inventory)) => return Ok(inventory.devices),
            Ok(Err(_)) => {}
            // A search of PATH ends in the second if any of its folders is closed to this user.
            Err(error)
                if [ErrorKind::NotFound, ErrorKind::PermissionDenied].contains(&error.kind()) =>
            {
                return Ok(Vec::new());
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                return Err(format!("{tool} did not answer in {}", show_duration(limit)));
            }
            Err(error) => return Err(format!("{tool} failed: {error}")),
        }
    }
    Err(format!("`{tool} {}` printed no devices", spellings[0].join(" ")))
}

/// What `command` prints. Passing the deadline is `WouldBlock`, as a socket's timeout is.
fn output(command: &mut Command, deadline: Instant) -> io::Result<String> {
    let (reader, writer) = UnixStream::pair()?;
    command.stdin(Stdio::null()).stdout(OwnedFd::from(writer)).stderr(Stdio::null());
    let mut child = command.env("LC_ALL", "C").process_group(0).spawn()?;
    // The command holds the writing end, and the text ends only once all copies of it are closed.
    command.stdout(Stdio::null());
    let text = read_until(reader, deadline);
    let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL);
    // A tool that is stuck inside its driver does not die at once, so nobody waits for it here.
    std::thread::Builder::new().spawn(move || child.wait())?;
    text
}

fn read_until(mut reader: UnixStream, deadline: Instant) -> io::Result<String> {
    let (mut bytes, mut chunk) = (Vec::new(), [0; 4096]);
    while bytes.len() < smi::MAX_BYTES {
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(ErrorKind::WouldBlock.into());
        }
        reader.set_read_timeout(Some(left))?;
        match reader.read(&mut chunk) {
            Ok(0) => break,
            Ok(count) => bytes.extend(&chunk[..count]),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENT: Duration = Duration::from_secs(30);

    #[test]
    fn the_first_spelling_that_prints_a_matrix_wins() {
        let matrix = r"printf '\tXPU0\tCPU Affinity\nXPU0\tX\t4-7\n'";
        let devices = ask("sh", &[["-c", "echo usage; exit 1"], ["-c", matrix]], PATIENT).unwrap();
        assert_eq!(devices[0].cpus, "4-7".parse().ok());
    }

    #[test]
    fn a_missing_tool_means_no_devices() {
        assert_eq!(ask("no-such-smi", &[["topo", "-m"]], PATIENT), Ok(Vec::new()));
    }

    #[test]
    fn a_tool_that_hangs_or_never_stops_printing_is_cut_off() {
        let hung = ask("sh", &[["-c", "sleep 600; true"]], Duration::from_millis(50));
        assert_eq!(hung.unwrap_err(), "sh did not answer in 50 ms");
        assert!(ask("sh", &[["-c", "yes"]], PATIENT).unwrap_err().contains("no devices"));
    }
}
