//! The collectives that only move data. Ranks may describe the same data by different datatypes, so Tutti moves bytes.
//!
//! # Safety
//! Every function here must get the arguments of the MPI function that it is named after. It reads only those that
//! the standard calls significant on this rank.

use std::ops::Range;
use std::sync::Arc;

use tutti_core::{Blocks, Call, Collective, DataType, Operation};

use super::arguments::Width;
use super::staging::{self, Placed, Side, packed};
use super::taken::{Outcome, Taken, count};
use crate::native::Elements;
use crate::native::abi::Word;

/// The arguments for a buffer: its address, a count and a datatype.
type Buffer = [Word; 3];
/// The arguments for a buffer with a block for each rank: its address, counts, displacements and a datatype.
type BlockBuffer = [Word; 4];

const SHORT_BLOCK_BYTES: usize = 2 << 10;
const PRIVATE_CALLS: u32 = 31;

#[inline]
fn call(collective: Collective, root: usize, bytes: usize) -> Call {
    Call { root, ..Call::new(collective, DataType::U8, Operation::Sum, bytes) }
}

fn call_with(collective: Collective, root: usize, input: Vec<Range<usize>>, output: Vec<Range<usize>>) -> Call {
    Call { blocks: Some(Arc::new(Blocks { input, output })), ..call(collective, root, 0) }
}

#[inline]
fn block(taken: &Taken, width: Width, [buffer, elements, datatype]: Buffer) -> Outcome<Elements> {
    match count(width.value(elements))? {
        // Some MPIs accept any datatype for no elements, and ranks must decide alike.
        0 => taken.elements(buffer, 0, taken.datatype(taken.mpi.byte)?),
        elements => taken.elements(buffer, elements, taken.datatype(datatype)?),
    }
}

/// This rank's block: the one that `buffer` describes, or else the one in place, if there is one. Both must be as long.
#[inline]
fn own_block(taken: &Taken, width: Width, buffer: Buffer, in_place: Option<Elements>) -> Outcome<Elements> {
    let own = match in_place {
        Some(own) if taken.is_in_place(buffer[0]) => return Ok(own),
        _ => block(taken, width, buffer)?,
    };
    match in_place {
        Some(other) if other.bytes() != own.bytes() => Err(taken.wrong_length(own.bytes(), other.bytes())),
        _ => Ok(own),
    }
}

/// All ranks' blocks as one, and this rank's among them.
#[inline]
fn all_blocks(taken: &Taken, width: Width, buffer: Buffer) -> Outcome<(Elements, Elements)> {
    let first = block(taken, width, buffer)?;
    let own = first.slice(first.count.wrapping_mul(taken.rank) as isize, first.count);
    Ok((first.slice(0, first.count.saturating_mul(taken.size)), own))
}

unsafe fn blocks(
    taken: &Taken,
    width: Width,
    [buffer, counts, displacements, datatype]: BlockBuffer,
) -> Outcome<Vec<Elements>> {
    // SAFETY: both arrays have an entry for each rank.
    let entry = |array, rank| unsafe { width.entry(array, rank) };
    let mut first = None;
    let mut blocks = Vec::with_capacity(taken.size);
    for rank in 0..taken.size {
        blocks.push(match (entry(counts, rank)?, first) {
            (0, _) => block(taken, Width::Large, [buffer, 0, datatype])?,
            (elements, Some(first)) => Elements::slice(first, entry(displacements, rank)?, count(elements)?),
            (elements, None) => {
                let first = first.insert(block(taken, Width::Large, [buffer, elements as Word, datatype])?);
                first.slice(entry(displacements, rank)?, first.count)
            }
        });
    }
    Ok(blocks)
}

/// The same with a datatype for each rank, and with displacements in bytes.
unsafe fn typed_blocks(
    taken: &Taken,
    width: Width,
    [buffer, counts, displacements, datatypes]: BlockBuffer,
) -> Outcome<Vec<Elements>> {
    // SAFETY: all three arrays have an entry for each rank.
    let of_rank = |rank| unsafe {
        let start = buffer.wrapping_add_signed(width.entry(displacements, rank)?);
        let datatype = if datatypes == 0 { 0 } else { taken.mpi.abi.handle_at(datatypes, rank) };
        block(taken, Width::Large, [start, width.entry(counts, rank)? as Word, datatype])
    };
    (0..taken.size).map(of_rank).collect()
}

