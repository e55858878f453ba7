//! Calls that carry bytes of any length: first the lengths travel, and then the bytes.
//!
//! Both steps are made here, since in Python a signal handler could run between them.

use std::ops::Range;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use tutti_core::{Blocks, Call, DataType, Incoming, Meaning, Operation, Status, Work};
use tutti_plan::{Collective, Task};

use crate::error::invalid;

/// What a rank has got, one part after the other, and each part's length.
pub type Parts<'py> = (Bound<'py, PyByteArray>, Vec<usize>);

/// Makes `collective` of the parts that lie one after the other in `data`. A rank gives one for each rank in a scatter
/// or an alltoall, and otherwise one. `run` is given calls whose buffers are valid until it returns.
pub fn collective<'py>(
    py: Python<'py>,
    task: Task,
    data: &[u8],
    mut sent: Vec<usize>,
    run: impl Fn(Work) -> PyResult<Status>,
) -> PyResult<Parts<'py>> {
    use Collective::*;
    let collective = task.collective;
    let [rank, ranks, root] = [task.rank, task.ranks, task.root].map(|number| number as usize);
    let wanted = if matches!(collective, Scatterv | Alltoallv) { ranks } else { 1 };
    if sent.len() != wanted || sent.iter().try_fold(0_usize, |sum, &len| sum.checked_add(len)) != Some(data.len()) {
        return Err(invalid(format!("{collective}: the parts do not fit the data")));
    }
    let run = |call| run(Work::Collective(call));
    let lengths = |collective, count| Call::new(collective, DataType::U64, Operation::Sum, count);
    let mut got = vec![0; ranks];
    if matches!(collective, Broadcast | Scatterv) {
        let known = sent.as_mut_ptr();
        run(Call { root, ..lengths(Broadcast, sent.len()).between(known, known) })?;
        got = vec![sent[rank % sent.len()]];
    } else {
        let exchange = if collective == Alltoallv { Alltoall } else { Allgather };
        run(lengths(exchange, 1).between(sent.as_ptr(), got.as_mut_ptr()))?;
    }

    let (count, blocks) = match collective {
        Broadcast => (got[0], None),
        Scatterv => (0, Some(Blocks { input: ranges(&sent), output: Vec::new() })),
        Alltoallv => (0, Some(Blocks { input: ranges(&sent), output: ranges(&got) })),
        _ => (0, Some(Blocks { input: Vec::new(), output: ranges(&got) })),
    };
    if collective == Gatherv && rank != root {
        got.clear();
    }
    let call =
        Call { root, blocks: blocks.map(Arc::new), ..Call::new(collective, DataType::U8, Operation::Sum, count) };
    let fill = |room: &mut [u8]| run(call.between(data.as_ptr(), room.as_mut_ptr())).map(drop);
    Ok((PyByteArray::new_with(py, got.iter().sum(), fill)?, got))
}

/// Receives a message that holds a length, and then that many bytes from the same sender with the same tag. `run` is
/// given receives whose buffers are valid until it returns.
pub fn receive<'py>(
    py: Python<'py>,
    from: Option<usize>,
    tag: Option<u32>,
    run: impl Fn(Work) -> PyResult<Status>,
) -> PyResult<Bound<'py, PyByteArray>> {
    let run = |room| run(Work::Receive(room));
    let mut len = 0_u64;
    let data = (&raw mut len).cast();
    let data_type = DataType::I64;
    let first = Incoming { data, count: 1, data_type, meaning: Meaning::NUMBER, from, tag, exact: true };
    let status = run(first)?;
    let second = Incoming { data_type: DataType::U8, from: Some(status.source), tag: Some(status.tag), ..first };
    let fill = |room: &mut [u8]| run(Incoming { data: room.as_mut_ptr(), count: room.len(), ..second }).map(drop);
    PyByteArray::new_with(py, len as usize, fill)
}

fn ranges(lengths: &[usize]) -> Vec<Range<usize>> {
    let next = |end: &mut usize, len| {
        *end += len;
        Some(*end - len..*end)
    };
    lengths.iter().scan(0, next).collect()
}

const _: () = assert!(size_of::<usize>() == size_of::<u64>(), "lengths travel as 64 bits");
