//! What Tutti keeps for each of the MPI's communicators. An attribute tells it when the handle is freed.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock};

use rustc_hash::FxHashMap;
use tutti_core::Communicator;
use tutti_sys::thread::unpoisoned;

use super::report::{self, Reason};
use super::start::{SETTINGS, start};
use super::taken::{Stop, Taken};
use crate::native::abi::Word;
use crate::native::{Code, Mpi, Place, call};

struct Entry {
    place: Place,
    /// The collectives that it has left to the MPI.
    warmup_calls: AtomicU32,
    /// Set once it is settled whether Tutti takes its collectives.
    taken: OnceLock<Result<Taken, Reason>>,
}

/// How many entries have been removed. Handles are used again, so a removal outdates every thread's `LATEST`.
static REMOVALS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The handle of this thread's latest collective, the value of `REMOVALS` then, and the handle's entry.
    static LATEST: Cell<(Word, u64, *const Entry)> = const { Cell::new((0, u64::MAX, std::ptr::null())) };
}

/// No function of the MPI is called under this lock, since the MPI calls [`forget`] under its own.
fn entries() -> MutexGuard<'static, FxHashMap<Word, Arc<Entry>>> {
    static ENTRIES: LazyLock<Mutex<FxHashMap<Word, Arc<Entry>>>> = LazyLock::new(Mutex::default);
    unpoisoned(ENTRIES.lock())
}

unsafe extern "C" fn do_not_copy(_: Word, _: c_int, _: Word, _: Word, _: *mut Word, is_copied: *mut c_int) -> c_int {
    // SAFETY: the MPI gives room for the answer.
    unsafe { *is_copied = 0 };
    0
}

extern "C" fn forget(_: Word, _: c_int, comm: Word, _: Word) -> c_int {
    REMOVALS.fetch_add(1, Ordering::Release);
    let entry = entries().remove(&comm);
    drop(entry);
    0
}

fn enter(mpi: &Mpi, comm: Word) -> Result<Arc<Entry>, Code> {
    static KEY: OnceLock<Result<c_int, Code>> = OnceLock::new();
    if let Some(entry) = entries().get(&comm) {
        return Ok(entry.clone());
    }
    let place = mpi.place(comm)?;
    let key = (*KEY.get_or_init(|| {
        let mut key = 0;
        // SAFETY: the callbacks have the standard's signatures.
        unsafe { call!(mpi, Comm_create_keyval(do_not_copy, forget, &mut key, 0)) }.map(|()| key)
    }))?;
    // SAFETY: the attribute's value is only a number.
    unsafe { call!(mpi, Comm_set_attr(comm, key, comm)) }?;
    let entry = Arc::new(Entry { place, warmup_calls: 0.into(), taken: OnceLock::new() });
    entries().insert(comm, entry.clone());
    Ok(entry)
}

/// Tutti's communicator for a collective on `comm`. The call may be the one that sets it up.
///
/// # Safety
/// The program must not free `comm` while the result is in use.
#[inline(always)]
pub unsafe fn find<'a>(mpi: &'static Mpi, comm: Word) -> Result<&'a Taken, Stop> {
    let removals = REMOVALS.load(Ordering::Acquire);
    let entry = match LATEST.get() {
        (latest, known_removals, entry) if latest == comm && known_removals == removals => entry,
        _ if comm == mpi.comm_null || comm == 0 => return Err(Reason::BadArgument.into()),
        _ => {
            let entry = Arc::as_ptr(&enter(mpi, comm)?);
            LATEST.set((comm, removals, entry));
            entry
        }
    };
    // SAFETY: the table keeps the entry until the handle is freed.
    let entry = unsafe { &*entry };
    let taken = match entry.taken.get() {
        Some(taken) => taken,
        None => settle(mpi, comm, entry)?,
    };
    taken.as_ref().map_err(|&reason| reason.into())
}

#[cold]
fn settle<'a>(mpi: &'static Mpi, comm: Word, entry: &'a Entry) -> Result<&'a Result<Taken, Reason>, Stop> {
    let world = entries().get(&mpi.world).cloned();
    let world: Option<Result<Communicator, Reason>> = world
        .as_ref()
        .and_then(|world| world.taken.get())
        .map(|it| it.as_ref().map(|it| it.comm.clone()).map_err(|&it| it));
    let warmup = SETTINGS.as_ref().ok().filter(|_| !matches!(world, Some(Err(Reason::NotStarted))));
    // Where the world has failed, its ranks may differ in their settings.
    let warmup = warmup.map_or_else(|| tutti_core::Settings::default().mpi_warmup, |settings| settings.mpi_warmup);
    let taken = match entry.place {
        Place { remote_size: Some(_), .. } => Err(Reason::Intercommunicator),
        Place { size: 1, .. } => Err(Reason::OneRank),
        _ if comm != mpi.world && entry.warmup_calls.fetch_add(1, Ordering::Relaxed) < warmup => {
            return Err(Reason::Warmup.into());
        }
        place => start(mpi, comm, place, world.and_then(Result::ok).as_ref())?
            .map(|communicator| Taken::new(mpi, comm, communicator))
            .ok_or(Reason::NotStarted),
    };
    Ok(entry.taken.get_or_init(|| taken))
}

/// Sets `MPI_COMM_WORLD` up while all ranks are in `MPI_Init`, so that one that is late later can be named.
pub fn after_init(mpi: &'static Mpi) {
    if let (Ok(Place { rank: 0, .. }), Ok(settings)) = (mpi.place(mpi.world), &*SETTINGS) {
        report::begin(settings);
    }
    // SAFETY: the result is not used. After an error of the MPI's, the first collective tries again.
    _ = unsafe { find(mpi, mpi.world) };
}

/// Leaves the communicators that the program has not freed.
pub fn after_finalize() {
    REMOVALS.fetch_add(1, Ordering::Release);
    let left = std::mem::take(&mut *entries());
    drop(left);
    if let Ok(settings) = &*SETTINGS {
        report::write(settings);
    }
}
