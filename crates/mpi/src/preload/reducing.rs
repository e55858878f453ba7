//! The collectives that reduce. All ranks name the same datatype and operation, so each decides alike by them.
//!
//! # Safety
//! Every function here must get the arguments of the MPI function that it is named after.

use std::sync::Arc;

use tutti_core::{Blocks, Call, Collective};

use super::arguments::Width;
use super::pairs::{self, LOCATED_BYTES};
use super::report::Reason;
use super::staging::{self, Side, packed};
use super::taken::{Outcome, Taken, count};
use crate::element::{Conversion, Reduction};
use crate::native::abi::Word;
use crate::native::{Datatype, Direction, Elements};

/// The addresses of the input and the output.
type Buffers = [Word; 2];
/// The datatype and the operation.
type Kind = [Word; 2];

struct Reducing<'a> {
    taken: &'a Taken,
    datatype: Datatype,
    reduction: Reduction,
}

impl<'a> Reducing<'a> {
    #[inline]
    fn new(taken: &'a Taken, [datatype, op]: Kind) -> Outcome<Self> {
        let op = taken.mpi.op(op).ok_or(Reason::Reduction)?;
        let datatype = taken.datatype(datatype)?;
        let reduction = datatype.element.and_then(|element| Reduction::of(element, op)).ok_or(Reason::Reduction)?;
        Ok(Self { taken, datatype, reduction })
    }

    /// Runs `call`, which reads and writes that many elements on this rank.
    #[inline]
    unsafe fn run(&self, call: Call, [send, receive]: Buffers, read: usize, written: usize) -> Outcome {
        let Self { taken, datatype, reduction } = *self;
        let input = taken.elements(if taken.is_in_place(send) { receive } else { send }, read, datatype)?;
        let output = taken.elements(receive, written, datatype)?;
        // SAFETY: see the module.
        unsafe {
            match reduction.conversion {
                None => staging::run(taken, Side::new(&[input]), Side::new(&[output]), |_, _| call.clone()),
                Some(conversion) => self.run_converted(call, conversion, input, output),
            }
        }
    }

    #[inline(never)]
    unsafe fn run_converted(&self, call: Call, conversion: Conversion, input: Elements, output: Elements) -> Outcome {
        let Self { taken, reduction: Reduction { data_type, .. }, .. } = *self;
        let mut from = vec![0; input.bytes()];
        // SAFETY: see the module; the vector has room for the input.
        unsafe { Side::new(&[input]).copy(taken, Direction::Pack, from.as_mut_ptr()) }?;
        let mut to = match conversion {
            Conversion::ToTruthValues => {
                for integer in from.chunks_exact_mut(data_type.size()) {
                    let is_true = integer.iter().any(|&byte| byte != 0);
                    integer.fill(0);
                    integer[0] = is_true.into();
                }
                vec![0; output.bytes()]
            }
            Conversion::ToLocated(index_type) => {
                from = pairs::to_located(&from, data_type, index_type);
                vec![0; output.count * LOCATED_BYTES]
            }
        };
        // SAFETY: the vectors have the call's sizes.
        unsafe { taken.run(&call.between(from.as_ptr(), to.as_mut_ptr())) }?;
        if let Conversion::ToLocated(index_type) = conversion {
            to = pairs::from_located(&to, data_type, index_type);
        }
        // SAFETY: see the module; the vector holds the whole output.
        unsafe { Side::new(&[output]).copy(taken, Direction::Unpack, to.as_mut_ptr()) }
    }
}

/// A collective on one vector, in which this rank may have no output.
#[inline]
unsafe fn of_vector(
    taken: &Taken,
    collective: Collective,
    root: usize,
    buffers: Buffers,
    elements: isize,
    kind: Kind,
) -> Outcome {
    let reducing = Reducing::new(taken, kind)?;
    let elements = count(elements)?;
    let has_output =
        tutti_core::task(collective, root, taken.rank, taken.size)?.output() != tutti_plan::BufferExtent::Nothing;
    let call = Call { root, ..reducing.reduction.call(collective, elements) };
    // SAFETY: see the module.
    unsafe { reducing.run(call, buffers, elements, if has_output { elements } else { 0 }) }
}

#[inline]
pub unsafe fn allreduce(taken: &Taken, width: Width, buffers: Buffers, elements: Word, kind: Kind) -> Outcome {
    // SAFETY: see the module.
    unsafe { of_vector(taken, Collective::Allreduce, 0, buffers, width.value(elements), kind) }
}

#[inline]
pub unsafe fn reduce(taken: &Taken, width: Width, buffers: Buffers, elements: Word, kind: Kind, root: Word) -> Outcome {
    // SAFETY: see the module.
    unsafe { of_vector(taken, Collective::Reduce, taken.root(root)?, buffers, width.value(elements), kind) }
}

#[inline]
pub unsafe fn scan(taken: &Taken, width: Width, buffers: Buffers, elements: Word, kind: Kind) -> Outcome {
    // SAFETY: see the module.
    unsafe { of_vector(taken, Collective::Scan, 0, buffers, width.value(elements), kind) }
}

#[inline]
pub unsafe fn exscan(taken: &Taken, width: Width, buffers: Buffers, elements: Word, kind: Kind) -> Outcome {
    // SAFETY: see the module.
    unsafe { of_vector(taken, Collective::ExclusiveScan, 0, buffers, width.value(elements), kind) }
}

#[inline]
pub unsafe fn reduce_scatter_block(
    taken: &Taken,
    width: Width,
    buffers: Buffers,
    elements: Word,
    kind: Kind,
) -> Outcome {
    let reducing = Reducing::new(taken, kind)?;
    let elements = count(width.value(elements))?;
    let call = reducing.reduction.call(Collective::ReduceScatter, elements);
    // SAFETY: see the module.
    unsafe { reducing.run(call, buffers, elements.saturating_mul(taken.size), elements) }
}

pub unsafe fn reduce_scatter(taken: &Taken, width: Width, buffers: Buffers, counts: Word, kind: Kind) -> Outcome {
    let reducing = Reducing::new(taken, kind)?;
    // SAFETY: the array has an entry for each rank.
    let count_of = |rank| count(unsafe { width.entry(counts, rank) }?);
    let total = (0..taken.size).try_fold(0_usize, |total, rank| count_of(rank).map(|it| total.saturating_add(it)))?;
    let own = count_of(taken.rank)?;
    let lengths = (0..taken.size).flat_map(count_of).map(|elements| elements.saturating_mul(reducing.reduction.lanes));
    let blocks = Some(Arc::new(Blocks { input: packed(lengths), output: Vec::new() }));
    let call = Call { blocks, ..reducing.reduction.call(Collective::ReduceScatterv, 0) };
    // SAFETY: see the module.
    unsafe { reducing.run(call, buffers, total, own) }
}
