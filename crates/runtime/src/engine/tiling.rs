//! How a call's elements are cut into chunks and tiles. Every rank computes the same cut.

use std::sync::Arc;

use tutti_plan::{Holding, Span};

use super::frame::{Offsets, Piece};
use super::program::Program;
use crate::call::{Blocks, Call};
use crate::check::Outline;

/// The most scratch memory that a call uses, as long as that leaves a tile one element of each chunk.
pub const SCRATCH_BYTES: usize = 2 << 20;
/// A chunk's share of a tile: a few slices, so that what one round wrote is still in cache for the next.
const CHUNK_TILE_BYTES: usize = 256 << 10;
/// How many tiles the lanes of a schedule may be spread over.
pub const TILES_IN_FLIGHT: usize = 2;

/// The cut of one call.
#[derive(Clone)]
pub struct Tiling {
    chunks: u32,
    /// Without `blocks`, every chunk has `least` elements and the first `longer` have one more.
    least: usize,
    longer: usize,
    blocks: Option<Arc<Blocks>>,
    /// Whether the input, and the output, start at this rank's own chunk.
    own: [bool; 2],
    /// The elements of each chunk in one tile.
    tile: usize,
    pub tiles: usize,
    /// How many tiles have scratch memory of their own.
    in_flight: usize,
    pub scratch_stride: usize,
}

/// Which offsets of a piece a step uses, for reading and for writing.
pub type Uses = [[bool; 3]; 2];

impl Tiling {
    /// `widest` is the size in bytes of an element of scratch.
    pub fn new(call: &Call, outline: &Outline, program: &Program, widest: usize) -> Self {
        let (chunks, scratch) = (program.chunks as usize, usize::from(program.scratch));
        let (least, longer) = (outline.elements / chunks, outline.elements % chunks);
        let longest = match &call.blocks {
            Some(blocks) => blocks.input.iter().chain(&blocks.output).map(ExactSizeIterator::len).max().unwrap_or(0),
            None => least + usize::from(longer > 0),
        };
        let in_flight = program.lanes.len().min(TILES_IN_FLIGHT);
        // Nothing is gained by tiling a schedule that keeps nothing between rounds. For alltoallv this also means that
        // ranks need not agree on the longest block.
        let whole = scratch == 0 && in_flight == 1 && (chunks == 1 || call.collective.has_blocks());
        let bytes = CHUNK_TILE_BYTES.min(SCRATCH_BYTES / (scratch * in_flight * chunks).max(1));
        let tile = if whole { longest } else { longest.min(bytes / widest) }.max(1);
        let own = [outline.task.input(), outline.task.output()].map(|holding| holding == Holding::Own);
        let scratch_stride = if scratch == 0 { 0 } else { in_flight * chunks * tile * widest };
        let tiles = longest.div_ceil(tile).max(1);
        Self {
            chunks: program.chunks,
            least,
            longer,
            blocks: call.blocks.clone(),
            own,
            tile,
            tiles,
            in_flight,
            scratch_stride,
        }
    }

    /// Where a chunk's share of a tile is, and its length: in the input if `by_input`, else in the output.
    #[inline(always)]
    fn locate(&self, chunk: u32, tile: usize, by_input: bool) -> (Offsets, usize) {
        let chunk = chunk as usize;
        let (input, output, len) = match &self.blocks {
            Some(blocks) => {
                let (input, output) = (&blocks.of_input()[chunk], &blocks.of_output()[chunk]);
                (input.start, output.start, if by_input { input.len() } else { output.len() })
            }
            None => {
                let start = chunk * self.least + chunk.min(self.longer);
                (start, start, self.least + usize::from(chunk < self.longer))
            }
        };
        let skipped = tile * self.tile;
        let held = |own: bool, start: usize| if own { skipped } else { start + skipped };
        let scratch = ((tile & (self.in_flight - 1)) * self.chunks as usize + chunk) * self.tile;
        ([held(self.own[0], input), held(self.own[1], output), scratch], len.saturating_sub(skipped).min(self.tile))
    }

    /// Lists the contiguous stretches of one tile of a step that reads the chunks `read` and writes the chunks `write`.
    #[inline]
    pub fn cut(&self, (read, write): (Span, Span), uses: &Uses, tile: usize, pieces: &mut Vec<Piece>) {
        pieces.clear();
        let mut add = |from: u32, onto: u32| {
            let (read, len) = self.locate(from, tile, uses[0][0]);
            let write = if onto == from { read } else { self.locate(onto, tile, uses[0][0]).0 };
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
            add(read.start, write.start);
        } else {
            read.iter(self.chunks).zip(write.iter(self.chunks)).for_each(|(from, onto)| add(from, onto));
        }
    }
}
