//! How a call in host memory is cut into chunks and segments. Every rank computes the same cut.
//!
//! A segment is the same element range of every chunk. The engine runs the schedule once for each, which bounds the
//! scratch memory. [`gpu::Slicing`](crate::gpu::Slicing) is the cut on a GPU.

use std::ops::Range;
use std::sync::Arc;

use crate::{BufferExtent, Operand, Rank, Schedule, Span, Strategy, Task, WireFormat};

/// The most scratch memory that a call uses, as long as that leaves a segment one element of each chunk.
pub const SCRATCH_BYTES: usize = 2 << 20;
/// A chunk's share of a segment: a few slices, so that what one round wrote is still in cache for the next.
const CHUNK_SEGMENT_BYTES: usize = 256 << 10;
/// A chunk's share where a reduction across hosts needs no scratch memory. Uncut, its send would fill the sockets'
/// buffers far ahead of its receive, and the data would leave the cache. Each segment waits for one hop, so it is long.
const NETWORK_SEGMENT_BYTES: usize = 512 << 10;
/// How many segments a hierarchy has in flight if it can: one for each of the three stages, and one that waits so
/// that the network never does.
const STAGED_SEGMENTS_IN_FLIGHT: usize = 4;
/// A hierarchy gives up segments in flight before it lets a chunk's share, its shortest message, fall below this.
const LEAST_STAGED_BYTES: usize = 64 << 10;

/// Where each rank's block lies, in elements. A side that holds only one block is left empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Blocks {
    /// For `reduce_scatterv`, `scatterv` and `alltoallv`.
    pub input: Vec<Range<usize>>,
    /// For `allgatherv`, `gatherv` and `alltoallv`.
    pub output: Vec<Range<usize>>,
}

impl Blocks {
    /// The input's blocks, or the output's if the input holds only one.
    #[inline]
    pub fn of_input(&self) -> &[Range<usize>] {
        if self.input.is_empty() { &self.output } else { &self.input }
    }

    /// The output's blocks, or the input's if the output holds only one.
    #[inline]
    pub fn of_output(&self) -> &[Range<usize>] {
        if self.output.is_empty() { &self.input } else { &self.output }
    }

    /// The elements of the longest block.
    pub fn longest(&self) -> usize {
        self.input.iter().chain(&self.output).map(Range::len).max().unwrap_or(0)
    }
}

/// From the first element of any block to the last.
pub fn extent(blocks: &[Range<usize>]) -> Range<usize> {
    let filled = blocks.iter().filter(|block| block.start < block.end).cloned();
    filled.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
}

/// What the cut depends on in a schedule. All but the task is the same on every rank.
#[derive(Clone)]
pub struct Dimensions {
    /// Whose part in which collective it is.
    pub task: Task,
    chunks: u32,
    order: Option<Arc<[Rank]>>,
    scratch_buffers: usize,
    scratch_chunks: u32,
    least_in_flight: usize,
    is_layered: bool,
    /// The format of the call's transfers between hosts.
    pub wire: WireFormat,
}

impl Dimensions {
    /// Those of the `schedule` that `strategy` gives for `task`.
    pub fn new(strategy: &Strategy, task: Task, schedule: &Schedule) -> Self {
        Self {
            task,
            chunks: schedule.chunks,
            order: schedule.order.clone(),
            scratch_buffers: schedule.scratch.into(),
            scratch_chunks: schedule.scratch_chunks,
            least_in_flight: schedule.segments_in_flight(),
            is_layered: match strategy {
                Strategy::Layered(_) => true,
                // The lanes of given schedules may be the stages of a hierarchy.
                Strategy::Flat(algorithm) => !algorithm.is_built_in() && schedule.lanes.len() > 1,
            },
            wire: WireFormat::Plain,
        }
    }

    /// How many scratch buffers the schedule has.
    pub fn scratch_buffers(&self) -> usize {
        self.scratch_buffers
    }
}

/// What the cut depends on in a call.
pub struct Sizes {
    /// The elements of the larger buffer.
    pub elements: usize,
    /// For the collectives with a count for each rank.
    pub blocks: Option<Arc<Blocks>>,
    /// The bytes of one of the caller's elements.
    pub element_bytes: usize,
    /// The bytes of an element in scratch memory.
    pub wide_bytes: usize,
    /// The bytes of the larger buffer that the user or the tuning table wants in a segment.
    pub segment_bytes: Option<usize>,
    /// Whether the communicator has ranks on more than one host.
    pub spans_hosts: bool,
}

