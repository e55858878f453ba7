//! Keeps the descriptors whose closing tells peers that this process is gone out of its forked children.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use crate::limits::MOST_DESCRIPTORS;

/// By number, the identity of the file that the library last had there. An entry is never removed: once the number
/// names another file, it no longer matches. Pages of it that are not touched take no memory.
static IDENTITIES: [AtomicU32; MOST_DESCRIPTORS] = [const { AtomicU32::new(0) }; _];
static NUMBERS_USED: AtomicUsize = AtomicUsize::new(0);

fn identity(file: BorrowedFd<'_>) -> Option<u32> {
    let status = rustix::fs::fstat(file).ok()?;
    Some((crate::hash::mix(status.st_dev, status.st_ino) >> 32) as u32 | 1)
}

/// Has a file that has no name closed in every child that is forked while it is open.
pub fn keep_from_children(file: impl AsFd) {
    super::register_handler();
    let number = file.as_fd().as_raw_fd() as usize;
    if let (Some(entry), Some(identity)) = (IDENTITIES.get(number), identity(file.as_fd())) {
        entry.store(identity, Ordering::Relaxed);
        NUMBERS_USED.fetch_max(number + 1, Ordering::Relaxed);
    }
}

/// Closes them. It uses only atomics, `fstat` and `close`, which are safe after a fork.
///
/// # Safety
/// This must be a new child, in which their owners are never used or dropped.
pub unsafe fn close_in_child() {
    for (number, entry) in (0..).zip(&IDENTITIES[..NUMBERS_USED.swap(0, Ordering::Relaxed)]) {
        let recorded = entry.load(Ordering::Relaxed);
        // SAFETY: no other thread exists to close the number, and `fstat` refuses one that is not open.
        if recorded != 0 && identity(unsafe { BorrowedFd::borrow_raw(number) }) == Some(recorded) {
            // SAFETY: passed on from the caller.
            unsafe { libc::close(number) };
        }
    }
}
