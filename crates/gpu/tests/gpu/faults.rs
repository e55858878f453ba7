//! A fault becomes an error that names its rank, and leaves no kernel spinning and no stream stuck.

use std::io::Write;
use std::iter::{once, repeat_with};
use std::sync::{Barrier, OnceLock};
use std::thread::sleep;
use std::time::{Duration, Instant};

use tutti_gpu::Gpu;
use tutti_runtime::Collective::{Allgather, Allreduce, Broadcast};
use tutti_runtime::{Call, Communicator, DataType, ErrorKind, Operation, UniqueId};

use crate::cases::{plain, queued, receive, send};
use crate::job::{
    Desk, FINISHED, Rank, can_run, device, each_route, exit_codes, is_real, processes, settings, threads,
};

/// A promise of one or two seconds, with room for a loaded machine where the CPU plays the GPU.
fn promised(seconds: u64) -> Duration {
    Duration::from_secs(if is_real() { seconds } else { 5 * seconds })
}

fn is_usable(desk: &Desk) -> bool {
    desk.write(0, &[7; 9]);
    desk.read(0, 9) == [7; 9]
}

#[test]
fn a_mismatch_shows_both_calls() {
    type Change = fn(Call) -> Call;
    let changes: [(Change, &str); 4] = [
        (|call| Call { count: 101, ..call }, "allreduce(101 u32, sum)"),
        // Another algorithm, protocol and number of channels.
        (|call| Call { count: 1 << 22, ..call }, "allreduce(4194304 u32, sum)"),
        (|call| Call { data_type: DataType::F32, operation: Operation::Max, ..call }, "allreduce(100 f32, max)"),
        (|call| Call { collective: Broadcast, ..call }, "broadcast(100 u32, root 0)"),
    ];
    for (change, shown) in changes {
        each_route(&[], |rank| {
            let call = plain(&rank, Allreduce, 100);
            rank.run(&[queued(call.clone())]).unwrap();
            let error =
                rank.run(&[queued(if rank.me == 1 { change(call.clone()) } else { call.clone() })]).unwrap_err();
            let text = error.to_string();
            assert!(text.contains(shown) && text.contains("allreduce(100 u32, sum)"), "{text}");
            assert_eq!(error.kind(), ErrorKind::Mismatch);
            assert_eq!(rank.enqueue(&[queued(call)]).unwrap_err().to_string(), text);
            assert!(is_usable(rank.desk));
        });
    }
}

#[test]
fn ranks_that_only_wait_for_each_other_find_their_mismatch() {
    each_route(&[], |rank| {
        let error = rank.run(&[queued(Call { root: 1 - rank.me, ..plain(&rank, Broadcast, 8) })]).unwrap_err();
        assert!(error.to_string().contains("root 0") && error.to_string().contains("root 1"), "{error}");
    });
}

#[test]
fn a_mismatch_in_which_all_only_send_fails_the_next_call() {
    threads(2, &[("gpu_channels", "8")], |rank| {
        let first = rank.run(&[queued(Call { root: rank.me, ..plain(&rank, Broadcast, 8) })]);
        let error = first.and_then(|()| rank.run(&[queued(plain(&rank, Allreduce, 8))])).unwrap_err().to_string();
        assert!(error.contains("number 1 differs") && error.contains("root 0") && error.contains("root 1"), "{error}");
    });
}

#[test]
fn a_mismatch_early_in_a_long_group_is_found() {
    threads(2, &[("gpu_channels", "8")], |rank| {
        let call = |index: usize| {
            let output = rank.desk.at(64 * index);
            queued(Call {
                input: output,
                output,
                root: if index == 2 { 1 - rank.me } else { 0 },
                ..plain(&rank, Broadcast, 8)
            })
        };
        let error = rank.run(&Vec::from_iter((0..8).map(call))).unwrap_err();
        assert!(error.to_string().contains("root 0") && error.to_string().contains("root 1"), "{error}");
    });
}

#[test]
fn a_message_of_another_length_is_a_mismatch() {
    let attachment = Barrier::new(2);
    each_route(&[], |rank| {
        let outcome = rank.run(&[if rank.me == 0 { send(&rank, 0, 10, 1) } else { receive(&rank, 0, 12, 0) }]);
        attachment.wait();
        if rank.me == 1 {
            assert_eq!(outcome.unwrap_err().to_string(), "rank 0 sent 10 u8, but rank 1 was to receive 12 u8");
        }
    });
}

