//! Waiting for descriptors: once with [`ready`], or again and again with a [`Poller`].

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
pub use rustix::event::epoll::EventFlags as Interest;
use rustix::event::epoll::{self, EventData};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::error::{Context, Result};

/// The most descriptors that one wait reports. The rest stay ready for the next.
const MOST_READY: usize = 512;

/// A set of descriptors, each under a key. Its own descriptor is readable while any of them is ready.
pub struct Poller(OwnedFd);

impl Poller {
    /// An empty set.
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    /// Reports `key` whenever `source` is ready for `interest`.
    pub fn add(&self, source: impl AsFd, key: u64, interest: Interest) -> io::Result<()> {
        Ok(epoll::add(&self.0, source, EventData::new_u64(key), interest)?)
    }

    /// Reports `key` once, when `source` is ready for `interest` or hangs up. It may be called again for that source.
    pub fn add_once(&self, source: impl AsFd, key: u64, interest: Interest) -> io::Result<()> {
        let interest = interest | Interest::ONESHOT;
        match epoll::modify(&self.0, &source, EventData::new_u64(key), interest) {
            Ok(()) => Ok(()),
            Err(_) => self.add(source, key, interest),
        }
    }

    /// Forgets `source`. Closing it is not enough if another process has a copy.
    pub fn remove(&self, source: impl AsFd) {
        // It fails only for a source that is not in the set.
        let _ = epoll::delete(&self.0, source);
    }

    /// The keys of the sources that are ready, once there are any or `limit` has passed. It may return early with none.
    pub fn wait(&self, limit: Option<Duration>) -> impl Iterator<Item = u64> + use<> {
        let mut ready = Vec::with_capacity(MOST_READY);
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        // Interruption is the only failure possible.
        let _ = epoll::wait(&self.0, spare_capacity(&mut ready), limit.as_ref());
        ready.into_iter().map(|event| event.data.u64())
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A descriptor that one thread makes readable, to wake another from a wait for descriptors.
pub struct Event(OwnedFd);

impl Event {
    /// One that is not set.
    pub fn new() -> Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map(Self).to("create an event")
    }

    /// Makes it readable.
    pub fn set(&self) {
        // It fails only if it is set already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Makes it unreadable again.
    pub fn clear(&self) {
        // It fails only if it is not set.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Event {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The positions of the descriptors that have `event` or have closed; none if the deadline came first.
pub fn ready(
    watched: impl IntoIterator<Item = impl AsFd>,
    event: PollFlags,
    deadline: Instant,
) -> io::Result<Vec<usize>> {
    let watched: Vec<_> = watched.into_iter().collect();
    let mut watched: Vec<_> = watched.iter().map(|it| PollFd::new(it, event)).collect();
    sleep(&mut watched, Some(deadline))?;
    Ok((0..watched.len()).filter(|&at| !watched[at].revents().is_empty()).collect())
}

/// Sleeps until one of the descriptors has an event that it is watched for, or until the deadline.
pub fn sleep(watched: &mut [PollFd<'_>], deadline: Option<Instant>) -> io::Result<()> {
    let left = || Timespec::try_from(deadline?.saturating_duration_since(Instant::now())).ok();
    Ok(rustix::io::retry_on_intr(|| poll(watched, left().as_ref())).map(drop)?)
}

/// [`ready`] for reading.
pub fn readable(watched: impl IntoIterator<Item = impl AsFd>, deadline: Instant) -> io::Result<Vec<usize>> {
    ready(watched, PollFlags::IN, deadline)
}
