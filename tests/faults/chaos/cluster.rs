//! Four hosts with private disks, and an operator who starts again whatever has stopped.

use std::cell::Cell;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Cmd, DEADLINE, Hosts, Link, NODERUN, Running, SECRET, is_alive, signal};

const HOSTS: usize = 4;
const RANKS: usize = 8;
/// The host that is never hit, so that its processes live long enough to show a leak.
pub const WITNESS: usize = HOSTS - 1;
pub const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);
/// Rounds then spend most of their time in calls, and take as long on any machine.
const RATE: &str = "40mbit";

pub enum Repair {
    Thaw(u32),
    ThawHost(usize),
    Mend(usize),
    Boot(usize),
}

/// What `noderun status` says on the witness.
pub struct Survey {
    pub epoch: u64,
    pub coordinator: usize,
    pub working_ranks: Vec<Rank>,
    answering_launchers: usize,
}

#[derive(Clone, Copy)]
pub struct Rank {
    pub rank: usize,
    pub host: usize,
    pub pid: u32,
}

pub struct Cluster {
    launchers: Vec<Option<Running>>,
    hosts: Hosts,
    /// The disks, the logs, and a copy of the program that no rebuild can replace.
    folder: TempDir,
    job: String,
    timeout: Duration,
    repairs: Vec<(Duration, Repair)>,
    /// The output of launchers that have ended.
    earlier_stdout: Vec<String>,
    job_id: Option<Value>,
    /// The time so far, and when it was last read.
    clock: Cell<(Duration, Instant)>,
    /// The latest round, and when it came.
    progress: (u64, Duration),
}

impl Cluster {
    pub fn start(job: &str, timeout: Duration) -> Self {
        let mut cluster = Self {
            launchers: (0..HOSTS).map(|_| None).collect(),
            hosts: Hosts::with_link(HOSTS as u8, Link { rate: Some(RATE), ..Link::default() }),
            folder: tempfile::Builder::new().prefix("noderun-chaos-").tempdir().unwrap(),
            job: job.into(),
            timeout,
            repairs: Vec::new(),
            earlier_stdout: vec![String::new(); HOSTS],
            job_id: None,
            clock: Cell::new((Duration::ZERO, Instant::now())),
            progress: (0, Duration::ZERO),
        };
        // By another process, since a child forked here meanwhile would keep the file busy.
        Cmd::new("cp").arg(NODERUN).arg(cluster.folder.path().join("noderun")).run().succeeds();
        for host in 0..HOSTS {
            cluster.boot(host);
        }
        cluster
    }

    /// The time since the start, but for any during which the whole test was suspended.
    pub fn now(&self) -> Duration {
        let (time, read) = self.clock.get();
        self.clock.set((time + read.elapsed().min(Duration::from_secs(1)), Instant::now()));
        self.clock.get().0
    }

    pub fn note(&self, text: String) {
        self.log("faults.log", &format!("{:7.2} {text}\n", self.now().as_secs_f64()));
    }

    pub fn later(&mut self, delay: Duration, repair: Repair) {
        self.repairs.push((self.now() + delay, repair));
    }

    pub fn kill(&mut self, host: usize, down_for: Duration) {
        self.hosts[host].kill_all();
        self.bury(host);
        self.later(down_for, Repair::Boot(host));
    }

    pub fn freeze(&mut self, host: usize, time: Duration) {
        for pid in self.processes(host) {
            signal(pid, SIGSTOP);
        }
        self.later(time, Repair::ThawHost(host));
    }

    pub fn cut(&mut self, host: usize, time: Duration) {
        self.hosts.cut(host);
        self.later(time, Repair::Mend(host));
    }

    pub fn processes(&self, host: usize) -> Vec<u32> {
        self.hosts[host].processes()
    }

    /// Whether all hosts are members, and none has a fault that is still to be repaired.
    pub fn is_whole(&self, survey: &Survey) -> bool {
        survey.answering_launchers == HOSTS
            && self.repairs.iter().all(|(_, repair)| matches!(repair, Repair::Thaw(_)))
    }

