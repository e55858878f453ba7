//! A process that hosts ranks of ours, and the ways to read its memory.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use rustix::mm::ProtFlags;
use tutti_sys::error::Result;
use tutti_sys::mapping::Mapping;
use tutti_sys::poll::Poller;
use tutti_sys::thread::unpoisoned;

use super::arena::Arena;

/// A process on this host, which may be this one.
pub struct Process {
    pub arena: Arena,
    /// Absent for this process itself.
    pub(crate) remote: Option<Remote>,
}

pub(crate) struct Remote {
    pub pid: libc::pid_t,
    /// Where the process has the owner word of its own arena.
    pub probe: usize,
    /// Hangs up when the process ends, or has destroyed its last communicator.
    pub lifeline: OwnedFd,
    /// The poller that watches it.
    pub poller: Weak<Poller>,
    pub gone: AtomicBool,
    pub heap_file: OwnedFd,
    pub heap: Mutex<Option<Arc<Mapping>>>,
}

impl Drop for Remote {
    fn drop(&mut self) {
        // Closing would leave it in the poller, since the pipe stays open in other processes.
        if let Some(poller) = self.poller.upgrade() {
            poller.remove(&self.lifeline);
        }
    }
}

impl Process {
    pub fn is_local(&self) -> bool {
        self.remote.is_none()
    }

    /// Its id, which is zero if it is outside this process's PID namespace.
    pub fn pid(&self) -> u32 {
        self.remote.as_ref().map_or(std::process::id(), |remote| remote.pid as u32)
    }

    pub fn is_gone(&self) -> bool {
        self.remote.as_ref().is_some_and(|remote| remote.gone.load(Ordering::Acquire))
    }

    fn remote(&self) -> &Remote {
        self.remote.as_ref().expect("ranks of one process read each other through plain pointers")
    }

    /// A mapping of at least the first `bytes` of the process's shared buffers.
    pub fn heap(&self, bytes: usize) -> Result<Arc<Mapping>> {
        let remote = self.remote();
        let mut heap = unpoisoned(remote.heap.lock());
        if let Some(mapping) = heap.as_ref().filter(|mapping| mapping.len() >= bytes) {
            return Ok(mapping.clone());
        }
        let wider = Mapping::new(&remote.heap_file, 0, bytes.next_power_of_two(), ProtFlags::READ)?;
        Ok(heap.insert(Arc::new(wider)).clone())
    }

    /// The file of the process's shared buffers, unless it is this one.
    pub fn heap_file(&self) -> Option<&OwnedFd> {
        self.remote.as_ref().map(|remote| &remote.heap_file)
    }

    /// Copies from the process's private memory through the kernel.
    ///
    /// # Safety
    /// `to` must be writable for `bytes` bytes.
    pub unsafe fn read(&self, to: *mut u8, from: usize, bytes: usize) -> io::Result<()> {
        let here = libc::iovec { iov_base: to.cast(), iov_len: bytes };
        let there = libc::iovec { iov_base: std::ptr::without_provenance_mut(from), iov_len: bytes };
        // SAFETY: the caller vouches for our side, and the kernel checks the other.
        match unsafe { libc::process_vm_readv(self.remote().pid, &here, 1, &there, 1, 0) } {
            -1 => Err(io::Error::last_os_error()),
            read if read as usize == bytes => Ok(()),
            _ => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        }
    }

    /// Tries `read` on a word whose value is known, since containers and Yama often deny it.
    pub fn probe(&self) -> io::Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        let mut word = 0u64;
        // SAFETY: `word` has these eight bytes.
        unsafe { self.read((&raw mut word).cast(), remote.probe, 8) }?;
        let right = word == self.arena.header().owner.load(Ordering::Relaxed);
        if right { Ok(()) } else { Err(io::Error::other("its process id names another process here")) }
    }
}
