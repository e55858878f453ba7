//! A block's view of global memory, which is as weakly ordered as a GPU may make it.
//!
//! - A plain store stays in the block until a fence, or the end of the kernel.
//! - A fence of GPU scope publishes only stores to this GPU's own memory beyond this GPU.
//! - A plain load gets the line as the block first saw it, until an acquire or a fence.
//! - The bytes of one line that a warp moves in one instruction are seen together, as over NVLink.
//!
//! With `MOCK_CUDA_DELAY_MS`, relaxed stores also become visible in the reverse of their order, relaxed loads are stale
//! for a while, and a launch starts with the lines that the last one read.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use super::space::{self, Kind, Region};
use super::{Fault, gpu};
use crate::ptx::{Order, Scope};
use crate::{lock, variable};

pub const LINE: usize = 128;
/// A block keeps at most so many lines that it has read, and as many that it has written.
const CAPACITY: usize = 4096;
/// How many relaxed loads of a line are stale, if there is a delay.
const STALE_LOADS: u32 = 40;

pub static DELAY: LazyLock<Option<Duration>> =
    LazyLock::new(|| variable("MOCK_CUDA_DELAY_MS").map(Duration::from_millis));

/// A kernel that is about to fetch the line with this address halts, and says so, until the address is changed.
pub static PAUSE_AT: AtomicU64 = AtomicU64::new(0);
pub static IS_PAUSED: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub struct LineHasher(u64);

impl Hasher for LineHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("keys are addresses");
    }

    fn write_u64(&mut self, line: u64) {
        self.0 = line.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(26);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

type ByLine<T> = HashMap<u64, T, BuildHasherDefault<LineHasher>>;
pub type Stores = ByLine<Store>;

/// Where a line is.
#[derive(Clone, Copy)]
pub struct Home {
    line: u64,
    contents: usize,
    /// It is in this GPU's own memory.
    is_local: bool,
}

impl Home {
    fn word(self, index: usize) -> &'static AtomicU64 {
        // SAFETY: the line lies in a mapped page, which is freed only while no kernel runs.
        unsafe { AtomicU64::from_ptr(std::ptr::with_exposed_provenance_mut(self.contents + 8 * index)) }
    }

    /// The end of a line is read first and written last, so whoever sees that sees the rest.
    fn read(self) -> [u8; LINE] {
        let mut bytes = [0; LINE];
        for (index, word) in bytes.as_chunks_mut().0.iter_mut().enumerate().rev() {
            *word = self.word(index).load(Acquire).to_ne_bytes();
        }
        bytes
    }
}

/// Some bytes of a line.
#[derive(Clone)]
pub struct Store {
    pub home: Home,
    bytes: [u8; LINE],
    /// A bit for each byte that counts.
    mask: u128,
}

impl Store {
    pub fn new(home: Home) -> Self {
        Self { home, bytes: [0; LINE], mask: 0 }
    }

    #[inline(always)]
    pub fn put(&mut self, address: u64, bytes: &[u8]) {
        let offset = address as usize % LINE;
        self.bytes[offset..offset + bytes.len()].copy_from_slice(bytes);
        self.mask |= ((1 << bytes.len()) - 1) << offset;
    }

    fn overlay(&self, line: &mut [u8; LINE]) {
        let mut left = self.mask;
        while left != 0 {
            let start = left.trailing_zeros();
            let end = start + (left >> start).trailing_ones();
            line[start as usize..end as usize].copy_from_slice(&self.bytes[start as usize..end as usize]);
            left &= u128::MAX.unbounded_shl(end);
        }
    }

    fn merge_into(self, stores: &mut Stores) {
        let merged = stores.entry(self.home.line).or_insert_with(|| Self::new(self.home));
        self.overlay(&mut merged.bytes);
        merged.mask |= self.mask;
    }

    fn write(&self) {
        for (index, bytes) in self.bytes.as_chunks::<8>().0.iter().enumerate() {
            let mask = (self.mask >> (8 * index)) as u8;
            let word = self.home.word(index);
            if mask == u8::MAX {
                word.store(u64::from_ne_bytes(*bytes), Release);
                continue;
            }
            for at in (0..8).filter(|at| mask >> at & 1 == 1) {
                // SAFETY: the byte is part of that word.
                unsafe { AtomicU8::from_ptr(word.as_ptr().cast::<u8>().add(at)) }.store(bytes[at], Release);
            }
        }
    }
}