    /// Makes repairs as they fall due, and restarts launchers that were dropped or outvoted.
    pub fn tend_for(&mut self, time: Duration) {
        let end = self.now() + time;
        loop {
            let now = self.now();
            let due: Vec<_> = self.repairs.extract_if(.., |(at, _)| *at <= now).collect();
            for (_, repair) in due {
                match repair {
                    Repair::Thaw(pid) => self.thaw(|process| process == pid, 0..HOSTS),
                    Repair::ThawHost(host) => self.thaw(|_| true, host..host + 1),
                    Repair::Mend(host) => self.hosts.mend(host),
                    Repair::Boot(host) => self.boot(host),
                }
            }
            for host in 0..HOSTS {
                if self.launchers[host].as_ref().is_some_and(|it| !is_alive(it.pid())) {
                    let outcome = self.bury(host).unwrap().wait().fails().leaves_nothing();
                    let reasons = ["was dropped from the job", "without a majority"];
                    assert!(reasons.iter().any(|it| outcome.stderr.contains(it)), "{outcome}");
                    self.boot(host);
                }
            }
            if now >= end {
                break;
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        match self.latest_round() {
            round if round > self.progress.0 => self.progress = (round, self.now()),
            round => assert!(self.now() - self.progress.1 < DEADLINE, "stuck after round {round}"),
        }
    }

    /// Also checks that this is still the job that began, and not one founded from its checkpoints.
    pub fn survey(&mut self) -> Option<Survey> {
        let status = self.noderun(WITNESS, "status --json");
        let asking = status.spawn();
        // A frozen member delays the answer, and must not delay its own repair.
        while is_alive(asking.pid()) {
            self.tend_for(Duration::from_millis(20));
        }
        let answer = asking.wait();
        self.log("status.log", &format!("{:.2}\n{}", self.now().as_secs_f64(), answer.stdout));
        let rows = answer.json();
        let (job, members) = rows.split_first().filter(|(job, _)| job["job"].is_string())?;
        assert_eq!(*self.job_id.get_or_insert(job["job"].clone()), job["job"]);
        let host = |text: &Value| text.as_str()?.rsplit_once("host")?.1.parse().ok();
        let rank = |row: &Value| {
            let (rank, pid) = (row["rank"].as_u64()? as usize, row["pid"].as_u64()? as u32);
            let is_working = row["state"] == "in call" || row["state"] == "own code";
            is_working.then_some(Rank { rank, pid, host: host(&row["host"])? })
        };
        let answers = |row: &&Value| row["role"] == "launcher" && row["state"] == "running";
        Some(Survey {
            epoch: job["epoch"].as_u64()?,
            coordinator: host(&job["coordinator"])?,
            working_ranks: members.iter().filter_map(rank).collect(),
            answering_launchers: members.iter().filter(answers).count(),
        })
    }

    pub fn await_full_strength(&mut self) -> Survey {
        let end = self.now() + DEADLINE;
        while self.now() < end {
            self.tend_for(Duration::from_millis(200));
            let survey = self.survey().filter(|survey| survey.working_ranks.len() == RANKS);
            if let Some(survey) = survey.filter(|it| self.is_whole(it) && self.repairs.is_empty()) {
                return survey;
            }
        }
        panic!("the job has not got all its ranks back");
    }

    pub fn latest_round(&self) -> u64 {
        let latest = |launcher: &Running| rows(&launcher.stdout()).next_back()?["round"].as_u64();
        self.launchers.iter().flatten().filter_map(latest).fold(self.progress.0, u64::max)
    }

    /// Lets the job end at full speed. Gives all rows printed, and the disk of the last one's host.
    pub fn finish(&mut self) -> (Vec<Value>, PathBuf) {
        for host in self.hosts.iter() {
            host.sh("tc qdisc del dev eth0 root");
        }
        for host in 0..HOSTS {
            let outcome = self.launchers[host].take().unwrap().wait();
            self.keep_output(host, &outcome.stdout, &outcome.stderr);
            outcome.succeeds().leaves_nothing();
            assert_eq!(self.processes(host), [0u32; 0]);
        }
        let last = self.earlier_stdout.iter().position(|stdout| stdout.contains("model_sha256"));
        let rows = self.earlier_stdout.iter().flat_map(|stdout| rows(stdout)).collect();
        (rows, self.disk(last.expect("no host printed the result")))
    }

    fn boot(&mut self, host: usize) {
        self.note(format!("host {host} starts"));
        let addresses: Vec<_> = self.hosts.iter().map(|it| format!("{}:29400", it.name)).collect();
        let options = format!(
            "-n {RANKS} --nnodes {HOSTS} --node-rank {host} --rendezvous {} --bind none \
             --min-world-size 2 --max-restarts 100000 --heartbeat-timeout {}s {}",
            addresses.join(","),
            HEARTBEAT_TIMEOUT.as_secs(),
            self.job
        );
        std::fs::create_dir_all(self.disk(host)).unwrap();
        let launcher = self.noderun(host, &options).dir(self.disk(host)).deadline(self.timeout);
        self.launchers[host] = Some(launcher.env("NODERUN_SECRET", SECRET).spawn());
    }

    fn bury(&mut self, host: usize) -> Option<Running> {
        let launcher = self.launchers[host].take()?;
        self.keep_output(host, &launcher.stdout(), &launcher.stderr());
        Some(launcher)
    }

    fn keep_output(&mut self, host: usize, stdout: &str, stderr: &str) {
        self.earlier_stdout[host] += &format!("{stdout}\n");
        let time = self.now().as_secs_f64();
        self.log(&format!("host{host}.log"), &format!("{stderr}--- ended at {time:.2}\n"));
    }

    /// A frozen rank may have been replaced, and its process id be somebody else's by now.
    fn thaw(&self, is_meant: impl Fn(u32) -> bool, hosts: std::ops::Range<usize>) {
        let processes = hosts.flat_map(|host| self.processes(host));
        for pid in processes.filter(|&pid| is_meant(pid)) {
            signal(pid, SIGCONT);
        }
    }

    fn noderun(&self, host: usize, args: &str) -> Cmd {
        let program = Cmd::new(self.folder.path().join("noderun"));
        program.args(args.split_whitespace()).on(&self.hosts[host])
    }

    fn disk(&self, host: usize) -> PathBuf {
        self.folder.path().join(format!("disk{host}"))
    }

    fn log(&self, name: &str, text: &str) {
        let path = self.folder.path().join(name);
        let file = std::fs::File::options().create(true).append(true).open(path);
        file.unwrap().write_all(text.as_bytes()).unwrap();
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for host in 0..HOSTS {
                self.bury(host);
            }
            self.folder.disable_cleanup(true);
            println!("the logs and disks are in {}", self.folder.path().display());
        }
    }
}

/// A host that was killed may have left half a row.
fn rows(stdout: &str) -> impl DoubleEndedIterator<Item = Value> {
    stdout.lines().filter_map(|line| serde_json::from_str(line).ok())
}
