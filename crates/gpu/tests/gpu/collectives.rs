//! Every collective gives the host engine's result, by every algorithm and protocol, wherever the ranks are.

use tutti_plan::ALGORITHMS;
use tutti_runtime::{Collective, DataType, Operation};

use crate::cases::{self, Case, check, check_messages, plain, sample};
use crate::job::{Desk, FULL_SIZE, Rank, each_route, has_gpus, is_real, placed, processes, threads};

const PROTOCOLS: [&str; 3] = ["ll", "ll128", "simple"];
const SIZES: [usize; 4] = [2, 3, 4, 8];

/// Nothing, less than a vector, about a line, several channels, and several segments.
fn counts() -> [usize; 8] {
    [0, 1, 7, 64, 121, 1025, 4096, if is_real() { 70_001 } else { 9001 }]
}

/// All cases on a real GPU, and one in `stride` on the mock.
fn affordable(stride: usize, salt: usize) -> Vec<Case> {
    sample(&cases::all(&counts()), if is_real() { 1 } else { stride }, salt)
}

/// Each collective once or twice, short and long.
fn tour(salt: usize) -> Vec<Case> {
    let types = [DataType::Bf16, DataType::F32, DataType::I64, DataType::F8E4M3];
    let operations = [Operation::Sum, Operation::Average, Operation::PremulSum, Operation::Max];
    let long = if is_real() { 300_007 } else { 6007 };
    let case = |((collective, count), at): ((Collective, usize), usize)| {
        let seed = cases::draw([salt, at, 2]);
        let operation = if collective.reduces() { operations[seed / 4 % 4] } else { Operation::Sum };
        Case { collective, data_type: types[seed % 4], operation, count, seed, is_wild: false }
    };
    cases::collectives().flat_map(|collective| [(collective, 5), (collective, long)]).zip(0..).map(case).collect()
}

fn check_tour(rank: &Rank, salt: usize) {
    check(rank, &tour(salt), 1 + salt % 3);
    check_messages(rank, &[0, 3, if is_real() { 3_000_001 } else { 40_001 }, 1000]);
}

#[test]
fn every_type_operation_and_protocol_on_threads() {
    for (size, protocol) in SIZES.into_iter().flat_map(|size| (0..3).map(move |protocol| (size, protocol))) {
        let cases = affordable(3 * size, size * 3 + protocol);
        threads(size, &[("gpu_protocol", PROTOCOLS[protocol])], |rank| {
            let chosen = rank.gpu.algorithm(&plain(&rank, Collective::Allreduce, 1)).unwrap();
            assert!(chosen.ends_with(PROTOCOLS[protocol]), "{chosen}");
            check(&rank, &cases, 1 + protocol * 7);
            check_messages(&rank, &[0, 1, 130, 30_000]);
        });
    }
}

#[test]
fn every_type_and_operation_on_processes_that_share_a_gpu() {
    processes(&SIZES, |mut process| {
        let (desk, size) = (Desk::new(0), process.size);
        let rank = process.join(&desk, &[]);
        check(&rank, &affordable(8 * size, size), 3);
        check_messages(&rank, &[0, 1, 130, 30_000]);
    });
}

/// On one GPU such processes take turns, and so are slow, but they use the links that separate GPUs would.
#[test]
fn every_protocol_on_processes_that_spin() {
    processes(&SIZES, |mut process| {
        let (desk, size) = (Desk::new(0), process.size);
        for (salt, protocol) in PROTOCOLS.into_iter().enumerate() {
            let rank = process.join(&desk, &[("gpu_wait", "spin"), ("gpu_protocol", protocol)]);
            check(&rank, &sample(&cases::all(&[0, 1, 121, 1025]), if is_real() { 1 } else { 12 * size }, salt), 64);
        }
    });
}

#[test]
fn special_values_and_roundings_have_the_hosts_bits() {
    let reductions = cases::all(&[777]).into_iter().filter(|case| case.collective == Collective::Allreduce);
    let cases: Vec<_> = reductions.map(|case| Case { is_wild: true, ..case }).collect();
    for algorithm in ["one_shot", "chain"] {
        let name = |setting| (setting, algorithm);
        let reduce = |case: &Case| Case { collective: Collective::Reduce, ..*case };
        let cases: Vec<_> = if algorithm == "chain" { cases.iter().map(reduce).collect() } else { cases.clone() };
        threads(3, &[name("algorithm"), name("gpu_algorithm")], |rank| check(&rank, &cases, 16));
    }
}

