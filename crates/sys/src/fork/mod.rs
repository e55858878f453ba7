//! What `fork` does to the library's state.
//!
//! A forked child starts afresh, since its parent's locks may be held and its threads are gone. It never uses or drops
//! what it has inherited.

mod descriptors;

use std::marker::PhantomData;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Once, Weak};

pub use descriptors::keep_from_children;

use crate::error::Result;
use crate::thread::unpoisoned;

/// How many forks lie between the process that loaded the library and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);

fn register_handler() {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: what owns them hangs off a `PerProcess` value or off a communicator, and a child drops neither.
        unsafe { descriptors::close_in_child() };
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the handler only does what is safe after a fork.
    REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}

/// Tells the process that made something from its forked children.
#[derive(Clone, Copy)]
pub struct Generation(u32);

impl Generation {
    /// That of this process.
    pub fn now() -> Self {
        register_handler();
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this is still the process that called [`Self::now`].
    #[inline(always)]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// A static of which each process, a forked child too, has its own value. That starts as the default.
pub struct PerProcess<T> {
    current: AtomicPtr<(Generation, T)>,
    _shared: PhantomData<T>,
}

impl<T: Default> PerProcess<T> {
    /// One without a value yet.
    #[allow(clippy::new_without_default, reason = "only statics have this type")]
    pub const fn new() -> Self {
        Self { current: AtomicPtr::new(std::ptr::null_mut()), _shared: PhantomData }
    }

    /// This process's value.
    pub fn get(&'static self) -> &'static T {
        loop {
            let known = self.current.load(Ordering::Acquire);
            // SAFETY: the pointer is null, or to a box that is never freed.
            if let Some((generation, value)) = unsafe { known.as_ref() }
                && generation.is_current()
            {
                return value;
            }
            // The loser of a race leaks one empty value.
            let fresh = Box::into_raw(Box::new((Generation::now(), T::default())));
            let _ = self.current.compare_exchange(known, fresh, Ordering::AcqRel, Ordering::Acquire);
        }
    }
}

/// A static for something that a process has at most one of, and only while it is in use.
pub type Singleton<T> = PerProcess<Mutex<Weak<T>>>;

impl<T> Singleton<T> {
    /// The one that is in use, or else a new one.
    pub fn get_or_create(&'static self, create: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let mut slot = unpoisoned(self.get().lock());
        if let Some(in_use) = slot.upgrade() {
            return Ok(in_use);
        }
        let fresh = Arc::new(create()?);
        *slot = Arc::downgrade(&fresh);
        Ok(fresh)
    }
}
