//! A demultiplexer behind its lock, and the thread that keeps it moving when no call does.
//!
//! Most providers do nothing unless they are polled: they accept no connection, finish no send and acknowledge nothing.
//! The thread stands aside while the program polls, and otherwise does what the kernel does for a socket.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tutti_sys::error::Result;
use tutti_sys::poll::Event;
use tutti_sys::thread::{spawn, unpoisoned};

use super::demultiplexer::Demultiplexer;

/// How often the thread looks whether the program still polls.
const ASIDE: Duration = Duration::from_millis(4);
/// The shortest and the longest sleep when no descriptor will tell of what is awaited, and the longest if one will.
const NAPS: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(10)];
const REST: Duration = Duration::from_millis(100);

struct Shared {
    demultiplexer: Mutex<Demultiplexer>,
    /// A thread of the program has taken the lock since the worker's thread last checked.
    is_attended: AtomicBool,
    is_closing: AtomicBool,
    event: Event,
}

pub struct Worker {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Worker {
    pub(super) fn start(demultiplexer: Demultiplexer) -> Result<Self> {
        let event = Event::new()?;
        let (is_attended, is_closing) = Default::default();
        let shared = Arc::new(Shared { demultiplexer: Mutex::new(demultiplexer), is_attended, is_closing, event });
        let served = shared.clone();
        Ok(Self { thread: Mutex::new(Some(spawn("tutti-fabric", move || served.serve())?)), shared })
    }

    /// The demultiplexer, for a thread of the program.
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Demultiplexer> {
        self.shared.is_attended.store(true, Ordering::Relaxed);
        let mut demultiplexer = unpoisoned(self.shared.demultiplexer.lock());
        if std::mem::take(&mut demultiplexer.is_resting) {
            self.shared.notify();
        }
        demultiplexer
    }

    /// Asks for this process's sleeping threads to be woken at the next event. Call it before the last poll that
    /// precedes a sleep.
    pub fn expect_sleeper(&self) {
        self.lock().has_sleeper = true;
    }

    /// Makes the worker's thread take over polling at once.
    pub fn hand_over(&self) {
        self.shared.is_attended.store(false, Ordering::Relaxed);
        self.shared.notify();
    }

    /// Polls until `done`, or until `deadline`. Returns whether `done` became true.
    pub(super) fn drive(&self, deadline: Instant, done: impl Fn(&Demultiplexer) -> bool) -> bool {
        let began = Instant::now();
        loop {
            let Some(mut demultiplexer) = self.shared.lock_by(deadline) else { return false };
            self.shared.is_attended.store(true, Ordering::Relaxed);
            let has_moved = demultiplexer.poll();
            let is_done = done(&demultiplexer);
            drop(demultiplexer);
            if is_done || Instant::now() >= deadline {
                return is_done;
            }
            if !has_moved {
                std::thread::sleep(nap(began));
            }
        }
    }

    /// Ends the thread, once the last packets of closed connections have been answered or have timed out.
    pub fn close(&self) {
        // Held throughout, so that a second caller waits too.
        let mut running = unpoisoned(self.thread.lock());
        let Some(thread) = running.take() else { return };
        self.shared.is_closing.store(true, Ordering::Relaxed);
        self.shared.notify();
        let _ = thread.join();
        self.shared.lock_by(Instant::now() + ASIDE).iter_mut().for_each(|demultiplexer| demultiplexer.unlink());
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.close();
    }
}

/// How long to sleep. It grows with the time since the last progress.
fn nap(since: Instant) -> Duration {
    (since.elapsed() / 4).clamp(NAPS[0], NAPS[1])
}

impl Shared {
    /// Takes the lock, or gives up at `deadline`. A signal handler may have called `exit` while its thread held the
    /// lock.
    fn lock_by(&self, deadline: Instant) -> Option<MutexGuard<'_, Demultiplexer>> {
        loop {
            match self.demultiplexer.try_lock() {
                Ok(demultiplexer) => return Some(demultiplexer),
                Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) if Instant::now() >= deadline => return None,
                Err(TryLockError::WouldBlock) => std::thread::yield_now(),
            }
        }
    }

    fn notify(&self) {
        self.event.set();
    }

    fn serve(&self) {
        let mut moved = Instant::now();
        loop {
            let is_closing = self.is_closing.load(Ordering::Relaxed);
            if self.is_attended.swap(false, Ordering::Relaxed) && !is_closing {
                self.sleep(Vec::new(), ASIDE);
                moved = Instant::now();
                continue;
            }
            let Some(mut demultiplexer) = self.lock_by(Instant::now() + if is_closing { REST } else { Duration::ZERO })
            else {
                if is_closing {
                    return;
                }
                self.sleep(Vec::new(), NAPS[0]);
                continue;
            };
            let has_moved = demultiplexer.poll();
            let now = Instant::now();
            if is_closing && demultiplexer.unanswered.values().all(|&expiry| expiry < now) {
                return;
            }
            if has_moved {
                moved = now;
                continue;
            }
            let descriptors: Option<Vec<_>> =
                demultiplexer.ports().map(|endpoint| endpoint.may_sleep().then(|| endpoint.descriptor())?).collect();
            let limit =
                if descriptors.is_none() || demultiplexer.is_retrying() || is_closing { nap(moved) } else { REST };
            demultiplexer.is_resting = limit > ASIDE;
            drop(demultiplexer);
            self.sleep(descriptors.unwrap_or_default(), limit);
        }
    }

    /// Until one of `descriptors` is readable or the thread is woken. They may close meanwhile, which does no harm.
    fn sleep(&self, descriptors: Vec<RawFd>, limit: Duration) {
        let all = [self.event.as_fd().as_raw_fd()].into_iter().chain(descriptors);
        let mut watched = Vec::from_iter(all.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 }));
        let limit = libc::timespec { tv_sec: 0, tv_nsec: limit.subsec_nanos().into() };
        // SAFETY: the list has that length.
        unsafe { libc::ppoll(watched.as_mut_ptr(), watched.len() as _, &limit, std::ptr::null()) };
        if watched[0].revents != 0 {
            self.event.clear();
        }
    }
}
