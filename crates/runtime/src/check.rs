//! Refuses bad arguments before anything is sent.

use std::ops::Range;

use tutti_plan::segments::{Blocks, extent};
use tutti_plan::{BufferExtent, Collective, Query, Rank, Task};
use tutti_reduce::{Isa, Kernel};
use tutti_sys::error::{Error, Result};

use crate::call::{Call, Work};
use crate::compression;
use crate::selection::depends_on_order;

/// The caller's place in its communicator.
#[derive(Clone, Copy)]
pub struct RankInfo {
    pub rank: Rank,
    pub ranks: u32,
    pub isa: Isa,
    /// The `reproducible` setting.
    pub is_reproducible: bool,
}

/// All about a call that does not depend on its pointers, checked.
pub struct CheckedCall {
    pub task: Task,
    /// Present if the collective reduces.
    pub kernel: Option<Kernel>,
    pub element_size: usize,
    /// The elements of the larger buffer, as every rank would count them; zero if only pairs of ranks know the counts.
    pub elements: usize,
    pub footprint: Footprint,
}

impl CheckedCall {
    /// The bytes of the larger of this rank's input and output, without the gaps between blocks.
    pub fn bytes(&self, call: &Call) -> usize {
        let side = |whole: &Range<usize>, blocks: Option<&[Range<usize>]>| {
            let filled = blocks.map(|blocks| blocks.iter().map(Range::len).sum::<usize>() * self.element_size);
            filled.map_or(whole.len(), |filled| filled.min(whole.len()))
        };
        let blocks = call.blocks.as_deref().filter(|_| call.collective.has_blocks());
        side(&self.footprint.input, blocks.map(Blocks::of_input))
            .max(side(&self.footprint.output, blocks.map(Blocks::of_output)))
    }

    /// What a choice depends on: the call as the cost model sees it, and whether its order of reduction matters.
    pub fn query(&self, call: &Call) -> (Query, bool) {
        let Task { collective, ranks, .. } = self.task;
        let widening = self.kernel.map_or(1, |kernel| kernel.widening());
        let bytes = (self.elements * self.element_size) as u64;
        (Query { collective, ranks, bytes, widening }, depends_on_order(collective, call.data_type, call.operation))
    }
}

/// The memory that a call uses, in bytes from its two pointers.
pub struct Footprint {
    input: Range<usize>,
    output: Range<usize>,
    /// `output - input` for a call in place, if its blocks allow that.
    in_place: Option<usize>,
    element_size: usize,
}

impl Footprint {
    /// Checks the pointers, and says whether the call is in place.
    #[inline(always)]
    pub fn admit(&self, call: &Call) -> Result<bool> {
        let input = call.input.addr();
        let output = call.output.addr();
        let reads = self.input.start < self.input.end;
        let writes = self.output.start < self.output.end;
        if (reads && input == 0) || (writes && output == 0) {
            return Err(refuse(call, format_args!("{} is null", if reads && input == 0 { "input" } else { "output" })));
        }
        if !call.residual.is_null() {
            self.admit_residual(call)?;
        }
        let overlap = input.wrapping_add(self.input.start) < output.wrapping_add(self.output.end)
            && output.wrapping_add(self.output.start) < input.wrapping_add(self.input.end);
        let is_in_place = reads && writes && overlap;
        if is_in_place && self.in_place != Some(output.wrapping_sub(input)) {
            if call.blocks.as_ref().is_some_and(|blocks| self.are_apart(call, blocks)) {
                return Ok(false);
            }
            return Err(refuse(call, format_args!("input and output overlap, but not as a call in place has them")));
        }
        Ok(is_in_place)
    }

    #[cold]
    fn admit_residual(&self, call: &Call) -> Result<()> {
        let start = call.residual.addr();
        let end = start.saturating_add(call.count.saturating_mul(size_of::<f32>()));
        let overlaps = |buffer: usize| buffer < end && start < buffer.saturating_add(self.output.end);
        if overlaps(call.input.addr()) || overlaps(call.output.addr()) {
            return Err(refuse(call, format_args!("the residual overlaps the input or the output")));
        }
        if !call.residual.is_aligned() {
            return Err(refuse(call, format_args!("the residual's address is not a multiple of 4")));
        }
        Ok(())
    }

    /// Whether no block of the input overlaps one of the output. Each side may lie in the gaps of the other.
    #[cold]
    fn are_apart(&self, call: &Call, blocks: &Blocks) -> bool {
        let mut spans = Vec::new();
        let sides =
            [(call.input.addr(), &blocks.input, &self.input), (call.output.addr(), &blocks.output, &self.output)];
        for (side, (base, blocks, whole)) in sides.into_iter().enumerate() {
            let in_bytes = blocks.iter().map(|block| block.start * self.element_size..block.end * self.element_size);
            let filled = in_bytes.chain(blocks.is_empty().then(|| whole.clone())).filter(|span| !span.is_empty());
            spans.extend(filled.map(|span| (base.wrapping_add(span.start), base.wrapping_add(span.end), side)));
        }
        spans.sort_unstable();
        let mut ends = [0; 2];
        spans.into_iter().all(|(start, end, side)| {
            ends[side] = end.max(ends[side]);
            ends[1 - side] <= start
        })
    }
}

#[cold]
fn refuse(call: &Call, cause: std::fmt::Arguments<'_>) -> Error {
    Error::argument(format!("{}: {cause}", call.collective))
}

/// The size of `count` elements, if an allocation can be that large.
fn bytes(count: usize, size: usize) -> Option<usize> {
    count.checked_mul(size).filter(|&bytes| isize::try_from(bytes).is_ok())
}

