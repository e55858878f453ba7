//! Results, over algorithm, ranks, type, operation, count and in-place-ness.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tutti_plan::{ALGORITHMS, Algorithm};
use tutti_reduce::bf16;
use tutti_runtime::{Call, Collective, Communicator, DataType, Drive, ErrorKind, Operation, Work, wait_all};

use crate::job::{allreduce, call, processes, run, settings, threads};
use crate::reference::Case;

const COPIES: [&str; 5] = ["auto", "cached", "returned", "streamed", "direct"];

/// The same cases on every rank and in every run.
pub fn cases(seed: u64, collectives: Vec<Collective>, how_many: usize) -> Vec<Case> {
    // Around the sizes of a cell, a slot and a segment for several widths, and anywhere between.
    let edges = (select(&[7usize, 28, 112, 2 << 10, 8 << 10, 16 << 10, 32 << 10, 64 << 10][..]), 0..3usize)
        .prop_map(|(edge, by)| edge + by - 1);
    let count = prop_oneof![4 => 0..10usize, 4 => edges, 4 => 10..3000usize, 1 => 40_000..150_000usize];
    let parts =
        (select(collectives), select(&DataType::ALL[..]), select(&Operation::ALL[..]), count, 0..64usize, any::<u64>());
    let case = parts.prop_map(|(collective, data_type, operation, count, root, seed)| Case {
        collective,
        data_type,
        operation,
        count,
        root,
        seed,
    });
    let case = case.prop_filter("bitwise operations take integers", Case::is_valid);
    let mut runner = TestRunner::new(Config { rng_seed: RngSeed::Fixed(seed), ..Config::default() });
    let all = (0..how_many).map(|_| case.new_tree(&mut runner).unwrap().current());
    // With `TEST_SHARE=1/4`, the second of every four, so that runs over several transports can divide the work.
    let share = std::env::var("TEST_SHARE").unwrap_or("0/1".into());
    let (first, step) = share.split_once('/').unwrap();
    all.skip(first.parse().unwrap()).step_by(step.parse().unwrap()).collect()
}

pub fn supported(algorithm: &Algorithm) -> Vec<Collective> {
    Collective::ALL.into_iter().filter(|&collective| algorithm.supports(collective)).collect()
}

#[test]
fn every_algorithm_matches_the_reference_on_threads() {
    for (at, algorithm) in ALGORITHMS.iter().enumerate() {
        for ranks in [1, 2, 3, 4, 5, 7, 8, 13] {
            let collectives = supported(algorithm);
            let cases = cases(
                (at * 100 + ranks) as u64,
                collectives.clone(),
                collectives.len() * if ranks < 6 { 8 } else { 3 },
            );
            let settings = settings(&[("algorithm", algorithm.name()), ("copy", COPIES[(at + ranks) % COPIES.len()])]);
            threads(ranks, &settings, |comm| cases.iter().for_each(|case| case.check(&comm)));
        }
    }
}

fn every_algorithm_and_copy(mut settings: tutti_runtime::Settings, cases_a_collective: usize) {
    for (at, algorithm) in ALGORITHMS.iter().enumerate() {
        for (turn, copy) in COPIES.into_iter().enumerate() {
            settings.set("algorithm", algorithm.name()).unwrap();
            settings.set("copy", copy).unwrap();
            let (comm, collectives) = (Communicator::from_env(&settings).unwrap(), supported(algorithm));
            let how_many = collectives.len() * cases_a_collective;
            cases((at * 10 + turn + comm.size() * 1000) as u64, collectives, how_many)
                .iter()
                .for_each(|case| case.check(&comm));
        }
    }
}

#[test]
fn every_algorithm_matches_the_reference_on_two_processes() {
    processes(2, &[], |settings| every_algorithm_and_copy(settings, 6));
}

#[test]
fn every_algorithm_matches_the_reference_on_five_processes() {
    processes(5, &[], |settings| every_algorithm_and_copy(settings, 2));
}

