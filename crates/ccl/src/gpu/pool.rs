//! GPU memory that is kept when its buffer is dropped.
//!
//! Freeing waits until the GPU is idle. Where ranks share one, a peer's kernel may be waiting for this very rank.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tutti_cuda::{Device, DeviceMemory, Result};

pub struct Pool {
    device: Device,
    unused: Mutex<Vec<Allocation>>,
}

pub struct Allocation {
    pub memory: DeviceMemory,
    bytes: usize,
}

impl Pool {
    pub fn new(device: Device) -> Self {
        Self { device, unused: Mutex::default() }
    }

    fn unused(&self) -> MutexGuard<'_, Vec<Allocation>> {
        self.unused.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// At least `bytes` bytes, which calls that are still queued may be using.
    pub fn take(&self, bytes: usize) -> Result<Allocation> {
        // Eight sizes for each doubling, so that buffers of many lengths share few allocations.
        let bytes = bytes.next_multiple_of((1 << bytes.max(1).ilog2() >> 3).max(256));
        let mut unused = self.unused();
        match unused.iter().position(|it| it.bytes == bytes) {
            Some(at) => Ok(unused.swap_remove(at)),
            None => DeviceMemory::new(self.device, bytes).map(|memory| Allocation { memory, bytes }),
        }
    }

    pub fn give(&self, allocation: Allocation) {
        self.unused().push(allocation);
    }

    /// Takes out all that is unused, to be freed.
    pub fn empty(&self) -> Vec<Allocation> {
        std::mem::take(&mut self.unused())
    }
}