struct Fetched {
    bytes: [u8; LINE],
    stale_loads: u32,
}

struct Delayed {
    store: Store,
    /// Stores of one instruction are delayed alike.
    instruction: usize,
    /// Unknown until the block's turn ends.
    due: Option<Instant>,
}

#[derive(Default)]
pub struct Cache {
    gpu: usize,
    fetched: ByLine<Fetched>,
    written: Stores,
    delayed: Vec<Delayed>,
    /// The regions that were used last.
    regions: Vec<Region>,
    /// Every line that was read, if there is a delay.
    history: ByLine<()>,
    /// What each line held at its last relaxed load, to tell polling from progress.
    polled: ByLine<[u8; LINE]>,
}

impl Cache {
    pub fn start(&mut self, gpu_index: usize, block: u32) {
        self.gpu = gpu_index;
        self.regions.clear();
        self.fetched.clear();
        self.polled.clear();
        for line in lock(&gpu(gpu_index).recent).remove(&block).unwrap_or_default() {
            if let Ok(home) = self.locate(line, line) {
                self.fetch(home);
            }
        }
    }

    /// Publishes all, as the end of a kernel does.
    pub fn finish(&mut self, block: u32) {
        self.fence(Scope::System);
        lock(&gpu(self.gpu).recent).insert(block, self.history.drain().map(|(line, ())| line).collect());
    }

    /// The line that holds the bytes from `first` to `last`, if the kernel may use them.
    #[inline]
    pub fn locate(&mut self, first: u64, last: u64) -> Result<Home, Fault> {
        let is_it = |region: &Region| region.holds(first, last - first + 1);
        let region = match self.regions.iter().find(|region| is_it(region)) {
            Some(&known) => known,
            None => {
                let found = space::find(first).filter(|region| is_it(region) && region.is_open_to(self.gpu));
                let stray =
                    || Fault::new(Fault::ILLEGAL_ADDRESS, format!("GPU {} has no memory at {last:#x}", self.gpu));
                self.regions.push(found.ok_or_else(stray)?);
                self.regions[self.regions.len() - 1]
            }
        };
        let line = first - first % LINE as u64;
        let is_local = region.kind == Kind::Device && region.gpu == self.gpu;
        Ok(Home { line, contents: region.host_address(line).expose_provenance(), is_local })
    }

    fn fetch(&mut self, home: Home) -> [u8; LINE] {
        while PAUSE_AT.load(Relaxed) / LINE as u64 == home.line / LINE as u64 {
            IS_PAUSED.store(true, Release);
            std::thread::sleep(Duration::from_millis(1));
        }
        let unpublished = (!home.is_local).then(|| lock(&gpu(self.gpu).unpublished));
        let mut bytes = home.read();
        let delayed = self.delayed.iter().map(|it| &it.store).filter(|store| store.home.line == home.line);
        let others = unpublished.as_ref().and_then(|stores| stores.get(&home.line));
        others
            .into_iter()
            .chain(delayed)
            .chain(self.written.get(&home.line))
            .for_each(|store| store.overlay(&mut bytes));
        if self.fetched.len() == CAPACITY {
            self.fetched.clear();
        }
        self.fetched.insert(home.line, Fetched { bytes, stale_loads: 0 });
        if DELAY.is_some() {
            self.history.insert(home.line, ());
        }
        bytes
    }

    #[inline]
    pub fn load(&mut self, home: Home, order: Order) -> [u8; LINE] {
        match self.fetched.get_mut(&home.line) {
            Some(known) if order == Order::Weak => known.bytes,
            Some(known) if DELAY.is_some() && known.stale_loads < STALE_LOADS => {
                known.stale_loads += 1;
                known.bytes
            }
            _ => self.fetch(home),
        }
    }

    /// Whether a relaxed load has found other bytes than the last one of that line did.
    pub fn is_news(&mut self, home: Home, bytes: &[u8; LINE]) -> bool {
        self.polled.insert(home.line, *bytes).as_ref() != Some(bytes)
    }