#[test]
fn reproducible_results_are_the_hosts_wherever_the_ranks_are() {
    let is_ordered = |case: &Case| case.collective.reduces() && case.data_type.is_float();
    let wild = cases::all(&[3, 777]).into_iter().filter(is_ordered).map(|case| Case { is_wild: true, ..case });
    let cases = sample(&Vec::from_iter(wild), if is_real() { 1 } else { 8 }, 0);
    for (hosts, algorithm) in [([0, 0, 0, 0], "ring"), ([0, 0, 1, 1], "auto"), ([0, 1, 0, 1], "ordered_chain")] {
        let pairs = [("reproducible", "on"), ("gpu_algorithm", algorithm)];
        placed(&hosts.map(|host| (host, 0)), &pairs, |rank| check(&rank, &cases, 8));
    }
}

#[test]
fn every_algorithm() {
    for (salt, algorithm) in ALGORITHMS.iter().enumerate() {
        let ways = [(5, "spin", "simple"), (4, "spin", PROTOCOLS[salt % 2]), (3, "gate", "simple")];
        for (size, wait, protocol) in ways {
            let cases: Vec<_> =
                tour(salt + size).into_iter().filter(|case| algorithm.supports(case.collective)).collect();
            let pairs = [("gpu_algorithm", algorithm.name()), ("gpu_wait", wait), ("gpu_protocol", protocol)];
            threads(size, &pairs, |rank| check(&rank, &cases, 2));
        }
    }
}

#[test]
fn one_rank_copies_and_scales() {
    threads(1, &[], |rank| check_tour(&rank, 0));
}

#[test]
fn ranks_without_peer_access_go_through_host_memory() {
    for (salt, wait) in ["spin", "gate"].into_iter().enumerate() {
        threads(3, &[("gpu_peer_access", "false"), ("gpu_wait", wait)], |rank| check_tour(&rank, salt));
    }
}

#[test]
fn ranks_on_several_hosts_run_in_stages() {
    let layouts: [&[usize]; 4] = [&[0, 1, 2], &[0, 0, 1, 1], &[0, 1, 0, 1, 1], &[0, 0, 1, 1, 2, 2]];
    for (salt, hosts) in layouts.into_iter().enumerate() {
        let places: Vec<_> = hosts.iter().map(|&host| (host, 0)).collect();
        placed(&places, &[("gpu_wait", if salt == 2 { "gate" } else { "spin" })], |rank| {
            let chosen = rank.gpu.algorithm(&plain(&rank, Collective::Allreduce, 1 << 20)).unwrap();
            assert_eq!(chosen.contains('('), salt > 0, "{chosen}");
            check_tour(&rank, salt);
        });
    }
}

#[test]
fn slots_go_straight_to_libfabric() {
    let Some(library) =
        std::env::var("TUTTI_TEST_LIBFABRICS").ok().and_then(|all| Some(all.split(':').next_back()?.to_owned()))
    else {
        return tutti_test_support::skip("TUTTI_TEST_LIBFABRICS is not set");
    };
    let fabric = [("ofi_library", &*library), ("ofi_provider", "tcp"), ("ofi_direct", "true"), ("gpu_memory", "256")];
    placed(&[(0, 0), (1, 0)], &fabric, |rank| {
        assert_eq!(rank.host.link(1 - rank.me).unwrap().0, "ofi");
        check_messages(&rank, &[10, 100_000, 2_000_000]);
    });
}

#[test]
fn threads_on_separate_gpus() {
    let layouts: [&[(usize, usize)]; 3] = [
        &[(0, 0), (0, 1), (0, 2), (0, 3)],
        &[(0, 0), (0, 1), (0, 0), (0, 1)],
        &[(0, 0), (0, 0), (0, 1), (0, 1), (1, 2), (1, 2), (1, 3)],
    ];
    for (salt, places) in layouts.into_iter().enumerate() {
        if has_gpus(1 + places.iter().map(|place| place.1).max().unwrap()) {
            placed(places, &[], |rank| check_tour(&rank, salt));
        }
    }
}

