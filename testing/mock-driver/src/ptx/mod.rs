//! Turns the text of a PTX module into instructions for [`crate::gpu`].
//!
//! `syntax` splits the text into statements. `decode` makes instructions of each, with the help of `arithmetic`.
//! `registers` then packs the thousands of virtual registers into a few hundred.

mod arithmetic;
mod decode;
mod registers;
mod syntax;

use std::collections::HashMap;

pub use arithmetic::{Arithmetic, Type};

pub const WARP: usize = 32;
/// A register's value in each thread of a warp.
pub type Lanes = [u64; WARP];
pub type Register = u32;

/// Where shared memory and the kernel's argument lie among generic addresses.
pub const SHARED_WINDOW: u64 = 0xffff_0001 << 32;
pub const ARGUMENT_WINDOW: u64 = 0xffff_0002 << 32;

/// The registers that a launch fills in.
pub const THREAD_INDEX: Register = 0;
pub const BLOCK_INDEX: Register = 1;
pub const BLOCK_COUNT: Register = 2;

#[derive(Clone, Copy, Debug)]
pub enum Source {
    Register(Register),
    Constant(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Gpu,
    System,
}

/// What an access promises. A volatile one counts as relaxed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Weak,
    Relaxed,
    Acquire,
}

/// A load or store, at its first source plus `offset`.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub offset: u64,
    pub element: Type,
    pub order: Order,
}

/// The comments list each one's sources.
pub enum Operation {
    /// Up to four operands.
    Compute(Box<dyn Arithmetic>),
    /// The address.
    Load(Access),
    /// The address, and then the elements.
    Store(Access),
    /// The address and the amount.
    AtomicAdd(Access),
    Fence(Scope),
    Jump(usize),
    /// The instruction to return to.
    Return,
    Exit,
    Trap,
    Sleep,
    /// The members.
    SyncWarp,
    /// The vote and the members.
    Vote {
        is_ballot: bool,
    },
    /// The value, the lane or its distance, the clamp and the members.
    Shuffle {
        is_butterfly: bool,
    },
    /// The barrier, the threads that it awaits, and perhaps a vote.
    Barrier {
        waits: bool,
    },
}

pub struct Instruction {
    pub operation: Operation,
    /// It runs in the threads in which this predicate has this value.
    pub guard: Option<(Register, bool)>,
    pub sources: Vec<Source>,
    pub destinations: Vec<Register>,
    /// Its line in the text.
    pub line: usize,
}

/// A kernel.
#[derive(Clone, Copy)]
pub struct Entry {
    pub start: usize,
    pub argument_bytes: usize,
    pub max_threads: u32,
}

pub struct Module {
    pub code: Vec<Instruction>,
    pub registers: usize,
    pub entries: HashMap<String, Entry>,
}

impl Module {
    /// `dropped_fence` is the number of a fence or acquire to leave out. The error names the line.
    pub fn parse(text: &str, dropped_fence: Option<usize>) -> Result<Self, String> {
        decode::module(&syntax::functions(text)?, dropped_fence)
    }
}
