//! Values and sizes at which other libraries have gone wrong, under every algorithm.

use tutti_plan::ALGORITHMS;
use tutti_reduce::{F8E4M3, bf16};
use tutti_runtime::{Call, Collective, Communicator, DataType, Operation};

use crate::job::{call, placed, run, settings};
use crate::reference::{Case, draw};

/// Fills several vectors of any instruction set, and leaves a tail.
const COUNT: usize = 203;
const PLACEMENTS: [&[usize]; 2] = [&[0, 0, 0], &[0, 1, 0, 1, 1]];

/// Runs `body` with the cost model's choice, and then with each algorithm that has `collective`.
fn with_each_algorithm(collective: Collective, hosts: &[usize], body: impl Fn(&Communicator, &str) + Sync) {
    for name in ["auto"].into_iter().chain(ALGORITHMS.iter().filter(|it| it.supports(collective)).map(|it| it.name())) {
        placed(hosts, &settings(&[("algorithm", name)]), |comm| body(&comm, name));
    }
}

fn in_place<T>(comm: &Communicator, kind: Collective, data_type: DataType, operation: Operation, data: &mut [T]) {
    let (input, output) = (data.as_mut_ptr().cast_const().cast(), data.as_mut_ptr().cast());
    run(comm, &Call { data_type, operation, input, output, ..call(kind, data.len(), &[], &mut []) }).unwrap();
}

#[test]
fn a_nan_or_a_signed_zero_decides_min_and_max_whichever_rank_holds_it() {
    for hosts in PLACEMENTS {
        with_each_algorithm(Collective::Allreduce, hosts, |comm, algorithm| {
            let nan = f32::from_bits(0xffc0_0001 + comm.rank() as u32);
            for (operation, odd, rest, wanted) in [
                (Operation::Min, nan, f32::NEG_INFINITY, f32::NAN),
                (Operation::Max, nan, f32::INFINITY, f32::NAN),
                (Operation::Min, -0.0, 0.0, -0.0),
                (Operation::Max, 0.0, -0.0, 0.0),
            ] {
                let mut data =
                    Vec::from_iter((0..COUNT).map(|at| [rest, odd][usize::from(at % comm.size() == comm.rank())]));
                in_place(comm, Collective::Allreduce, DataType::F32, operation, &mut data);
                assert!(data.iter().all(|it| it.to_bits() == wanted.to_bits()), "{algorithm}, {operation:?}: {data:?}");
            }
        });
    }
}

#[test]
fn an_fp8_sum_saturates() {
    for hosts in PLACEMENTS {
        with_each_algorithm(Collective::Allreduce, hosts, |comm, algorithm| {
            let value = |at| F8E4M3::from_f32(if at % comm.size() == comm.rank() { 448.0 } else { 18.0 });
            let mut data = Vec::from_iter((0..COUNT).map(value));
            in_place(comm, Collective::Allreduce, DataType::F8E4M3, Operation::Sum, &mut data);
            assert!(data.iter().all(|it| it.to_f32() == 448.0), "{algorithm}");
        });
    }
}

#[test]
fn a_random_bf16_sum_is_within_one_rounding_of_the_exact_one_on_up_to_sixty_four_ranks() {
    let value =
        |rank: usize, at: usize| bf16::from_f32(draw([14, rank as u64, at as u64]) as u16 as f32 / 99.0 - 331.0);
    for ranks in [3, 11, 64] {
        let exact = Vec::from_iter((0..COUNT).map(|at| (0..ranks).map(|rank| value(rank, at).to_f64()).sum::<f64>()));
        with_each_algorithm(Collective::Allreduce, &vec![0; ranks], |comm, algorithm| {
            let mut data = Vec::from_iter((0..COUNT).map(|at| value(comm.rank(), at)));
            in_place(comm, Collective::Allreduce, DataType::Bf16, Operation::Sum, &mut data);
            // Half of bf16's last place, and a little for the sums in f32.
            let is_close = |(got, exact): (&bf16, &f64)| (got.to_f64() - exact).abs() <= exact.abs() / 256.0 + 0.01;
            assert!(data.iter().zip(&exact).all(is_close), "{algorithm} on {ranks} ranks");
        });
    }
}

#[test]
fn a_reduce_in_place_changes_only_the_roots_buffer() {
    for hosts in PLACEMENTS {
        with_each_algorithm(Collective::Reduce, hosts, |comm, algorithm| {
            for count in [3, 300_000] {
                let mut data = vec![7u32; count];
                in_place(comm, Collective::Reduce, DataType::U32, Operation::Sum, &mut data);
                let wanted = if comm.rank() == 0 { 7 * comm.size() as u32 } else { 7 };
                assert!(data.iter().all(|&it| it == wanted), "{algorithm} on rank {}", comm.rank());
            }
        });
    }
}

#[test]
fn every_collective_takes_no_elements_or_fewer_than_there_are_ranks() {
    for hosts in PLACEMENTS {
        for name in ["auto"].into_iter().chain(ALGORITHMS.iter().map(|it| it.name())) {
            placed(hosts, &settings(&[("algorithm", name)]), |comm| {
                let (data_type, operation) = (DataType::F32, Operation::Sum);
                for (seed, collective) in (0..).zip(Collective::ALL) {
                    (0..3)
                        .for_each(|count| Case { collective, data_type, operation, count, root: 1, seed }.check(&comm));
                }
            });
        }
    }
}

#[test]
fn the_engine_runs_schedules_that_carry_a_proof_and_refuses_other_calls() {
    use tutti_plan::Operand::{Input, Output, Peer};
    use tutti_plan::{Algorithm, Choice, Form, Proved, Round, Schedule, Span, Step, Strategy};

    // A broadcast from rank 1 by way of rank 2.
    let [from_root, from_relay, to_last] = [1, 2, 0].map(|rank| Peer(rank, Form::Final));
    let steps = [
        Step::copy(Span::one(0), from_relay, Output),
        Step::new(Span::one(0), [Input], [Output, from_relay]),
        Step::new(Span::one(0), [from_root], [Output, to_last]),
    ];
    let schedules = Vec::from(steps.map(|step| Schedule::single(1, 0, vec![Round::new([step])])));
    assert!(Proved::new(Collective::Broadcast, 0, schedules.clone()).is_err());
    let algorithm = Algorithm::from_proved("detour", Proved::new(Collective::Broadcast, 1, schedules).unwrap());

    placed(&[0, 0, 1], &settings(&[]), |comm| {
        let choice = Choice { strategy: Strategy::Flat(algorithm.clone()), segment: None };
        comm.impose(Some((Collective::Broadcast, choice))).unwrap();
        let input = vec![comm.rank() as u32; 100_000];
        let mut output = vec![9; input.len()];
        let broadcast = call(Collective::Broadcast, input.len(), &input, &mut output);
        let refusal = run(&comm, &broadcast).unwrap_err();
        assert_eq!(refusal.to_string(), "detour has no schedule for broadcast on 3 ranks with root 0");
        run(&comm, &Call { root: 1, ..broadcast }).unwrap();
        assert!(output.iter().all(|&value| value == 1));
    });
}
