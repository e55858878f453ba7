//! The FIFO between two ranks: a ring of cells, each with its flag and the start of its payload in one cache line.
//!
//! Each direction has a ring. A flag also acknowledges what its sender has consumed from the other direction, so ranks
//! that trade messages never read each other's counter.

use super::sync::{AtomicU32, AtomicU64, Ordering, UnsafeCell};

/// Bytes of payload in a cell; the first 48 share the flag's cache line.
pub const PAYLOAD: usize = 112;
/// Bits that a sender may attach to a flag.
pub const LABEL_BITS: u32 = 24;

/// What a cell carries besides its flag.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Body {
    /// The fingerprint of the call that the message belongs to.
    pub fingerprint: u64,
    pub payload: [u64; PAYLOAD / 8],
}

/// Two cache lines, since processors fetch lines in pairs.
#[repr(C, align(128))]
pub struct Cell {
    /// From the low bits up: 8 bits of the message's number, [`LABEL_BITS`] of label, and 32 bits of acknowledgement.
    flag: AtomicU64,
    pub body: UnsafeCell<Body>,
}

/// One direction. All zeros is an empty ring. `CELLS` is a power of two, at most 128.
#[repr(C)]
pub struct Ring<const CELLS: usize> {
    cells: [Cell; CELLS],
    /// How many messages the receiver has finished with.
    consumed: AtomicU32,
    /// For the layer above: how much of the sender's credit the receiver has given back.
    pub refunded: AtomicU32,
    pub resend: ResendRequest,
}

/// For the layer above: a piece of the sender's memory that the receiver wants copied.
#[derive(Default)]
#[repr(C)]
pub struct ResendRequest {
    pub address: AtomicU64,
    /// The sender clears it when the copy is there.
    pub bytes: AtomicU32,
    /// Where in the sender's arena that is.
    pub room: AtomicU32,
}

impl<const CELLS: usize> Default for Ring<CELLS> {
    fn default() -> Self {
        let body = Body { fingerprint: 0, payload: [0; PAYLOAD / 8] };
        let cells = std::array::from_fn(|_| Cell { flag: AtomicU64::new(0), body: UnsafeCell::new(body) });
        Self { cells, consumed: AtomicU32::new(0), refunded: AtomicU32::new(0), resend: ResendRequest::default() }
    }
}

impl<const CELLS: usize> Ring<CELLS> {
    /// The cell of message `number`. Consecutive messages have cells that are far apart. Otherwise the receiver's
    /// hardware prefetcher would take the next cell out of the sender's cache.
    #[inline(always)]
    fn cell(&self, number: u32) -> &Cell {
        &self.cells[(!number).reverse_bits() as usize >> (u32::BITS - CELLS.ilog2())]
    }
}

/// One rank's place in the two rings that join it to a peer. All counters wrap.
#[derive(Default)]
pub struct Cursor {
    sent: u32,
    acknowledged: u32,
    received: u32,
}

impl Cursor {
    /// How many messages the peer is not known to have consumed.
    #[inline(always)]
    pub fn in_flight(&self) -> u32 {
        self.sent.wrapping_sub(self.acknowledged)
    }

    /// Whether fewer than `depth` messages are unconsumed. With `depth` at most `CELLS`, the next cell is then free.
    #[inline(always)]
    pub fn has_room<const CELLS: usize>(&mut self, outbound: &Ring<CELLS>, depth: u32) -> bool {
        self.in_flight() < depth || {
            // Pairs with the store in `pop`: the receiver's reads precede our next writes.
            self.acknowledged = outbound.consumed.load(Ordering::Acquire);
            self.in_flight() < depth
        }
    }

    /// The cell that `push` publishes next.
    #[inline(always)]
    pub fn back<'r, const CELLS: usize>(&self, outbound: &'r Ring<CELLS>) -> &'r Cell {
        outbound.cell(self.sent)
    }

    /// Publishes the back cell. `has_room` must have returned true.
    #[inline(always)]
    pub fn push<const CELLS: usize>(&mut self, outbound: &Ring<CELLS>, label: u32) {
        let cell = self.back(outbound);
        self.sent = self.sent.wrapping_add(1);
        let flag = u64::from(self.sent as u8) | u64::from(label) << 8 | u64::from(self.received) << (8 + LABEL_BITS);
        // Pairs with the load in `peek`, for the body and for the acknowledgement.
        cell.flag.store(flag, Ordering::Release);
    }

    /// The cell in which the next message arrives.
    #[inline(always)]
    pub fn front<'r, const CELLS: usize>(&self, inbound: &'r Ring<CELLS>) -> &'r Cell {
        inbound.cell(self.received)
    }

    /// The next message's label, once it is there; the front cell may then be read.
    #[inline(always)]
    pub fn peek<const CELLS: usize>(&mut self, inbound: &Ring<CELLS>) -> Option<u32> {
        let flag = self.front(inbound).flag.load(Ordering::Acquire);
        if flag as u8 != self.received.wrapping_add(1) as u8 {
            return None;
        }
        let acknowledged = (flag >> (8 + LABEL_BITS)) as u32;
        if self.sent.wrapping_sub(acknowledged) < self.in_flight() {
            self.acknowledged = acknowledged;
        }
        Some(flag as u32 >> 8)
    }

    /// Where [`Self::pop`] writes.
    #[inline(always)]
    #[allow(dead_code, reason = "the model checks have no caches")]
    pub fn counter<const CELLS: usize>(inbound: &Ring<CELLS>) -> *const AtomicU32 {
        &raw const inbound.consumed
    }

    /// Gives the front cell back.
    #[inline(always)]
    pub fn pop<const CELLS: usize>(&mut self, inbound: &Ring<CELLS>) {
        self.received = self.received.wrapping_add(1);
        inbound.consumed.store(self.received, Ordering::Release);
    }

    /// A cursor as it is once `messages` have crossed `outbound` and as many have come back.
    #[cfg(test)]
    #[allow(dead_code, reason = "only the model checks use it")]
    pub fn after<const CELLS: usize>(messages: u32, outbound: &Ring<CELLS>) -> Self {
        let first = messages.wrapping_sub(CELLS as u32);
        let mut cursor = Self { sent: first, acknowledged: messages, received: messages };
        (0..CELLS).for_each(|_| cursor.push(outbound, 0));
        outbound.consumed.store(messages, Ordering::Relaxed);
        cursor
    }
}
