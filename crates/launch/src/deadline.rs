//! Waiting for a limited time.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};

/// How long a reply may trail the deadline. One that is left unread would confuse an MPI on the same socket.
const GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub struct Deadline {
    start: Instant,
    timeout: Duration,
}

impl Deadline {
    pub fn after(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout }
    }

    pub fn left(self) -> Duration {
        self.timeout.saturating_sub(self.start.elapsed())
    }

    pub fn with_grace(self) -> Self {
        Self { timeout: self.timeout.saturating_add(GRACE), ..self }
    }

    /// Runs `work` on a thread that is abandoned if it overruns, since name look-ups and libpmix cannot be cut short.
    pub fn bound<T: Send + 'static>(self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let (sender, receiver) = mpsc::channel();
        spawn(move || _ = sender.send(work()))?;
        receiver.recv_timeout(self.with_grace().with_grace().left()).unwrap_or_else(|error| match error {
            RecvTimeoutError::Timeout => {
                Err(Error::timeout(format!("the launcher gave no answer within {:?}", self.timeout), None))
            }
            RecvTimeoutError::Disconnected => Err(Error::new("the thread that talks to the launcher died")),
        })
    }

    /// Repeats `attempt` until it finds rank 0's ticket. The pauses grow to a length that keeps the launcher's one
    /// server below 2,000 requests a second from all `size` ranks together.
    pub fn await_ticket<T>(self, size: u32, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let longest = Duration::from_micros(500) * size.max(100);
        let mut pause = longest / 32;
        loop {
            if let Some(ticket) = attempt()? {
                return Ok(ticket);
            }
            if self.left().is_zero() {
                return Err(self.without_rank_0());
            }
            thread::sleep(pause.min(self.left()));
            pause = longest.min(pause * 2);
        }
    }

    pub fn without_rank_0(self) -> Error {
        Error::timeout(format!("rank 0 did not come within {:?}", self.timeout), Some(0))
    }
}

pub fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = thread::Builder::new().name("tutti-launch".into()).spawn(work);
    thread.map(drop).map_err(|error| Error::new(format!("cannot start a thread: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_never_returns_is_abandoned() {
        let (_keep, never) = mpsc::channel::<()>();
        let error = Deadline::after(Duration::ZERO).bound(move || Ok(never.recv())).unwrap_err();
        assert!(error.is_timeout() && error.rank().is_none(), "{error}");
    }

    #[test]
    fn the_longest_timeout_does_not_overflow() {
        assert_eq!(Deadline::after(Duration::MAX).bound(|| Ok(7)), Ok(7));
    }
}
