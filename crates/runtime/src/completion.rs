//! The state that a piece of work shares between the engine and the program's request.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tutti_sys::error::{Error, Result};

use crate::call::Status;
use crate::meter::Measurement;

/// Copies between the caller's data and the contiguous buffers that the work was given.
///
/// The engine calls these on whichever thread drives it, so they do not depend on who waits.
pub trait Staging: Send + Sync {
    /// Fills the inputs. For a collective, all earlier ones are complete by then.
    fn copy_in(&self);

    /// Delivers the outputs, before the work counts as complete.
    fn copy_out(&self, status: Status);
}

/// What a piece of work may have besides its arguments.
#[derive(Default)]
pub struct Options {
    /// Replaces the communicator's timeout.
    pub timeout: Option<Duration>,
    /// For data that is not contiguous.
    pub staging: Option<Box<dyn Staging>>,
}

pub type Completion = Arc<Progress>;

#[derive(Default)]
pub struct Progress {
    outcome: OnceLock<Result<Status>>,
    options: Options,
    measurement: Option<Measurement>,
    /// How many threads wait for it.
    waiters: AtomicU32,
    /// The longest limit that one of them has, in nanoseconds. The work does not time out sooner.
    longest_wait: AtomicU64,
    /// The data of a send that is already complete for its caller.
    copy: Option<Box<[u8]>>,
}

impl Progress {
    /// If it `is_awaited`, it counts as waited for from start to end.
    pub fn new(options: Options, is_awaited: bool, measurement: Option<Measurement>) -> Completion {
        Arc::new(Self { options, measurement, waiters: u32::from(is_awaited).into(), ..Self::default() })
    }

    /// For a send that the library finishes from its own `copy`.
    pub fn of_copy(copy: Box<[u8]>) -> Completion {
        Arc::new(Self { copy: Some(copy), ..Self::default() })
    }

    pub fn copy(&self) -> Option<&[u8]> {
        self.copy.as_deref()
    }

    pub fn outcome(&self) -> Option<&Result<Status>> {
        self.outcome.get()
    }

    pub fn begin(&self) {
        self.measurement.iter().for_each(Measurement::begin);
        if let Some(staging) = &self.options.staging {
            staging.copy_in();
        }
    }

    pub fn succeed(&self, status: Status) {
        if let Some(staging) = &self.options.staging {
            staging.copy_out(status);
        }
        self.outcome.get_or_init(|| {
            self.measurement.iter().for_each(|measurement| measurement.end(status));
            Ok(status)
        });
    }

    /// Ends this work alone. The engine must have let go of its buffers.
    pub fn fail(&self, error: &Error) {
        self.outcome.get_or_init(|| Err(error.clone()));
    }

    pub fn is_awaited(&self) -> bool {
        self.waiters.load(Ordering::Relaxed) > 0
    }

    /// How long it may go without progress, in a communicator whose timeout is `general`.
    pub fn timeout(&self, general: Duration) -> Duration {
        let longest_wait = Duration::from_nanos(self.longest_wait.load(Ordering::Relaxed));
        self.options.timeout.unwrap_or(general).max(longest_wait)
    }
}

/// A wait for a piece of work. The timeout of a send or a receive runs only while there is one.
pub struct Waiter(Completion);

impl Waiter {
    pub(crate) fn new(work: &Completion, limit: Option<Duration>) -> Self {
        /// So that the wait's own limit comes first.
        const MARGIN: Duration = Duration::from_secs(1);
        work.waiters.fetch_add(1, Ordering::Relaxed);
        if let Some(limit) = limit {
            let nanoseconds = limit.saturating_add(MARGIN).as_nanos().try_into().unwrap_or(u64::MAX);
            work.longest_wait.fetch_max(nanoseconds, Ordering::Relaxed);
        }
        Self(work.clone())
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if self.0.waiters.fetch_sub(1, Ordering::Relaxed) == 1 {
            self.0.longest_wait.store(0, Ordering::Relaxed);
        }
    }
}