#[test]
fn processes_on_separate_and_shared_gpus() {
    if has_gpus(4) {
        processes(&[4, 5], |mut process| {
            let desk = Desk::new(process.rank % 4);
            check_tour(&process.join(&desk, &[]), process.size);
        });
    }
}

/// The other tests' slices are too short for the loops that keep eight loads in flight.
#[test]
fn long_slices_of_every_type_and_operation_have_the_hosts_bits() {
    let is_wanted = |case: &Case| case.collective == Collective::Allreduce;
    let long = |case: Case| Case { count: 50_000 / case.data_type.size() + 3, is_wild: true, ..case };
    let cases = Vec::from_iter(cases::all(&[0]).into_iter().filter(is_wanted).map(long));
    // Three or five sources are folded at once, or else a running result and an input.
    for (size, algorithm, stride) in [(3, "one_shot", 1), (5, "one_shot", 4), (3, "ordered_chain", 2)] {
        let pairs = [("algorithm", algorithm), ("gpu_algorithm", algorithm), ("gpu_protocol", "simple")];
        let room = [("gpu_memory", "64"), ("gpu_channels", "1")];
        let aligned = Vec::from_iter(sample(&cases, stride, size).iter().map(|case| case.aligned(size)));
        threads(size, &[&pairs[..], &room].concat(), |rank| check(&rank, &aligned, 8));
    }
}

#[test]
fn an_h100s_own_blocks_and_slots() {
    let case = |(collective, data_type, count): (_, _, usize)| {
        Case { collective, data_type, operation: Operation::Sum, count, seed: count, is_wild: false }.aligned(4)
    };
    let cases = [
        (Collective::Allreduce, DataType::F32, 256),
        (Collective::Allgather, DataType::F16, 50_000),
        (Collective::Allreduce, DataType::Bf16, 10_000_001),
    ]
    .map(case);
    // Threads that fill a GPU; gated kernels that each fill it; NVLink; and two hosts.
    let layouts: [(&[(usize, usize)], &str); 4] = [
        (&[(0, 0), (0, 0)], "spin"),
        (&[(0, 0), (0, 0)], "gate"),
        (&[(0, 0), (0, 1)], "spin"),
        (&[(0, 0), (0, 1), (1, 2), (1, 2)], "spin"),
    ];
    for (places, wait) in layouts.into_iter().filter(|(places, _)| has_gpus(1 + places[places.len() - 1].1)) {
        placed(places, &[FULL_SIZE, &[("gpu_wait", wait)]].concat(), |rank| {
            check(&rank, &cases, 3);
            check_messages(&rank, &[1000, 200_000, 1_500_000]);
        });
    }
}

#[test]
fn a_program_too_long_for_shared_memory_runs_from_the_gpus_own() {
    each_route(&[], |rank| check_messages(&rank, &Vec::from_iter(1..60)));
}

#[test]
fn the_cost_model_takes_lines_for_short_calls_and_plain_slots_for_long_ones() {
    threads(2, &[], |rank| {
        let chosen = |count| rank.gpu.algorithm(&plain(&rank, Collective::Allreduce, count)).unwrap();
        assert_eq!([chosen(16), chosen(1 << 24)], ["one_shot/ll", "two_shot/simple"]);
    });
}

/// Every path of the kernel that processes take, in few enough launches to run under `compute-sanitizer`.
#[test]
fn a_tour_for_memcheck() {
    processes(&[3], |mut process| {
        let desk = Desk::new(0);
        let ways: [&[_]; 5] = [
            &[("gpu_wait", "gate")],
            &[("gpu_wait", "spin"), ("gpu_protocol", "ll"), ("gpu_algorithm", "ring")],
            &[("gpu_wait", "spin"), ("gpu_protocol", "ll128")],
            &[("gpu_wait", "spin"), ("gpu_protocol", "simple"), ("gpu_algorithm", "double_binary_tree")],
            &[("gpu_wait", "spin"), ("gpu_peer_access", "false")],
        ];
        for (salt, pairs) in ways.into_iter().enumerate() {
            let rank = process.join(&desk, pairs);
            check(&rank, &sample(&cases::all(&[1, 121, 5003]), if is_real() { 5 } else { 60 }, salt), 32);
            check_messages(&rank, &[0, 3, 20_001]);
        }
    });
}
