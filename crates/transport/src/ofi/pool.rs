//! The memory of a worker's packets, which is registered once and used again and again.

use std::io;
use std::mem::MaybeUninit;

use tutti_ofi::{Buffer, Endpoint, Region};

/// The bytes of a packet's head, which its body follows in the slot.
pub const HEAD_BYTES: usize = 64;

const SLOTS_A_SLAB: usize = 8;

/// Hardware pins whole pages, which must not be shared with anything that a forked child needs.
#[repr(align(4096))]
struct Page(#[allow(dead_code, reason = "used through pointers")] [u8; 4096]);

/// Room for one packet, which is its holder's alone.
pub struct Slot {
    pub index: usize,
    pub data: *mut u8,
}

impl Slot {
    pub fn body(&self) -> *mut u8 {
        self.data.wrapping_add(HEAD_BYTES)
    }
}

struct Slab {
    pages: *mut [MaybeUninit<Page>],
    /// For each rail, once it has been used there.
    regions: Vec<Option<Region>>,
}

/// It grows with the packets that are under way at once. It must outlast the endpoints' use of it.
pub struct Pool {
    stride: usize,
    rails: usize,
    slabs: Vec<Slab>,
    /// The indices of the idle slots. The most recently used one is last, since it is the likeliest to be in cache.
    idle: Vec<usize>,
}

impl Pool {
    pub fn new(packet_bytes: usize, rails: usize) -> Self {
        Self { stride: packet_bytes.next_multiple_of(size_of::<Page>()), rails, slabs: Vec::new(), idle: Vec::new() }
    }

    pub fn taken(&self) -> usize {
        self.slabs.len() * SLOTS_A_SLAB - self.idle.len()
    }

    /// The slot `index`, for whoever has taken it and kept only its number.
    pub fn slot(&self, index: usize) -> Slot {
        let slab = self.slabs[index / SLOTS_A_SLAB].pages.cast::<u8>();
        Slot { index, data: slab.wrapping_add(index % SLOTS_A_SLAB * self.stride) }
    }

    pub fn take(&mut self) -> Slot {
        let index = self.idle.pop().unwrap_or_else(|| {
            let first = self.slabs.len() * SLOTS_A_SLAB;
            let pages = Box::into_raw(Box::new_uninit_slice(SLOTS_A_SLAB * self.stride / size_of::<Page>()));
            self.slabs.push(Slab { pages, regions: vec![None; self.rails] });
            self.idle.extend((first + 1..first + SLOTS_A_SLAB).rev());
            first
        });
        self.slot(index)
    }

    pub fn give(&mut self, slot: Slot) {
        self.idle.push(slot.index);
    }

    /// The first `len` bytes of `slot`, as the `endpoint` of `rail` knows them.
    pub fn buffer(&mut self, slot: &Slot, len: usize, rail: usize, endpoint: &mut Endpoint) -> io::Result<Buffer> {
        let Slab { pages, regions } = &mut self.slabs[slot.index / SLOTS_A_SLAB];
        let region = match regions[rail] {
            Some(region) => region,
            None => {
                // SAFETY: the slab has these bytes, and outlasts the endpoint's use of them.
                *regions[rail].insert(unsafe { endpoint.register(pages.cast(), SLOTS_A_SLAB * self.stride, true) }?)
            }
        };
        Ok(Buffer { data: slot.data, len, region })
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: each was a box.
        self.slabs.iter().for_each(|slab| drop(unsafe { Box::from_raw(slab.pages) }));
    }
}