/// Where a stretch of elements starts in each kind of buffer.
#[derive(Clone, Copy, Default)]
pub struct Offsets {
    /// In the caller's input.
    pub input: usize,
    /// In the caller's output.
    pub output: usize,
    /// In every scratch buffer.
    pub scratch: usize,
}

/// A stretch of a step that is contiguous in all its operands.
#[derive(Clone, Copy, Default)]
pub struct Piece {
    /// In elements.
    pub len: usize,
    /// For the sources.
    pub read: Offsets,
    /// For the destinations.
    pub written: Offsets,
}

/// The chunks that one side of a step works on, and the kinds of buffer in which it does.
#[derive(Clone, Copy)]
pub struct Access {
    span: Span,
    uses_input: bool,
    uses_output: bool,
    uses_scratch: bool,
}

impl Access {
    /// For a step's sources, or its destinations.
    pub fn new(span: Span, operands: &[Operand]) -> Self {
        Self {
            span,
            uses_input: operands.contains(&Operand::Input),
            uses_output: operands.contains(&Operand::Output),
            uses_scratch: operands.iter().any(|operand| matches!(operand, Operand::Scratch(..))),
        }
    }

    /// Whether `next` is `len` elements after `first`, in all buffers that are used.
    #[inline(always)]
    fn is_contiguous(&self, first: &Offsets, len: usize, next: &Offsets) -> bool {
        (!self.uses_input || first.input + len == next.input)
            && (!self.uses_output || first.output + len == next.output)
            && (!self.uses_scratch || first.scratch + len == next.scratch)
    }
}

/// The cut of one call.
#[derive(Clone)]
pub struct Segmentation {
    chunks: u32,
    /// The chunks in a scratch buffer, for one segment.
    scratch_chunks: u32,
    /// The block that each chunk is, if not the one with its number.
    order: Option<Arc<[Rank]>>,
    /// The chunks in a block.
    parts: u32,
    /// Without `blocks`, every block has `least` elements and the first `longer` have one more.
    least: usize,
    longer: usize,
    blocks: Option<Arc<Blocks>>,
    /// The buffer holds only this rank's own chunk.
    is_input_own: bool,
    is_output_own: bool,
    /// Whether neighbouring chunks may be one piece. In int8 they may not, since both ends of a link cut the same
    /// blocks from a piece, and their chunks may lie differently.
    joins_chunks: bool,
    /// The elements of each chunk in one segment.
    pub segment: usize,
    /// How many segments there are; at least one.
    pub segments: usize,
    /// How many segments may be under way, each with scratch memory of its own; a power of two.
    pub in_flight: usize,
    /// The bytes of one scratch buffer.
    pub scratch_stride: usize,
}

impl Segmentation {
    /// Cuts a call.
    pub fn new(dimensions: &Dimensions, sizes: Sizes) -> Self {
        let &Dimensions { task, scratch_buffers, least_in_flight, .. } = dimensions;
        let Sizes { elements, blocks, element_bytes, wide_bytes, segment_bytes, spans_hosts } = sizes;
        let chunks = dimensions.chunks as usize;
        let scratch_chunks = dimensions.scratch_chunks as usize;
        let parts = task.parts(dimensions.chunks);
        let block_count = chunks / parts as usize;
        let longest_block = blocks.as_ref().map_or(elements.div_ceil(block_count), |blocks| blocks.longest());
        let longest = longest_block.div_ceil(parts as usize);
        let asked = segment_bytes.map(|bytes| bytes / element_bytes / chunks);

        // The bytes of a chunk's share that scratch memory has room for.
        let affordable = |in_flight: usize| {
            SCRATCH_BYTES.checked_div(scratch_buffers * in_flight * scratch_chunks).unwrap_or(usize::MAX)
        };
        let has_room_for_stages =
            affordable(STAGED_SEGMENTS_IN_FLIGHT) >= asked.map_or(LEAST_STAGED_BYTES, |segment| segment * wide_bytes);
        let in_flight =
            if dimensions.is_layered && has_room_for_stages { STAGED_SEGMENTS_IN_FLIGHT } else { least_in_flight };

        // Segments gain little if the schedule keeps nothing between rounds. For alltoallv this also means that ranks
        // need not agree on the longest block.
        let keeps_nothing = scratch_buffers == 0 && in_flight == 1 && (chunks == 1 || task.collective.has_blocks());
        // Int8 gets as many bytes on the wire in each round as plain data does.
        let is_quantised = dimensions.wire == WireFormat::Int8;
        let usual = if is_quantised { CHUNK_SEGMENT_BYTES } else { CHUNK_SEGMENT_BYTES / wide_bytes };
        let wanted = match asked {
            Some(asked) => asked,
            None if !keeps_nothing => usual,
            None if spans_hosts && task.collective.reduces() && !is_quantised => NETWORK_SEGMENT_BYTES / element_bytes,
            None => longest,
        };
        let segment = longest.min(wanted).min(affordable(in_flight) / wide_bytes).max(1);
        let segments = longest.div_ceil(segment).max(1);
        let in_flight = if segments == 1 { 1 } else { in_flight };
        Self {
            chunks: dimensions.chunks,
            scratch_chunks: dimensions.scratch_chunks,
            order: dimensions.order.clone(),
            parts,
            least: elements / block_count,
            longer: elements % block_count,
            blocks,
            is_input_own: task.input() == BufferExtent::Own,
            is_output_own: task.output() == BufferExtent::Own,
            joins_chunks: !is_quantised,
            segment,
            segments,
            in_flight,
            scratch_stride: if scratch_buffers == 0 { 0 } else { in_flight * scratch_chunks * segment * wide_bytes },
        }
    }