/// Only the root has the counts of `MPI_Gatherv` and `MPI_Scatterv`. Ranks need them all to form a hierarchy, and to
/// find the fastest way to copy long blocks. Short blocks within a host need neither, so after a call with only those,
/// the next [`PRIVATE_CALLS`] do without.
fn share_lengths(taken: &Taken, root: usize, blocks: &[Elements], own: &Elements) -> Outcome<Vec<usize>> {
    let mut lengths = Vec::from_iter((0..taken.size).map(|rank| blocks.get(rank).map_or(0, Elements::bytes)));
    if taken.has_private_counts.get() {
        lengths[taken.rank] = own.bytes();
        return Ok(lengths);
    }
    let share = Call { root, ..Call::new(Collective::Broadcast, DataType::U64, Operation::Sum, taken.size) };
    let data = lengths.as_mut_ptr();
    // SAFETY: the vector has the call's size.
    unsafe { taken.run(&share.between(data, data)) }?;
    if !taken.comm.spans_hosts() && lengths.iter().all(|&bytes| bytes < SHORT_BLOCK_BYTES) {
        taken.private_calls_left.set(PRIVATE_CALLS);
    }
    if lengths[taken.rank] == own.bytes() {
        Ok(lengths)
    } else {
        Err(taken.wrong_length(own.bytes(), lengths[taken.rank]))
    }
}

#[inline]
pub unsafe fn barrier(taken: &Taken, _: Width) -> Outcome {
    // SAFETY: it has no buffers.
    unsafe { taken.run(&call(Collective::Barrier, 0, 0)) }
}

#[inline]
pub unsafe fn bcast(taken: &Taken, width: Width, buffer: Buffer, root: Word) -> Outcome {
    let root = taken.root(root)?;
    let data = [block(taken, width, buffer)?];
    let is_root = root == taken.rank;
    let input = Side::new(if is_root { &data } else { &[] });
    let output = Side { blocks: &data, is_discarded: is_root };
    // SAFETY: see the module.
    unsafe { staging::run(taken, input, output, |_, _| call(Collective::Broadcast, root, data[0].bytes())) }
}

#[inline]
pub unsafe fn allgather(taken: &Taken, width: Width, send: Buffer, receive: Buffer) -> Outcome {
    let (all, in_place) = all_blocks(taken, width, receive)?;
    let own = own_block(taken, width, send, Some(in_place))?;
    // SAFETY: see the module.
    unsafe {
        staging::run(taken, Side::new(&[own]), Side::new(&[all]), |_, _| call(Collective::Allgather, 0, own.bytes()))
    }
}

#[inline]
pub unsafe fn gather(taken: &Taken, width: Width, send: Buffer, receive: Buffer, root: Word) -> Outcome {
    let root = taken.root(root)?;
    let (all, in_place) = (root == taken.rank).then(|| all_blocks(taken, width, receive)).transpose()?.unzip();
    let own = own_block(taken, width, send, in_place)?;
    let describe = |_: Placed, _: Placed| call(Collective::Gather, root, own.bytes());
    // SAFETY: see the module.
    unsafe { staging::run(taken, Side::new(&[own]), Side::new(all.as_slice()), describe) }
}

#[inline]
pub unsafe fn scatter(taken: &Taken, width: Width, send: Buffer, receive: Buffer, root: Word) -> Outcome {
    let root = taken.root(root)?;
    let (all, in_place) = (root == taken.rank).then(|| all_blocks(taken, width, send)).transpose()?.unzip();
    let own = own_block(taken, width, receive, in_place)?;
    let output = Side { blocks: &[own], is_discarded: taken.is_in_place(receive[0]) };
    // SAFETY: see the module.
    unsafe {
        staging::run(taken, Side::new(all.as_slice()), output, |_, _| call(Collective::Scatter, root, own.bytes()))
    }
}

