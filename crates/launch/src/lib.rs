//! Start-up under a launcher, which does two things for Tutti: it tells a process its rank and the job's size, and
//! it carries one short *ticket* from rank 0 to the other ranks.
//!
//! A launcher's barrier is used only where it has nothing else, as under Flux. Otherwise rank 0 leaves the ticket and
//! goes on, and the others wait for nobody but rank 0, so whoever meets the ranks afterwards can tell which of them are
//! missing.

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
use detect::Environment;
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
        /// All ranks are known to be on this host.
        is_on_one_host: bool,
    },
    /// No store, but all ranks are on this host.
    OneHost {
        /// Tells this job from others on the host. It is no secret.
        name: String,
    },
    /// No store, but the name of rank 0's host.
    FirstHost(FirstHost),
    /// Nothing.
    None {
        /// A full message that says what the user can do.
        remedy: String,
    },
}

/// Where ranks that share a secret can meet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FirstHost {
    /// Its name or address.
    pub host: String,
    /// The variable that gives it.
    pub variable: &'static str,
    /// Tells this job from others. It is no secret.
    pub name: String,
    /// A full message for a job that has no secret.
    pub remedy: String,
}

impl FirstHost {
    /// The host and a port that follows from the job's name. The port is below those of PyTorch and those that Linux
    /// hands out.
    pub fn address(&self) -> String {
        let hash = self.name.bytes().fold(0_u32, |hash, byte| (hash * 131 + u32::from(byte)) % 8999);
        let host = self.host.trim_matches(['[', ']']);
        if host.contains(':') { format!("[{host}]:{}", 20_000 + hash) } else { format!("{host}:{}", 20_000 + hash) }
    }
}

/// The variable in which `tutti run` notes the [`marks`] of the launchers around it.
pub const OUTER_MARKS: &str = "_TUTTI_OUTER_LAUNCHERS";

/// What the environment says of launchers. It changes when another one starts the process.
pub fn marks() -> String {
    detect::marks(&Environment::own(None))
}

/// Whether this process's job is on one host, if PyTorch's variables describe the job and say that.
pub fn is_torch_job_on_one_host() -> Option<bool> {
    let environment = Environment::own(None);
    let is_described = environment.has("LOCAL_WORLD_SIZE") && environment.has("WORLD_SIZE");
    is_described.then(|| environment.agree("LOCAL_WORLD_SIZE", "WORLD_SIZE"))
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Route {
    Torch {
        host: String,
        port: u16,
        is_on_one_host: bool,
    },
    Pmi(pmi::Server),
    Pmix {
        way: pmix::Way,
        launcher_libraries: Option<PathBuf>,
    },
    /// Anything but a store.
    Bare(Carrier),
}

impl Job {
    /// Finds the innermost launcher in the environment, if there is one.
    ///
    /// This talks to the launcher only if that puts no size in the environment, as `mpiexec -pmi-port` and most PMIx
    /// servers do.
    pub fn detect(pmix_library: Option<&Path>) -> Result<Option<Job>> {
        detect::job(&Environment::own(pmix_library))
    }

    /// What the launcher offers.
    pub fn carrier(&self) -> Carrier {
        match &self.route {
            &Route::Torch { is_on_one_host, .. } => Carrier::Store { open: true, is_on_one_host },
            Route::Pmi(_) | Route::Pmix { .. } => Carrier::Store { open: false, is_on_one_host: false },
            Route::Bare(carrier) => carrier.clone(),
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
        let ticket = ticket.map(<[u8]>::to_vec);
        let size = self.size;
        let deadline = Deadline::after(timeout);
        let shared = match self.route.clone() {
            Route::Torch { host, port, .. } => {
                deadline.bound(move || torch::share(&host, port, ticket, size, deadline))
            }
            Route::Pmi(server) => deadline.bound(move || pmi::share(&server, ticket, size, deadline)),
            Route::Pmix { way, launcher_libraries } => {
                pmix::share(way, pmix_library.map(Path::to_owned), launcher_libraries, ticket, size, deadline)
            }
            Route::Bare(_) => Err(Error::new("the launcher has no store that could carry a ticket")),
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
            let job =
                Job { launcher: "srun", rank, size: 2, route: Route::Bare(Carrier::OneHost { name: "a job".into() }) };
            job.share(ticket, Duration::ZERO, None).unwrap_err().to_string()
        };
        for (rank, ticket) in [(0, None), (0, Some(&[][..])), (0, Some(&[0; MAX_TICKET + 1])), (1, Some(&[0]))] {
            assert!(refusal(rank, ticket).contains("rank 0 alone must bring a ticket"));
        }
        assert_eq!(refusal(1, None), "rank 1 under srun: the launcher has no store that could carry a ticket");
        assert!(refusal(1, None).contains("already asked"));
    }
}
