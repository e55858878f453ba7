//! Sending a fragment on a link whose ring is known to have room.

use super::{CELLS, DIRECT, FANOUT_SLOT, INLINE, KIND_BITS, LINE, Link, PRIVATE, RECEIVERS_SLOT, SENDERS_SLOT, Slot};
use crate::copy::prefetch_to_write;

/// Proof that the next cell of a link's ring is free, so that the peer is not reading it. Each way to send uses it up.
pub struct Permit<'l>(pub(super) &'l mut Link);

impl Permit<'_> {
    /// Where to put up to [`PAYLOAD`](crate::shm::ring::PAYLOAD) bytes for [`Self::send_inline`]. It is the same for
    /// every permit of the link until one of them has sent.
    #[inline(always)]
    pub fn payload(&self) -> *mut u8 {
        let Link { cursor, outbound, .. } = &*self.0;
        // SAFETY: only computes the address of a field of the cell.
        unsafe { (&raw mut (*cursor.back(outbound).body.get()).payload).cast() }
    }

    /// Sends the first `bytes` of the payload.
    #[inline(always)]
    pub fn send_inline(self, bytes: usize, fingerprint: u64) {
        self.send(INLINE, bytes, fingerprint);
    }

    /// Sends the start of a slot that was claimed for `readers`.
    #[inline(always)]
    pub fn send_slot(self, slot: Slot, readers: usize, bytes: usize, fingerprint: u64) {
        self.describe([slot.index.into(), 0]);
        let kind = match slot.ours {
            true if readers > 1 => FANOUT_SLOT,
            true => SENDERS_SLOT,
            false => RECEIVERS_SLOT,
        };
        self.send(kind, bytes, fingerprint);
    }

    /// Lets the peer read the caller's buffer, which must not change until the peer has consumed it.
    pub fn send_direct(self, data: *const u8, heap_offset: Option<usize>, bytes: usize, fingerprint: u64) {
        self.describe([data.expose_provenance() as u64, heap_offset.map_or(PRIVATE, |offset| offset as u64)]);
        self.0.resending.has_lent |= heap_offset.is_none();
        self.send(DIRECT, bytes, fingerprint);
    }

    #[inline(always)]
    fn describe(&self, words: [u64; 2]) {
        // SAFETY: the cell is free, and a payload is aligned and has room for two words.
        unsafe { self.payload().cast::<[u64; 2]>().write(words) };
    }

    #[inline(always)]
    fn send(self, kind: u32, bytes: usize, fingerprint: u64) {
        let Link { cursor, outbound, .. } = self.0;
        // SAFETY: the cell is free.
        unsafe { (*cursor.back(outbound).body.get()).fingerprint = fingerprint };
        cursor.push(outbound, kind | (bytes as u32) << KIND_BITS);
        // With the next cell already in this core's cache, that message crosses between cores once instead of twice.
        // If that needs the receiver's counter, it is read now, when no message waits for it.
        if cursor.has_room(outbound, CELLS as u32) {
            let next = std::ptr::from_ref(cursor.back(outbound));
            prefetch_to_write(next);
            prefetch_to_write(next.wrapping_byte_add(LINE));
        }
    }
}
