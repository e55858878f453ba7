//! Lets a process tell the others of its host that it still uses something of theirs, such as GPU memory.
//!
//! A lease is a lock on one byte of the process's heap file. The kernel drops it when the process ends, however that
//! happens, and it can outlast the communicator.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tutti_sys::error::{Context, Result};
use tutti_sys::random;

use super::heap::Heap;
use super::process::Process;

/// Runs a command of `fcntl` on the byte at `number`, and returns the kind of lock that it leaves in the request.
fn lock(file: &OwnedFd, command: i32, kind: i32, number: u64) -> io::Result<i32> {
    // SAFETY: all zeros is a valid request, which outlives the call.
    unsafe {
        let mut request = libc::flock { l_type: kind as i16, l_start: number as i64, l_len: 1, ..std::mem::zeroed() };
        match libc::fcntl(file.as_raw_fd(), command, &mut request) {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(request.l_type.into()),
        }
    }
}

/// A lock that peers can test with a [`LeaseWatch`]. It is held until it is dropped or the process ends.
pub struct Lease {
    heap: Arc<Heap>,
    number: u64,
    is_kept: AtomicBool,
}

impl Lease {
    /// Takes a new one.
    pub fn new() -> Result<Self> {
        let heap = Heap::get()?;
        let number = u64::from_ne_bytes(random()?) >> 2;
        lock(&heap.file, libc::F_SETLK, libc::F_WRLCK, number).to("lock shared memory")?;
        Ok(Self { heap, number, is_kept: false.into() })
    }

    /// Keeps the lease until the process ends, even if this value is dropped.
    pub fn keep(&self) {
        self.is_kept.store(true, Ordering::Relaxed);
        // Closing the file would release it.
        std::mem::forget(self.heap.clone());
    }

    /// What another rank needs in order to watch it.
    pub fn number(&self) -> u64 {
        self.number
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !*self.is_kept.get_mut() {
            _ = lock(&self.heap.file, libc::F_SETLK, libc::F_UNLCK, self.number);
        }
    }
}

/// Another process's [`Lease`].
pub struct LeaseWatch {
    pub process: Arc<Process>,
    pub number: u64,
}

impl LeaseWatch {
    /// Whether it is still held. If that cannot be told, it counts as held.
    pub fn is_held(&self) -> bool {
        let is_free =
            |file| lock(file, libc::F_GETLK, libc::F_WRLCK, self.number).is_ok_and(|kind| kind == libc::F_UNLCK);
        !self.process.heap_file().is_none_or(is_free)
    }
}
