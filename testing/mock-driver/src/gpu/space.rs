//! The address space that the host and all GPUs share.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, Ordering};

use super::GPUS;
use crate::lock;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Pinned,
    Registered,
    Managed,
    Device,
    /// Another process's device memory.
    Imported,
}

#[derive(Clone, Copy)]
pub struct Region {
    pub start: u64,
    pub bytes: u64,
    /// Where the CPU finds the contents. For device memory that is not `start`.
    pub contents: u64,
    pub kind: Kind,
    /// The GPU in whose context it was made.
    pub gpu: usize,
    /// The descriptor of the file that holds it, unless it is registered.
    pub file: i32,
}

impl Region {
    pub fn holds(&self, address: u64, bytes: u64) -> bool {
        address >= self.start && (address - self.start).saturating_add(bytes) <= self.bytes
    }

    pub fn host_address(&self, address: u64) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(address.wrapping_sub(self.start).wrapping_add(self.contents) as usize)
    }

    /// Whether the kernels of `gpu` may use it.
    pub fn is_open_to(&self, gpu: usize) -> bool {
        match self.kind {
            Kind::Device => self.gpu == gpu || PEERS[gpu].load(Ordering::Acquire) >> self.gpu & 1 == 1,
            Kind::Imported => self.gpu == gpu,
            _ => true,
        }
    }
}

/// By their starts.
pub static REGIONS: Mutex<BTreeMap<u64, Region>> = Mutex::new(BTreeMap::new());

/// For each GPU, a bit for each other whose memory it has been given access to.
pub static PEERS: [AtomicU8; GPUS] = [const { AtomicU8::new(0) }; GPUS];

pub fn find(address: u64) -> Option<Region> {
    lock(&REGIONS).range(..=address).next_back().map(|(_, &region)| region).filter(|region| region.holds(address, 1))
}