impl RankInfo {
    pub fn check(self, work: &Work) -> Result<()> {
        let (verb, role, peer, data, count, data_type) = match work {
            Work::Collective(call) => return self.checked(call)?.footprint.admit(call).map(drop),
            Work::Send(it) => ("send", "destination", Some(it.to), it.data, it.count, it.data_type),
            Work::Receive(it) => ("receive", "source", it.from, it.data.cast_const(), it.count, it.data_type),
        };
        let cause = match peer {
            Some(peer) if peer >= self.ranks as usize => {
                format!("{role} is rank {peer}, but there are {} ranks", self.ranks)
            }
            _ if bytes(count, data_type.size()).is_none() => format!("count {count} is more than memory can hold"),
            _ if count > 0 && data.is_null() => "buffer is null".into(),
            _ => return Ok(()),
        };
        Err(Error::argument(format!("{verb}: {cause}")))
    }

    pub fn checked(self, call: &Call) -> Result<CheckedCall> {
        let collective = call.collective;
        let ranks = self.ranks as usize;
        if call.root >= ranks {
            return Err(refuse(call, format_args!("root is {}, but there are {ranks} ranks", call.root)));
        }
        let task = Task { collective, ranks: self.ranks, rank: self.rank, root: call.root as Rank };
        let kernel = collective.reduces().then(|| Kernel::new(call.data_type, call.operation, self.isa));
        let kernel = kernel.transpose().map_err(|cause| refuse(call, format_args!("operation: {cause}")))?;
        let size = kernel.map_or(call.data_type.size(), |kernel| kernel.element_size());
        if let Some(cause) = compression::refusal(call, self.is_reproducible) {
            return Err(refuse(call, format_args!("{cause}")));
        }
        let too_large = || refuse(call, format_args!("count is more than memory can hold"));

        // Each side's extent if it holds all blocks, and this rank's block in it.
        let rank = self.rank as usize;
        let (elements, sides, symmetric) = match &call.blocks {
            Some(blocks) if collective.has_blocks() => {
                self.check_blocks(call, blocks)?;
                let total = blocks.of_input().iter().try_fold(0usize, |sum, block| sum.checked_add(block.len()));
                let sides = [blocks.of_input(), blocks.of_output()].map(|side| (extent(side), side[rank].clone()));
                let same = |(a, b): (&Range<usize>, &Range<usize>)| a == b || a.len() + b.len() == 0;
                let symmetric = blocks.of_input().iter().zip(blocks.of_output()).all(same);
                (if call.has_pairwise_counts() { 0 } else { total.ok_or_else(too_large)? }, sides, symmetric)
            }
            None if !collective.has_counts() => {
                let (parts, own) = if collective.has_blocks() { (ranks, rank) } else { (1, 0) };
                let total = call.count.checked_mul(parts).ok_or_else(too_large)?;
                (total, [(); 2].map(|()| (0..total, own * call.count..(own + 1) * call.count)), true)
            }
            _ => {
                return Err(refuse(
                    call,
                    format_args!("counts go with the forms whose names end in v, and only those"),
                ));
            }
        };
        bytes(sides.iter().map(|(all, own)| all.end.max(own.end)).fold(elements, usize::max), size)
            .ok_or_else(too_large)?;

        let [input, output] =
            [(task.input(), &sides[0]), (task.output(), &sides[1])].map(|(holding, (all, own))| match holding {
                BufferExtent::Nothing => (0..0, 0),
                BufferExtent::Own => (0..own.len() * size, own.start * size),
                BufferExtent::All => (all.start * size..all.end * size, 0),
            });
        let in_place = symmetric.then_some(output.1.wrapping_sub(input.1));
        Ok(CheckedCall {
            task,
            kernel,
            element_size: size,
            elements,
            footprint: Footprint { input: input.0, output: output.0, in_place, element_size: size },
        })
    }

    fn check_blocks(self, call: &Call, blocks: &Blocks) -> Result<()> {
        let ranks = self.ranks as usize;
        let rank = self.rank as usize;
        let kind = call.collective.uniform();
        let gathers = matches!(kind, Collective::Allgather | Collective::Gather);
        let sides =
            [("input", &blocks.input, !gathers), ("output", &blocks.output, gathers || kind == Collective::Alltoall)];
        for (name, side, wanted) in sides {
            let wanted = if wanted { ranks } else { 0 };
            if side.len() != wanted {
                return Err(refuse(call, format_args!("{name} counts has {} entries, but needs {wanted}", side.len())));
            }
            if !call.collective.has_counts() && side.iter().any(|block| block.len() != call.count) {
                return Err(refuse(
                    call,
                    format_args!("counts go with the forms whose names end in v, and only those"),
                ));
            }
            if let Some(at) = side.iter().position(|block| block.start > block.end) {
                return Err(refuse(call, format_args!("the {name} block of rank {at} ends before it starts")));
            }
        }
        let mut written: Vec<_> = blocks.output.iter().zip(0..).filter(|(block, _)| block.start < block.end).collect();
        written.sort_by_key(|(block, _)| block.start);
        if let Some([(_, first), (_, second)]) = written.array_windows().find(|[a, b]| a.0.end > b.0.start) {
            return Err(refuse(call, format_args!("the output blocks of rank {first} and rank {second} overlap")));
        }
        let sent = blocks.of_input()[rank].len();
        let received = blocks.of_output()[rank].len();
        if sent != received {
            return Err(refuse(
                call,
                format_args!("by its counts rank {rank} sends itself {sent} elements but receives {received}"),
            ));
        }
        Ok(())
    }
}
