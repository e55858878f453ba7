//! An alltoallv across hosts, as two calls.
//!
//! A hierarchy needs lengths that all ranks know, and no rank knows those of an alltoallv. So each block's length and
//! first bytes go in an *envelope* of a fixed size, through a hierarchical alltoall. Only a block that does not fit its
//! envelope needs a message of its own, for the rest.

use std::ops::Range;
use std::ptr::copy_nonoverlapping;
use std::sync::Arc;

use tutti_plan::segments::Blocks;
use tutti_plan::{Collective, Rank};
use tutti_reduce::{DataType, Operation};
use tutti_sys::error::{Error, ErrorKind, Result};

use crate::call::Call;

const LENGTH_BYTES: usize = size_of::<u64>();

/// The envelopes of one call.
pub struct Envelopes {
    call: Call,
    blocks: Arc<Blocks>,
    envelope_bytes: usize,
    sent: Vec<u8>,
    received: Vec<u8>,
}

impl Envelopes {
    /// Fills an envelope for each rank.
    ///
    /// # Safety
    /// `call` must be a checked alltoallv with these `blocks`, and its input must be valid.
    pub unsafe fn pack(call: &Call, blocks: Arc<Blocks>, envelope_bytes: usize) -> Self {
        let empty = || vec![0; blocks.input.len() * envelope_bytes];
        let mut this = Self { call: call.clone(), envelope_bytes, sent: empty(), received: empty(), blocks };
        for rank in 0..this.blocks.input.len() {
            let (head, _) = this.split(&this.blocks.input[rank]);
            let (length, room) = this.sent[rank * envelope_bytes..].split_at_mut(LENGTH_BYTES);
            length.copy_from_slice(&(this.blocks.input[rank].len() as u64).to_le_bytes());
            if !head.is_empty() {
                // SAFETY: the head is part of the input, and fits the envelope.
                unsafe { copy_nonoverlapping(call.input.add(head.start), room.as_mut_ptr(), head.len()) };
            }
        }
        this
    }

    /// The bytes of a block that go in its envelope, and the rest.
    fn split(&self, block: &Range<usize>) -> (Range<usize>, Range<usize>) {
        let size = self.call.data_type.size();
        let (start, end) = (block.start * size, block.end * size);
        let middle = end.min(start + self.envelope_bytes - LENGTH_BYTES);
        (start..middle, middle..end)
    }

    /// The call that exchanges the envelopes. Its buffers are valid while this lives.
    pub fn exchange(&mut self) -> Call {
        Call::new(Collective::Alltoall, DataType::U8, Operation::Sum, self.envelope_bytes)
            .between(self.sent.as_ptr(), self.received.as_mut_ptr())
    }

    /// After the exchange, writes what has come to the output. Returns the call that moves the rest, if this rank sends
    /// or receives any.
    ///
    /// # Safety
    /// The output of the alltoallv must be valid.
    pub unsafe fn unpack(&self, rank: Rank) -> Result<Option<Call>> {
        let envelopes = self.received.chunks_exact(self.envelope_bytes);
        for ((peer, block), envelope) in (0..).zip(&self.blocks.output).zip(envelopes) {
            let (length, data) = envelope.split_first_chunk().expect("an envelope has room for a length");
            let (expected, sent) = (block.len(), u64::from_le_bytes(*length));
            if sent != expected as u64 {
                let text = format!(
                    "rank {rank} expected {expected} elements from rank {peer} in alltoallv, but that rank sent {sent}: \
                     their counts differ"
                );
                return Err(Error::blaming(peer as Rank, ErrorKind::Mismatch, text));
            }
            let (head, _) = self.split(block);
            if !head.is_empty() {
                // SAFETY: the head is part of the output, and fits the envelope.
                unsafe { copy_nonoverlapping(data.as_ptr(), self.call.output.add(head.start), head.len()) };
            }
        }
        let rests = |side: &[Range<usize>]| Vec::from_iter(side.iter().map(|block| self.split(block).1));
        let blocks = Blocks { input: rests(&self.blocks.input), output: rests(&self.blocks.output) };
        let rest = Call::new(Collective::Alltoallv, DataType::U8, Operation::Sum, 0);
        Ok((blocks.longest() > 0)
            .then(|| Call { blocks: Some(Arc::new(blocks)), ..rest.between(self.call.input, self.call.output) }))
    }
}
