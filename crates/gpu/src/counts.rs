//! Fits a program to a collective that has a count for each rank.
//!
//! The kernel takes all chunks of a call to be equally long and evenly spaced. So each move of such a program gets a
//! call of its own, with the address and length of its block.

use std::collections::BTreeMap;

use tutti_plan::gpu::Model;
use tutti_plan::segments::Blocks;
use tutti_plan::{BufferExtent, Task};
use tutti_runtime::Call;

use crate::layout::{self, Link, MAX_OP_QUEUES, Place};
use crate::links::Side;
use crate::messages;
use crate::program::{ProgramBuilder, Step};

/// The most ranks for which each send and receive of an alltoallv has an op queue of its own, as it must in place.
pub const MOST_RANKS_IN_PLACE: usize = MAX_OP_QUEUES / 2;

/// A collective with counts on one rank.
pub struct Counts<'a> {
    pub call: &'a Call,
    pub blocks: &'a Blocks,
    pub task: Task,
}

impl Counts<'_> {
    /// For collectives in which all ranks know all counts. Every block is sliced like the longest one, which `common`
    /// describes.
    pub fn bind(&self, builder: &mut ProgramBuilder, common: layout::Call) {
        for step in builder.op_queues.iter_mut().flatten().filter(|step| step.block.is_some()) {
            let length = self.blocks.of_input()[step.owner as usize].len() as u64;
            self.point_at_block(step, layout::Call { total: length, length, fingerprint: 0, ..common });
        }
    }

    /// In an alltoallv only two ranks know the length of their block, so it is cut as a message between them is.
    /// The schedule must have one round.
    pub fn bind_pairs(&self, builder: &mut ProgramBuilder, model: &Model) {
        for step in builder.op_queues.iter_mut().flatten() {
            let link = step.operands().find(|operand| operand.place == Place::Link);
            let is_direct = link.is_none_or(|link| builder.links[link.index as usize].traits & Link::PROXIED == 0);
            let blocks = if side(step) == Some(Side::Receiving) { &self.blocks.output } else { &self.blocks.input };
            let call =
                messages::describe_to_kernel(model, self.call.data_type, blocks[step.owner as usize].len(), is_direct);
            self.point_at_block(step, call);
        }
        if self.task.ranks as usize > MOST_RANKS_IN_PLACE {
            self.share_op_queues(builder);
        }
    }

    fn point_at_block(&self, step: &mut Step, mut call: layout::Call) {
        let offset = |extent, blocks: &[std::ops::Range<usize>]| match extent {
            BufferExtent::All => blocks[step.owner as usize].start.wrapping_mul(self.call.data_type.size()),
            BufferExtent::Own | BufferExtent::Nothing => 0,
        };
        call.input =
            self.call.input.wrapping_add(offset(self.task.input(), self.blocks.of_input())).expose_provenance();
        call.output =
            self.call.output.wrapping_add(offset(self.task.output(), self.blocks.of_output())).expose_provenance();
        step.call = Some(call);
        for operand in step.sources.iter_mut().chain(&mut step.destinations) {
            if matches!(operand.place, Place::Input | Place::Output) {
                operand.index = 0;
            }
        }
    }

    /// Puts several moves in each op queue, ordered by the ring distance from sender to receiver. That is the same at
    /// both ends of a transfer, so no two ranks wait for each other.
    fn share_op_queues(&self, builder: &mut ProgramBuilder) {
        let Task { rank, ranks, .. } = self.task;
        let distance = |step: &Step| match side(step) {
            Some(Side::Receiving) => (rank + ranks - step.owner) % ranks,
            _ => (step.owner + ranks - rank) % ranks,
        };
        let mut steps: Vec<_> = builder.op_queues.drain(..).flatten().collect();
        steps.sort_by_key(distance);
        let mut op_queues = BTreeMap::<_, Vec<_>>::new();
        for step in steps {
            op_queues
                .entry((side(&step), distance(&step) as usize % (MOST_RANKS_IN_PLACE - 1)))
                .or_default()
                .push(step);
        }
        builder.op_queues = op_queues.into_values().collect();
    }
}

/// Which end of a link a move of an alltoallv is. The copy of a rank's own block has none.
fn side(step: &Step) -> Option<Side> {
    if step.sources.iter().any(|source| source.place == Place::Link) {
        Some(Side::Receiving)
    } else {
        step.destinations.iter().any(|destination| destination.place == Place::Link).then_some(Side::Sending)
    }
}
