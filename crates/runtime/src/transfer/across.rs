//! The parts of a transfer that cross the network.

use tutti_plan::Form;
use tutti_transport::copy::copy;
use tutti_transport::message::{Header, LatestCall, Stretch, ZERO_COPY_BYTES, ZeroCopy};
use tutti_transport::net_link::NetLink;

use super::Transfer;
use super::context::{BoundOperand, CallContext};
use crate::diagnose::{self, LinkError};
use crate::health::call_log::Side;
use crate::links::{LinkId, Links, is_inter_node, present};
use crate::signature::Signature;

/// This rank's latest collective, as a message's header names it.
pub(super) fn latest_call(links: &Links) -> LatestCall {
    match present(&links.group).status_block().call_log(Side::Host).latest() {
        Some((number, Signature { kind, count })) => LatestCall { number, kind, count },
        None => LatestCall::NONE,
    }
}

impl Transfer {
    /// The bytes left of this transfer's message on an inter-node link, once its header has come and is the expected
    /// one.
    fn inter_node_message(
        &self,
        link: LinkId,
        class: usize,
        fingerprint: u64,
        context: &CallContext,
        links: &mut Links,
    ) -> Option<usize> {
        let left = (self.total - self.done) << context.format.shifts[class];
        self.expected_header(link, |header| (header.fingerprint, header.bytes) == (fingerprint, left), links)
            .map(|_| left)
    }

    /// The header of the oldest message on an inter-node link, once it has come. One that is not expected breaks the
    /// link.
    pub(super) fn expected_header(
        &self,
        link: LinkId,
        is_expected: impl Fn(Header) -> bool,
        links: &mut Links,
    ) -> Option<Header> {
        let header = links.across(link, NetLink::header)?;
        if is_expected(header) {
            return Some(header);
        }
        let peer = links.peer(link);
        let LatestCall { number, kind, count } = links.inter_node(link).call();
        let call = (number, Signature { kind, count });
        let error = diagnose::stray_message(present(&links.group), peer, Some(self.total), Some(call));
        links.mark_broken(link, LinkError::new(peer, error));
        None
    }

    /// The bytes that can be read from an inter-node link now, if it has any for this transfer.
    pub(super) fn inter_node_bytes(
        &self,
        link: LinkId,
        class: usize,
        fingerprint: u64,
        context: &CallContext,
        links: &mut Links,
    ) -> Option<usize> {
        self.inter_node_message(link, class, fingerprint, context, links)?;
        links.across(link, |link| link.stage(false)).then(|| links.inter_node(link).staged().len())
    }

    fn begin_inter_node(&mut self, fingerprint: u64, context: &CallContext, links: &mut Links) {
        if !std::mem::replace(&mut self.has_begun, true) {
            let header = Header { fingerprint, bytes: self.total << context.format.shifts[self.sent_class] };
            let call = latest_call(links);
            self.sends
                .iter()
                .filter(|&&link| is_inter_node(link))
                .for_each(|&link| links.inter_node(link).begin(header, call));
        }
    }

    /// Moves up to `count` elements directly between memory and one inter-node link, and returns how many it moved.
    /// Returns `None` if the step is not such a plain copy, or if the link wants the data staged.
    ///
    /// # Safety
    /// As for [`Self::advance`].
    pub(super) unsafe fn try_zero_copy(
        &mut self,
        count: usize,
        fingerprint: u64,
        context: &CallContext,
        links: &mut Links,
    ) -> Option<usize> {
        let (&[source], Some(&piece)) = (&*self.sources, self.pieces.get(self.piece)) else { return None };
        let format = &context.format;
        let shift = format.shifts[source.class];
        let stretch = Stretch {
            bytes: count.min(piece.len - self.within) << shift,
            message_bytes: self.total << shift,
            element_size: 1 << shift,
            is_reduction: format.kernel.is_some(),
        };
        let is_copy = |class: usize| stretch.message_bytes >= ZERO_COPY_BYTES && format.is_copy(source.class, class);
        let moved = match (source.link(), &*self.destinations, &*self.sends) {
            (None, [], &[link]) if is_copy(self.sent_class) => {
                self.begin_inter_node(fingerprint, context, links);
                let data = context.address(source, &piece.read, self.within);
                // Lend only final results. The receiver reduces any other data, which it does out of packets. Also lend
                // only a source that no later step overwrites. If a write waits for this send, the peer's receive may
                // wait for its send too, and neither would begin.
                let may_lend = self.is_stable && format.forms[source.class] == Form::Final;
                // SAFETY: the piece has these bytes, and nothing writes them during the call. If they may be lent,
                // they stay until the transfer is done or the engine stops.
                links.across(link, |net_link| unsafe { net_link.send_from(data, stretch, may_lend) })
            }
            (Some(link), &[operand @ BoundOperand { class, .. }], []) if is_copy(class) => {
                if self.inter_node_message(link, class, fingerprint, context, links).is_none() {
                    return Some(0);
                }
                let room = context.address(operand, &piece.written, self.within);
                // SAFETY: the piece has these bytes, no earlier move still has to read them, and nothing else uses them
                // until they are counted or the engine stops.
                links.across(link, |net_link| unsafe { net_link.receive_into(room, stretch) })
            }
            _ => return None,
        };
        let ZeroCopy::Moved(moved) = moved else { return None };
        self.step_over(moved >> shift);
        Some(moved >> shift)
    }

    /// Where to fold up to `bytes` that go to inter-node links alone, and how many fit.
    pub(super) fn inter_node_room(
        &mut self,
        bytes: usize,
        fingerprint: u64,
        context: &CallContext,
        links: &mut Links,
    ) -> (*mut u8, usize) {
        self.begin_inter_node(fingerprint, context, links);
        let link = links.inter_node(self.sends[0]);
        (link.room(bytes.min(link.capacity())), link.capacity())
    }

    /// Sends the `bytes` at `folded` on every inter-node link.
    ///
    /// # Safety
    /// They must have been written, in an intra-node link's room or in `inter_node_room`.
    pub(super) unsafe fn send_inter_node(
        &mut self,
        folded: *const u8,
        bytes: usize,
        fingerprint: u64,
        context: &CallContext,
        links: &mut Links,
    ) {
        self.begin_inter_node(fingerprint, context, links);
        // The first link last, since the bytes may be in its stage.
        for &link in self.sends.iter().rev().filter(|&&link| is_inter_node(link)) {
            let room = links.inter_node(link).room(bytes);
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
