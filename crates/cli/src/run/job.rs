//! The life of a job: start, forward signals, end the rest after a failure, report.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use libc::{SIGCHLD, SIGCONT, SIGINT, SIGKILL, SIGTERM, SIGTSTP, c_int};
use tutti_topology::IdSet;

use super::unix::{self, Group, Signals};
use crate::Result;
use crate::output::tell;

/// Time enough to flush a log, and little enough that a failed job does not seem hung.
pub const GRACE_SECONDS: u32 = 3;

/// A job to be started.
pub struct Launch {
    /// The program, then its arguments.
    pub command: Vec<OsString>,
    pub ranks: u32,
    pub keep_going: bool,
    pub grace: Duration,
    /// The CPUs of each rank; empty leaves ranks unbound.
    pub cpus: Vec<IdSet>,
    /// Added to each rank's environment.
    pub variables: Vec<(OsString, OsString)>,
}

impl Launch {
    pub fn new(command: Vec<OsString>, ranks: u32) -> Self {
        let grace = Duration::from_secs(GRACE_SECONDS.into());
        Self { command, ranks, keep_going: false, grace, cpus: Vec::new(), variables: Vec::new() }
    }

    /// Runs the job and returns the status of the first rank to fail. The process must have one thread so far.
    pub fn run(&self) -> Result<ExitCode> {
        let signals = Signals::hold();
        let group = Group::new().map_err(|cause| format!("cannot start the job's process group: {cause}"))?;
        let mut job = Job { group, running: Vec::new(), failure: None, phase: Phase::Running };
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).map_err(|cause| format!("cannot draw the job's secret: {cause}"))?;
        let secret: String = secret.iter().map(|byte| format!("{byte:02x}")).collect();

        for rank in 0..self.ranks {
            match self.start(rank, &secret, &job.group, &signals) {
                Ok(child) => job.running.push((rank, child)),
                Err(cause) => {
                    tell(format_args!("cannot start {:?} as rank {rank}: {cause}", self.command[0]));
                    job.failure = Some(unstarted(&cause));
                    job.end(self.grace);
                    break;
                }
            }
        }
        self.supervise(&mut job, &signals)?;
        Ok(ExitCode::from(job.failure.unwrap_or(0)))
    }

    fn start(&self, rank: u32, secret: &str, group: &Group, signals: &Signals) -> io::Result<Child> {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).envs(self.variables.iter().cloned()).env("TUTTI_SECRET", secret);
        command.env("TUTTI_RANK", rank.to_string()).env("TUTTI_WORLD_SIZE", self.ranks.to_string());
        command.env(tutti_launch::OUTER_MARKS, tutti_launch::marks());
        // The job's process group is in the terminal's background, where a read would stop it, so typing is relayed.
        command.stdin(match rank {
            0 if io::stdin().is_terminal() => Stdio::piped(),
            0 => Stdio::inherit(),
            _ => Stdio::null(),
        });
        group.enrol(&mut command, signals, self.cpus.get(rank as usize));
        let mut child = command.spawn()?;
        if let Some(mut relay) = child.stdin.take() {
            std::thread::Builder::new().spawn(move || io::copy(&mut io::stdin(), &mut relay))?;
        }
        Ok(child)
    }

    fn supervise(&self, job: &mut Job, signals: &Signals) -> io::Result<()> {
        let mut interrupted = false;
        while !job.running.is_empty() {
            let deadline = if let Phase::Ending(deadline) = job.phase { Some(deadline) } else { None };
            match signals.next(deadline) {
                Some(SIGCHLD) => {
                    job.reap()?;
                    if job.failure.is_some() && !self.keep_going && job.phase == Phase::Running {
                        job.end(self.grace);
                    }
                }
                Some(SIGINT) if interrupted => job.kill("after a second interrupt"),
                Some(signal) => {
                    interrupted |= signal == SIGINT;
                    job.signal(signal);
                    if signal == SIGTSTP {
                        unix::suspend();
                    }
                }
                None => job.kill(&format!("{} s after SIGTERM", self.grace.as_secs())),
            }
        }
        Ok(())
    }
}

#[derive(PartialEq)]
enum Phase {
    Running,
    /// The ranks were asked to end, and have until then.
    Ending(Instant),
    Killed,
}

struct Job {
    group: Group,
    running: Vec<(u32, Child)>,
    /// The exit code that stands for the first failure.
    failure: Option<u8>,
    phase: Phase,
}

impl Job {
    fn signal(&self, signal: c_int) {
        self.group.signal(signal, self.running.iter().map(|(_, child)| child));
    }

    fn end(&mut self, grace: Duration) {
        self.phase = Phase::Ending(Instant::now() + grace);
        self.signal(SIGTERM);
        // A stopped rank acts on nothing but SIGKILL until it is continued.
        self.signal(SIGCONT);
    }

    fn kill(&mut self, when: &str) {
        for (rank, _) in &self.running {
            tell(format_args!("rank {rank} is still running {when}; killing it"));
        }
        self.phase = Phase::Killed;
        self.signal(SIGKILL);
    }

    /// Collects the ranks that have ended, and reports those that failed of their own accord.
    fn reap(&mut self) -> io::Result<()> {
        let mut failed = Vec::new();
        for (rank, mut child) in std::mem::take(&mut self.running) {
            match child.try_wait()? {
                None => self.running.push((rank, child)),
                Some(status) if status.success() => {}
                Some(status) => failed.push((rank, status)),
            }
        }
        // Of ranks that end together, one killed by a signal is the likelier cause: its peers notice and exit.
        failed.sort_by_key(|(_, status)| status.signal().is_none());
        for (rank, status) in failed {
            self.failure.get_or_insert(exit_code(status));
            let ours = match self.phase {
                Phase::Running => false,
                Phase::Ending(_) => status.signal() == Some(SIGTERM),
                Phase::Killed => true,
            };
            if !ours {
                tell(format_args!("rank {rank} failed with {status}"));
            }
        }
        Ok(())
    }
}

/// As a shell would give it.
fn exit_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

/// The status that a shell gives for a program that cannot be started.
pub fn unstarted(cause: &io::Error) -> u8 {
    if cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
}
