//! When memory is allocated and freed.

use std::thread::sleep;
use std::time::Duration;

use tutti_cuda::Graph;
use tutti_runtime::Collective::{Allreduce, Alltoall, Barrier};
use tutti_runtime::{Call, DataType, Operation};

use crate::cases::{check_messages, plain, queued};
use crate::job::{Desk, FINISHED, eventually, exit_codes, has_mock, placed, processes_with};

/// The mock ends a process that frees memory which another has open.
fn leave_before_the_peer(is_peer_killed: bool) {
    if !has_mock() {
        return;
    }
    let codes = exit_codes(&[2], &[], |mut process| {
        let desk = Desk::new(process.rank);
        let free = || desk.buffer.device().free_memory().unwrap();
        let before = free();
        let rank = process.join(&desk, &[]);
        rank.run(&[queued(plain(&rank, Allreduce, 100))]).unwrap();
        let host = rank.host.clone();
        let barrier = Call::new(Barrier, DataType::U8, Operation::Sum, 0);
        let late = Some(rank).filter(|rank| rank.me == 1);
        assert!(free() < before, "the pool was freed early");
        // SAFETY: a barrier has no buffers.
        unsafe { host.run(&barrier) }.unwrap();
        if late.is_some() && is_peer_killed {
            sleep(Duration::from_millis(100));
            // SAFETY: it only sends this process a signal.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        drop((late, host));
        eventually(|| free() == before);
    });
    assert_eq!(codes, [Some(FINISHED), Some(FINISHED).filter(|_| !is_peer_killed)]);
}

#[test]
fn a_pool_is_freed_once_its_peer_has_closed_it() {
    leave_before_the_peer(false);
}

#[test]
fn a_pool_is_freed_once_its_peer_has_died() {
    leave_before_the_peer(true);
}

#[test]
fn threads_allocate_nothing_while_a_peers_kernel_waits_for_them() {
    processes_with(&[1], &[("MOCK_CUDA_ALLOCATION_WAITS", "1")], |_| {
        placed(&[(0, 0); 3], &[("gpu_peer_access", "false"), ("timeout", "10")], |rank| {
            sleep(Duration::from_millis(100) * rank.me as u32);
            let calls = [plain(&rank, Allreduce, 4), plain(&rank, Allreduce, 100_000), plain(&rank, Alltoall, 100)];
            rank.run(&calls.map(queued)).unwrap();
            check_messages(&rank, &[10, 50_000]);
        });
    });
}

#[test]
fn the_memory_of_a_destroyed_graph_is_used_again_and_that_of_a_live_one_is_not() {
    if !has_mock() {
        return;
    }
    processes_with(&[2], &[], |mut process| {
        let desk = Desk::new(process.rank);
        let rank = process.join(&desk, &[]);
        let capture = |count| {
            let work = Vec::from_iter((0..16).map(|_| queued(plain(&rank, Allreduce, count))));
            Graph::capture(*desk.stream, || rank.enqueue(&work).unwrap()).unwrap()
        };
        let kept = capture(2);
        let free = desk.buffer.device().free_memory().unwrap();
        // Together these have three times as many work items as fit in the memory that a communicator starts with.
        (0..1600).for_each(|_| drop(capture(1)));
        assert_eq!(desk.buffer.device().free_memory().unwrap(), free);

        for (graph, expected) in [(kept, [1 << 16, 1 << 16, 1]), (capture(3), [1_u32 << 16; 3])] {
            desk.write(0, &1_u32.to_ne_bytes().repeat(3));
            // SAFETY: the graph works on the desk's buffer.
            unsafe { graph.launch(*desk.stream) }.unwrap();
            drop(graph);
            drop(capture(1));
            assert_eq!(desk.read(0, 12), expected.map(u32::to_ne_bytes).as_flattened());
        }
    });
}
