//! The launcher's system calls: signals, the job's process group, and CPU affinity.

use std::io::{self, PipeWriter, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::Instant;
use std::{mem, ptr};

use libc::{c_int, pid_t, sigset_t};
use rustix::process::{Pid, Signal, WaitOptions};
use tutti_topology::IdSet;
use tutti_topology::affinity::Mask;

const FORWARDED: [c_int; 9] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGTSTP,
    libc::SIGCONT,
    libc::SIGWINCH,
];

/// Signals held back from their usual effect, to be taken one at a time.
pub struct Signals {
    awaited: sigset_t,
    /// The mask that this process started with, which ranks get too.
    original: sigset_t,
}

impl Signals {
    /// Holds SIGCHLD and the forwarded signals, in this thread and those that it starts.
    pub fn hold() -> Self {
        // SAFETY: the C structures are plain data for which zeros are valid, and every pointer is to a live local.
        unsafe {
            let mut signals: Self = mem::zeroed();
            libc::sigemptyset(&mut signals.awaited);
            // An inherited "ignore" would discard the ranks' statuses.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            for signal in FORWARDED.into_iter().chain([libc::SIGCHLD]) {
                let mut action: libc::sigaction = mem::zeroed();
                libc::sigaction(signal, ptr::null(), &mut action);
                // What `nohup` and its like ignore stays ignored.
                if action.sa_sigaction != libc::SIG_IGN {
                    libc::sigaddset(&mut signals.awaited, signal);
                }
            }
            // Relaying the terminal from the background then fails, instead of stopping the launcher.
            let mut blocked = signals.awaited;
            libc::sigaddset(&mut blocked, libc::SIGTTIN);
            libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut signals.original);
            signals
        }
    }

    /// Waits for a signal, or returns `None` at the deadline.
    pub fn next(&self, deadline: Option<Instant>) -> Option<c_int> {
        loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let left =
                left.map(|left| libc::timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos() as _ });
            let timeout = left.as_ref().map_or(ptr::null(), ptr::from_ref);
            // SAFETY: the set is initialised, and the other two pointers are null or to a live local.
            match unsafe { libc::sigtimedwait(&self.awaited, ptr::null_mut(), timeout) } {
                -1 if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted => {}
                -1 => return None,
                signal => return Some(signal),
            }
        }
    }
}

/// Stops this process until it is continued.
pub fn suspend() {
    kill(std::process::id() as pid_t, libc::SIGSTOP);
}

fn kill(target: pid_t, signal: c_int) {
    // SAFETY: the call takes no pointers. It fails only if the target has already ended.
    unsafe { libc::kill(target, signal) };
}

/// The process group of the ranks and of all that they start. None of it outlives the launcher.
///
/// Its leader is a guard process that does nothing but wait for a pipe from the launcher to close, and then kills the
/// group. So the job ends even if the launcher gets SIGKILL, and the group's number cannot be reused while it is held.
pub struct Group {
    guard: pid_t,
    _lifeline: PipeWriter,
}

impl Group {
    /// The process must have one thread, and hold its [`Signals`] so that those forwarded spare the guard.
    pub fn new() -> io::Result<Self> {
        let (mut watched, lifeline) = io::pipe()?;
        // SAFETY: the child only closes a descriptor, reads, signals and exits, which is safe after any fork.
        match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()),
            0 => {
                drop(lifeline);
                let _ = watched.read_exact(&mut [0]);
                kill(-(std::process::id() as pid_t), libc::SIGKILL);
                // SAFETY: leaves without running the launcher's exit handlers a second time.
                unsafe { libc::_exit(0) }
            }
            guard => {
                rustix::process::setpgid(Pid::from_raw(guard), Pid::from_raw(guard))?;
                Ok(Self { guard, _lifeline: lifeline })
            }
        }
    }

    /// Makes `command` start in this group, on `cpus` if they are given.
    pub fn enrol(&self, command: &mut Command, signals: &Signals, cpus: Option<&IdSet>) {
        let mask = signals.original;
        let cpus = cpus.map(Mask::new);
        let prepare = move || {
            // Covers a rank that leaves the group, as `setsid` and `timeout` do.
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
            cpus.as_ref().map_or(Ok(()), Mask::apply)?;
            // SAFETY: the mask is initialised, and the old one is not asked for.
            unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &mask, ptr::null_mut()) };
            Ok(())
        };
        // SAFETY: the closure makes system calls only, and neither allocates nor locks.
        unsafe { command.process_group(self.guard).pre_exec(prepare) };
    }

    /// Signals the group, and those of the unreaped `ranks` that have left it.
    pub fn signal<'a>(&self, signal: c_int, ranks: impl Iterator<Item = &'a Child>) {
        for rank in ranks {
            if rustix::process::getpgid(Some(Pid::from_child(rank))).ok() != Pid::from_raw(self.guard) {
                kill(rank.id() as pid_t, signal);
            }
        }
        kill(-self.guard, signal);
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        kill(-self.guard, libc::SIGKILL);
        let _ = rustix::process::waitpid(Pid::from_raw(self.guard), WaitOptions::empty());
    }
}
