//! Runs a kernel on one CPU thread.
//!
//! A `grid` gives its blocks turns, a `block` its warps, and a `warp` runs each instruction for all its threads at
//! once. A block reaches global memory, which `space` maps, through its `cache`.

mod block;
mod cache;
mod grid;
mod memory;
mod registers;
pub mod space;
mod warp;

use std::collections::HashMap;
use std::sync::atomic::{AtomicI32, AtomicU32};
use std::sync::{LazyLock, Mutex};

pub use cache::{IS_PAUSED, PAUSE_AT};
pub use grid::run;

use crate::ptx::{Entry, Module};

pub const GPUS: usize = 4;
pub const MULTIPROCESSORS: u32 = 132;

/// One GPU, and its primary context in this process.
#[derive(Default)]
pub struct Gpu {
    /// The status with which a kernel has broken the context, or zero.
    pub failure: AtomicI32,
    /// The multiprocessors that hold a block.
    occupied: AtomicU32,
    /// Stores to other memory than its own that only a fence of GPU scope has covered.
    unpublished: Mutex<cache::Stores>,
    /// For each block, the lines that it read in the last launch.
    recent: Mutex<HashMap<u32, Vec<u64>>>,
}

pub fn gpu(index: usize) -> &'static Gpu {
    static ALL: LazyLock<[Gpu; GPUS]> = LazyLock::new(Default::default);
    &ALL[index]
}

#[derive(Clone)]
pub struct Launch {
    pub gpu: usize,
    pub module: &'static Module,
    pub entry: Entry,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: usize,
    pub argument: Vec<u8>,
}

/// Why a kernel ended early.
#[derive(Debug)]
pub struct Fault {
    /// CUDA's status for it.
    pub status: i32,
    pub cause: String,
}

impl Fault {
    const ILLEGAL_ADDRESS: i32 = 700;
    const ILLEGAL_INSTRUCTION: i32 = 715;
    const MISALIGNED_ADDRESS: i32 = 716;
    const LAUNCH_FAILED: i32 = 719;

    fn new(status: i32, cause: impl Into<String>) -> Self {
        Self { status, cause: cause.into() }
    }
}
