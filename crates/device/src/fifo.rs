//! The host memory from which kernels read their work.

use std::collections::VecDeque;

use tutti_driver::{Device, PinnedMemory};
use tutti_runtime::Result;

use crate::cuda_error;
use crate::layout::Address;

/// The FIFO holds about 2,000 work items.
const FIFO_WORDS: usize = 32 << 10;

struct Block {
    memory: PinnedMemory,
    words: usize,
}

impl Block {
    fn new(device: Device, words: usize) -> Result<Self> {
        Ok(Self { memory: PinnedMemory::new(device, words * size_of::<u64>()).map_err(cuda_error)?, words })
    }

    /// No kernel may be using those words.
    fn write(&mut self, at: usize, words: &[u64]) -> Address {
        assert!(at + words.len() <= self.words);
        let start = self.memory.as_ptr().cast::<u64>().wrapping_add(at);
        // SAFETY: the range lies in the block.
        unsafe { start.copy_from_nonoverlapping(words.as_ptr(), words.len()) };
        start.addr()
    }
}

/// Words that stay as long as the communicator: programs, and the work of graphs.
pub struct Arena {
    device: Device,
    blocks: Vec<Block>,
    used: usize,
}

impl Arena {
    pub fn new(device: Device) -> Result<Self> {
        Ok(Self { device, blocks: vec![Block::new(device, FIFO_WORDS)?], used: 0 })
    }

    pub fn keep(&mut self, words: &[u64]) -> Result<Address> {
        if self.blocks.last().is_none_or(|last| self.used + words.len() > last.words) {
            self.blocks.push(Block::new(self.device, words.len().max(FIFO_WORDS))?);
            self.used = 0;
        }
        let (last, at) = (self.blocks.len() - 1, self.used);
        self.used += words.len();
        Ok(self.blocks[last].write(at, words))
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

    fn push(&mut self, words: &[u64], launch: u64, finished: u64) -> Option<Address> {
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
        Ok(Self { device, rings: vec![Ring::new(device, FIFO_WORDS)?] })
    }

    /// Keeps `words`, which are not empty, until `launch` has finished. Launches up to `finished` have.
    pub fn push(&mut self, words: &[u64], launch: u64, finished: u64) -> Result<Address> {
        loop {
            if let Some(address) = self.rings.iter_mut().find_map(|ring| ring.push(words, launch, finished)) {
                return Ok(address);
            }
            let held: usize = self.rings.iter().map(|ring| ring.block.words).sum();
            self.rings.push(Ring::new(self.device, held.max(words.len()))?);
        }
    }
}
