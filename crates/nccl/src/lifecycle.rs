//! Pausing, stopping and ending communicators.

use std::ffi::c_int;
use std::sync::atomic::Ordering;

use tutti_core::Communicator;

use crate::handle::{Comm, Handle};
use crate::result::{Code, IN_PROGRESS, Out, Result, SUCCESS, answer, export, invalid, lock, misuse, report};

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(comm: Option<Handle>, error: Out<'_, Code>) -> Code {
    answer(error, "asyncError", || {
        Ok(match Handle::share(comm)? {
            comm if comm.is_busy() => IN_PROGRESS,
            comm if comm.revoked.load(Ordering::Relaxed) => SUCCESS,
            comm => comm.error().as_ref().map_or(SUCCESS, report),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(comm: Option<Handle>) -> Code {
    export(|| Handle::share(comm)?.communicator()?.finish())
}

/// It waits for the calls that are queued on a GPU, and returns their error. As in NCCL, and like `free`, it accepts
/// null: a split can return that.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommDestroy(comm: Option<Handle>) -> Code {
    // SAFETY: the caller is done with the handle.
    unsafe { end(comm, |comm| comm.with_gpu().map_or(Ok(()), Communicator::finish_own_work)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommAbort(comm: Option<Handle>) -> Code {
    let abort = |comm: &Comm| {
        comm.abort();
        Ok(())
    };
    // SAFETY: the caller is done with the handle.
    unsafe { end(comm, abort) }
}

/// The handle is gone afterwards, whatever `stop` returns.
///
/// # Safety
/// No copy of the handle is used afterwards.
unsafe fn end(comm: Option<Handle>, stop: fn(&Comm) -> Result<()>) -> Code {
    export(|| {
        let Some(handle) = comm else { return Ok(()) };
        let comm = Handle::share(comm)?;
        let outcome = stop(&comm);
        lock(&comm.invitation).take().inspect(|unused| unused.discard());
        // SAFETY: passed on to the caller.
        unsafe { handle.release() };
        outcome
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommRevoke(comm: Option<Handle>, flags: c_int) -> Code {
    export(|| {
        let comm = Handle::share(comm)?;
        if flags != 0 {
            return Err(invalid(format_args!("revokeFlags is {flags}, but must be 0")));
        }
        comm.communicator()?;
        comm.revoke();
        Ok(())
    })
}

/// Captured graphs hold the addresses of a communicator's buffers, so none is released. `ncclCommMemStats` says so.
#[unsafe(no_mangle)]
extern "C" fn ncclCommSuspend(comm: Option<Handle>, _flags: c_int) -> Code {
    set_suspended(comm, true, "comm is already suspended")
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommResume(comm: Option<Handle>) -> Code {
    set_suspended(comm, false, "comm is not suspended")
}

fn set_suspended(comm: Option<Handle>, wanted: bool, refusal: &str) -> Code {
    export(|| {
        let before = Handle::share(comm)?.suspended.swap(wanted, Ordering::Relaxed);
        if before == wanted { Err(misuse(refusal)) } else { Ok(()) }
    })
}
