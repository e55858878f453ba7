//! Carries the ticket through PMIx, which Open MPI's `mpirun` and `srun --mpi=pmix` speak.
//!
//! Rank 0 commits a key and the others ask for it, which needs no fence. libpmix counts its users, so an MPI in the
//! process is not disturbed, and the session ends at once, so nothing is left to do at exit or in a forked child.

mod library;

use std::ffi::CStr;
use std::path::{Path, PathBuf};

use library::Pmix;

use crate::deadline::Deadline;
use crate::error::{Error, Result};

const KEY: &CStr = c"tutti.ticket";
const LIBRARY: &str = "libpmix.so.2";

pub fn share(
    chosen: Option<&Path>,
    launcher_libraries: Option<&Path>,
    ticket: Option<Vec<u8>>,
    size: u32,
    deadline: Deadline,
) -> Result<Vec<u8>> {
    let (pmix, path) = load(chosen, launcher_libraries)?;
    let exchange = || {
        let session = pmix.init()?;
        match ticket {
            Some(ticket) => session.commit(KEY, &ticket).map(|()| ticket),
            // A server holds the request only until rank 0's first commit, which may have been an MPI's.
            None => deadline.await_ticket(size, || session.get(0, KEY, deadline.left())),
        }
    };
    exchange().map_err(|error| error.within(path.display()))
}

fn load(chosen: Option<&Path>, launcher_libraries: Option<&Path>) -> Result<(Pmix, PathBuf)> {
    // Each candidate is a path, and whether it counts only if it is already loaded. An MPI's copy comes first, since
    // the server takes two copies for two clients with one name.
    let candidates: Vec<(PathBuf, bool)> = match chosen {
        Some(path) => vec![(path.into(), false)],
        None => {
            let launchers = launcher_libraries.map(|directory| (directory.join(LIBRARY), false));
            [(LIBRARY.into(), true)].into_iter().chain(launchers).chain([(LIBRARY.into(), false)]).collect()
        }
    };
    let mut failures = Vec::new();
    for (path, only_if_loaded) in candidates {
        match Pmix::load(&path, only_if_loaded) {
            Ok(pmix) => return Ok((pmix, path)),
            Err(_) if only_if_loaded => {}
            Err(error) => failures.push(error.to_string()),
        }
    }
    let failures = failures.join("; ");
    Err(Error::new(format!("cannot load libpmix ({failures}): set TUTTI_PMIX_LIBRARY to the launcher's {LIBRARY}")))
}
