//! The receiver's part in [`CopyMethod::Returned`](crate::transfer::context::CopyMethod::Returned).
//!
//! Where data goes only one way, a slot's lines end up shared by both cores, and the sender's next stores must first
//! take each from the reader. If the reader writes to every line that it has read, AMD's processors move the lines
//! whole in both directions, which between the cores of one cache is up to three times as fast.

use std::ptr::copy_nonoverlapping;

use tutti_transport::copy::copy;
use tutti_transport::shm::link::Storage;

use super::Transfer;
use super::context::{BoundOperand, CallContext};
use crate::links::Links;

const LINE: usize = 64;
/// How much is read before it is marked. Longer stretches let reading and marking overlap less.
const COPIED_BYTES: usize = 128;
const FOLDED_BYTES: usize = 1 << 10;

/// Where `operand`'s next bytes are, if that is in a slot that no other rank reads.
fn own_slot(operand: &BoundOperand, links: &Links) -> Option<*mut u8> {
    let fragment = links.intra_node.get(operand.link()?)?.fragment();
    matches!(fragment.storage, Storage::Slot { only_reader: true, .. }).then(|| fragment.data.cast_mut())
}

/// # Safety
/// The `bytes` from `read` on must be writable, and no longer needed.
#[inline(always)]
unsafe fn mark(read: *mut u8, bytes: usize) {
    // SAFETY: passed on from the caller.
    (0..bytes).step_by(LINE).for_each(|at| unsafe { read.add(at).write_volatile(0) });
}

impl Transfer {
    /// Marks the next `count` elements of every source that is in a slot that no other rank reads.
    ///
    /// # Safety
    /// Every source must have that many, and they must have been folded.
    pub(super) unsafe fn mark_sources(&self, count: usize, context: &CallContext, links: &Links) {
        for operand in &self.sources {
            // SAFETY: the slot is this rank's until it is consumed.
            own_slot(operand, links)
                .inspect(|&read| unsafe { mark(read, count << context.format.shifts[operand.class]) });
        }
    }

    /// If this is a copy out of such a slot, or a plain fold of one with memory, moves and marks up to `count` elements
    /// in one pass, and returns how many that was.
    ///
    /// # Safety
    /// As for [`Self::advance`], and every source must have `count` elements.
    pub(super) unsafe fn fold_and_mark(&mut self, count: usize, context: &CallContext, links: &Links) -> Option<usize> {
        let (&[output], [], false) = (&*self.destinations, &*self.sends, context.streams_output) else { return None };
        let format = &context.format;
        let piece = self.pieces.get(self.piece)?;
        let count = count.min(piece.len - self.within);
        let shift = format.shifts[output.class];
        let to = context.address(output, &piece.written, self.within);
        let bytes = count << shift;
        let in_memory = |operand: BoundOperand| {
            operand.link().is_none().then(|| context.address(operand, &piece.read, self.within))
        };
        match *self.sources {
            [operand] if format.forms[operand.class] == format.forms[output.class] => {
                let slot = own_slot(&operand, links)?;
                let whole = bytes - bytes % COPIED_BYTES;
                // SAFETY: the slot and the piece are apart, and both have these bytes.
                unsafe {
                    for at in (0..whole).step_by(COPIED_BYTES) {
                        copy_nonoverlapping(slot.add(at), to.add(at), COPIED_BYTES);
                        mark(slot.add(at), COPIED_BYTES);
                    }
                    copy(slot.add(whole), to.add(whole), bytes - whole);
                }
            }
            [a, b] if ![a, b, output].iter().any(|operand| format.is_wide(operand.class)) => {
                let pair = format.kernel?.pair()?;
                let slot = own_slot(&a, links).or_else(|| own_slot(&b, links))?;
                let (a, b) = match (in_memory(a), in_memory(b)) {
                    (Some(a), None) => (a, slot),
                    (None, Some(b)) => (slot, b),
                    _ => return None,
                };
                for at in (0..bytes).step_by(FOLDED_BYTES) {
                    let len = FOLDED_BYTES.min(bytes - at);
                    // SAFETY: all three have these bytes, which are whole elements.
                    unsafe {
                        pair(to.add(at), a.add(at), b.add(at), len >> shift);
                        mark(slot.add(at), len);
                    }
                }
            }
            _ => return None,
        }
        self.step_over(count);
        Some(count)
    }
}
