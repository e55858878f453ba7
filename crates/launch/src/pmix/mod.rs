//! Carries the ticket through PMIx, which Open MPI's `mpirun` and `srun --mpi=pmix` speak.
//!
//! Rank 0 commits a key and the others ask for it, which needs no fence. libpmix counts its users, so an MPI in the
//! process is not disturbed, and the session ends at once, so it does not matter how the process exits.

mod library;

use std::ffi::{CStr, CString};
use std::path::{Path, PathBuf};

use library::{Pmix, Session};

use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::{exit, libraries};

/// How many programs have run as this rank. A script may run several in a row, and the server keeps all their keys.
const TURNS: &CStr = c"tutti.turns";
const LIBRARY: &str = "libpmix.so.2";
/// Open MPI 4 may be built with no libpmix, and the same functions in a plug-in of this name.
const EMBEDDED: &str = "mca_pmix_pmix";

pub fn share(
    chosen: Option<PathBuf>,
    launcher_libraries: Option<PathBuf>,
    ticket: Option<Vec<u8>>,
    size: u32,
    deadline: Deadline,
) -> Result<Vec<u8>> {
    let own = ticket.clone();
    let (session, key) = deadline.bound(move || {
        let (pmix, path) = load(chosen.as_deref(), launcher_libraries.as_deref())?;
        arrive(pmix, own.as_deref()).map_err(|error| error.within(path.display()))
    })?;
    if let Some(ticket) = ticket {
        return deadline.bound(move || {
            drop(session);
            Ok(ticket)
        });
    }
    // A server holds the request only until rank 0's first commit, which may have been an MPI's. Slurm's holds it
    // whatever the timeout.
    let fetched = deadline.bound(move || deadline.await_ticket(size, || session.get(0, &key, deadline.left())));
    fetched.map_err(|error| if error.is_timeout() { deadline.without_rank_0() } else { error })
}

/// Takes the next turn, and leaves the ticket if there is one. Returns the key of this turn's ticket.
fn arrive(pmix: Pmix, ticket: Option<&[u8]>) -> Result<(Session, CString)> {
    // Before release 4, a library that has been finalized crashes the MPI that starts it again.
    if !pmix.is_in_use() && pmix.release().is_some_and(|release| release < 4) {
        let lasting = pmix.init()?;
        exit::defer(move || drop(lasting))?;
    }
    let session = pmix.init()?;
    let turn = session.get_own(TURNS)?.and_then(|turns| turns.try_into().ok()).map_or(0, u64::from_le_bytes);
    let key = CString::new(format!("tutti.ticket.{turn}")).expect("the key has no zero byte");
    session.put(TURNS, &turn.wrapping_add(1).to_le_bytes())?;
    if let Some(ticket) = ticket {
        session.put(&key, ticket)?;
    }
    session.commit()?;
    Ok((session, key))
}

fn load(chosen: Option<&Path>, launcher_libraries: Option<&Path>) -> Result<(Pmix, PathBuf)> {
    // Each candidate is a path, and whether it counts only if it is already loaded. An MPI's copy comes first, since a
    // server cannot serve one rank through two different ones, even in turn.
    let candidates: Vec<(PathBuf, bool)> = match chosen {
        Some(path) => vec![(path.into(), false)],
        None => {
            let launchers = launcher_libraries.map(|directory| directory.join(LIBRARY));
            let others = [libraries::in_lineage(EMBEDDED), launchers, Some(LIBRARY.into())];
            [(LIBRARY.into(), true)].into_iter().chain(others.into_iter().flatten().map(|path| (path, false))).collect()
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
