//! The parts of a transfer that cross the network compressed, as [frames](crate::links::frames).

use std::slice;

use tutti_plan::WireFormat;
use tutti_plan::segments::Piece;
use tutti_reduce::{Codec, Malformed};

use super::Transfer;
use super::across::latest_call;
use super::context::{BoundOperand, CallContext};
use crate::compression::LEAST_LOSSLESS_BYTES;
use crate::links::frames::{self, Frame};
use crate::links::{LinkId, Links};

/// How a transfer travels between hosts.
#[derive(Default)]
pub struct Wire {
    pub format: WireFormat,
    /// It sends the int8 frames of its only source on, as they are.
    pub relays: bool,
    /// If it sends in int8, its destinations in memory. They get what the receivers decode.
    pub quantised: Box<[BoundOperand]>,
}

/// A place among a transfer's elements.
#[derive(Clone, Copy)]
pub(super) struct Position {
    piece: Piece,
    within: usize,
}

impl Transfer {
    /// Whether the current segment travels in frames. Both ends of a link decide alike.
    pub(super) fn needs_frames(&self, context: &CallContext) -> bool {
        let bytes = self.total << context.format.shifts[BoundOperand::OUTPUT.class];
        match self.wire.format {
            WireFormat::Plain => false,
            WireFormat::Lossless => bytes >= LEAST_LOSSLESS_BYTES,
            WireFormat::Int8 => bytes > 0,
        }
    }

    /// Whether all of the next frame on `link` has come.
    fn has_frame(&self, link: LinkId, fingerprint: u64, links: &mut Links) -> bool {
        let header = self.expected_header(link, |header| header.fingerprint == fingerprint, links);
        header.is_some_and(|header| links.across(link, |link| frames::stage(link, header)))
    }

    /// The decoded bytes that can be read from an inter-node link now, if it has any for this transfer.
    pub(super) fn decoded_bytes(
        &self,
        link: LinkId,
        class: usize,
        fingerprint: u64,
        context: &CallContext,
        links: &mut Links,
    ) -> Option<usize> {
        if links.decoded(link).is_empty() && self.has_frame(link, fingerprint, links) {
            links.decode(link, context.codec(class), 1 << context.format.shifts[class], self.total - self.done);
        }
        Some(links.decoded(link).len()).filter(|&bytes| bytes > 0)
    }

    /// How many of the next `count` elements go into one frame, and where they start.
    pub(super) fn next_frame(&self, count: usize, context: &CallContext, links: &mut Links) -> (usize, Position) {
        let position = Position { piece: self.pieces[self.piece], within: self.within };
        let capacity = links.inter_node(self.sends[self.intra_node_sends]).capacity();
        let element_size = 1 << context.format.shifts[self.sent_class];
        let count = count.min(Frame::most_elements(context.codec(self.sent_class), element_size, capacity));
        // The elements of an int8 block share a scale, so they must be neighbours in the caller's buffer.
        let most = if self.wire.format == WireFormat::Int8 { position.piece.len - self.within } else { count };
        (count.min(most), position)
    }

    /// Codes the `count` elements at `folded` once, and sends them on every inter-node link.
    ///
    /// # Safety
    /// They must have been written, and be those that [`Self::next_frame`] has named. The context's buffers must be
    /// valid for all pieces.
    pub(super) unsafe fn send_frame(
        &self,
        folded: *const u8,
        (count, position): (usize, Position),
        fingerprint: u64,
        context: &CallContext,
        links: &mut Links,
    ) {
        let codec = context.codec(self.sent_class);
        // SAFETY: the caller has written them, and nothing writes them meanwhile.
        let plain = unsafe { slice::from_raw_parts(folded, count << context.format.shifts[self.sent_class]) };
        let first = position.piece.read.output + position.within;
        // SAFETY: a residual has an element for each of the output's, and is apart from the call's other buffers.
        let residual = context.residual.map(|all| unsafe { slice::from_raw_parts_mut(all.as_ptr().add(first), count) });
        let mut frame = links.take_frame();
        frame.encode(codec, plain, count, residual);
        // SAFETY: passed on from the caller.
        unsafe { self.deliver(&frame, codec, position, fingerprint, context, links) }.expect("it was coded here");
        links.keep_frame(frame);
    }

    /// Passes the next frame of its only source on, if it has come and has at most `count` elements. Returns how many
    /// it had.
    ///
    /// # Safety
    /// The context's buffers must be valid for all pieces.
    pub(super) unsafe fn relay_frame(
        &mut self,
        count: usize,
        fingerprint: u64,
        context: &CallContext,
        links: &mut Links,
    ) -> Option<usize> {
        let source = self.sources[0].link().filter(|&link| self.has_frame(link, fingerprint, links))?;
        let position = Position { piece: self.pieces[self.piece], within: self.within };
        let mut frame = links.take_frame();
        frame.copy_from(links.inter_node(source).staged());
        let relayed = match frames::parse(frame.bytes(), position.piece.len - self.within) {
            Ok((elements, _)) if elements > count => Ok(None),
            // SAFETY: the piece has the frame's elements.
            Ok((elements, _)) => unsafe {
                let codec = context.codec(self.sent_class);
                self.deliver(&frame, codec, position, fingerprint, context, links).map(|()| Some(elements))
            },
            Err(malformed) => Err(malformed),
        };
        let relayed = links.across(source, |_| relayed.map_err(frames::malformed));
        if let Some(elements) = relayed {
            links.inter_node(source).consume(frame.bytes().len());
            self.step_over(elements);
        }
        links.keep_frame(frame);
        relayed
    }

    /// Sends `frame` on every inter-node link. If it is in int8, also decodes it into this rank's own destinations.
    ///
    /// # Safety
    /// The context's buffers must be valid for the frame's elements from `position` on.
    unsafe fn deliver(
        &self,
        frame: &Frame,
        codec: Codec,
        position: Position,
        fingerprint: u64,
        context: &CallContext,
        links: &mut Links,
    ) -> Result<(), Malformed> {
        let call = latest_call(links);
        for &link in &self.sends[self.intra_node_sends..] {
            links.across(link, |link| frame.send(link, fingerprint, call));
        }
        let (count, body) = frames::parse(frame.bytes(), usize::MAX)?;
        for &destination in &self.wire.quantised {
            let start = context.address(destination, &position.piece.written, position.within);
            let bytes = count << context.format.shifts[destination.class];
            // SAFETY: passed on from the caller. The verifier gives these destinations the form of the links.
            codec.decode(body, unsafe { slice::from_raw_parts_mut(start, bytes) })?;
        }
        Ok(())
    }
}
