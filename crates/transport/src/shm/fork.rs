//! Makes the library's buffers private to a forked child, so that its writes do not reach its parent.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once};

use rustix::mm::{MapFlags, ProtFlags, mmap};
use tutti_sys::thread::unpoisoned;

/// The file, the offset in it and the length of each buffer, by address.
type Buffers = BTreeMap<usize, (RawFd, usize, usize)>;

static BUFFERS: Mutex<Buffers> = Mutex::new(BTreeMap::new());

thread_local! {
    /// The thread that forks holds the lock meanwhile, so that the child finds the list whole.
    static HELD: Cell<Option<MutexGuard<'static, Buffers>>> = const { Cell::new(None) };
}

/// Registers a buffer, so that a forked child remaps it as private memory.
///
/// # Safety
/// That range of `file` must be mapped at `start`, and the file open, until [`forget`] is called.
pub unsafe fn note(start: *mut u8, file: RawFd, offset: usize, len: usize) {
    static REGISTERED: Once = Once::new();
    // SAFETY: the handlers only lock, unlock and map memory.
    REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
    unpoisoned(BUFFERS.lock()).insert(start.expose_provenance(), (file, offset, len));
}

pub fn forget(start: *mut u8) {
    unpoisoned(BUFFERS.lock()).remove(&start.addr());
}

extern "C" fn before() {
    HELD.set(Some(unpoisoned(BUFFERS.lock())));
}

extern "C" fn in_parent() {
    HELD.take();
}

extern "C" fn in_child() {
    let Some(mut buffers) = HELD.take() else { return };
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
    for (start, (file, offset, len)) in std::mem::take(&mut *buffers) {
        let start = std::ptr::with_exposed_provenance_mut(start);
        // SAFETY: the same bytes take the buffer's place, as promised to `note`.
        let _ = unsafe { mmap(start, len, access, flags, BorrowedFd::borrow_raw(file), offset as u64) };
    }
}
