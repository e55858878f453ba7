//! Gets a direct fragment across when the kernel refuses to read it, as it does once a process has changed its user.
//!
//! The receiver asks for the fragment piece by piece, and the sender copies each piece to shared memory. The sender
//! then lends no more private memory on that link.

use std::sync::atomic::{AtomicU32, Ordering};

use tutti_sys::error::Result;

use super::{Fragment, KIND_BITS, Link, Ring, Storage};
use crate::shm::arena::SLOT_BYTES;
use crate::shm::directory::Directory;
use crate::shm::notifier::wake_where;

/// The resend state of one link, as receiver and as sender.
#[derive(Default)]
pub struct Resending {
    /// The kernel has refused to read the peer's memory.
    pub(super) cannot_read: bool,
    /// How much of the oldest fragment has come.
    offset: usize,
    has_asked: bool,
    /// This rank has lent private memory. `is_unreadable` is set once the peer has failed to read some.
    pub(super) has_lent: bool,
    is_unreadable: bool,
}

impl Link {
    /// Gives up reading the current fragment through the kernel. What is left of it will come in pieces.
    #[cold]
    pub fn ask_for_copies(&mut self) {
        let (Some(front), Some(inbound)) = (self.front.take(), self.inbound) else { return };
        let whole = self.cursor.peek(&inbound).map_or(0, |label| (label >> KIND_BITS) as usize);
        self.resending.cannot_read = true;
        self.resending.offset = whole - front.bytes;
        // Post the request now, since this rank may go to sleep next.
        self.next_piece(&inbound, front.data.wrapping_sub(self.resending.offset), whole, front.fingerprint);
    }

    /// The next piece of the `bytes` that the peer has at `address`, once the peer has copied it.
    #[cold]
    pub(super) fn next_piece(
        &mut self,
        inbound: &Ring,
        address: *const u8,
        bytes: usize,
        fingerprint: u64,
    ) -> Option<Fragment> {
        let request = &inbound.resend;
        let offset = self.resending.offset;
        let len = SLOT_BYTES.min(bytes - offset);
        if !std::mem::replace(&mut self.resending.has_asked, true) {
            request.address.store((address.addr() + offset) as u64, Ordering::Relaxed);
            // Pairs with the load in `resend`, for the address and for the reads of the last piece.
            request.bytes.store(len as u32, Ordering::Release);
            wake_where([self.sleeper()].into_iter());
            return None;
        }
        // Pairs with the store in `resend`.
        if request.bytes.load(Ordering::Acquire) != 0 {
            return None;
        }
        let is_last = offset + len == bytes;
        self.resending.has_asked = false;
        self.resending.offset = if is_last { 0 } else { offset + len };
        let room = self.process.arena.records::<AtomicU32>(request.room.load(Ordering::Relaxed), SLOT_BYTES / 4);
        Some(Fragment { fingerprint, data: room.as_ptr().cast(), bytes: len, storage: Storage::Resent { is_last } })
    }

    /// Whether the peer can be expected to read this process's private memory.
    pub fn is_readable(&self) -> bool {
        !self.resending.is_unreadable
    }

    /// Copies the piece that the peer has asked for, if it has.
    pub fn resend(&mut self, directory: &Directory) -> Result<()> {
        let request = &self.outbound.resend;
        let bytes = if self.resending.has_lent { request.bytes.load(Ordering::Acquire) as usize } else { 0 };
        // The buffer of a send to a lost peer may have been given back to its caller.
        if bytes == 0 || self.presence.has_failed() || self.process.is_gone() {
            return Ok(());
        }
        if !std::mem::replace(&mut self.resending.is_unreadable, true) {
            request.room.store(directory.allocate(SLOT_BYTES, None)?, Ordering::Relaxed);
        }
        let room =
            directory.memory.own.arena.records::<AtomicU32>(request.room.load(Ordering::Relaxed), SLOT_BYTES / 4);
        let from = std::ptr::with_exposed_provenance::<u8>(request.address.load(Ordering::Relaxed) as usize);
        // SAFETY: the piece is part of a fragment that the peer has not consumed, so its transfer still holds the
        // buffer. The peer reads the room only after the store below.
        unsafe { from.copy_to_nonoverlapping(room.as_ptr().cast_mut().cast(), bytes.min(SLOT_BYTES)) };
        request.bytes.store(0, Ordering::Release);
        wake_where([self.sleeper()].into_iter());
        Ok(())
    }
}
