//! How a call's elements are cut into chunks and segments. Every rank computes the same cut.

use std::sync::Arc;

use tutti_plan::{BufferExtent, Rank, Span, Strategy};

use crate::call::{Blocks, Call};
use crate::check::CheckedCall;
use crate::scratch::SCRATCH_BYTES;
use crate::transfer::context::{Offsets, Piece};

/// A chunk's share of a segment: a few slices, so that what one round wrote is still in cache for the next.
const CHUNK_SEGMENT_BYTES: usize = 256 << 10;
/// How many segments the lanes of a schedule may be spread over.
const SEGMENTS_IN_FLIGHT: usize = 2;
/// The same for a hierarchy: a segment for each of the three stages, and one that waits so that the network never does.
const STAGED_SEGMENTS_IN_FLIGHT: usize = 4;
/// A hierarchy gives up segments in flight before it lets a chunk's share, its shortest message, fall below this.
const LEAST_STAGED_BYTES: usize = 64 << 10;

/// The cut of one call.
#[derive(Clone)]
pub struct Segmentation {
    chunks: u32,
    /// The chunks in a scratch buffer, for one segment.
    room: u32,
    /// The block that each chunk is, if not the one with its number.
    order: Option<Arc<[Rank]>>,
    /// Without `blocks`, every chunk has `least` elements and the first `longer` have one more.
    least: usize,
    longer: usize,
    blocks: Option<Arc<Blocks>>,
    /// Whether the input, and the output, start at this rank's own chunk.
    own: [bool; 2],
    /// The elements of each chunk in one segment.
    segment: usize,
    pub segments: usize,
    /// How many segments may be under way, each with scratch memory of its own; a power of two.
    pub in_flight: usize,
    pub scratch_stride: usize,
}

/// Which offsets of a piece a step uses, for reading and for writing.
pub type Uses = [[bool; 3]; 2];

/// What the cut depends on in a rank's schedule.
pub struct ScheduleShape<'a> {
    pub strategy: &'a Strategy,
    pub chunks: u32,
    /// The block that each chunk is, if not the one with its number.
    pub order: Option<Arc<[Rank]>>,
    pub lanes: usize,
    /// How many scratch buffers it has, and how many chunks each holds.
    pub scratch: u8,
    pub room: u32,
}

impl Segmentation {
    /// `widest` is the size in bytes of an element of scratch, and `wanted_bytes` the bytes that the user wants in a segment.
    pub fn new(
        call: &Call,
        checked: &CheckedCall,
        shape: ScheduleShape,
        widest: usize,
        wanted_bytes: Option<usize>,
    ) -> Self {
        let chunks = shape.chunks as usize;
        let scratch = usize::from(shape.scratch);
        let least = checked.elements / chunks;
        let longer = checked.elements % chunks;
        let longest = match &call.blocks {
            Some(blocks) => blocks.input.iter().chain(&blocks.output).map(ExactSizeIterator::len).max().unwrap_or(0),
            None => least + usize::from(longer > 0),
        };
        let room = shape.room as usize;
        let affordable = |in_flight: usize| SCRATCH_BYTES.checked_div(scratch * in_flight * room).unwrap_or(usize::MAX);
        let asked = wanted_bytes.map(|bytes| bytes / checked.element_size / chunks);
        let roomy =
            affordable(STAGED_SEGMENTS_IN_FLIGHT) >= asked.map_or(LEAST_STAGED_BYTES, |segment| segment * widest);
        let in_flight = match shape.strategy {
            Strategy::Layered(_) if roomy => STAGED_SEGMENTS_IN_FLIGHT,
            _ => shape.lanes.min(SEGMENTS_IN_FLIGHT),
        };
        // Nothing is gained by tiling a schedule that keeps nothing between rounds. For alltoallv this also means that
        // ranks need not agree on the longest block.
        let whole = scratch == 0 && in_flight == 1 && (chunks == 1 || call.collective.has_blocks());
        let wanted = asked.unwrap_or(if whole { longest } else { CHUNK_SEGMENT_BYTES / widest });
        let segment = longest.min(wanted).min(affordable(in_flight) / widest).max(1);
        let own = [checked.task.input(), checked.task.output()].map(|holding| holding == BufferExtent::Own);
        let segments = longest.div_ceil(segment).max(1);
        let in_flight = if segments == 1 { 1 } else { in_flight };
        let scratch_stride = if scratch == 0 { 0 } else { in_flight * room * segment * widest };
        Self {
            chunks: shape.chunks,
            room: shape.room,
            order: shape.order,
            least,
            longer,
            blocks: call.blocks.clone(),
            own,
            segment,
            segments,
            in_flight,
            scratch_stride,
        }
    }

    /// Where a chunk's share of a segment is, and its length: in the input if `by_input`, else in the output.
    #[inline(always)]
    fn locate(&self, chunk: u32, segment: usize, by_input: bool) -> (Offsets, usize) {
        let kept = if chunk < self.room { chunk } else { chunk % self.room } as usize;
        // An alltoall's scratch may have chunks that are no rank's block, but are as long as any.
        let chunk = self.order.as_ref().map_or(chunk, |order| order.get(chunk as usize).copied().unwrap_or(0)) as usize;
        let (input, output, len) = match &self.blocks {
            Some(blocks) => {
                let input = &blocks.of_input()[chunk];
                let output = &blocks.of_output()[chunk];
                (input.start, output.start, if by_input { input.len() } else { output.len() })
            }
            None => {
                let start = chunk * self.least + chunk.min(self.longer);
                (start, start, self.least + usize::from(chunk < self.longer))
            }
        };
        let skipped = segment * self.segment;
        let held = |own: bool, start: usize| if own { skipped } else { start + skipped };
        let scratch = ((segment & (self.in_flight - 1)) * self.room as usize + kept) * self.segment;
        ([held(self.own[0], input), held(self.own[1], output), scratch], len.saturating_sub(skipped).min(self.segment))
    }

    /// Lists the contiguous stretches of one segment of a step that reads the chunks `read` and writes the chunks
    /// `write`.
    #[inline]
    pub fn cut(&self, (read, write): (Span, Span), uses: &Uses, segment: usize, pieces: &mut Vec<Piece>) {
        pieces.clear();
        let mut add = |from: u32, onto: u32| {
            let (read, len) = self.locate(from, segment, uses[0][0]);
            let write = if onto == from { read } else { self.locate(onto, segment, uses[0][0]).0 };
            let follows = |last: &Piece| {
                let sides = [(&last.read, &read, &uses[0]), (&last.write, &write, &uses[1])];
                sides.iter().all(|(last_at, at, used)| (0..3).all(|i| !used[i] || last_at[i] + last.len == at[i]))
            };
            match pieces.last_mut() {
                _ if len == 0 => {}
                Some(last) if follows(last) => last.len += len,
                _ => pieces.push(Piece { len, read, write }),
            }
        };
        // The usual case, without the divisions that walking a span takes. Lowering has reduced the starts.
        if read.len == 1 {
            add(read.first(), write.first());
        } else {
            read.iter(self.chunks).zip(write.iter(self.chunks)).for_each(|(from, onto)| add(from, onto));
        }
    }
}
