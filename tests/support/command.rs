//! Runs a command as a user would, in a folder and a home of its own, under a deadline.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::fs::File;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tempfile::TempDir;

use super::processes::{self, MARK};
use super::{DEADLINE, Host, poll, unique_name};

/// A command to run. Of the test's own variables it inherits `PATH` alone.
#[derive(Clone)]
#[must_use]
pub struct Cmd {
    words: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
    dir: Option<PathBuf>,
    stdin: Vec<u8>,
    deadline: Duration,
}

impl Cmd {
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self::of(vec![program.as_ref().into()])
    }

    /// A program, followed by its arguments.
    pub fn of(words: Vec<OsString>) -> Self {
        Self { words, variables: Vec::new(), dir: None, stdin: Vec::new(), deadline: DEADLINE }
    }

    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.words.extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.into(), value.as_ref().into()));
        self
    }

    /// Runs in this folder, in place of a fresh one.
    pub fn dir(mut self, dir: impl AsRef<Path>) -> Self {
        self.dir = Some(dir.as_ref().into());
        self
    }

    pub fn stdin(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.stdin = bytes.into();
        self
    }

    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// Puts a wrapper in front, as `["taskset", "-c", "0"]`.
    pub fn under(mut self, wrapper: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.words.splice(..0, wrapper.into_iter().map(|word| word.as_ref().into()));
        self
    }

    /// Runs on a test host. The process id is still the command's own.
    pub fn on(self, host: &Host) -> Self {
        self.under(host.entry())
    }

    /// Runs to the end, whatever the exit status.
    #[track_caller]
    pub fn run(self) -> Outcome {
        self.spawn().wait()
    }

    #[track_caller]
    pub fn spawn(self) -> Running {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        std::fs::create_dir(path("home")).unwrap();
        std::fs::create_dir(path("work")).unwrap();
        std::fs::write(path("stdin"), &self.stdin).unwrap();
        let dir = self.dir.unwrap_or_else(|| path("work"));
        let mark = unique_name();
        let line = self.words.join(OsStr::new(" ")).to_string_lossy().into_owned();
        let child = Command::new(&self.words[0])
            .args(&self.words[1..])
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("HOME", path("home"))
            .env(MARK, &mark)
            .envs(self.variables)
            .current_dir(&dir)
            .stdin(File::open(path("stdin")).unwrap())
            .stdout(File::create(path("stdout")).unwrap())
            .stderr(File::create(path("stderr")).unwrap())
            .process_group(0)
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {line}: {error}"));
        let trace = Trace { line, mark, dir, folder };
        Running { child, trace, started: Instant::now(), deadline: self.deadline }
    }
}

/// What a command leaves behind. Dropping it kills the command's remaining processes.
struct Trace {
    line: String,
    mark: String,
    dir: PathBuf,
    folder: TempDir,
}

impl Trace {
    fn bytes(&self, stream: &str) -> Vec<u8> {
        std::fs::read(self.folder.path().join(stream)).unwrap()
    }

    fn text(&self, stream: &str) -> String {
        String::from_utf8_lossy(&self.bytes(stream)).into_owned()
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "$ {}", self.line)?;
        ["stdout", "stderr"].into_iter().try_for_each(|stream| {
            let bytes = self.bytes(stream);
            let end = String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(6000)..]);
            writeln!(f, "--- {stream}\n{end}")
        })
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        processes::kill_marked(&self.mark);
    }
}

/// A command in the background. Dropping it kills all that it started.
pub struct Running {
    child: Child,
    trace: Trace,
    started: Instant,
    deadline: Duration,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        processes::signal(self.pid(), signal);
    }

    /// The working folder.
    pub fn dir(&self) -> &Path {
        &self.trace.dir
    }

    /// Standard output so far.
    pub fn stdout(&self) -> String {
        self.trace.text("stdout")
    }

    /// Standard error so far.
    pub fn stderr(&self) -> String {
        self.trace.text("stderr")
    }

    /// The process whose `RANK` is `rank`, once it has started. Of several, the lowest id.
    #[track_caller]
    pub fn rank_pid(&self, rank: usize) -> u32 {
        let wanted = format!("RANK={rank}");
        let has_rank = |pid: &u32| {
            let variables = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            variables.split(|&byte| byte == 0).any(|variable| variable == wanted.as_bytes())
        };
        self.until(&wanted, || processes::marked(&self.trace.mark).into_iter().find(has_rank))
    }

    /// Waits until standard output holds `text`.
    #[track_caller]
    pub fn await_stdout(&self, text: &str) {
        self.until(text, || self.stdout().contains(text).then_some(()));
    }

    /// Waits until standard error holds `text`.
    #[track_caller]
    pub fn await_stderr(&self, text: &str) {
        self.until(text, || self.stderr().contains(text).then_some(()));
    }

    /// Polls `probe` until it gives a value. Fails if the command ends or its deadline passes first.
    #[track_caller]
    pub fn until<T>(&self, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
        let found = poll(self.time_left(), || {
            let ended = !processes::is_alive(self.pid());
            let value = probe();
            (ended || value.is_some()).then_some(value)
        });
        found.flatten().unwrap_or_else(|| panic!("never saw {what:?}\n{}", self.trace))
    }

    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        let Some(status) = poll(self.time_left(), || self.child.try_wait().unwrap()) else {
            panic!("still running after {:?}\n{}", self.deadline, self.trace);
        };
        Outcome {
            status: status.code().unwrap_or_else(|| 128 + status.signal().unwrap()),
            stdout: self.stdout(),
            stderr: self.stderr(),
            elapsed: self.started.elapsed(),
            trace: self.trace,
        }
    }

    fn time_left(&self) -> Duration {
        self.deadline.saturating_sub(self.started.elapsed())
    }
}

/// A finished command. Its folder lasts as long as this value, and a failed check shows its output.
pub struct Outcome {
    /// The exit code, or 128 + n after signal n.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
    pub elapsed: Duration,
    trace: Trace,
}

impl Outcome {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn fails(self) -> Self {
        assert!(self.status != 0, "expected a failure\n{self}");
        self
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert!(self.status == status, "expected exit status {status}\n{self}");
        self
    }

    #[track_caller]
    pub fn stdout_has(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "expected {text:?} on stdout\n{self}");
        self
    }

    #[track_caller]
    pub fn stderr_has(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "expected {text:?} on stderr\n{self}");
        self
    }

    /// Checks that every process that the command started is gone, or goes soon.
    #[track_caller]
    pub fn leaves_nothing(self) -> Self {
        let left = || processes::marked(&self.trace.mark);
        let gone = poll(DEADLINE / 2, || left().is_empty().then_some(()));
        assert!(gone.is_some(), "processes {:?} are left\n{self}", left());
        self
    }

    /// Standard output as JSON Lines. Any other line fails the test.
    #[track_caller]
    pub fn json(&self) -> Vec<serde_json::Value> {
        let row = |line| serde_json::from_str(line).unwrap_or_else(|e| panic!("{e}\n{self}"));
        self.stdout.lines().map(row).collect()
    }

    /// The lines of standard output in sorted order, since ranks print in any.
    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }

    pub fn stdout_bytes(&self) -> Vec<u8> {
        self.trace.bytes("stdout")
    }

    /// The working folder.
    pub fn dir(&self) -> &Path {
        &self.trace.dir
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}--- exit status {} after {:.1?}", self.trace, self.status, self.elapsed)
    }
}
