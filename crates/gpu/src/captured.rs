//! What one CUDA graph needs of a communicator. The graph owns it, so it is freed with the graph's last copy.

use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use tutti_cuda::Capture;

use crate::storage::Reservation;
use crate::unpoisoned;
use crate::wake::Waker;

/// Dropping it makes no call into CUDA, which forbids that in a graph's destructor.
pub struct Captured {
    waker: Arc<Waker>,
    /// How many of the communicator's launches the graph holds.
    launches: AtomicU64,
    /// The words that those launches read.
    reservations: Mutex<Vec<Reservation>>,
}

impl Captured {
    /// Attaches a new one to the graph that is being captured.
    ///
    /// # Safety
    /// The capture has not ended.
    pub unsafe fn attach(capture: &Capture, waker: &Arc<Waker>) -> tutti_cuda::Result<Arc<Self>> {
        let this = Arc::new(Self { waker: waker.clone(), launches: 0.into(), reservations: Mutex::default() });
        // SAFETY: passed on from the caller.
        unsafe { capture.keep(this.clone()) }?;
        Ok(this)
    }

    /// Makes each replay wake the proxy, since a replay makes no call into Tutti.
    ///
    /// # Safety
    /// It is attached to this capture, which has not ended.
    pub unsafe fn wake_at_replay(&self, capture: &Capture) -> tutti_cuda::Result<()> {
        extern "C" fn started(this: *mut c_void) {
            // SAFETY: the graph that is running keeps the value alive.
            let this = unsafe { &*this.cast::<Captured>() };
            this.waker.replays.fetch_add(this.launches.load(Acquire), Release);
            this.waker.wake();
        }
        // SAFETY: the function does not use CUDA, and its argument lives as long as the graph.
        unsafe { capture.call_at_launch(started, std::ptr::from_ref(self).cast_mut().cast()) }
    }

    /// Counts a launch, which reads the words of `reservations`.
    pub fn add_launch(&self, reservations: &mut Vec<Reservation>) {
        self.launches.fetch_add(1, Release);
        unpoisoned(self.reservations.lock()).append(reservations);
    }
}
