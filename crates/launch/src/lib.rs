//! Start-up under a launcher, which does two things for Tutti: it tells a process its rank and the job's size, and
//! it carries one short *ticket* from rank 0 to the other ranks.
//!
//! No launcher's barrier is used. Rank 0 leaves the ticket and goes on, and the others wait for nobody but rank 0, so
//! whoever meets the ranks afterwards can tell which of them are missing.

mod channel;
mod deadline;
mod detect;
mod error;
mod exit;
#[cfg(test)]
mod fuzz;
mod libraries;
mod pmi;
mod pmix;
mod torch;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use deadline::Deadline;
pub use error::Error;
use error::Result;

/// The most bytes in a ticket. In hexadecimal it must fit an MPI port name.
pub const MAX_TICKET: usize = 128;

/// This process's place in a job that a launcher started.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    /// The launcher's name, for messages.
    pub launcher: &'static str,
    /// This process's place, below `size`.
    pub rank: u32,
    /// How many ranks there are.
    pub size: u32,
    route: Route,
}

/// What the launcher offers to bring the ranks together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Carrier {
    /// A store, through which [`Job::share`] carries a ticket.
    Store {
        /// Anybody who reaches the store can read it.
        open: bool,
    },
    /// No store, but all ranks are on this host.
    OneHost {
        /// Tells this job from others on the host. It is no secret.
        name: String,
    },
    /// Nothing.
    None {
        /// A full message that says what the user can do.
        remedy: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Route {
    Torch { host: String, port: u16 },
    Pmi(pmi::Server),
    Pmix { way: pmix::Way, launcher_libraries: Option<PathBuf> },
    OneHost { name: String },
    None { remedy: String },
}

impl Job {
    /// Finds the innermost launcher in the environment, if there is one.
    ///
    /// Only under `mpiexec -pmi-port`, which puts no size in the environment, does this talk to the launcher.
    pub fn detect() -> Result<Option<Job>> {
        detect::job(&|name| std::env::var_os(name))
    }

    /// What the launcher offers.
    pub fn carrier(&self) -> Carrier {
        match &self.route {
            Route::Torch { .. } => Carrier::Store { open: true },
            Route::Pmi(_) | Route::Pmix { .. } => Carrier::Store { open: false },
            Route::OneHost { name } => Carrier::OneHost { name: name.clone() },
            Route::None { remedy } => Carrier::None { remedy: remedy.clone() },
        }
    }

    /// Carries rank 0's ticket, of 1 to [`MAX_TICKET`] bytes, to all ranks. The other ranks pass `None`.
    ///
    /// Rank 0 waits for nobody, but must live until the others have the ticket. A process may call this once. It
    /// returns within `timeout`, or a second later if the launcher has stopped answering.
    pub fn share(&self, ticket: Option<&[u8]>, timeout: Duration, pmix_library: Option<&Path>) -> Result<Vec<u8>> {
        static ASKED: AtomicBool = AtomicBool::new(false);
        let named = |error: Error| error.within(format_args!("rank {} under {}", self.rank, self.launcher));
        let fits = |ticket: &[u8]| (1..=MAX_TICKET).contains(&ticket.len());
        if ticket.is_some() != (self.rank == 0) || !ticket.is_none_or(fits) {
            return Err(named(Error::new(format!("rank 0 alone must bring a ticket, of 1 to {MAX_TICKET} bytes"))));
        }
        if ASKED.swap(true, Ordering::Relaxed) {
            return Err(named(Error::new("the launcher serves a process once, and this one has already asked it")));
        }
        let (ticket, size, deadline) = (ticket.map(<[u8]>::to_vec), self.size, Deadline::after(timeout));
        let shared = match self.route.clone() {
            Route::Torch { host, port } => deadline.bound(move || torch::share(&host, port, ticket, size, deadline)),
            Route::Pmi(server) => deadline.bound(move || pmi::share(&server, ticket, size, deadline)),
            Route::Pmix { way, launcher_libraries } => {
                pmix::share(way, pmix_library.map(Path::to_owned), launcher_libraries, ticket, size, deadline)
            }
            Route::OneHost { .. } => Err(Error::new("the launcher has no store that could carry a ticket")),
            Route::None { remedy } => Err(Error::new(remedy)),
        };
        shared.map_err(named)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misuse_of_share_is_refused() {
        let refusal = |rank, ticket| {
            let job = Job { launcher: "srun", rank, size: 2, route: Route::None { remedy: "a remedy".into() } };
            job.share(ticket, Duration::ZERO, None).unwrap_err().to_string()
        };
        for (rank, ticket) in [(0, None), (0, Some(&[][..])), (0, Some(&[0; MAX_TICKET + 1])), (1, Some(&[0]))] {
            assert!(refusal(rank, ticket).contains("rank 0 alone must bring a ticket"));
        }
        assert_eq!(refusal(1, None), "rank 1 under srun: a remedy");
        assert!(refusal(1, None).contains("already asked"));
    }
}
