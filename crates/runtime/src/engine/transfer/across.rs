//! The parts of a transfer that cross the network.

use std::mem::MaybeUninit;

use tutti_plan::Form;

use super::Transfer;
use crate::copy::copy;
use crate::diagnose::{self, Breakage};
use crate::engine::frame::{Frame, Port};
use crate::engine::links::{LinkId, Links, is_far, present};
use crate::net::far::{Carrier, Straight};
use crate::net::link::Header;
use crate::shm::track::Side;

/// From this length on, a stretch goes straight between the kernel and memory; shorter ones share a system call.
const STRAIGHT_BYTES: usize = 4 << 10;
/// The most in one system call, so that the other transfers get their turns.
const CALL_BYTES: usize = 1 << 20;
/// The same in a reduction, where what was just sent should still be in cache when its answer is folded.
const REDUCING_CALL_BYTES: usize = 256 << 10;

/// A short transfer is written in pieces that each fit one of the kernel's 64 KiB packets. Beside writing it whole,
/// that measured up to twice as fast at 128 KiB on loopback, level at 512 KiB, and a third slower at 1 MiB.
const SHORT_BYTES: usize = 512 << 10;
const PACKET_BYTES: usize = (64 << 10) - 512;

impl Transfer {
    /// The bytes left of this transfer's message on a far link, once its header has come and is the expected one.
    fn far_message(&self, link: LinkId, class: usize, stamp: u64, frame: &Frame, links: &mut Links) -> Option<usize> {
        let left = (self.total - self.done) << frame.format.shifts[class];
        let header = links.across(link, Carrier::header)?;
        if (header.stamp, header.bytes) == (stamp, left) {
            return Some(left);
        }
        let (peer, call) = (links.peer(link), links.far(link).call());
        let error = diagnose::stray_message(present(&links.roster), peer, self.total, Some(call));
        links.condemn(link, Breakage::new(peer, error));
        None
    }

    /// The bytes that can be read from a far link now, if it has any for this transfer.
    pub(super) fn far_bytes(
        &self,
        link: LinkId,
        class: usize,
        stamp: u64,
        frame: &Frame,
        links: &mut Links,
    ) -> Option<usize> {
        self.far_message(link, class, stamp, frame, links)?;
        links.across(link, |link| link.stage(false)).then(|| links.far(link).staged().len())
    }

    fn begin_far(&mut self, stamp: u64, frame: &Frame, links: &mut Links) {
        if !std::mem::replace(&mut self.has_begun, true) {
            let header = Header { stamp, bytes: self.total << frame.format.shifts[self.sent_class] };
            let call = present(&links.roster).board().track(Side::Host).latest();
            self.sends.iter().filter(|&&link| is_far(link)).for_each(|&link| links.far(link).begin(header, call));
        }
    }

    /// If this is a plain copy between memory and one far link, and up to `count` elements are worth it, moves as many
    /// as it can past the link's own memory, and returns how many that was.
    ///
    /// # Safety
    /// As for [`Self::advance`].
    pub(super) unsafe fn go_straight(
        &mut self,
        count: usize,
        stamp: u64,
        frame: &Frame,
        links: &mut Links,
    ) -> Option<usize> {
        let (&[source], Some(&piece)) = (&*self.sources, self.pieces.get(self.piece)) else { return None };
        let (format, shift) = (&frame.format, frame.format.shifts[source.class]);
        let (stretch, whole) = (count.min(piece.len - self.within) << shift, self.total << shift);
        let bytes = stretch.min(if format.kernel.is_some() { REDUCING_CALL_BYTES } else { CALL_BYTES });
        let is_copy = |class: usize| whole >= STRAIGHT_BYTES && format.forms[class] == format.forms[source.class];
        let moved = match (source.link(), &*self.destinations, &*self.sends) {
            (None, [], &[link]) if is_copy(self.sent_class) => {
                self.begin_far(stamp, frame, links);
                let data = frame.address(source, &piece.read, self.within);
                // What is not finished will be folded, which the receiver does out of packets. If a write trails this
                // send, the peer's receive may trail one too, and neither would begin.
                let may_lend = self.is_stable && format.forms[source.class] == Form::Final;
                links.across(link, |carrier| match carrier {
                    Carrier::Tcp(link) if bytes >= STRAIGHT_BYTES => {
                        let bytes = if whole <= SHORT_BYTES { bytes.min(PACKET_BYTES) } else { bytes };
                        // SAFETY: the piece has these bytes, and nothing writes them during the call. Only the kernel
                        // and a byte copy look at them, so padding does no harm.
                        link.write(unsafe { std::slice::from_raw_parts(data, bytes) }, 1 << shift).map(Straight::Moved)
                    }
                    // SAFETY: the piece has these bytes, which stay until the transfer is done or the engine stops.
                    Carrier::Fabric(link) if may_lend => unsafe { link.lend(data, stretch) },
                    _ => Ok(Straight::Staged),
                })
            }
            (Some(link), &[port @ Port { class, .. }], []) if is_copy(class) => {
                if self.far_message(link, class, stamp, frame, links).is_none() {
                    return Some(0);
                }
                let room = frame.address(port, &piece.write, self.within);
                links.across(link, |carrier| match carrier {
                    Carrier::Tcp(link) if bytes >= STRAIGHT_BYTES && link.staged().is_empty() => {
                        // SAFETY: the piece has these bytes, and no earlier move still has to read them.
                        let room = unsafe { std::slice::from_raw_parts_mut(room.cast::<MaybeUninit<u8>>(), bytes) };
                        link.read(room, 1 << shift).map(Straight::Moved)
                    }
                    // SAFETY: as above, and nothing else uses them until they are counted or the engine stops.
                    Carrier::Fabric(link) => unsafe { link.borrow(room, stretch) },
                    _ => Ok(Straight::Staged),
                })
            }
            _ => return None,
        };
        let Straight::Moved(moved) = moved else { return None };
        self.step_over(moved >> shift);
        Some(moved >> shift)
    }

    /// Where to fold up to `bytes` that go to far links alone, and how many fit.
    pub(super) fn far_room(&mut self, bytes: usize, stamp: u64, frame: &Frame, links: &mut Links) -> (*mut u8, usize) {
        self.begin_far(stamp, frame, links);
        let link = links.far(self.sends[0]);
        (link.room(bytes.min(link.capacity())), link.capacity())
    }

    /// Sends the `bytes` at `folded` on every far link.
    ///
    /// # Safety
    /// They must have been written, in a near link's room or in `far_room`.
    pub(super) unsafe fn send_far(
        &mut self,
        folded: *const u8,
        bytes: usize,
        stamp: u64,
        frame: &Frame,
        links: &mut Links,
    ) {
        self.begin_far(stamp, frame, links);
        // The first link last, since the bytes may be in its stage.
        for &link in self.sends.iter().rev().filter(|&&link| is_far(link)) {
            let room = links.far(link).room(bytes);
            // SAFETY: the room has these bytes, and either holds them already or is apart from them.
            links.across(link, |link| unsafe {
                if folded != room {
                    copy(folded, room, bytes);
                }
                link.commit(bytes)
            });
        }
    }
}
