//! Gives Tutti a program's buffers as plain bytes in host memory: where they lie if it can, or else as a copy.

use std::ops::Range;

use tutti_core::{Call, Error, ErrorKind};

use super::taken::{Outcome, Stop, Taken};
use crate::native::{Direction, Elements};

/// Memory for a copy, which is not initialised.
pub struct Scratch(Vec<u8>);

impl Scratch {
    pub fn new(bytes: usize) -> Outcome<Self> {
        let mut memory = Vec::new();
        let refused = |_| Error::new(ErrorKind::System, format!("there is no memory for a copy of {bytes} bytes"));
        memory.try_reserve_exact(bytes).map_err(refused)?;
        Ok(Self(memory))
    }

    pub fn start(&mut self) -> *mut u8 {
        self.0.as_mut_ptr()
    }
}

/// The input or the output of a call on this rank. It has no blocks if the rank does not use it.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub blocks: &'a [Elements],
    /// An output that already holds its result, and so is not written.
    pub is_discarded: bool,
}

impl<'a> Side<'a> {
    #[inline]
    pub fn new(blocks: &'a [Elements]) -> Self {
        Self { blocks, is_discarded: false }
    }

    /// The lowest address of any data, if Tutti can use all blocks where they lie.
    #[inline]
    fn plain_start(&self) -> Option<*mut u8> {
        if let [only] = self.blocks {
            return only.is_plain().then_some(only.start);
        }
        let starts = self.blocks.iter().filter(|block| block.bytes() > 0).map(|block| block.start);
        self.blocks.iter().all(Elements::is_plain).then(|| starts.min().unwrap_or_default())
    }

    fn bytes(&self) -> usize {
        self.blocks.iter().map(Elements::bytes).fold(0, usize::saturating_add)
    }

    /// # Safety
    /// The blocks must be valid, and `packed` must have room for all of them.
    pub unsafe fn copy(&self, taken: &Taken, direction: Direction, mut packed: *mut u8) -> Outcome {
        for &block in self.blocks.iter().filter(|_| !self.is_discarded) {
            // SAFETY: passed on from the caller. The other ranks must not wait for one that has failed.
            unsafe { taken.mpi.copy(direction, block, packed) }.inspect_err(|_| taken.comm.cancel())?;
            packed = packed.wrapping_add(block.bytes());
        }
        Ok(())
    }
}

/// Where a side's bytes are.
#[derive(Clone, Copy)]
pub struct Placed<'a> {
    start: *mut u8,
    blocks: &'a [Elements],
    is_packed: bool,
}

impl Placed<'_> {
    /// Each block's bytes, counted from the start.
    pub fn ranges(&self) -> Vec<Range<usize>> {
        let place = |block: &Elements| match block.bytes() {
            0 => 0..0,
            bytes => {
                block.start.addr() - self.start.addr()..(block.start.addr() - self.start.addr()).saturating_add(bytes)
            }
        };
        if self.is_packed {
            packed(self.blocks.iter().map(Elements::bytes))
        } else {
            self.blocks.iter().map(place).collect()
        }
    }
}

/// Blocks of these lengths that follow each other.
pub fn packed(lengths: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let mut end = 0_usize;
    let place = |length| {
        let start = end;
        end = start.saturating_add(length);
        start..end
    };
    lengths.map(place).collect()
}

/// Runs the call that `describe` gives for the places of the `input` and the `output`.
///
/// # Safety
/// The blocks must be valid, and the call must touch nothing else.
#[inline]
pub unsafe fn run(taken: &Taken, input: Side, output: Side, describe: impl Fn(Placed, Placed) -> Call) -> Outcome {
    if let (Some(from), Some(to)) = (input.plain_start(), output.plain_start()) {
        let from = Placed { start: from, blocks: input.blocks, is_packed: false };
        let to = Placed { start: to, blocks: output.blocks, is_packed: false };
        let call = describe(from, to).between(from.start, to.start);
        // SAFETY: passed on from the caller.
        match unsafe { taken.run(&call) } {
            Ok(()) => {
                let is_predefined = input.blocks.iter().chain(output.blocks).all(|it| it.datatype.element.is_some());
                taken.translated.set(is_predefined.then_some(call));
                return Ok(());
            }
            // The two sides overlap, but not as a call in place has them. Nothing has been sent.
            Err(Stop::Fail(error)) if error.kind() == ErrorKind::InvalidArgument => {}
            outcome => return outcome,
        }
    }
    // SAFETY: passed on from the caller.
    unsafe { run_on_copies(taken, input, output, &describe) }
}

/// # Safety
/// As for [`run`].
#[inline(never)]
unsafe fn run_on_copies(
    taken: &Taken,
    input: Side,
    output: Side,
    describe: &dyn Fn(Placed, Placed) -> Call,
) -> Outcome {
    let plain_input = input.plain_start();
    // The sides may overlap, so at least one is a copy.
    let plain_output = output.plain_start().filter(|_| plain_input.is_none());
    let mut input_copy = Scratch::new(if plain_input.is_none() { input.bytes() } else { 0 })?;
    let mut output_copy = Scratch::new(if plain_output.is_none() { output.bytes() } else { 0 })?;
    let from = Placed {
        start: plain_input.unwrap_or(input_copy.start()),
        blocks: input.blocks,
        is_packed: plain_input.is_none(),
    };
    let to = Placed {
        start: plain_output.unwrap_or(output_copy.start()),
        blocks: output.blocks,
        is_packed: plain_output.is_none(),
    };
    // SAFETY: passed on from the caller, and each copy has room for its side.
    unsafe {
        if from.is_packed {
            input.copy(taken, Direction::Pack, from.start)?;
        }
        taken.run(&describe(from, to).between(from.start, to.start))?;
        if to.is_packed {
            output.copy(taken, Direction::Unpack, to.start)?;
        }
    }
    Ok(())
}
