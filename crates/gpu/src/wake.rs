//! How the proxy thread learns that a launch is outstanding, so that it polls for as long as one is.

use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use tutti_cuda::Capture;

#[derive(Default)]
pub struct Waker {
    pub proxy: OnceLock<Thread>,
    /// The total of the launches in all graph replays that have started.
    pub replays: AtomicU64,
}

impl Waker {
    pub fn wake(&self) {
        self.proxy.get().into_iter().for_each(Thread::unpark);
    }
}

/// Wakes the proxy whenever one CUDA graph is replayed, since a replay makes no call into Tutti.
pub struct GraphWaker {
    waker: Arc<Waker>,
    /// How many of the communicator's launches the graph holds.
    pub launches: AtomicU64,
}

impl GraphWaker {
    /// Adds one to the graph. It is never freed, since nothing says when the last copy of the graph has gone.
    ///
    /// # Safety
    /// The capture has not ended.
    pub unsafe fn add(capture: &Capture, waker: &Arc<Waker>) -> tutti_cuda::Result<&'static Self> {
        extern "C" fn started(this: *mut c_void) {
            // SAFETY: the argument is the leaked value.
            let this = unsafe { &*this.cast::<GraphWaker>() };
            this.waker.replays.fetch_add(this.launches.load(Acquire), Release);
            this.waker.wake();
        }
        let this: &Self = Box::leak(Box::new(Self { waker: waker.clone(), launches: 0.into() }));
        // SAFETY: the function does not use CUDA, and its argument lives for ever.
        unsafe { capture.call_at_launch(started, std::ptr::from_ref(this).cast_mut().cast()) }?;
        Ok(this)
    }
}