    /// Where a chunk's share of a segment is, and its length: in the input if `by_input`, else in the output.
    #[inline(always)]
    fn locate(&self, chunk: u32, segment: usize, by_input: bool) -> (Offsets, usize) {
        let in_scratch = if chunk < self.scratch_chunks { chunk } else { chunk % self.scratch_chunks } as usize;
        // An alltoall's scratch may have chunks that are no rank's block, but are as long as any.
        let block = self.order.as_ref().map_or(chunk, |order| order.get(chunk as usize).copied().unwrap_or(0)) as usize;
        let (block, part) = if self.parts == 1 { (block, 0) } else { self.block_and_part(chunk) };
        let (input, output, len) = match &self.blocks {
            Some(blocks) => {
                let input = &blocks.of_input()[block];
                let output = &blocks.of_output()[block];
                (input.start, output.start, if by_input { input.len() } else { output.len() })
            }
            None => {
                let start = block * self.least + block.min(self.longer);
                (start, start, self.least + usize::from(block < self.longer))
            }
        };
        let within = if self.parts == 1 { 0..len } else { self.part_of(len, part) };
        let skipped = within.start + segment * self.segment;
        let offsets = Offsets {
            input: if self.is_input_own { skipped } else { input + skipped },
            output: if self.is_output_own { skipped } else { output + skipped },
            scratch: ((segment & (self.in_flight - 1)) * self.scratch_chunks as usize + in_scratch) * self.segment,
        };
        (offsets, within.end.saturating_sub(skipped).min(self.segment))
    }

    /// Chunks beyond the last block are in an alltoall's scratch, and count as parts of block 0.
    #[cold]
    fn block_and_part(&self, chunk: u32) -> (usize, usize) {
        let block = if chunk < self.chunks { chunk / self.parts } else { 0 };
        (block as usize, (chunk % self.parts) as usize)
    }

    /// The elements of one part in a block of `len`. The first parts may have one more than the others.
    #[cold]
    fn part_of(&self, len: usize, part: usize) -> Range<usize> {
        let parts = self.parts as usize;
        let start = |part: usize| part * (len / parts) + part.min(len % parts);
        start(part)..start(part + 1)
    }

    /// Lists the contiguous stretches of one segment of a step.
    #[inline]
    pub fn cut(&self, sources: &Access, destinations: &Access, segment: usize, pieces: &mut Vec<Piece>) {
        pieces.clear();
        let mut add = |from: u32, onto: u32| {
            let (read, len) = self.locate(from, segment, sources.uses_input);
            let written = if onto == from { read } else { self.locate(onto, segment, sources.uses_input).0 };
            let follows = |last: &Piece| {
                sources.is_contiguous(&last.read, last.len, &read)
                    && destinations.is_contiguous(&last.written, last.len, &written)
            };
            match pieces.last_mut() {
                _ if len == 0 => {}
                Some(last) if self.joins_chunks && follows(last) => last.len += len,
                _ => pieces.push(Piece { len, read, written }),
            }
        };
        // The usual case, without the divisions that walking a span takes. Unrolling has reduced the starts.
        if sources.span.len == 1 {
            add(sources.span.first(), destinations.span.first());
        } else {
            for (from, onto) in sources.span.iter(self.chunks).zip(destinations.span.iter(self.chunks)) {
                add(from, onto);
            }
        }
    }
}
