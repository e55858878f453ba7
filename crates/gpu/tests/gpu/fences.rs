//! The kernel is right on the most weakly ordered memory that the mock has, and needs each of its fences for that.

use std::io::Write;
use std::sync::Barrier;

use tutti_mock_cuda::{is_paused, pause_at};
use tutti_runtime::Collective::{Allreduce, Broadcast};
use tutti_runtime::{DataType, Operation};

use crate::cases::{Case, check, receive, send};
use crate::job::{FINISHED, Pairs, eventually, exit_codes, has_mock, placed, settings};

/// A fault in the ordering often shows as a wait that never ends.
const IMPATIENT: Pairs = &[("timeout", "4"), ("gpu_grace", "0.1")];

/// Calls that go round their links' slots a few times.
fn exchange(places: &[(usize, usize)], pairs: Pairs) {
    let case = |collective, seed| Case {
        collective,
        data_type: DataType::U32,
        operation: Operation::Sum,
        count: 1500,
        seed,
        is_wild: false,
    };
    let cases = [case(Broadcast, 1), case(Broadcast, 1 << 9), case(Allreduce, 2), case(Allreduce, 3)];
    placed(places, &[IMPATIENT, &[("segment", "1536")], pairs].concat(), |rank| check(&rank, &cases, 1));
}

/// One rank only receives, and so makes no fence that would refresh what it has read.
fn stream_one_way(places: &[(usize, usize)]) {
    placed(places, &[IMPATIENT, &[("gpu_protocol", "simple")]].concat(), |rank| {
        let text = Vec::from_iter((0..6000).map(|at| (at / 256 + 1) as u8));
        rank.desk.write(0, &if rank.me == 0 { text.clone() } else { vec![0; text.len()] });
        let message = |at| if rank.me == 0 { send(&rank, at, 500, 1) } else { receive(&rank, at, 500, 0) };
        rank.run(&Vec::from_iter((0..text.len()).step_by(500).map(message))).unwrap();
        assert!(rank.desk.read(0, text.len()) == text);
    });
}

fn report_a_mismatch() {
    let attachment = Barrier::new(2);
    placed(&[(0, 0); 2], IMPATIENT, |rank| {
        let outcome = rank.run(&[if rank.me == 0 { send(&rank, 0, 10, 1) } else { receive(&rank, 0, 12, 0) }]);
        attachment.wait();
        if rank.me == 1 {
            assert_eq!(outcome.unwrap_err().to_string(), "rank 0 sent 10 u8, but rank 1 was to receive 12 u8");
        }
    });
}

/// The sender takes its buffer back while the receiver is halted in the midst of reading it.
fn revoke_a_lent_buffer() {
    const BYTES: usize = 20_000;
    let attachment = Barrier::new(2);
    let pairs = [("gpu_protocol", "simple"), ("gpu_channels", "1"), ("gpu_memory", "16")];
    placed(&[(0, 0); 2], &[IMPATIENT, &pairs].concat(), |rank| {
        rank.desk.write(0, &[1; BYTES]);
        if rank.me == 1 {
            attachment.wait();
            rank.enqueue(&[receive(&rank, 0, BYTES, 0)]).unwrap();
            // This is what a program would do that never asks about errors.
            let waited = rank.desk.stream.synchronize();
            return assert!(waited.is_err(), "the stream went on with a buffer that was changed");
        }
        pause_at(rank.desk.at(BYTES / 2));
        rank.enqueue(&[send(&rank, 0, BYTES, 1)]).unwrap();
        attachment.wait();
        eventually(is_paused);
        rank.gpu.abort();
        rank.desk.write(0, &[2; BYTES]);
        pause_at(std::ptr::null());
    });
}

const SCENARIOS: [(&str, fn()); 7] = [
    ("messages within a GPU", || stream_one_way(&[(0, 0), (0, 0)])),
    ("messages between GPUs", || stream_one_way(&[(0, 0), (0, 1)])),
    ("a mismatch", report_a_mismatch),
    ("a revoked buffer", revoke_a_lent_buffer),
    ("gates", || exchange(&[(0, 0), (0, 1)], &[("gpu_wait", "gate")])),
    ("host memory", || exchange(&[(0, 0), (1, 1)], &[])),
    ("lines", || ["ll", "ll128"].into_iter().for_each(|it| exchange(&[(0, 0), (0, 1)], &[("gpu_protocol", it)]))),
];

/// Runs a scenario in a process of its own. That process runs it instead, and does not return.
fn passes(scenario: usize, dropped_fence: Option<usize>) -> bool {
    let scenario = scenario.to_string();
    let fence = dropped_fence.map(|fence| fence.to_string());
    let mut variables = vec![("TEST_SCENARIO", &*scenario), ("MOCK_CUDA_DELAY_MS", "15")];
    variables.extend(fence.as_deref().into_iter().flat_map(|it| [("MOCK_CUDA_DROP_FENCE", it), ("TEST_QUIET", "1")]));
    let run = |_| SCENARIOS[std::env::var("TEST_SCENARIO").unwrap().parse::<usize>().unwrap()].1();
    exit_codes(&[1], &variables, run) == [Some(FINISHED)]
}

#[test]
fn the_kernel_is_right_with_all_its_fences_and_wrong_without_any_one() {
    if !has_mock() {
        return;
    }
    for (scenario, (name, _)) in SCENARIOS.iter().enumerate() {
        assert!(passes(scenario, None), "{name}");
    }
    let ptx = String::from_utf8(tutti_gpu::compile(13, 90, &settings(&[])).unwrap().ptx).unwrap();
    let is_fence = |line: &&str| ["fence.", "membar.", ".acquire.", ".release."].iter().any(|word| line.contains(word));
    let fences = Vec::from_iter(ptx.lines().filter(is_fence).map(|line| line.split_whitespace().next().unwrap()));
    assert_eq!(fences.len(), 9, "{fences:?}");
    for (number, fence) in fences.iter().enumerate() {
        // Whether a late store is noticed depends on when the reader's thread runs, so each gets three tries.
        let mut tries = (0..3).flat_map(|_| 0..SCENARIOS.len());
        let failed = tries.find(|&scenario| !passes(scenario, Some(number)));
        let (name, _) = SCENARIOS[failed.unwrap_or_else(|| panic!("no test needs number {number}, {fence}"))];
        writeln!(std::io::stderr().lock(), "without number {number}, {fence} the test of {name} fails").unwrap();
    }
}
