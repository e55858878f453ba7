//! Says `finalize` when the process exits.
//!
//! Hydra kills the job if a rank that has spoken PMI exits without it. It cannot be said sooner, as it closes the
//! socket, which an MPI may yet want.

use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::time::Duration;

use super::client::Client;
use super::mpi;
use crate::channel::Channel;
use crate::deadline::Deadline;
use crate::error::Result;
use crate::exit;

/// How long an exit waits for the launcher's acknowledgement.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Set during the exit, if `finalize` is Tutti's to say.
static SOCKET: OnceLock<OwnedFd> = OnceLock::new();

/// Destructors run after all exit handlers, in one of which an MPI that `mpi` cannot see may still need the socket.
#[used]
// SAFETY: the section holds pointers to functions of this type.
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = finalize;

pub fn arrange(socket: OwnedFd) -> Result<()> {
    // A static library's destructor is linked only if something refers to it.
    std::hint::black_box(&DESTRUCTOR);
    // A rank that leaves without `MPI_Finalize` must count as a crash, or the others would wait for it in MPI forever.
    // The destructor cannot ask about MPI, since other libraries may be torn down by then.
    exit::defer(move || {
        if !mpi::has_started() {
            _ = SOCKET.set(socket);
        }
    })
}

extern "C" fn finalize() {
    if let Some(Ok(socket)) = SOCKET.get().map(OwnedFd::try_clone) {
        // This fails if somebody else has said it, which is as good.
        _ = Client(Channel { socket, deadline: Deadline::after(TIMEOUT) }).finalize();
    }
}