#[test]
fn the_chosen_algorithms_match_the_reference_on_many_ranks() {
    for ranks in [2usize, 3, 6, 16, 33] {
        let cases = cases(ranks as u64, Collective::ALL.into(), 2000 / ranks / ranks.isqrt());
        let affordable = || cases.iter().filter(|case| case.count * ranks < 500_000);
        threads(ranks, &settings(&[]), |comm| affordable().for_each(|case| case.check(&comm)));
    }
}

#[test]
fn results_stay_right_while_copy_methods_are_tried() {
    processes(3, &[], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        for collective in [Collective::Allreduce, Collective::Broadcast, Collective::Allgatherv] {
            for seed in 0..70 {
                let (data_type, operation) = (DataType::F32, Operation::Sum);
                Case { collective, data_type, operation, count: 5000, root: seed as usize, seed }.check(&comm);
            }
        }
    });
}

fn allreduce_algorithms() -> impl Iterator<Item = &'static str> {
    ALGORITHMS.iter().filter(|it| it.supports(Collective::Allreduce)).map(|it| it.name())
}

#[test]
fn floats_get_the_same_bits_on_every_rank_and_in_every_run() {
    for algorithm in allreduce_algorithms() {
        let runs = COPIES.map(|copy| {
            threads(6, &settings(&[("algorithm", algorithm), ("copy", copy)]), |comm| {
                // Any bits at all: wild exponents, infinities and NaNs among them.
                let noise = |at: u32| (at * 7 + comm.rank() as u32).wrapping_mul(0x9e37_79b9).rotate_left(at % 13);
                let (input, mut output) = (Vec::from_iter((0..70_001).map(noise)), vec![0; 70_001]);
                let sum =
                    Call { data_type: DataType::F32, ..call(Collective::Allreduce, input.len(), &input, &mut output) };
                run(&comm, &sum).map(|()| output).unwrap()
            })
        });
        assert!(runs.iter().flatten().all(|output| *output == runs[0][0]), "{algorithm}");
    }
}

#[test]
fn bf16_is_rounded_once() {
    for algorithm in allreduce_algorithms() {
        threads(3, &settings(&[("algorithm", algorithm)]), |comm| {
            let mut data: Vec<_> =
                (0..99).map(|at| bf16::from_f32([256.0, 1.0, -256.0][(at + comm.rank()) % 3])).collect();
            let at = data.as_mut_ptr().cast();
            let sum = Call {
                data_type: DataType::Bf16,
                input: at,
                output: at,
                ..call(Collective::Allreduce, 99, &[], &mut [])
            };
            run(&comm, &sum).unwrap();
            assert_eq!(data, [bf16::ONE; 99], "{algorithm}");
        });
    }
}

#[test]
fn a_count_past_two_to_the_thirty_two_is_exact() {
    const COUNT: usize = (1 << 32) + 5;
    processes(2, &[], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        // A period that does not divide 2^32, so that an offset that wraps cannot go unnoticed.
        let pattern = |factor: usize| Vec::from_iter((0..251 * 4096).map(|at| (at % 251 * factor) as u8));
        let (own, sum, mut data) = (pattern(comm.rank() + 1), pattern(3), vec![0u8; COUNT]);
        data.chunks_mut(own.len()).for_each(|part| part.copy_from_slice(&own[..part.len()]));
        let at = data.as_mut_ptr();
        run(
            &comm,
            &Call {
                data_type: DataType::U8,
                input: at,
                output: at,
                ..call(Collective::Allreduce, COUNT, &[], &mut [])
            },
        )
        .unwrap();
        assert!(data.chunks(sum.len()).all(|part| *part == sum[..part.len()]));
    });
}

