//! Protects a caller's buffer while peers read it directly.
//!
//! A call that fails returns its buffers at once, and the program may then change or free them. So the owner first
//! *withdraws* them. A reader takes one of two precautions:
//!
//! - A thread of the owner's process would crash on freed memory. It pins the buffers, and the owner waits for it.
//! - Another process cannot crash, and must not be able to hold the owner up. It reads, and then checks that the buffers
//!   have not been withdrawn.

use super::sync::{AtomicU32, Ordering, fence, yield_now};

/// The bit of `pins` that makes further calls of `pin` fail.
const CLOSED: u32 = 1 << 31;

/// The state of one rank's buffers in one communicator. It starts a cache line.
#[derive(Default)]
#[repr(C)]
pub struct Lending {
    /// How many threads of the owner's process are reading.
    pins: AtomicU32,
    /// Keeps `pins`, which changes often, apart from what peers read on every call.
    _gap: [std::sync::atomic::AtomicU32; 31],
    is_withdrawn: AtomicU32,
}

impl Lending {
    /// For the owner. On return no thread of its process reads its buffers, and no other process trusts what it reads.
    pub fn withdraw(&self) {
        self.is_withdrawn.store(1, Ordering::Release);
        // Pairs with the fence in `was_withdrawn_during_read`.
        fence(Ordering::SeqCst);
        // Pairs with the increment in `pin`, so that a thread that is refused also sees `is_withdrawn`.
        self.pins.fetch_or(CLOSED, Ordering::Release);
        // Pairs with the decrement in `unpin`.
        while self.pins.load(Ordering::Acquire) != CLOSED {
            yield_now();
        }
    }

    #[inline(always)]
    pub fn is_withdrawn(&self) -> bool {
        self.is_withdrawn.load(Ordering::Acquire) != 0
    }

    /// For a thread of the owner's process. If it returns true, the buffers stay valid until [`Self::unpin`].
    pub fn pin(&self) -> bool {
        let is_closed = self.pins.fetch_add(1, Ordering::Acquire) & CLOSED != 0;
        if is_closed {
            self.unpin();
        }
        !is_closed
    }

    pub fn unpin(&self) {
        self.pins.fetch_sub(1, Ordering::Release);
    }

    /// For a reader that has just read: whether it may have seen bytes that were written after the withdrawal.
    #[inline]
    pub fn was_withdrawn_during_read(&self) -> bool {
        fence(Ordering::Acquire);
        self.is_withdrawn()
    }
}