#[test]
fn a_timeout_names_the_rank_that_has_not_come() {
    let attachment = Barrier::new(3);
    for wait in ["spin", "gate"] {
        threads(3, &[("gpu_wait", wait), ("gpu_algorithm", "ring")], |rank| {
            rank.run(&[queued(plain(&rank, Allreduce, 5))]).unwrap();
            rank.host.set_timeout(Duration::from_millis(500)).unwrap();
            let outcome = (rank.me != 1).then(|| rank.run(&[queued(plain(&rank, Allreduce, 6))]));
            attachment.wait();
            if let Some(error) = outcome.map(Result::unwrap_err) {
                assert_eq!((error.kind(), error.rank()), (ErrorKind::Timeout, Some(1)), "{error}");
                assert!(error.to_string().contains("allreduce(5 u32, sum)"), "{error}");
            }
        });
    }
}

#[test]
fn work_that_waits_behind_other_work_of_its_stream_does_not_time_out() {
    threads(2, &[], |rank| {
        let gate = tutti_cuda::PinnedMemory::new(rank.gpu.device(), 4).unwrap();
        // SAFETY: the word is aligned, and outlives the stream's wait.
        let word = unsafe { std::sync::atomic::AtomicU32::from_ptr(gate.as_ptr().cast()) };
        word.store(0, std::sync::atomic::Ordering::SeqCst);
        rank.run(&[queued(plain(&rank, Allreduce, 5))]).unwrap();
        rank.host.set_timeout(Duration::from_secs(1)).unwrap();
        // SAFETY: as above.
        unsafe { rank.desk.stream.wait_for_value(word.as_ptr(), 1) }.unwrap();
        rank.enqueue(&[queued(plain(&rank, Allreduce, 5))]).unwrap();
        sleep(Duration::from_millis(1500));
        word.store(1, std::sync::atomic::Ordering::SeqCst);
        rank.gpu.finish().unwrap();
    });
}

#[test]
fn abort_ends_running_and_queued_kernels_and_peers_name_the_rank() {
    each_route(&[], |rank| {
        rank.desk.write(0, &[3; 8]);
        if rank.me == 1 {
            let error = rank.run(&[receive(&rank, 0, 4, 0)]).unwrap_err();
            return assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(0)), "{error}");
        }
        rank.enqueue(&[receive(&rank, 0, 4, 1)]).unwrap();
        rank.enqueue(&[send(&rank, 100, 4, 0), receive(&rank, 4, 4, 0)]).unwrap();
        sleep(Duration::from_millis(50));
        let start = Instant::now();
        std::thread::scope(|scope| _ = scope.spawn(|| rank.gpu.abort()));
        assert_eq!(rank.gpu.error().unwrap().kind(), ErrorKind::Aborted);
        let desk = rank.desk;
        drop(rank);
        assert_eq!(desk.read(0, 8), [3; 8]);
        assert!(start.elapsed() < promised(2));
    });
}

#[test]
fn a_failure_on_the_host_refuses_the_very_next_call_on_the_gpu() {
    threads(1, &[], |rank| {
        let work = [queued(plain(&rank, Allreduce, 4))];
        rank.run(&work).unwrap();
        rank.host.abort();
        assert_eq!(rank.enqueue(&work).unwrap_err().kind(), ErrorKind::Aborted);
    });
}

#[test]
fn dropping_needs_no_help_from_peers_and_leaves_queued_work_to_finish() {
    let attachment = Barrier::new(2);
    each_route(&[], |rank| {
        let (desk, work) = (rank.desk, [queued(plain(&rank, Allreduce, 1))]);
        desk.write(0, &[2, 0, 0, 0]);
        if rank.me == 0 {
            rank.enqueue(&work).unwrap();
            let start = Instant::now();
            drop(rank);
            assert!(start.elapsed() < promised(1));
            attachment.wait();
        } else {
            attachment.wait();
            rank.run(&work).unwrap();
        }
        assert_eq!(desk.read(0, 4), [4, 0, 0, 0]);
    });
}

fn broadcast_and_leave(rank: Rank) {
    rank.desk.write(0, &[rank.me as u8 + 1; 400]);
    sleep(Duration::from_millis(if rank.me == 0 { 0 } else { 1000 }));
    rank.run(&[queued(plain(&rank, Broadcast, 100))]).unwrap();
    assert_eq!(rank.desk.read(0, 400), [1; 400]);
    if rank.me > 0 {
        let error = rank.run(&[queued(plain(&rank, Allreduce, 100))]).unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(0)), "{error}");
        assert!(is_usable(rank.desk));
    }
}

#[test]
fn a_rank_that_has_left_is_no_fault_until_a_call_needs_it() {
    processes(&[2], |mut process| {
        let desk = Desk::new(0);
        for pairs in [("gpu_wait", "spin"), ("gpu_peer_access", "false"), ("gpu_wait", "gate")] {
            broadcast_and_leave(process.join(&desk, &[pairs]));
        }
    });
}

