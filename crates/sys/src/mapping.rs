//! Anonymous shared files and their mappings.

use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::process::{Resource, getrlimit};

use crate::error::{Context, Error, ErrorKind, Result};

/// A file in memory with no name: nothing to leak, and no share of `/dev/shm`.
pub fn create_file(name: &str) -> Result<OwnedFd> {
    memfd_create(name, MemfdFlags::CLOEXEC).to("create shared memory")
}

/// Sets a file's length. Its pages cost nothing until they are touched.
pub fn resize_file(file: &OwnedFd, bytes: usize) -> Result<()> {
    // Past the limit the kernel would send SIGXFSZ.
    if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < bytes as u64) {
        let message = format!("shared memory needs a sparse file of {bytes} bytes, but `ulimit -f` allows {limit}");
        return Err(Error::new(ErrorKind::System, message));
    }
    ftruncate(file, bytes as u64).to("size shared memory")
}

/// A range of a shared file in this process's address space.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping only hands out raw pointers, and any thread may unmap it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `len` bytes of `file` from `offset` on.
    pub fn new(file: impl AsFd, offset: usize, len: usize, access: ProtFlags) -> Result<Self> {
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let start = unsafe { mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, file, offset as u64) };
        let start = start.to(&format!("map {len} bytes of shared memory"))?;
        Ok(Self { start: NonNull::new(start.cast()).expect("the kernel never picks address zero"), len })
    }

    /// The first byte.
    #[inline(always)]
    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The size in bytes, which is never zero.
    #[allow(clippy::len_without_is_empty, reason = "it cannot be empty")]
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and holders of pointers into it keep the mapping alive.
        let _ = unsafe { munmap(self.start().cast(), self.len) };
    }
}

/// A reference into a mapping, for a struct that also keeps that mapping alive.
pub struct Pinned<T>(NonNull<T>);

// SAFETY: it is a shared reference.
unsafe impl<T: Sync> Send for Pinned<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Pinned<T> {}

impl<T> Pinned<T> {
    /// Refers to `value`.
    ///
    /// # Safety
    /// The value must stay mapped for as long as this or any copy of it is used.
    pub unsafe fn new(value: &T) -> Self {
        Self(value.into())
    }
}

impl<T> Clone for Pinned<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Pinned<T> {}

impl<T> Deref for Pinned<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: promised to `new`.
        unsafe { self.0.as_ref() }
    }
}
