//! Runs a short one-shot schedule through the host's [`Board`].
//!
//! All of the schedule's sends become one post of the rank's input, with its blocks packed. Each receive becomes a read
//! of the sender's post. So a call among `n` ranks writes `n` short runs of cache lines, and not one for each pair.

use std::ops::Range;

use tutti_plan::BufferExtent;
use tutti_plan::segments::{Blocks, Segmentation};
use tutti_reduce::{Destination, Source};
use tutti_transport::copy::copy;
use tutti_transport::shm::board::Board;
use tutti_transport::shm::directory::Directory;

use super::program::Program;
use crate::check::CheckedCall;
use crate::transfer::context::{BoundOperand, CallContext, Place};

/// How many polls run without a pause instruction, which takes a fifth of such a call's time.
const EAGER_SPINS: u32 = 256;

/// One rank's part in a call. Offsets are in bytes.
pub struct Posted {
    /// The stretches of the input that make up the post.
    parts: Box<[Range<usize>]>,
    bytes: usize,
    /// Where this rank's data starts in the others' posts.
    share: usize,
    steps: Box<[Step]>,
}

/// A step that writes the output.
struct Step {
    /// Ranks whose posts are read. Nothing stands for this rank's input.
    sources: Box<[Option<u32>]>,
    input: usize,
    output: usize,
    count: usize,
    bytes: usize,
}

impl Posted {
    /// The `program` must have ranks in place of links.
    pub fn compile(
        program: &Program,
        segmentation: &Segmentation,
        call: &CheckedCall,
        blocks: Option<&Blocks>,
    ) -> Self {
        let task = call.task;
        let size = call.element_size;
        let block = |rank: usize| match blocks {
            Some(blocks) => blocks.of_input()[rank].start * size..blocks.of_input()[rank].end * size,
            None => {
                let bytes = call.elements / task.ranks as usize * size;
                rank * bytes..(rank + 1) * bytes
            }
        };
        let mut parts = Vec::<Range<usize>>::with_capacity(1);
        let mut share = 0;
        match task.input() {
            _ if !task.collective.has_blocks() => parts.push(0..call.elements * size),
            BufferExtent::All => {
                share = (0..task.rank as usize).map(|rank| block(rank).len()).sum();
                for block in (0..task.ranks as usize).map(block) {
                    match parts.last_mut() {
                        Some(last) if last.end == block.start => last.end = block.end,
                        _ => parts.push(block),
                    }
                }
            }
            _ => parts.push(0..block(task.rank as usize).len()),
        }

        let mut pieces = Vec::new();
        let mut steps = Vec::new();
        for it in program.lanes[0].moves.iter().filter(|it| !it.transfer.destinations.is_empty()) {
            segmentation.cut(&it.read, &it.written, 0, &mut pieces);
            let source = |operand: &BoundOperand| match operand.place {
                Place::Link(rank) => Some(rank as u32),
                _ => None,
            };
            steps.extend(pieces.iter().map(|piece| Step {
                sources: it.transfer.sources.iter().map(source).collect(),
                input: piece.read.input * size,
                output: piece.written.output * size,
                count: piece.len,
                bytes: piece.len * size,
            }));
        }
        let bytes = parts.iter().map(Range::len).sum();
        Self { parts: parts.into(), bytes, share, steps: steps.into() }
    }

    /// # Safety
    /// The context's input must be valid for the call that this was compiled for.
    #[inline(always)]
    pub unsafe fn post(&self, context: &CallContext, board: &mut Board) {
        board.post(context.fingerprint, self.bytes, |mut room| {
            for part in &self.parts {
                // SAFETY: the caller vouches for the input, and only calls whose inputs fit a post are compiled.
                unsafe { copy(context.input.wrapping_add(part.start), room, part.len()) };
                room = room.wrapping_add(part.len());
            }
        });
    }

    /// Looks for the others' posts, `spins` more times if need be. If all are there, writes the output and returns true.
    ///
    /// # Safety
    /// The context's buffers must be valid for the call that this was compiled for.
    #[inline(always)]
    pub unsafe fn finish(
        &self,
        context: &CallContext,
        board: &mut Board,
        directory: &Directory,
        sources: &mut Vec<Source>,
        spins: u32,
    ) -> bool {
        let mut spun = 0;
        while !board.is_complete(directory) {
            if spun == spins {
                return false;
            }
            if spun >= EAGER_SPINS {
                std::hint::spin_loop();
            }
            spun += 1;
        }
        for step in &self.steps {
            let locate = |source: Option<u32>| match source {
                Some(rank) => board.data(rank).wrapping_add(self.share),
                None => context.input.wrapping_add(step.input),
            };
            let to = context.output.wrapping_add(step.output);
            // SAFETY: every operand has the step's elements. In place, a step's input is its output or is apart from it.
            unsafe {
                match (&*step.sources, &context.format.kernel) {
                    (&[a, b], Some(kernel)) if let Some(pair) = kernel.pair() => {
                        pair(to, locate(a), locate(b), step.count)
                    }
                    (all, Some(kernel)) => {
                        sources.clear();
                        sources.extend(all.iter().map(|&source| Source { data: locate(source), wide: false }));
                        kernel.fold(sources, &[Destination { data: to, wide: false }], step.count, &context.factors);
                    }
                    (only, None) if locate(only[0]) != to => copy(locate(only[0]), to, step.bytes),
                    _ => {}
                }
            }
        }
        board.prepare_next();
        true
    }
}
