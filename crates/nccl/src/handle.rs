//! What an `ncclComm_t` points to, and how long that lives.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use tutti_core::{Call, Communicator, Error, UniqueId};

use crate::config::Options;
use crate::registered::{Scalars, Windows};
use crate::result::{Result, invalid, misuse, required};

/// A communicator as C sees it. It exists before bootstrap has finished, because a call inside a group returns the
/// handle at once.
#[derive(Default)]
pub struct Comm {
    joined: OnceLock<Result<Communicator>>,
    /// A collective is running that uses this value without holding an `Arc` to it.
    borrowed: AtomicBool,
    /// How many background set-ups make this communicator, or make another from it.
    setups: AtomicUsize,
    pub options: Options,
    /// The GPU that was current, or was named, when it was made.
    device: Option<usize>,
    /// The program has stopped this communicator, to make another from it.
    pub revoked: AtomicBool,
    pub suspended: AtomicBool,
    /// From `ncclCommGetUniqueId`, until a grow has used it.
    pub invitation: Mutex<Option<UniqueId>>,
    pub scalars: Scalars,
    pub windows: Windows,
}

/// Keeps a communicator in progress until it is dropped.
pub struct Busy(Arc<Comm>);

impl Drop for Busy {
    fn drop(&mut self) {
        // Publishes the outcome to `is_busy`.
        self.0.setups.fetch_sub(1, Ordering::Release);
    }
}

impl Comm {
    pub fn new(device: Option<usize>, options: Options) -> Arc<Self> {
        Arc::new(Self { device, options, ..Self::default() })
    }

    /// The communicator, if bootstrap has finished and it has a GPU.
    pub fn with_gpu(&self) -> Option<&Communicator> {
        self.joined.get()?.as_ref().ok().filter(|communicator| communicator.has_gpu())
    }

    /// Its GPU, or `None` if none has been chosen yet.
    pub fn chosen_device(&self) -> Option<usize> {
        self.with_gpu().and_then(Communicator::device).map(|device| device.ordinal()).or(self.device)
    }

    pub fn device(&self) -> usize {
        self.chosen_device().unwrap_or(0)
    }

    pub fn busy(self: &Arc<Self>) -> Busy {
        self.setups.fetch_add(1, Ordering::Relaxed);
        Busy(Arc::clone(self))
    }

    pub fn is_busy(&self) -> bool {
        self.setups.load(Ordering::Acquire) > 0
    }

    /// Fails all work, here and on the ranks that need this one.
    pub fn abort(&self) {
        if let Some(Ok(communicator)) = self.joined.get() {
            communicator.abort();
        }
    }

    /// Aborts the communicator because the program has revoked it. That abort is not reported as an error.
    pub fn revoke(&self) {
        self.revoked.store(true, Ordering::Relaxed);
        self.abort();
    }

    /// Records how joining went, and passes a failure on.
    pub fn settle(&self, outcome: Result<Communicator>) -> Result<()> {
        self.joined.get_or_init(|| outcome).as_ref().map(drop).map_err(Error::clone)
    }

    #[inline]
    pub fn communicator(&self) -> Result<&Communicator> {
        match self.joined.get() {
            Some(Ok(communicator)) => Ok(communicator),
            _ => Err(self.not_joined()),
        }
    }

    #[cold]
    fn not_joined(&self) -> Error {
        match self.error() {
            Some(error) => error,
            None if self.is_busy() => still_in_progress(),
            None => misuse("comm cannot be used before the group that creates it has ended"),
        }
    }

    pub fn error(&self) -> Option<Error> {
        match self.joined.get()? {
            Ok(communicator) => communicator.error(),
            Err(error) => Some(error.clone()),
        }
    }
}

pub fn still_in_progress() -> Error {
    invalid(format_args!("comm cannot be used while ncclCommGetAsyncError gives ncclInProgress"))
}

/// A non-null `ncclComm_t`, which stands for one count of an `Arc<Comm>`. Having one means that it is still live:
/// they are made only by [`Handle::new`], or arrive from C under the contract at the top of this crate.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Handle(NonNull<Comm>);

impl Handle {
    pub fn new(comm: Arc<Comm>) -> Option<Self> {
        NonNull::new(Arc::into_raw(comm).cast_mut()).map(Self)
    }

    /// The communicator, kept alive even if another thread aborts it.
    pub fn share(handle: Option<Self>) -> Result<Arc<Comm>> {
        let pointer = required(handle, "comm")?.0.as_ptr();
        // SAFETY: the pointer is from `Arc::into_raw`, and the handle's own count keeps it alive.
        unsafe {
            Arc::increment_strong_count(pointer);
            Ok(Arc::from_raw(pointer))
        }
    }

    /// Runs a blocking collective. Two plain stores guard it against [`Self::release`], where counting would put two
    /// locked instructions on the hottest path.
    ///
    /// # Safety
    /// The call's buffers are valid, and no other thread is in this function with the same handle.
    #[inline(always)]
    pub unsafe fn run(self, call: &Call) -> Result<()> {
        struct Borrow(NonNull<Comm>);
        impl Drop for Borrow {
            fn drop(&mut self) {
                // SAFETY: `release` frees nothing before it sees this store, which pairs with its acquiring load.
                unsafe { self.0.as_ref() }.borrowed.store(false, Ordering::Release);
            }
        }
        // SAFETY: the handle is live on entry, and `borrowed` keeps it so from then on.
        let comm = unsafe { self.0.as_ref() };
        // `Communicator::abort` synchronises with the call that it interrupts, which publishes this store.
        comm.borrowed.store(true, Ordering::Relaxed);
        let _borrow = Borrow(self.0);
        // SAFETY: the caller vouches for the buffers.
        unsafe { comm.communicator()?.run(call) }
    }

    /// Gives up the handle's count, once a collective that another thread is running has returned.
    ///
    /// # Safety
    /// No copy of the handle is used afterwards.
    pub unsafe fn release(self) {
        // SAFETY: the pointer is from `Arc::into_raw`, and the caller gives up its count.
        let comm = unsafe { Arc::from_raw(self.0.as_ptr()) };
        while comm.borrowed.load(Ordering::Acquire) {
            std::thread::yield_now();
        }
    }
}
