//! Blocks that lie anywhere, and counts that not all ranks know.

use std::ops::Range;
use std::sync::Arc;

use tutti_plan::segments::Blocks;
use tutti_runtime::{Call, Collective, Communicator, ErrorKind, Result};

use crate::job::{call, placed, run, settings, threads};

fn with_blocks(call: Call, input: Vec<Range<usize>>, output: Vec<Range<usize>>) -> Call {
    Call { blocks: Some(Arc::new(Blocks { input, output })), ..call }
}

/// Blocks of these lengths, with a gap of one element before each.
fn spaced(lengths: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let place = |end: &mut usize, length| Some(std::mem::replace(end, *end + 1 + length) + 1..*end);
    lengths.scan(0, place).collect()
}

fn value(from: usize, to: usize, at: usize) -> u32 {
    (from + 100 * to + 10_000 * at) as u32
}

/// A buffer with `blocks`, whose gaps hold `u32::MAX`.
fn filled(blocks: &[Range<usize>], value: impl Fn(usize, usize) -> u32) -> Vec<u32> {
    let mut buffer = vec![u32::MAX; blocks.last().unwrap().end];
    for (peer, block) in blocks.iter().enumerate() {
        block.clone().for_each(|at| buffer[at] = value(peer, at - block.start));
    }
    buffer
}

/// Rank `from` sends rank `to` `sent(from, to)` elements, and that rank expects `expected(from, to)`.
fn alltoallv(
    comm: &Communicator,
    sent: impl Fn(usize, usize) -> usize,
    expected: impl Fn(usize, usize) -> usize,
    is_in_place: bool,
) -> Result<()> {
    let rank = comm.rank();
    let from = spaced((0..comm.size()).map(|peer| sent(rank, peer)));
    let to = spaced((0..comm.size()).map(|peer| expected(peer, rank)));
    let input = filled(&from, |peer, at| value(rank, peer, at));
    let mut output = if is_in_place { input.clone() } else { filled(&to, |_, _| 0) };
    let apart = with_blocks(call(Collective::Alltoallv, 0, &input, &mut output), from, to.clone());
    run(comm, &if is_in_place { Call { input: apart.output, ..apart } } else { apart })?;
    assert!(output == filled(&to, |peer, at| value(peer, rank, at)));
    Ok(())
}

#[test]
fn an_alltoallv_across_hosts_is_right_whether_or_not_its_blocks_fit_their_envelopes() {
    placed(&[0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2, 3, 3], &settings(&[]), |comm| {
        let fitting = (comm.selection().envelope_bytes().unwrap() - 8) / 4;
        let lengths = [0, 1, fitting - 1, fitting, fitting + 1, 0, 30_000];
        for (seed, kinds) in [(1, 1), (2, 4), (3, 5), (4, 7), (5, 7)] {
            let uneven = |from: usize, to: usize| lengths[(from * seed + to * to + seed) % kinds];
            alltoallv(&comm, uneven, uneven, false).unwrap();
            let symmetric = |from: usize, to: usize| lengths[(from * to + seed) % kinds];
            alltoallv(&comm, symmetric, symmetric, true).unwrap();
        }
        // Only one pair has a long block.
        let sparse = |from, to| if (from, to) == (3, 13) { 50_000 } else { 0 };
        alltoallv(&comm, sparse, sparse, false).unwrap();

        let outcome = alltoallv(&comm, |_, _| 2, |from, to| if (from, to) == (1, 5) { 3 } else { 2 }, false);
        if comm.rank() == 5 {
            let error = outcome.unwrap_err();
            assert_eq!((error.kind(), error.rank()), (ErrorKind::Mismatch, Some(1)), "{error}");
        } else {
            // The others stay until rank 5 has its envelopes.
            crate::job::barrier(&comm).unwrap_err();
        }
    });
}

#[test]
fn one_rank_may_place_the_blocks_of_a_call_without_counts() {
    for (hosts, count) in [([0, 0, 0, 0], 3), ([0, 0, 0, 0], 40_000), ([0, 1, 0, 1], 3), ([0, 1, 0, 1], 40_000)] {
        placed(&hosts, &settings(&[]), |comm| {
            let rank = comm.rank();
            let is_placing = rank == 1;
            let packed = Vec::from_iter((0..4).map(|peer| peer * count..(peer + 1) * count));
            let blocks = if is_placing { spaced([count; 4].into_iter()) } else { packed };
            let own = Vec::from_iter((0..count).map(|at| value(rank, 0, at)));
            let mut all = filled(&blocks, |_, _| 0);
            let gather = call(Collective::Allgather, count, &own, &mut all);
            run(&comm, &if is_placing { with_blocks(gather, Vec::new(), blocks.clone()) } else { gather }).unwrap();
            assert!(all == filled(&blocks, |peer, at| value(peer, 0, at)));

            let mut sums = vec![0; count];
            let scatter = call(Collective::ReduceScatter, count, &all, &mut sums);
            run(&comm, &if is_placing { with_blocks(scatter, blocks, Vec::new()) } else { scatter }).unwrap();
            assert!(sums.iter().zip(&own).all(|(&sum, &own)| sum == 4 * own));
        });
    }
}

#[test]
fn an_input_may_lie_between_the_blocks_of_the_output_but_not_on_one() {
    threads(2, &settings(&[]), |comm| {
        let mut memory = [0, 0, comm.rank() as u32 + 1, 7, 0, 0];
        let start = memory.as_mut_ptr();
        let from = |at| {
            let gather = call(Collective::Allgatherv, 0, &[], &mut []).between(start.wrapping_add(at), start);
            run(&comm, &with_blocks(gather, Vec::new(), vec![0..2, 4..6]))
        };
        assert_eq!(from(3).unwrap_err().kind(), ErrorKind::InvalidArgument);
        from(2).unwrap();
        assert_eq!(memory, [1, 7, comm.rank() as u32 + 1, 7, 2, 7]);
    });
}

#[test]
fn a_gatherv_may_leave_its_counts_with_the_root() {
    for wrong in [0, 1] {
        threads(5, &settings(&[("algorithm", "knomial_tree"), ("segment", "4k")]), |comm| {
            let rank = comm.rank();
            let length = |peer| [3, 0, 5000, 1, 70_000][peer];
            let known = |peer| if rank == 2 || peer == rank { length(peer) } else { 0 };
            let blocks = spaced((0..5).map(|peer| known(peer) + if (rank, peer) == (2, 3) { wrong } else { 0 }));
            let own = Vec::from_iter((0..length(rank)).map(|at| value(rank, 0, at)));
            let mut all = filled(&blocks, |_, _| 0);
            let gather = with_blocks(call(Collective::Gatherv, 0, &own, &mut all), Vec::new(), blocks.clone());
            let outcome = run(&comm, &Call { root: 2, has_private_counts: true, ..gather });
            match (rank, wrong) {
                (2, 1) => assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Mismatch),
                (2, 0) => assert!(outcome.is_ok() && all == filled(&blocks, |peer, at| value(peer, 0, at))),
                _ => assert_eq!(outcome.and_then(|()| crate::job::barrier(&comm)).is_ok(), wrong == 0),
            }
            if (rank, wrong) == (2, 0) {
                crate::job::barrier(&comm).unwrap();
            }
        });
    }
}
