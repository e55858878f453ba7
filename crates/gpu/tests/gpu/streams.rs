//! Groups, the work FIFO, streams and graphs.

use tutti_cuda::Graph;
use tutti_gpu::Queued;
use tutti_runtime::{Call, Collective, Operation};

use crate::cases::{self, Case, check, check_with, plain, queued, receive, sample, send};
use crate::job::{Rank, each_route, has_mock, hosted, is_real, placed, threads};

fn words(rank: &Rank, count: usize) -> Vec<u32> {
    rank.desk.read(0, 4 * count).as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect()
}

fn short_cases(count: usize) -> Vec<Case> {
    let all = cases::all(&[1, 9]).into_iter().filter(|case| case.collective == Collective::Allreduce);
    all.cycle().zip(0..count).map(|(case, seed)| Case { seed, ..case }).collect()
}

#[test]
fn a_group_may_be_larger_than_the_fifo() {
    threads(2, &[], |rank| check(&rank, &short_cases(8500), usize::MAX));
}

#[test]
fn the_fifo_wraps() {
    threads(2, &[], |rank| (0..3).for_each(|_| check(&rank, &short_cases(3500), 97)));
}

#[test]
fn a_call_returns_once_queued_so_one_thread_can_drive_all_ranks() {
    let (attachment, shared) = (std::sync::Barrier::new(2), std::sync::Mutex::new(None));
    hosted(&[(0, 0); 2], &[], |desk, host| {
        let rank = desk.join(host);
        desk.write(0, &[1, 0, 0, 0]);
        let (stream, address, me) = (*desk.stream, desk.at(0).expose_provenance(), rank.me);
        let work = |address| {
            let output = std::ptr::with_exposed_provenance_mut(address);
            [queued(Call { input: output, output, ..plain(&rank, Collective::Allreduce, 1) })]
        };
        if me == 1 {
            *shared.lock().unwrap() = Some((rank.gpu, stream, address));
            attachment.wait();
        } else {
            attachment.wait();
            let (other, stream, theirs) = shared.lock().unwrap().take().unwrap();
            (0..5).for_each(|_| rank.enqueue(&work(address)).unwrap());
            assert!(!desk.stream.is_idle().unwrap());
            // SAFETY: the other rank's buffer and stream outlive both threads.
            (0..5).for_each(|_| unsafe { other.enqueue(&work(theirs), &[stream]) }.unwrap());
            assert_eq!(words(&rank, 1), [32]);
            other.finish().unwrap();
        }
    });
}

#[test]
fn calls_on_different_streams_keep_their_order_and_a_group_joins_its_streams() {
    each_route(&[], |rank| {
        let (main, other) = (*rank.desk.stream, *rank.desk.other_stream);
        rank.desk.write(0, &[1, 0, 0, 0].repeat(5000));
        let work = [queued(plain(&rank, Collective::Allreduce, 5000))];
        for streams in [&[other][..], &[main], &[other], &[other, main]] {
            // SAFETY: the work is over the desk's buffer.
            unsafe { rank.gpu.enqueue(&work, streams) }.unwrap();
        }
        assert_eq!(words(&rank, 5000), [16; 5000]);
    });
}

#[test]
fn graphs_replay_among_plain_calls() {
    each_route(&[], |rank| {
        let (stream, peer) = (*rank.desk.stream, 1 - rank.me);
        let double = || queued(plain(&rank, Collective::Allreduce, 3000));
        let graph = Graph::capture(stream, || {
            rank.enqueue(&[double()]).unwrap();
            rank.enqueue(&[double(), double(), send(&rank, 1 << 20, 4, peer), receive(&rank, 12_000, 4, peer)])
                .unwrap();
        });
        rank.desk.write(0, &[1, 0, 0, 0].repeat(3001));
        for turn in 0..3 {
            rank.desk.write(1 << 20, &[10 * turn + rank.me as u8, 0, 0, 0]);
            // SAFETY: the graph works on the desk's buffer.
            unsafe { graph.as_ref().unwrap().launch(*rank.desk.other_stream) }.unwrap();
            rank.enqueue(&[double()]).unwrap();
            let expected = [vec![16 << (4 * turn); 3000], vec![u32::from(10 * turn) + peer as u32]].concat();
            assert_eq!(words(&rank, 3001), expected);
        }
        rank.gpu.finish().unwrap();
    });
}

