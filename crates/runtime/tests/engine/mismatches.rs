//! Calls that differ between ranks are an error that shows both.

use tutti_runtime::{Call, Collective, Communicator, DataType, Error, ErrorKind, Operation};

use crate::faults::assert_names;
use crate::job::{allreduce, barrier, call, on_any_hosts, placed, promptly, run, settings};

#[track_caller]
fn assert_shows(error: &Error, calls: [&str; 2]) {
    assert!(error.kind() == ErrorKind::Mismatch && calls.iter().all(|it| error.to_string().contains(it)), "{error:?}");
}

fn broadcast(comm: &Communicator, root: usize, count: usize) -> Result<(), Error> {
    run(comm, &Call { root, ..call(Collective::Broadcast, count, &[1; 9], &mut [0; 9]) })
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
        on_any_hosts(5, &[], |comm, _| {
            let (input, mut output) = (vec![1; 100_000], vec![0; 100_000]);
            let mut call = call(Collective::Allreduce, 8, &input, &mut output);
            if comm.rank() == 3 {
                change(&mut call);
            }
            let error = promptly(|| run(&comm, &call).unwrap_err());
            assert_shows(&error, ["allreduce(8 u32, sum)", &format!("rank 3 called {shown}")]);
            assert_eq!(barrier(&comm).unwrap_err().to_string(), error.to_string());
        });
    }
}

#[test]
fn ranks_that_both_wait_and_never_send_find_out() {
    on_any_hosts(2, &[], |comm, _| {
        let error = promptly(|| broadcast(&comm, 1 - comm.rank(), 1).unwrap_err());
        assert_shows(&error, ["rank 0 called broadcast(1 u32, root 1)", "rank 1 called broadcast(1 u32, root 0)"]);
    });
}

#[test]
fn calls_in_another_order_are_a_mismatch() {
    on_any_hosts(3, &[], |comm, _| {
        let counts = if comm.rank() == 1 { [6, 5] } else { [5, 6] };
        let error = counts.into_iter().find_map(|count| allreduce(&comm, &vec![1; count]).err()).unwrap();
        assert_shows(&error, ["rank 1 called allreduce(6 u32", "called allreduce(5 u32"]);
    });
}

#[test]
fn ranks_that_only_sent_learn_at_their_next_call_that_receives_whatever_link_it_takes() {
    for next in [Collective::Barrier, Collective::Allreduce, Collective::Alltoall] {
        on_any_hosts(2, &[], |comm, together| {
            broadcast(&comm, comm.rank(), 1).unwrap();
            together.wait();
            let count = if next == Collective::Barrier { 0 } else { 300_000 };
            let error = run(&comm, &call(next, count, &vec![1; 600_000], &mut vec![0; 600_000])).unwrap_err();
            assert_shows(&error, ["broadcast(1 u32, root 0)", "broadcast(1 u32, root 1)"]);
        });
    }
}

#[test]
fn both_calls_are_shown_although_the_sender_is_far_ahead() {
    let together = crate::job::Barrier::new(2);
    placed(&[0, 1], &settings(&[]), |comm| {
        if comm.rank() == 0 {
            (0..100).for_each(|_| broadcast(&comm, 0, 1).unwrap());
        }
        together.wait();
        if comm.rank() == 1 {
            assert_shows(
                &broadcast(&comm, 0, 2).unwrap_err(),
                ["rank 0 called broadcast(1 u32", "rank 1 called broadcast(2 u32"],
            );
        }
    });
}

#[test]
fn alltoallv_checks_the_count_of_each_pair() {
    on_any_hosts(2, &[], |comm, _| {
        let (input, mut output) = ([1; 8], [0; 8]);
        let blocks = tutti_runtime::Blocks { input: vec![0..2, 2..4], output: vec![0..2 + comm.rank(), 4..6] };
        let outcome =
            run(&comm, &Call { blocks: Some(blocks.into()), ..call(Collective::Alltoallv, 0, &input, &mut output) });
        let error = outcome.and_then(|()| barrier(&comm)).unwrap_err();
        assert_names(&error, ErrorKind::Mismatch, 0, "rank 1 expected 3 elements from rank 0");
    });
}
