//! Every collective, in place and not, in each way of making a call.

use std::ops::Range;

use tutti_ccl::{Call, Communicator, F8E4M3, F8E5M2, Located, Op, Reducible, Result, bf16, f16};

use crate::job;

const UNTOUCHED: i32 = -1;

type Way = fn(&Communicator, Call<'_>) -> Result<()>;

const WAYS: [Way; 3] = [
    |comm, call| comm.run(call).map(drop),
    |comm, call| tutti_ccl::group([(comm, call)]).map(drop),
    |comm, call| tutti_ccl::scope(|scope| scope.start(comm, call).map(drop)),
];

/// The elements at `range` of `rank`'s data.
fn data(rank: usize, range: Range<usize>) -> Vec<i32> {
    range.map(|at| (at * 16 + rank) as i32).collect()
}

fn sum(ranks: Range<usize>, range: Range<usize>) -> Vec<i32> {
    range.map(|at| ranks.clone().map(|rank| data(rank, at..at + 1)[0]).sum()).collect()
}

/// `buffer` with `range` replaced.
fn patched(mut buffer: Vec<i32>, range: Range<usize>, values: Vec<i32>) -> Vec<i32> {
    buffer[range].copy_from_slice(&values);
    buffer
}

/// Checks both forms of a collective, given what each leaves in the buffer that it may write.
macro_rules! both {
    ($run:expr, $apart:ident($input:expr $(, $argument:expr)*) => $due:expr,
        $in_place:ident($data:expr) => $after:expr) => {{
        let due: Vec<i32> = $due;
        let (mut output, mut data) = (vec![UNTOUCHED; due.len()], $data);
        $run(Call::$apart(&$input, &mut output $(, $argument)*))?;
        assert!(output == due, stringify!($apart));
        $run(Call::$in_place(&mut data $(, $argument)*))?;
        assert!(data == $after, stringify!($in_place));
    }};
}

fn on_vectors(comm: &Communicator, way: Way, len: usize) -> Result<()> {
    let (rank, size, root, run) = (comm.rank(), comm.size(), comm.size() - 1, |call: Call<'_>| way(comm, call));
    let (mine, upto) = (|| data(rank, 0..len), |ranks| sum(0..ranks, 0..len));
    both!(run, allreduce(mine(), Op::Sum) => upto(size), allreduce_in_place(mine()) => upto(size));
    both!(run, scan(mine(), Op::Sum) => upto(rank + 1), scan_in_place(mine()) => upto(rank + 1));
    let (due, after) = if rank == 0 { (vec![UNTOUCHED; len], mine()) } else { (upto(rank), upto(rank)) };
    both!(run, exclusive_scan(mine(), Op::Sum) => due, exclusive_scan_in_place(mine()) => after);
    let (due, after) = if rank == root { (upto(size), upto(size)) } else { (vec![UNTOUCHED; len], mine()) };
    both!(run, reduce(mine(), Op::Sum, root) => due, reduce_in_place(mine()) => after);
    let input = if rank == root { mine() } else { Vec::new() };
    both!(run, broadcast(input, root) => data(root, 0..len), broadcast_in_place(mine()) => data(root, 0..len));
    run(Call::barrier())
}

/// Checks the four collectives that have a one-block buffer, in a form that takes `$blocks`, if anything.
macro_rules! on_blocks {
    ($comm:expr, $way:expr, $ranges:expr, $len:expr,
        [$allgather:ident $a:ident, $gather:ident $b:ident, $reduce_scatter:ident $c:ident, $scatter:ident $d:ident]
        $(, $blocks:expr)?
    ) => {{
        let (rank, size, root) = ($comm.rank(), $comm.size(), $comm.size() / 2);
        let run = |call: Call<'_>| $way($comm, call);
        let (mine, own) = (|| data(rank, 0..$len), || $ranges[rank].clone());
        let gathered = |into| {
            let place = |all, (rank, range): (usize, Range<usize>)| patched(all, range.clone(), data(rank, range));
            $ranges.iter().cloned().enumerate().fold(into, place)
        };
        let (due, after) = (gathered(vec![UNTOUCHED; $len]), gathered(mine()));
        both!(run, $allgather(data(rank, own()) $(, $blocks)?) => due.clone(), $a(mine()) => after);
        let (due, after) = if rank == root { (due, after) } else { (Vec::new(), mine()) };
        both!(run, $gather(data(rank, own()) $(, $blocks)?, root) => due, $b(mine()) => after);
        let due = sum(0..size, own());
        let after = patched(mine(), own(), due.clone());
        both!(run, $reduce_scatter(mine() $(, $blocks)?, Op::Sum) => due, $c(mine()) => after);
        let (input, due) = (if rank == root { mine() } else { Vec::new() }, data(root, own()));
        both!(run, $scatter(input $(, $blocks)?, root) => due.clone(), $d(mine()) => patched(mine(), own(), due));
    }};
}

fn packed(counts: &[usize]) -> Vec<Range<usize>> {
    let start = |rank: usize| counts[..rank].iter().sum();
    (0..counts.len()).map(|rank| start(rank)..start(rank + 1)).collect()
}

fn on_equal_blocks(comm: &Communicator, way: Way, len: usize) -> Result<()> {
    let (ranges, all) = (packed(&vec![len; comm.size()]), len * comm.size());
    on_blocks!(comm, way, ranges, all, [
        allgather allgather_in_place, gather gather_in_place,
        reduce_scatter reduce_scatter_in_place, scatter scatter_in_place
    ]);
    let due: Vec<_> = (0..comm.size()).flat_map(|other| data(other, ranges[comm.rank()].clone())).collect();
    let mine = || data(comm.rank(), 0..all);
    both!(|call| way(comm, call), alltoall(mine()) => due.clone(), alltoall_in_place(mine()) => due);
    Ok(())
}

fn on_layout(
    comm: &Communicator,
    way: Way,
    blocks: &[impl tutti_ccl::Block],
    ranges: &[Range<usize>],
    len: usize,
) -> Result<()> {
    on_blocks!(comm, way, ranges, len, [
        allgatherv allgatherv_in_place, gatherv gatherv_in_place,
        reduce_scatterv reduce_scatterv_in_place, scatterv scatterv_in_place
    ], blocks);
    Ok(())
}

fn on_unequal_blocks(comm: &Communicator, way: Way, len: usize) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let counts_of = |rank: usize| (0..size).map(|other| (rank + other + 1) % 3 * len).collect::<Vec<_>>();
    let counts = counts_of(0);
    on_layout(comm, way, &counts, &packed(&counts), counts.iter().sum())?;
    // In reverse order, with gaps.
    let start = |rank: usize| (size - rank) * (2 * len + 1);
    let ranges: Vec<_> = (0..size).map(|rank| start(rank)..start(rank) + counts[rank]).collect();
    on_layout(comm, way, &ranges, &ranges, start(0) + 2 * len + 3)?;

    let counts = counts_of(rank);
    let due: Vec<_> = (0..size).flat_map(|other| data(other, packed(&counts_of(other))[rank].clone())).collect();
    let (mut mine, mut output) = (data(rank, 0..due.len()), vec![UNTOUCHED; due.len()]);
    way(comm, Call::alltoallv(&mine, &counts, &mut output, &packed(&counts)))?;
    way(comm, Call::alltoallv_in_place(&mut mine, &counts))?;
    assert!(output == due && mine == due, "alltoallv");
    Ok(())
}

#[test]
fn every_collective_is_right_in_every_way() {
    for size in [1, 2, 3, 5] {
        job(size, |comm| {
            for way in WAYS {
                for len in [0, 1, 7, 20_011] {
                    on_vectors(comm, way, len)?;
                    on_equal_blocks(comm, way, len)?;
                    on_unequal_blocks(comm, way, len)?;
                }
            }
            Ok(())
        });
    }
}

fn reduced<T: Reducible>(comm: &Communicator, inputs: [T; 3], op: Op<T>) -> T {
    let mut output = [T::default()];
    comm.allreduce(&[inputs[comm.rank()]], &mut output, op).unwrap();
    output[0]
}

#[test]
fn every_type_and_operation_reaches_its_kernel() {
    job(3, |comm| {
        macro_rules! integers {
            ($($type:ty),+) => {$(
                assert_eq!(reduced(comm, [<$type>::MAX, 1, <$type>::MIN], Op::Max), <$type>::MAX);
                assert_eq!(reduced(comm, [<$type>::MAX, 1, 0], Op::Sum), <$type>::MIN);
                assert_eq!(reduced::<$type>(comm, [1, 2, 3], Op::PremulSum(comm.rank() as $type)), 8);
            )+};
        }
        macro_rules! floats {
            ($($convert:expr),+) => {$(
                assert_eq!(reduced(comm, [1.0, 2.0, 3.0].map($convert), Op::PremulSum($convert(0.5))), $convert(3.0));
            )+};
        }
        integers!(i8, u8, i16, u16, i32, u32, i64, u64);
        floats!(f16::from_f32, bf16::from_f32, f32::from, f64::from, F8E4M3::from_f32, F8E5M2::from_f32);

        let ops = [Op::Sum, Op::Product, Op::Min, Op::Max, Op::Average, Op::And, Op::Or, Op::Xor];
        assert_eq!(ops.map(|op| reduced(comm, [6, 7, 12], op)), [25, 504, 6, 12, 8, 4, 15, 13]);
        let located = [(2_i8, 30), (2, 20), (-1, 10)].map(|(value, location)| Located { value, location });
        assert_eq!([Op::MinLoc, Op::MaxLoc].map(|op| reduced(comm, located, op)), [located[2], located[1]]);

        let mut blocks = located;
        comm.reduce_scatter_in_place(&mut blocks, Op::MinLoc)?;
        assert_eq!(blocks, located);
        Ok(())
    });
}

#[test]
fn split_orders_by_key_and_leaves_out_ranks_without_a_colour() {
    job(5, |comm| {
        let rank = comm.rank();
        let Some(part) = comm.split((rank < 4).then_some(rank as u32 % 2), -(rank as i64))? else {
            assert_eq!(rank, 4);
            return Ok(());
        };
        let mut members = [0; 2];
        part.allgather(&[rank as u8], &mut members)?;
        assert_eq!(members, [[2, 0], [3, 1]][rank % 2]);
        Ok(())
    });
}