#[test]
fn in_a_graph_only_kernels_are_on_the_programs_chain() {
    // Across hosts the graph also wakes the proxy.
    let shapes = [
        (0, "wait[] kernel[0] record[1] kernel[1] record[3, 2]"),
        (1, "host[] wait[] kernel[1] record[2] kernel[2] record[4, 3]"),
    ];
    for (host, shape) in shapes.into_iter().filter(|_| has_mock()) {
        placed(&[(0, 0), (host, 1)], &[], |rank| {
            let capture =
                || (0..2).for_each(|_| rank.enqueue(&[queued(plain(&rank, Collective::Allreduce, 1))]).unwrap());
            Graph::capture(*rank.desk.stream, capture).unwrap();
            assert_eq!(tutti_mock_cuda::last_graph(), shape);
        });
    }
}

/// Successive calls start at successive channels, which must not depend on how each rank groups them.
#[test]
fn ranks_may_group_the_same_calls_differently() {
    threads(3, &[], |rank| check(&rank, &short_cases(100), [1, 7, 100][rank.me]));
}

#[test]
fn every_collective_runs_from_a_graph() {
    let cases = sample(&cases::all(&[3, 2000]), if is_real() { 4 } else { 20 }, 0);
    threads(3, &[], |rank| {
        check_with(&rank, &cases, |work| {
            let capture = || work.chunks(3).for_each(|work| rank.enqueue(work).unwrap());
            let graph = Graph::capture(*rank.desk.stream, capture).unwrap();
            // SAFETY: the graph works on the desk's buffer.
            unsafe { graph.launch(*rank.desk.stream) }.unwrap();
            rank.desk.stream.synchronize().unwrap();
        });
    });
}

#[test]
fn a_factor_in_gpu_memory_is_read_when_the_call_runs() {
    threads(2, &[], |rank| {
        rank.desk.write(0, &[1, 0, 0, 0, 2 + rank.me as u8, 0, 0, 0]);
        let call = Call { operation: Operation::PremulSum, scale: 99, ..plain(&rank, Collective::Allreduce, 1) };
        let scaled = Queued { scale_at: rank.desk.at(4), ..queued(call) };
        // The first call makes both elements sums, so the factor that the second finds is 5.
        rank.enqueue(&[queued(plain(&rank, Collective::Allreduce, 2))]).unwrap();
        rank.enqueue(&[scaled]).unwrap();
        assert_eq!(words(&rank, 2), [20, 5]);
    });
}

#[test]
fn a_long_send_does_not_wait_for_another_receive_of_its_group() {
    const LONG: usize = 300_000;
    for wait in ["spin", "gate"] {
        threads(3, &[("gpu_wait", wait)], |rank| {
            rank.desk.write(0, &vec![rank.me as u8 + 1; LONG]);
            match rank.me {
                0 => rank.run(&[receive(&rank, LONG, LONG, 2), send(&rank, 0, LONG, 1)]).unwrap(),
                me => {
                    rank.run(&[receive(&rank, LONG, LONG, me - 1)]).unwrap();
                    rank.run(&[send(&rank, LONG, LONG, (me + 1) % 3)]).unwrap();
                }
            }
            assert!(rank.desk.read(LONG, LONG) == vec![1; LONG]);
        });
    }
}

#[test]
fn a_call_sees_what_earlier_calls_of_its_group_wrote() {
    const LONG: usize = 300_000;
    each_route(&[], |rank| {
        rank.desk.write(0, &[1, 0, 0, 0].repeat(LONG));
        // One block runs the short calls, and another has the end of the long one.
        let output = rank.desk.at(4 * (LONG - 1));
        let last = || queued(Call { input: output, output, ..plain(&rank, Collective::Allreduce, 1) });
        let (peer, long) = (1 - rank.me, queued(plain(&rank, Collective::Allreduce, LONG)));
        let messages = [send(&rank, 4 * (LONG - 1), 4, peer), receive(&rank, 4 * LONG, 4, peer)];
        rank.run(&[&[last(), long, last()][..], &messages].concat()).unwrap();
        assert!(words(&rank, LONG + 1) == [vec![2; LONG - 1], vec![8, 8]].concat());
    });
}

#[test]
fn a_graph_that_is_running_outlives_its_rank() {
    let attachment = std::sync::Barrier::new(2);
    each_route(&[], |rank| {
        let (desk, work) = (rank.desk, [queued(plain(&rank, Collective::Allreduce, 1))]);
        desk.write(0, &[2, 0, 0, 0]);
        let graph = Graph::capture(*desk.stream, || rank.enqueue(&work).unwrap()).unwrap();
        attachment.wait();
        if rank.me == 0 {
            // SAFETY: the graph works on the desk's buffer.
            unsafe { graph.launch(*desk.stream) }.unwrap();
        }
        let staying = Some(rank).filter(|rank| rank.me == 1);
        attachment.wait();
        staying.iter().for_each(|rank| rank.run(&work).unwrap());
        assert_eq!(desk.read(0, 4), [4, 0, 0, 0]);
    });
}
