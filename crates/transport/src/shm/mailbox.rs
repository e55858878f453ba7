//! A value of any length that a process shows to others, and replaces now and then.

use std::sync::atomic::{AtomicU32, Ordering, fence};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tutti_sys::clock::Moment;
use tutti_sys::error::Result;

use super::arena::{Allocation, Arena};
use super::memory::LocalMemory;

/// It lies in its writer's arena. Only one thread writes it.
#[repr(C)]
pub struct Mailbox {
    /// Raised before the memory of an earlier value is reused.
    version: AtomicU32,
    offset: AtomicU32,
    written: Moment,
}

impl Mailbox {
    /// Replaces the value. `held` is for the writer to keep until its next call.
    pub fn write(&self, memory: &LocalMemory, held: &mut Option<Allocation>, value: &impl Serialize) -> Result<()> {
        let earlier = held.replace(memory.publish(&self.offset, value)?);
        self.written.mark();
        self.version.fetch_add(1, Ordering::SeqCst);
        earlier.into_iter().for_each(|record| memory.free(record));
        Ok(())
    }

    /// The value, unless there is none or it is being replaced.
    pub fn read<T: DeserializeOwned>(&self, arena: &Arena) -> Option<T> {
        let version = self.version.load(Ordering::Acquire);
        let value = arena.published(self.offset.load(Ordering::Acquire));
        fence(Ordering::Acquire);
        value.filter(|_| self.version.load(Ordering::Relaxed) == version)
    }

    /// How long ago the value was written.
    pub fn age(&self) -> Option<Duration> {
        self.written.age()
    }
}
