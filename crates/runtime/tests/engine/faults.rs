//! What goes wrong between ranks becomes an error that names the one at fault.

use std::sync::Barrier;
use std::time::Duration;

use tutti_runtime::{Call, Collective, Communicator, DataType, Error, ErrorKind, Operation};

use crate::job::{FINISHED, allreduce, barrier, call, each, exit_codes, processes, run, settings, threads};
use crate::messages::receive;

#[track_caller]
pub fn assert_names(error: &Error, kind: ErrorKind, rank: usize, words: &str) {
    assert!(error.kind() == kind && error.rank() == Some(rank) && error.to_string().contains(words), "{error:?}");
}

#[test]
fn calls_that_differ_are_both_shown() {
    type Change = fn(&mut Call);
    let changes: [(Change, &str); 6] = [
        (|call| call.count = 99_999, "allreduce(99999 u32, sum)"),
        (|call| call.count = 0, "allreduce(0 u32, sum)"),
        (|call| call.data_type = DataType::F32, "allreduce(8 f32, sum)"),
        (|call| call.operation = Operation::Max, "allreduce(8 u32, max)"),
        (|call| call.collective = Collective::Allgather, "allgather(8 u32)"),
        (|call| call.collective = Collective::Broadcast, "broadcast(8 u32, root 0)"),
    ];
    for (change, shown) in changes {
        threads(5, &settings(&[]), |comm| {
            let (input, mut output) = (vec![1; 100_000], vec![0; 100_000]);
            let mut call = call(Collective::Allreduce, 8, &input, &mut output);
            if comm.rank() == 3 {
                change(&mut call);
            }
            let error = run(&comm, &call).unwrap_err();
            let text = error.to_string();
            assert!(error.kind() == ErrorKind::Mismatch && text.contains("allreduce(8 u32, sum)"), "{text}");
            assert!(text.contains(&format!("rank 3 called {shown}")), "{text}");
            assert_eq!(barrier(&comm).unwrap_err().to_string(), text);
        });
    }
}

#[test]
fn ranks_that_only_sent_learn_of_a_mismatch_at_their_next_call() {
    threads(2, &settings(&[]), |comm| {
        run(&comm, &Call { root: comm.rank(), ..call(Collective::Broadcast, 1, &[1], &mut [0]) }).unwrap();
        let text = barrier(&comm).unwrap_err().to_string();
        assert!(text.contains("broadcast(1 u32, root 0)") && text.contains("broadcast(1 u32, root 1)"), "{text}");
    });
}

#[test]
fn alltoallv_checks_the_count_of_each_pair() {
    threads(2, &settings(&[]), |comm| {
        let (input, mut output) = ([1; 8], [0; 8]);
        let blocks = tutti_runtime::Blocks { input: vec![0..2, 2..4], output: vec![0..2 + comm.rank(), 4..6] };
        let outcome =
            run(&comm, &Call { blocks: Some(blocks.into()), ..call(Collective::Alltoallv, 0, &input, &mut output) });
        let error = outcome.and_then(|()| barrier(&comm)).unwrap_err();
        assert_names(&error, ErrorKind::Mismatch, 0, "rank 1 expected 3 elements from rank 0");
    });
}

#[test]
fn a_killed_rank_is_named_by_all_although_its_child_lives() {
    let codes = exit_codes(4, &[("algorithm", "ring")], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        barrier(&comm).unwrap();
        if comm.rank() == 2 {
            // SAFETY: the child only sleeps and exits.
            unsafe {
                if libc::fork() == 0 {
                    (0..3).for_each(|standard| _ = libc::close(standard));
                    libc::sleep(5);
                    libc::_exit(0);
                }
                libc::raise(libc::SIGKILL);
            }
        }
        let started = std::time::Instant::now();
        assert_names(&allreduce(&comm, &[1; 50_000]).unwrap_err(), ErrorKind::PeerLost, 2, "rank 2 has died");
        assert!(started.elapsed() < Duration::from_secs(5), "the death was noticed only when the child ended");
    });
    assert_eq!(codes, [Some(FINISHED), Some(FINISHED), None, Some(FINISHED)]);
}

#[test]
fn a_rank_that_left_is_no_fault_until_it_is_needed() {
    processes(3, &[], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        let watcher = comm.split(Some(0), 0).unwrap().unwrap();
        if comm.rank() != 0 {
            assert_names(&receive(&watcher, 1, Some(0), None).unwrap_err(), ErrorKind::PeerLost, 0, "rank 0 has left");
        }
        let mut output = [0; 500];
        run(&comm, &call(Collective::Broadcast, 500, &[7; 500], &mut output)).unwrap();
        assert_eq!(output, [7; 500]);
        if comm.rank() != 0 {
            assert_names(&barrier(&comm).unwrap_err(), ErrorKind::PeerLost, 0, "rank 0 has left");
        }
    });
}

#[test]
fn a_timeout_names_the_absent_rank_and_not_its_neighbours() {
    let over = Barrier::new(4);
    threads(4, &settings(&[("algorithm", "ring"), ("timeout", "1")]), |comm| {
        if comm.rank() != 1 {
            let error = allreduce(&comm, &[1; 64]).unwrap_err();
            assert_names(
                &error,
                ErrorKind::Timeout,
                1,
                "for rank 1 (its last collective: none) to reach allreduce(64 u32",
            );
        }
        over.wait();
    });
}

#[test]
fn abort_frees_a_waiting_thread_and_tells_the_peers() {
    let comms = threads(3, &settings(&[]), |comm| comm);
    let outcomes = each([0, 1, 2], |thread| {
        if thread < 2 {
            return allreduce(&comms[thread], &[1; 300_000]).err();
        }
        std::thread::sleep(Duration::from_millis(50));
        comms[0].abort();
        comms[0].error()
    });
    for (outcome, kind) in outcomes.iter().zip([ErrorKind::Aborted, ErrorKind::PeerLost, ErrorKind::Aborted]) {
        assert_names(outcome.as_ref().unwrap(), kind, 0, "rank 0 aborted");
    }
}

#[test]
fn a_forked_child_cannot_use_or_harm_the_communicator() {
    processes(2, &[], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        let mut status = 0;
        // SAFETY: the child only calls the library, which is what is tested, and exits.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let refused = barrier(&comm).is_err_and(|error| error.kind() == ErrorKind::Usage);
                drop(comm);
                libc::_exit(i32::from(!refused));
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!((status, allreduce(&comm, &[4]).unwrap()), (0, vec![8]));
    });
}
