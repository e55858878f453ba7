//! The memory from which kernels read their work. The host writes to pinned memory, and each block of that has a copy
//! in GPU memory.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use tutti_cuda::{Device, DeviceMemory, PinnedMemory, Stream};
use tutti_runtime::Result;

use crate::layout::Address;
use crate::{cuda_error, unpoisoned};

/// A block holds about 8,000 work items.
const BLOCK_WORDS: usize = 128 << 10;

struct Block {
    host: PinnedMemory,
    device: DeviceMemory,
    words: usize,
}

/// Words that the host has written.
#[derive(Clone, Copy)]
pub struct Stored {
    pub on_host: Address,
    /// Where they are once they have been [uploaded](Self::upload).
    pub on_device: Address,
    bytes: usize,
}

impl Stored {
    /// Queues the copy to the GPU.
    ///
    /// # Safety
    /// The words must stay stored until it has run.
    pub unsafe fn upload(self, stream: Stream) -> tutti_cuda::Result<()> {
        let [to, from] = [self.on_device, self.on_host].map(std::ptr::with_exposed_provenance_mut);
        // SAFETY: passed on from the caller.
        unsafe { stream.copy(to, from, self.bytes) }
    }

    /// Extends this range by `next`, if that follows it in memory. Returns whether it did.
    pub fn join(&mut self, next: Self) -> bool {
        let follows = self.on_host + self.bytes == next.on_host && self.on_device + self.bytes == next.on_device;
        if follows {
            self.bytes += next.bytes;
        }
        follows
    }
}

impl Block {
    fn new(device: Device, words: usize) -> Result<Self> {
        // The spare word keeps two blocks from being adjacent, so that `Stored::join` never merges across blocks.
        let bytes = (words + 1) * size_of::<u64>();
        let host = PinnedMemory::new(device, bytes).map_err(cuda_error)?;
        Ok(Self { host, device: DeviceMemory::new(device, bytes).map_err(cuda_error)?, words })
    }

    /// No kernel may be using those words, nor any copy whose result matters.
    fn write(&mut self, at: usize, words: &[u64]) -> Stored {
        assert!(at + words.len() <= self.words);
        let start = self.host.as_ptr().cast::<u64>().wrapping_add(at);
        // SAFETY: the range lies in the block.
        unsafe { start.copy_from_nonoverlapping(words.as_ptr(), words.len()) };
        let on_device = self.device.as_ptr().addr() + at * size_of::<u64>();
        Stored { on_host: start.expose_provenance(), on_device, bytes: size_of_val(words) }
    }
}

/// A range of words in one of an [`Arena`]'s blocks.
#[derive(Clone, Copy)]
struct Extent {
    block: usize,
    at: usize,
    words: usize,
}

/// The extents that can be used again, by their length.
type FreeLists = Arc<Mutex<HashMap<usize, Vec<Extent>>>>;

/// Keeps words in an [`Arena`] until it is dropped.
pub struct Reservation {
    extent: Extent,
    free: FreeLists,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        unpoisoned(self.free.lock()).entry(self.extent.words).or_default().push(self.extent);
    }
}

/// Words that outlast a launch: programs, and the work of graphs.
pub struct Arena {
    device: Device,
    blocks: Vec<Block>,
    used: usize,
    free: FreeLists,
}

impl Arena {
    pub fn new(device: Device) -> Result<Self> {
        Ok(Self { device, blocks: vec![Block::new(device, BLOCK_WORDS)?], used: 0, free: FreeLists::default() })
    }

    fn allocate(&mut self, words: usize) -> Result<Extent> {
        if self.blocks.last().is_none_or(|last| self.used + words > last.words) {
            self.blocks.push(Block::new(self.device, words.max(BLOCK_WORDS))?);
            self.used = 0;
        }
        let extent = Extent { block: self.blocks.len() - 1, at: self.used, words };
        self.used += words;
        Ok(extent)
    }

    /// Keeps `words` for the life of the communicator.
    pub fn keep(&mut self, words: &[u64]) -> Result<Stored> {
        let extent = self.allocate(words.len())?;
        Ok(self.blocks[extent.block].write(extent.at, words))
    }

    /// Keeps `words` until the reservation is dropped. An upload of the extent's earlier words may still be queued, but
    /// the upload of these follows it.
    pub fn reserve(&mut self, words: &[u64]) -> Result<(Stored, Reservation)> {
        let length = words.len().next_power_of_two();
        let reused = unpoisoned(self.free.lock()).get_mut(&length).and_then(Vec::pop);
        let extent = reused.map_or_else(|| self.allocate(length), Ok)?;
        let stored = self.blocks[extent.block].write(extent.at, words);
        Ok((stored, Reservation { extent, free: self.free.clone() }))
    }
}

/// A ring of words that are needed until a launch has finished.
struct Ring {
    block: Block,
    /// The launch and first word of each run that is in use, oldest first, and the end of the newest.
    runs: VecDeque<(u64, usize)>,
    end: usize,
}

impl Ring {
    fn new(device: Device, words: usize) -> Result<Self> {
        Ok(Self { block: Block::new(device, words)?, runs: VecDeque::new(), end: 0 })
    }

    fn push(&mut self, words: &[u64], launch: u64, finished: u64) -> Option<Stored> {
        while self.runs.pop_front_if(|run| run.0 <= finished).is_some() {}
        let fits = |at: usize, limit: usize| (at + words.len() <= limit).then_some(at);
        let at = match self.runs.front() {
            Some(&(_, oldest)) if oldest >= self.end => fits(self.end, oldest),
            oldest => fits(self.end, self.block.words).or(fits(0, oldest.map_or(self.block.words, |run| run.1))),
        }?;
        self.runs.push_back((launch, at));
        self.end = at + words.len();
        Some(self.block.write(at, words))
    }
}

/// The work FIFO. It grows when it is full: the launch that would free room may be waiting for a rank whose work this
/// very thread has yet to queue.
pub struct Fifo {
    device: Device,
    rings: Vec<Ring>,
}

impl Fifo {
    pub fn new(device: Device) -> Result<Self> {
        Ok(Self { device, rings: vec![Ring::new(device, BLOCK_WORDS)?] })
    }

    /// Keeps `words`, which are not empty, until `launch` has finished. Launches up to `finished` have.
    pub fn push(&mut self, words: &[u64], launch: u64, finished: u64) -> Result<Stored> {
        loop {
            if let Some(stored) = self.rings.iter_mut().find_map(|ring| ring.push(words, launch, finished)) {
                return Ok(stored);
            }
            let held: usize = self.rings.iter().map(|ring| ring.block.words).sum();
            self.rings.push(Ring::new(self.device, held.max(words.len()))?);
        }
    }
}