#[inline]
pub unsafe fn alltoall(taken: &Taken, width: Width, send: Buffer, receive: Buffer) -> Outcome {
    let (output, received) = all_blocks(taken, width, receive)?;
    let (input, sent) = if taken.is_in_place(send[0]) { (output, received) } else { all_blocks(taken, width, send)? };
    if sent.bytes() != received.bytes() {
        return Err(taken.wrong_length(sent.bytes(), received.bytes()));
    }
    // SAFETY: see the module.
    unsafe {
        staging::run(taken, Side::new(&[input]), Side::new(&[output]), |_, _| {
            call(Collective::Alltoall, 0, sent.bytes())
        })
    }
}

pub unsafe fn allgatherv(taken: &Taken, width: Width, send: Buffer, receive: BlockBuffer) -> Outcome {
    // SAFETY: see the module.
    unsafe {
        let all = blocks(taken, width, receive)?;
        let own = own_block(taken, width, send, Some(all[taken.rank]))?;
        let describe = |_: Placed, output: Placed| call_with(Collective::Allgatherv, 0, Vec::new(), output.ranges());
        staging::run(taken, Side::new(&[own]), Side::new(&all), describe)
    }
}

pub unsafe fn gatherv(taken: &Taken, width: Width, send: Buffer, receive: BlockBuffer, root: Word) -> Outcome {
    let root = taken.root(root)?;
    // SAFETY: see the module.
    let all = if root == taken.rank { unsafe { blocks(taken, width, receive) }? } else { Vec::new() };
    let own = own_block(taken, width, send, all.get(taken.rank).copied())?;
    let lengths = share_lengths(taken, root, &all, &own)?;
    let describe = |_: Placed, output: Placed| {
        let ranges = if root == taken.rank { output.ranges() } else { packed(lengths.iter().copied()) };
        Call {
            has_private_counts: taken.has_private_counts.get(),
            compression: tutti_core::WireFormat::Plain,
            residual: std::ptr::null_mut(),
            ..call_with(Collective::Gatherv, root, Vec::new(), ranges)
        }
    };
    // SAFETY: see the module.
    unsafe { staging::run(taken, Side::new(&[own]), Side::new(&all), describe) }
}

pub unsafe fn scatterv(taken: &Taken, width: Width, send: BlockBuffer, receive: Buffer, root: Word) -> Outcome {
    let root = taken.root(root)?;
    // SAFETY: see the module.
    let all = if root == taken.rank { unsafe { blocks(taken, width, send) }? } else { Vec::new() };
    let own = own_block(taken, width, receive, all.get(taken.rank).copied())?;
    let lengths = share_lengths(taken, root, &all, &own)?;
    let describe = |input: Placed, _: Placed| {
        let ranges = if root == taken.rank { input.ranges() } else { packed(lengths.iter().copied()) };
        Call {
            has_private_counts: taken.has_private_counts.get(),
            compression: tutti_core::WireFormat::Plain,
            residual: std::ptr::null_mut(),
            ..call_with(Collective::Scatterv, root, ranges, Vec::new())
        }
    };
    let output = Side { blocks: &[own], is_discarded: taken.is_in_place(receive[0]) };
    // SAFETY: see the module.
    unsafe { staging::run(taken, Side::new(&all), output, describe) }
}

unsafe fn exchange(
    taken: &Taken,
    send: BlockBuffer,
    receive: BlockBuffer,
    read: impl Fn(BlockBuffer) -> Outcome<Vec<Elements>>,
) -> Outcome {
    let output = read(receive)?;
    let input = (!taken.is_in_place(send[0])).then(|| read(send)).transpose()?;
    let describe = |input: Placed, output: Placed| call_with(Collective::Alltoallv, 0, input.ranges(), output.ranges());
    // SAFETY: see the module.
    unsafe { staging::run(taken, Side::new(input.as_ref().unwrap_or(&output)), Side::new(&output), describe) }
}

pub unsafe fn alltoallv(taken: &Taken, width: Width, send: BlockBuffer, receive: BlockBuffer) -> Outcome {
    // SAFETY: see the module.
    unsafe { exchange(taken, send, receive, |buffer| blocks(taken, width, buffer)) }
}

pub unsafe fn alltoallw(taken: &Taken, width: Width, send: BlockBuffer, receive: BlockBuffer) -> Outcome {
    // SAFETY: see the module.
    unsafe { exchange(taken, send, receive, |buffer| typed_blocks(taken, width, buffer)) }
}