#[test]
fn a_refused_argument_is_named_and_leaves_the_communicator_usable() {
    threads(2, &settings(&[]), |comm| {
        let (input, mut output) = ([1; 8], [0; 8]);
        let good = call(Collective::Allreduce, 4, &input, &mut output);
        run(&comm, &good).unwrap();
        let gather = |output| Call {
            collective: Collective::Allgatherv,
            blocks: Some(tutti_runtime::Blocks { input: Vec::new(), output }.into()),
            ..good.clone()
        };
        let refused = [
            (Call { collective: Collective::Reduce, root: 2, ..good.clone() }, "root is 2"),
            (Call { root: 1 << 32, ..good.clone() }, "root is 4294967296"),
            (Call { data_type: DataType::F32, operation: Operation::Xor, ..good.clone() }, "operation"),
            (Call { input: good.output.wrapping_add(4), ..good.clone() }, "overlap"),
            (Call { collective: Collective::Allgather, input: good.output.wrapping_add(8), ..good.clone() }, "overlap"),
            (Call { output: std::ptr::null_mut(), ..good.clone() }, "output is null"),
            (Call { count: usize::MAX / 2, ..good.clone() }, "count"),
            (gather(vec![0..1, 1..2, 2..3]), "3 entries"),
            (gather(vec![0..3, 2..4]), "rank 0 and rank 1 overlap"),
        ];
        // One rank alone, so that a refusal that moved the sequence on would show.
        for (call, cause) in refused.iter().filter(|_| comm.rank() == 0) {
            let error = run(&comm, call).unwrap_err();
            assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(cause), "{error}");
        }
        assert_eq!(allreduce(&comm, &[5]).unwrap(), [10]);
    });
}

#[test]
fn split_orders_by_key_and_leaves_out_the_colourless() {
    threads(6, &settings(&[]), |comm| {
        let color = [Some(0), Some(1), Some(0), None, Some(0), Some(7)][comm.rank()];
        let Some(part) = comm.split(color, [5, 0, -1, 0, 5, 0][comm.rank()]).unwrap() else {
            return assert_eq!(comm.rank(), 3);
        };
        let own = [comm.rank() as u32];
        drop(comm);
        let mut members = vec![0; part.size()];
        run(&part, &call(Collective::Allgather, 1, &own, &mut members)).unwrap();
        assert_eq!(members, if color == Some(0) { vec![2, 0, 4] } else { own.to_vec() });
    });
}

#[test]
fn background_work_moves_while_another_communicator_is_waited_on() {
    processes(2, &[], |settings| {
        let first = Communicator::from_env(&settings).unwrap();
        let second = first.split(Some(0), 0).unwrap().unwrap();
        let (input, mut output) = (vec![3; 1 << 20], vec![0; 1 << 20]);
        let work = Work::Collective(call(Collective::Allreduce, input.len(), &input, &mut output));
        // SAFETY: the buffers outlive the waits.
        let request = unsafe { first.start(work, Drive::Background) }.unwrap();
        // Rank 1 reaches the second communicator only if rank 0, which is blocked in it, moves the first.
        if first.rank() == 1 {
            request.wait().unwrap();
        }
        assert_eq!(allreduce(&second, &[1]).unwrap(), [2]);
        request.wait().unwrap();
        assert!(output.iter().all(|&sum| sum == 6));
    });
}

#[test]
fn collectives_finish_even_when_unreached_calls_hold_every_slot() {
    processes(2, &[("copy", "cached")], |settings| {
        let world = Communicator::from_env(&settings).unwrap();
        let comms: Vec<_> = (0..80).map(|_| world.split(Some(0), 0).unwrap().unwrap()).collect();
        let (input, mut outputs) = (vec![2; 50_000], vec![vec![0; 50_000]; comms.len()]);
        let mut start = || {
            let work =
                outputs.iter_mut().map(|output| Work::Collective(call(Collective::Allreduce, 50_000, &input, output)));
            // SAFETY: the buffers outlive the waits.
            Vec::from_iter(
                comms.iter().zip(work).map(|(comm, work)| unsafe { comm.start(work, Drive::Caller) }.unwrap()),
            )
        };
        let early = (world.rank() == 0).then(&mut start);
        early.iter().flatten().for_each(|request| (0..8).for_each(|_| assert!(request.test().is_none())));
        assert_eq!(allreduce(&world, &input).unwrap(), vec![4; 50_000]);
        wait_all(&early.unwrap_or_else(start)).unwrap();
        assert!(outputs.iter().flatten().all(|&sum| sum == 4));
    });
}