fn kill_a_rank(wait: &'static str) {
    if !can_run() {
        return;
    }
    let codes = exit_codes(&[3], &[], |mut process| {
        let desk = Desk::new(0);
        let rank = process.join(&desk, &[("gpu_wait", wait)]);
        let work = [queued(plain(&rank, Allreduce, if is_real() { 16 << 20 } else { 20_000 }))];
        // The victim may be dead before a survivor has finished this.
        let first = rank.run(&work);
        if rank.me == 1 {
            first.as_ref().unwrap();
            (0..3).for_each(|_| rank.enqueue(&work).unwrap());
            sleep(Duration::from_millis(2));
            // SAFETY: it only sends this process a signal.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        let start = Instant::now();
        let error = once(first).chain(repeat_with(|| rank.run(&work))).find_map(Result::err).unwrap();
        writeln!(std::io::stderr().lock(), "{wait}: after {:.0?}: {error}", start.elapsed()).unwrap();
        assert!(start.elapsed() < promised(2));
        assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(1)), "{error}");

        let survivors = desk.join(rank.host.shrink(&[1]).unwrap());
        drop(rank);
        desk.write(0, &[21, 0, 0, 0]);
        survivors.run(&[queued(plain(&survivors, Allreduce, 1))]).unwrap();
        assert_eq!(desk.read(0, 4), [42, 0, 0, 0]);
    });
    assert_eq!(codes, [Some(FINISHED), None, Some(FINISHED)]);
}

#[test]
fn a_killed_rank_is_named_and_the_others_go_on_from_their_gates() {
    kill_a_rank("gate");
}

#[test]
fn a_killed_rank_is_named_and_the_others_go_on_from_spinning() {
    kill_a_rank("spin");
}

#[test]
fn bad_arguments_are_refused_and_the_communicator_goes_on() {
    threads(2, &[], |rank| {
        let (call, mut host) = (plain(&rank, Allreduce, 4), [0_u32; 4]);
        let refused = [
            (
                vec![queued(Call { output: host.as_mut_ptr().cast(), ..call.clone() })],
                "output is in ordinary host memory",
            ),
            (vec![queued(call.clone()), queued(Call { operation: Operation::MinLoc, ..call.clone() })], "minloc"),
            (
                vec![queued(Call {
                    compression: tutti_runtime::WireFormat::Int8,
                    data_type: tutti_runtime::DataType::F32,
                    ..call.clone()
                })],
                "cannot take int8 compression, which is for host memory",
            ),
            (vec![queued(Call { root: 2, ..plain(&rank, Broadcast, 4) })], "root is 2"),
            (vec![queued(Call { input: rank.desk.at(4), ..plain(&rank, Allgather, 4) })], "overlap"),
            (vec![send(&rank, 0, 4, rank.me)], "1 sends to itself and 0 receives"),
            (vec![send(&rank, 0, 4, rank.me), receive(&rank, 8, 5, rank.me)], "sends itself 4 u8, but receives 5 u8"),
        ];
        for (work, cause) in refused {
            let error = rank.enqueue(&work).unwrap_err();
            assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(cause), "{error}");
        }
        rank.run(&[queued(call)]).unwrap();
    });
}

#[test]
fn two_ranks_on_one_stream_are_told_so() {
    let attachment = Barrier::new(2);
    let first_stream = OnceLock::new();
    let errors = threads(2, &[], |rank| {
        let stream = *first_stream.get_or_init(|| *rank.desk.stream);
        for turn in 0..2 {
            // SAFETY: the work is over the desk's buffer.
            _ = (rank.me == turn)
                .then(|| unsafe { rank.gpu.enqueue(&[queued(plain(&rank, Allreduce, 1))], &[stream]) });
            attachment.wait();
        }
        rank.gpu.finish().unwrap_err().to_string()
    });
    assert!(errors.iter().all(|error| error.contains("share a GPU and a stream")), "{errors:?}");
}

#[test]
fn settings_that_differ_are_named() {
    if !can_run() {
        return;
    }
    let (id, device) = (UniqueId::generate(&settings(&[])).unwrap(), device(0));
    std::thread::scope(|scope| {
        for (rank, protocol) in ["ll", "simple"].into_iter().enumerate() {
            let (id, settings) = (&id, settings(&[("gpu_protocol", protocol)]));
            scope.spawn(move || {
                let error = Gpu::attach(&Communicator::join(id, rank, 2, &settings).unwrap(), device).err().unwrap();
                assert!(error.to_string().contains("gpu_protocol"), "{error}");
            });
        }
    });
}
