//! What all of a process's communicators share, and what `fork` does to it.

mod control;
pub(crate) mod exit;
mod fork;
mod hub;
mod peer;
pub(crate) mod progress;
pub(crate) mod socket;

use std::collections::HashMap;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::{Arc, LockResult, Mutex, MutexGuard, Once, PoisonError, Weak};
use std::thread::JoinHandle;

pub(crate) use control::Password;
pub(crate) use fork::keep_from_children;
pub(crate) use hub::Hub;
pub(crate) use peer::Process;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::bootstrap::{Host, Launched};
use crate::driver::Core;
use crate::error::{Context, Result};
use crate::net::handshake::Key;
use crate::shm::heap::Heap;

/// The singletons. The hub and the heap live only while something uses them.
#[derive(Default)]
struct Globals {
    hub: Mutex<Weak<Hub>>,
    heap: Mutex<Weak<Heap>>,
    /// The meeting roots of the ids that this process has made, by token.
    roots: Mutex<HashMap<Key, Host>>,
    launched: Mutex<Option<Launched>>,
    /// The communicators that the program holds, by address.
    cores: Mutex<HashMap<usize, Weak<Core>>>,
}

/// A forked child starts afresh, since its parent's locks may be held and its threads are gone.
static GLOBALS: AtomicPtr<Globals> = AtomicPtr::new(std::ptr::null_mut());
static FORKS: AtomicU32 = AtomicU32::new(0);

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    GLOBALS.store(std::ptr::null_mut(), Ordering::Relaxed);
    // SAFETY: what owns them hangs off the old globals or off a communicator, and a child drops neither.
    unsafe { fork::close_in_child() };
}

fn globals() -> &'static Globals {
    static REGISTERED: Once = Once::new();
    // SAFETY: the handler only does what is safe after a fork.
    REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    if GLOBALS.load(Ordering::Acquire).is_null() {
        // The loser of a race leaks a few empty locks.
        let fresh = Box::into_raw(Box::default());
        let _ = GLOBALS.compare_exchange(std::ptr::null_mut(), fresh, Ordering::AcqRel, Ordering::Acquire);
    }
    // SAFETY: not null by now, and never freed.
    unsafe { &*GLOBALS.load(Ordering::Acquire) }
}

fn singleton<T>(slot: &Mutex<Weak<T>>, create: fn() -> Result<T>) -> Result<Arc<T>> {
    let mut slot = unpoisoned(slot.lock());
    slot.upgrade().map_or_else(|| create().map(Arc::new).inspect(|fresh| *slot = Arc::downgrade(fresh)), Ok)
}

pub(crate) fn hub() -> Result<Arc<Hub>> {
    singleton(&globals().hub, Hub::new)
}

pub(crate) fn heap() -> Result<Arc<Heap>> {
    singleton(&globals().heap, Heap::new)
}

pub(crate) fn roots() -> MutexGuard<'static, HashMap<Key, Host>> {
    unpoisoned(globals().roots.lock())
}

pub(crate) fn launched() -> MutexGuard<'static, Option<Launched>> {
    unpoisoned(globals().launched.lock())
}

/// Tells the process that made something from its forked children.
#[derive(Clone, Copy)]
pub(crate) struct Generation(u32);

impl Generation {
    pub fn now() -> Self {
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline(always)]
    pub fn is_current(self) -> bool {
        self.0 == Self::now().0
    }
}

/// A lock's guard, whether or not another thread panicked while it held the lock: the panic is that thread's to report.
#[inline(always)]
pub(crate) fn unpoisoned<T>(result: LockResult<T>) -> T {
    result.unwrap_or_else(PoisonError::into_inner)
}

/// Starts a thread that takes none of the program's signals.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    // SAFETY: all zeros is a valid signal set, and the calls only change this thread's mask, which the new one
    // inherits.
    let thread = unsafe {
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = std::thread::Builder::new().name(name.into()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        thread
    };
    thread.to("start a thread")
}

/// Raises the soft limit on descriptors to the hard one, as NCCL does. The usual soft one is too low for 1,000 ranks.
pub(crate) fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(fork::MOST_DESCRIPTORS as u64);
    if limit.current.is_some_and(|current| current < wanted) {
        // If that is refused, running out is reported with the limit.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit });
    }
}

/// Bytes from the kernel's generator.
pub fn random<const BYTES: usize>() -> Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(|error| std::io::Error::other(error.to_string())).to("get random bytes")?;
    Ok(bytes)
}
