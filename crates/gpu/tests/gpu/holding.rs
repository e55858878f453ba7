//! A stream never passes a failed call, unless the program has asked.

use std::sync::Barrier;
use std::thread::sleep;
use std::time::Duration;

use tutti_cuda::{Graph, MemoryKind};
use tutti_runtime::Collective::Allreduce;
use tutti_runtime::ErrorKind;

use crate::cases::{plain, queued};
use crate::job::{Desk, FINISHED, Rank, can_run, each_route, eventually, exit_codes, placed};

/// Long enough for a stream that was free to go on to have done so.
const WHILE: Duration = Duration::from_millis(150);

fn expect_held(rank: &Rank) {
    eventually(|| rank.gpu.error().is_some());
    sleep(WHILE);
    assert!(!rank.desk.stream.is_idle().unwrap(), "the stream has passed a failed call");
}

#[test]
fn the_stream_waits_for_each_way_of_asking() {
    type Ask = fn(&Rank);
    let ways: [Ask; 6] = [
        |rank| rank.gpu.abort(),
        |rank| rank.host.abort(),
        |rank| drop(rank.host.shrink(&[1]).unwrap()),
        |rank| assert_eq!(rank.gpu.finish().unwrap_err().rank(), Some(1)),
        |rank| assert_eq!(rank.gpu.finish_own_work().unwrap_err().rank(), Some(1)),
        |rank| assert_eq!(rank.gpu.synchronize(*rank.desk.stream).unwrap_err().rank(), Some(1)),
    ];
    let routes = [(0, "spin"), (0, "gate"), (1, "spin"), (1, "gate")];
    let attachment = Barrier::new(2);
    for (ask, (host, wait)) in ways.into_iter().zip(routes.into_iter().cycle()) {
        placed(&[(0, 0), (host, 0)], &[("gpu_wait", wait)], |rank| {
            let work = [queued(plain(&rank, Allreduce, 1))];
            if rank.me == 1 {
                attachment.wait();
                rank.gpu.abort();
                drop(rank);
                attachment.wait();
                return;
            }
            rank.enqueue(&work).unwrap();
            rank.enqueue(&work).unwrap();
            attachment.wait();
            expect_held(&rank);
            // Neither of these is the program's wish to go on.
            rank.host.cancel();
            rank.gpu.let_work_end();
            expect_held(&rank);
            ask(&rank);
            rank.desk.stream.synchronize().unwrap();
            rank.gpu.finish_own_work().unwrap();
            attachment.wait();
        });
    }
}

#[test]
fn a_replay_after_the_failure_is_held_too() {
    let attachment = Barrier::new(2);
    each_route(&[], |rank| {
        let stream = *rank.desk.stream;
        let graph = Graph::capture(stream, || rank.enqueue(&[queued(plain(&rank, Allreduce, 1))]).unwrap()).unwrap();
        attachment.wait();
        if rank.me == 1 {
            return rank.gpu.abort();
        }
        eventually(|| rank.gpu.error().is_some());
        // SAFETY: the graph works on the desk's buffer.
        unsafe { graph.launch(stream) }.unwrap();
        expect_held(&rank);
        rank.gpu.abort();
        stream.synchronize().unwrap();
    });
}

/// Rank 0 replays a graph and waits with CUDA alone, as a server does, while rank 1 is killed.
fn replay_without_asking(wait: &str, drops_its_gpu: bool) {
    if !can_run() {
        return;
    }
    let codes = exit_codes(&[2], &[], |mut process| {
        let desk = Desk::new(0);
        let rank = process.join(&desk, &[("gpu_wait", wait), ("gpu_grace", "1")]);
        let graph =
            Graph::capture(*desk.stream, || rank.enqueue(&[queued(plain(&rank, Allreduce, 1))]).unwrap()).unwrap();
        let mut rank = Some(rank);
        for replay in 0.. {
            desk.write(0, &[process.rank as u8 + 1, 0, 0, 0]);
            if replay == 2 && process.rank == 1 {
                // Its proxy may still be passing on the last replay.
                sleep(WHILE);
                // SAFETY: it only sends this process a signal.
                unsafe { libc::raise(libc::SIGKILL) };
            }
            // SAFETY: the graph works on the desk's buffer.
            unsafe { graph.launch(*desk.stream) }.unwrap();
            rank.take_if(|_| replay == 2 && drops_its_gpu);
            if desk.stream.synchronize().is_err() {
                break;
            }
            assert!(replay < 2 && desk.read(0, 4) == [3, 0, 0, 0], "replay {replay} succeeded with another sum");
        }
        assert!(MemoryKind::of(desk.at(0)).map_or(true, |kind| kind != MemoryKind::Pageable));
        assert!(rank.is_none_or(|rank| rank.gpu.finish().unwrap_err().kind() == ErrorKind::PeerLost));
    });
    assert_eq!(codes, [Some(FINISHED), None]);
}

#[test]
fn a_program_that_never_asks_gets_a_cuda_error_from_spinning() {
    replay_without_asking("spin", false);
}

#[test]
fn a_program_that_never_asks_gets_a_cuda_error_from_its_gates() {
    replay_without_asking("gate", false);
}

#[test]
fn dropping_the_gpu_is_not_asking() {
    replay_without_asking("gate", true);
}

#[test]
fn a_failure_that_spoilt_no_work_is_no_error_for_a_rank_that_leaves() {
    let attachment = Barrier::new(2);
    each_route(&[], |rank| {
        rank.run(&[queued(plain(&rank, Allreduce, 1))]).unwrap();
        rank.gpu.finish().unwrap();
        attachment.wait();
        if rank.me == 1 {
            return rank.gpu.abort();
        }
        eventually(|| rank.gpu.error().is_some());
        rank.gpu.finish_own_work().unwrap();
    });
}
