//! Carries the ticket through PMIx, which Open MPI's `mpirun` and `srun --mpi=pmix` speak.
//!
//! Rank 0 leaves a key and the others ask for it, which needs no fence. libpmix counts its users, so an MPI in the
//! process is not disturbed.

mod keep_alive_proxy;
mod library;

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use keep_alive_proxy::KeepAliveProxy;
use library::{Pmix, Session};

use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::{exit, libraries};

const LIBRARY: &str = "libpmix.so.2";
/// Open MPI 4 may be built with no libpmix, and the same functions in a plug-in of this name.
const EMBEDDED: &str = "mca_pmix_pmix";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// As a published name. Under `mpirun`, asking another host for a key before its commit takes two seconds.
    Published,
    /// As a key of rank 0's. Every server has those, but Slurm's publishes no names.
    Committed,
}

/// Asks the server how many ranks the job has, the first time.
pub fn job_size(chosen: Option<PathBuf>, launcher_libraries: Option<PathBuf>) -> Result<u32> {
    /// The server runs on the same host, and waits for nobody.
    const TIMEOUT: Duration = Duration::from_secs(30);
    static SIZE: OnceLock<Result<u32>> = OnceLock::new();
    let ask = move || {
        let (pmix, path) = load(chosen.as_deref(), launcher_libraries.as_deref())?;
        let size = open(pmix, Way::Committed).and_then(|session| session.job_size());
        size.map_err(|error| error.within(path.display()))
    };
    SIZE.get_or_init(|| Deadline::after(TIMEOUT).bound(ask)).clone()
}

pub fn share(
    way: Way,
    chosen: Option<PathBuf>,
    launcher_libraries: Option<PathBuf>,
    ticket: Option<Vec<u8>>,
    size: u32,
    deadline: Deadline,
) -> Result<Vec<u8>> {
    let own = ticket.clone();
    let (session, key) = deadline.bound(move || {
        let (pmix, path) = load(chosen.as_deref(), launcher_libraries.as_deref())?;
        arrive(pmix, way, own.as_deref()).map_err(|error| error.within(path.display()))
    })?;
    if let Some(ticket) = ticket {
        return deadline.bound(move || {
            drop(session);
            Ok(ticket)
        });
    }
    let fetch = move || match way {
        Way::Published => session.look_up(&key),
        // The server may refuse at once after an MPI's commit, and may hold the request beyond its timeout.
        Way::Committed => session.get(0, &key, deadline.left()),
    };
    let fetched = deadline.bound(move || deadline.await_ticket(size, fetch));
    fetched.map_err(|error| if error.is_timeout() { deadline.without_rank_0() } else { error })
}

/// Leaves the ticket if there is one, and returns its key.
fn arrive(pmix: Pmix, way: Way, ticket: Option<&[u8]>) -> Result<(Session, CString)> {
    let session = open(pmix, way)?;
    let key = match way {
        Way::Published => name(&session, &format!("ticket.{}", take_turn(&session)?)),
        Way::Committed => name(&session, "ticket"),
    };
    match (ticket, way) {
        (Some(ticket), Way::Published) => session.publish(&key, ticket)?,
        (Some(ticket), Way::Committed) => session.put(&key, ticket).and_then(|()| session.commit())?,
        (None, _) => {}
    }
    Ok((session, key))
}

/// Starts libpmix in such a way that an MPI can start it later.
fn open(pmix: Pmix, way: Way) -> Result<Session> {
    if pmix.is_in_use() {
        return pmix.init(None);
    }
    // Before release 4, a library that has been finalized crashes the MPI that starts it again.
    if pmix.release().is_some_and(|release| release < 4) {
        let lasting = pmix.init(None)?;
        exit::defer(move || drop(lasting))?;
        return pmix.init(None);
    }
    // Open MPI 5 has the opposite need. It learns its own name from `PMIx_Init`, and skips that call if the library is
    // running. So the session must end, and `mpirun` must not see its socket close.
    let keep_alive_proxy = if way == Way::Published { KeepAliveProxy::new()? } else { None };
    pmix.init(keep_alive_proxy.as_ref().map(KeepAliveProxy::uri))
}

/// Counts the programs that have run as this rank. A script may run several in a row, and their names stay published.
fn take_turn(session: &Session) -> Result<u32> {
    let mark = |turn| name(session, &format!("turn.{}.{turn}", session.rank()));
    let mut turn = 0;
    while session.look_up(&mark(turn))?.is_some() {
        turn += 1;
    }
    session.publish(&mark(turn), &[1]).map(|()| turn)
}

/// One server may keep the names of several jobs.
fn name(session: &Session, what: &str) -> CString {
    CString::new(format!("tutti.{}.{what}", session.namespace())).expect("a namespace ends at its first zero byte")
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