    pub fn acquire(&mut self) {
        self.fetched.clear();
    }

    pub fn store(&mut self, store: Store, order: Order, instruction: usize) {
        let line = store.home.line;
        if let Some(known) = self.fetched.get_mut(&line) {
            store.overlay(&mut known.bytes);
        }
        // A loop that stores the same value again and again must not put it off for ever.
        let is_repeat =
            |it: &Delayed| (it.store.home.line, it.store.mask, it.store.bytes) == (line, store.mask, store.bytes);
        if order != Order::Weak && self.delayed.iter().any(is_repeat) {
            return;
        }
        // Stores to one byte keep their order.
        let mut due = None;
        for earlier in
            self.delayed.iter_mut().filter(|it| it.store.home.line == line && it.store.mask & store.mask != 0)
        {
            earlier.store.mask &= !store.mask;
            due = due.or(earlier.due);
        }
        if order == Order::Weak {
            store.merge_into(&mut self.written);
            if self.written.len() >= CAPACITY {
                self.written.drain().for_each(|(_, store)| publish(&store, self.gpu));
            }
            return;
        }
        if let Some(earlier) = self.written.get_mut(&line) {
            earlier.mask &= !store.mask;
        }
        match *DELAY {
            Some(_) => self.delayed.push(Delayed { store, instruction, due }),
            None => publish(&store, self.gpu),
        }
    }

    /// Adds to a word in memory itself, and returns what was there.
    pub fn atomic_add(&mut self, address: u64, amount: u32) -> Result<u32, Fault> {
        let home = self.locate(address, address + 3)?;
        let offset = address as usize % LINE;
        if let Some(earlier) = self.written.get_mut(&home.line) {
            let word = 0xf << offset;
            publish(&Store { mask: earlier.mask & word, ..earlier.clone() }, self.gpu);
            earlier.mask &= !word;
        }
        // SAFETY: the word is aligned, and lies in that line.
        let word = unsafe { AtomicU32::from_ptr(std::ptr::with_exposed_provenance_mut(home.contents + offset)) };
        let old = word.fetch_add(amount, Relaxed);
        if let Some(known) = self.fetched.get_mut(&home.line) {
            known.bytes[offset..offset + 4].copy_from_slice(&old.wrapping_add(amount).to_ne_bytes());
        }
        Ok(old)
    }

    pub fn fence(&mut self, scope: Scope) {
        self.acquire();
        let mut unpublished = lock(&gpu(self.gpu).unpublished);
        if scope == Scope::System {
            unpublished.drain().for_each(|(_, store)| store.write());
        }
        for store in self.written.drain().map(|it| it.1).chain(self.delayed.drain(..).map(|it| it.store)) {
            if scope == Scope::System || store.home.is_local {
                store.write();
            } else {
                store.merge_into(&mut unpublished);
            }
        }
    }

    /// Ends a turn of the block, and publishes the delayed stores that are due. Says whether any are left.
    pub fn tick(&mut self) -> bool {
        let Some(delay) = DELAY.filter(|_| !self.delayed.is_empty()) else { return false };
        let now = Instant::now();
        let mut later_instructions = Vec::new();
        for delayed in self.delayed.iter_mut().rev().filter(|it| it.due.is_none()) {
            if !later_instructions.contains(&delayed.instruction) {
                later_instructions.push(delayed.instruction);
            }
            delayed.due = Some(now + delay * (later_instructions.len() as u32 - 1).min(3));
        }
        let is_due = |it: &mut Delayed| it.due.is_some_and(|due| due <= now);
        self.delayed.extract_if(.., is_due).for_each(|it| publish(&it.store, self.gpu));
        !self.delayed.is_empty()
    }
}

/// Writes to memory, and sees to it that no earlier store of that GPU follows.
fn publish(store: &Store, gpu_index: usize) {
    let mut unpublished = (!store.home.is_local).then(|| lock(&gpu(gpu_index).unpublished));
    if let Some(earlier) = unpublished.as_mut().and_then(|stores| stores.get_mut(&store.home.line)) {
        earlier.mask &= !store.mask;
    }
    store.write();
}
