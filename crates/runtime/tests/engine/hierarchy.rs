//! Hierarchical collectives, with ranks as threads that claim to be on different hosts.

use tutti_plan::ALGORITHMS;
use tutti_reduce::bf16;
use tutti_runtime::{Call, Collective, DataType, Operation};

use crate::collectives::cases;
use crate::job::{call, placed, run, settings};
use crate::reference::Case;

const PLACEMENTS: [&[usize]; 6] =
    [&[0, 0, 1, 1], &[0, 1, 0, 1], &[0, 0, 1, 1, 2, 2, 2], &[0, 1, 1, 1, 1], &[2, 0, 0, 1, 2, 2, 0, 1], &[0, 1, 2]];

/// Leaves out the sums that round at each level, since the reference rounds once.
fn check(hosts: &[usize], pairs: &[(&str, &str)], seed: usize, how_many: usize, longest: usize) {
    let mut cases = cases(seed as u64, Collective::ALL.into(), how_many);
    let is_narrow = |case: &Case| matches!(case.data_type, DataType::Bf16 | DataType::F8E4M3 | DataType::F8E5M2);
    cases.retain(|case| !(is_narrow(case) && case.operation == Operation::Sum) && case.count <= longest);
    placed(hosts, &settings(pairs), |comm| cases.iter().for_each(|case| case.check(&comm)));
}

#[test]
fn the_chosen_hierarchies_match_the_reference() {
    for (at, hosts) in PLACEMENTS.into_iter().enumerate() {
        check(hosts, &[], at, 150, usize::MAX);
    }
}

#[test]
fn every_algorithm_at_each_level_matches_the_reference() {
    let many: &[usize] = &[0, 0, 0, 0, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4];
    for (at, algorithm) in ALGORITHMS.iter().enumerate() {
        let pairs = [("network_algorithm", algorithm.name()), ("host_algorithm", algorithm.name()), ("segment", "8k")];
        check(PLACEMENTS[2 + at % 3], &pairs, 100 + at, 80, 10_000);
        check(many, &pairs, 200 + at, 30, 3000);
    }
}

#[test]
fn flat_schedules_across_hosts_match_the_reference() {
    check(PLACEMENTS[2], &[("hierarchy", "off")], 300, 100, 10_000);
}

#[test]
fn settings_decide_what_runs() {
    let name = |pairs: &[(&str, &str)]| {
        placed(PLACEMENTS[0], &settings(pairs), |comm| {
            comm.algorithm(&call(Collective::Allreduce, 1, &[0], &mut [0])).unwrap()
        })
    };
    let levels = [("network_algorithm", "rabenseifner"), ("host_algorithm", "ring")];
    assert_eq!(name(&[]), ["leaders(one_shot,one_shot,one_shot)"; 4]);
    assert_eq!(name(&levels), ["columns(ring,rabenseifner,ring)"; 4]);
    assert_eq!(name(&[levels[0], levels[1], ("hierarchy", "off")]), ["rabenseifner"; 4]);
    assert_eq!(name(&[levels[0], levels[1], ("algorithm", "two_shot")]), ["two_shot"; 4]);
}

#[test]
fn narrow_sums_round_once_a_level_and_averages_once() {
    let reduce = |operation, inputs: [f32; 6]| {
        placed(&[0, 0, 0, 1, 1, 1], &settings(&[]), |comm| {
            let (input, mut output) = (bf16::from_f32(inputs[comm.rank()]), bf16::ZERO);
            let (input, result) = ((&raw const input).cast(), (&raw mut output).cast());
            let base = call(Collective::Allreduce, 1, &[], &mut []);
            run(&comm, &Call { data_type: DataType::Bf16, operation, input, output: result, ..base }).unwrap();
            output.to_f32()
        })
    };
    // Bf16 holds 256 and 258, but not 257.
    assert_eq!(reduce(Operation::Sum, [256.0, 1.0, 1.0, -256.0, 1.0, 0.0]), [3.0; 6]);
    assert_eq!(reduce(Operation::Sum, [256.0, 1.0, 0.0, -256.0, 0.0, 0.0]), [0.0; 6]);
    assert_eq!(reduce(Operation::Average, [256.0, 1.0, 0.0, -256.0, 5.0, 0.0]), [1.0; 6]);
}
