//! Says `finalize` when the process exits.
//!
//! Hydra kills the job if a rank that has spoken PMI exits without it. It cannot be said sooner, as it closes the
//! socket, which an MPI may yet want.

use std::os::fd::OwnedFd;
use std::process;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::client::Client;
use super::mpi;
use crate::channel::Channel;
use crate::deadline::Deadline;
use crate::error::{Error, Result};

/// How long an exit waits for the launcher's acknowledgement.
const TIMEOUT: Duration = Duration::from_secs(5);

/// The socket, and the process that spoke on it. A forked child inherits both, and must keep silent.
static SPEAKER: OnceLock<(OwnedFd, u32)> = OnceLock::new();
/// Written and read by the exiting thread alone.
static LEFT_TO_MPI: AtomicBool = AtomicBool::new(false);

/// Destructors run after all exit handlers, in one of which an MPI that `mpi` cannot see may still need the socket.
#[used]
// SAFETY: the section holds pointers to functions of this type.
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = finalize;

pub fn arrange(socket: OwnedFd) -> Result<()> {
    SPEAKER.get_or_init(|| (socket, process::id()));
    // A static library's destructor is linked only if something refers to it.
    std::hint::black_box(&DESTRUCTOR);
    // SAFETY: the handler is safe to call at any time, and the C library runs it before this code is unloaded.
    match unsafe { libc::atexit(look_for_mpi) } {
        0 => Ok(()),
        _ => Err(Error::new("cannot register an exit handler")),
    }
}

fn own_socket() -> Option<&'static OwnedFd> {
    SPEAKER.get().filter(|(_, speaker)| *speaker == process::id()).map(|(socket, _)| socket)
}

/// A rank that leaves without `MPI_Finalize` must count as a crash, or the others would wait for it in MPI forever.
/// The question is asked here because libraries may already be torn down when the destructor runs.
extern "C" fn look_for_mpi() {
    LEFT_TO_MPI.store(own_socket().is_some() && mpi::has_started(), Ordering::Relaxed);
}

extern "C" fn finalize() {
    if !LEFT_TO_MPI.load(Ordering::Relaxed)
        && let Some(Ok(socket)) = own_socket().map(OwnedFd::try_clone)
    {
        // This fails if somebody else has said it, which is as good.
        _ = Client(Channel { socket, deadline: Deadline::after(TIMEOUT) }).finalize();
    }
}
