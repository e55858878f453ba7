//! Queues calls on a GPU, whose engine has no collectives with a count for each rank.

use std::ops::Range;

use tutti_cuda::Stream;
use tutti_gpu::{Gpu, Queued};
use tutti_plan::Collective;
use tutti_runtime::{Blocks, Call, Communicator, Error, ErrorKind, Incoming, Outgoing, Result, Work};

/// Queues `work` as one launch on the first of `streams`, after all that is on any of them.
///
/// # Safety
/// `streams` must be `cudaStream_t`s, and the buffers valid until they have passed the launch.
pub unsafe fn enqueue<'w>(
    communicator: &Communicator,
    gpu: &Gpu,
    work: impl Iterator<Item = &'w Work>,
    streams: &[usize],
) -> Result<()> {
    let mut queued = Vec::new();
    for work in work {
        match work {
            Work::Collective(call @ Call { blocks: Some(blocks), .. }) => {
                communicator.check(work)?;
                // As messages, a block could be overwritten while it is still being sent.
                if call.collective == Collective::Alltoallv && call.input == call.output && !call.input.is_null() {
                    return Err(Error::new(ErrorKind::InvalidArgument, "alltoallv: on a GPU it cannot be in place"));
                }
                queued.extend(take_apart(call, blocks, communicator.rank()).into_iter().map(Queued::from));
            }
            _ => queued.push(work.clone().into()),
        }
    }
    // SAFETY: passed on from the caller. The parts of a call lie within its buffers.
    unsafe {
        let stream = |&raw| Stream::from_raw(std::ptr::with_exposed_provenance_mut(raw));
        gpu.enqueue(&queued, &streams.iter().map(stream).collect::<Vec<_>>())
    }
}

/// A reduction for each rank's block, or else a message for each block that moves.
fn take_apart(call: &Call, blocks: &Blocks, rank: usize) -> Vec<Work> {
    let data_type = call.data_type;
    let ranks = blocks.input.len().max(blocks.output.len());
    let bytes = |block: &Range<usize>| block.start.wrapping_mul(data_type.size());
    if call.collective == Collective::ReduceScatterv {
        let reduce = |(root, block): (usize, &Range<usize>)| {
            let input = call.input.wrapping_add(bytes(block));
            let count = block.len();
            Work::Collective(Call { collective: Collective::Reduce, root, count, input, blocks: None, ..call.clone() })
        };
        return blocks.input.iter().enumerate().map(reduce).collect();
    }

    let moves = |from, to| match call.collective {
        Collective::Gatherv => to == call.root,
        Collective::Scatterv => from == call.root,
        _ => true,
    };
    // A side without blocks holds only this rank's, whose length the other side gives.
    let block = |side: &[Range<usize>], other: &[Range<usize>], peer: usize| {
        side.get(peer).map_or_else(|| (0, other[rank].len()), |block| (bytes(block), block.len()))
    };
    let meaning = call.meaning;
    let mut parts = Vec::new();
    for peer in 0..ranks {
        let (start, count) = block(&blocks.input, &blocks.output, peer);
        let send = Outgoing { data: call.input.wrapping_add(start), count, data_type, meaning, to: peer, tag: 0 };
        let (start, count) = block(&blocks.output, &blocks.input, peer);
        let data = call.output.wrapping_add(start);
        let receive = Incoming { data, count, data_type, meaning, from: Some(peer), tag: Some(0), exact: true };
        if peer != rank || send.data != data {
            parts.extend(moves(rank, peer).then_some(Work::Send(send)));
            parts.extend(moves(peer, rank).then_some(Work::Receive(receive)));
        }
    }
    parts
}
