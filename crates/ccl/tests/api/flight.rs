//! Messages, groups, and buffers that stay safe however a call is abandoned.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Barrier};

use tutti_ccl::{Call, Error, ErrorKind, Op};

use crate::job;

/// Too large to be sent before it is received.
const LARGE: usize = 1 << 20;

#[test]
fn messages_are_matched_by_sender_and_tag() {
    job(3, |comm| {
        if comm.rank() > 0 {
            let (first, second) = (vec![comm.rank() as u16; comm.rank()], [100 + comm.rank() as u16]);
            return tutti_ccl::group([(comm, Call::send(&first, 0, 5)), (comm, Call::send(&second, 0, 6))]).map(drop);
        }
        let mut room = [0_u16; 4];
        assert_eq!((comm.receive(&mut room, 2, 6)?.count, room[0]), (1, 102));
        for _ in 0..2 {
            let status = comm.receive(&mut room, None, 5)?;
            assert_eq!(room[..status.count], vec![status.source as u16; status.source]);
        }
        assert_eq!((comm.receive(&mut room, 1, None)?.tag, room[0]), (6, 101));
        Ok(())
    });
}

#[test]
fn a_group_spans_communicators_and_reaches_oneself() {
    job(2, |comm| {
        let other = comm.split(Some(0), 0)?.unwrap();
        let (mut first, mut second, mut copy) = (vec![1_u8; LARGE], vec![2_u8; LARGE], vec![0_u8; LARGE + 1]);
        let original = vec![7_u8; LARGE];
        let mut calls = vec![
            (comm, Call::allreduce_in_place(&mut first, Op::Sum)),
            (&other, Call::allreduce_in_place(&mut second, Op::Sum)),
        ];
        // Run one after the other, these would deadlock.
        calls.rotate_left(comm.rank());
        calls.extend([(comm, Call::send(&original, comm.rank(), 3)), (comm, Call::receive(&mut copy, None, None))]);
        let status = tutti_ccl::group(calls)?[3];
        assert_eq!((status.source, status.tag, status.count), (comm.rank(), 3, LARGE));
        assert!(first == [2; LARGE] && second == [4; LARGE] && copy[..LARGE] == original);
        Ok(())
    });
}

#[test]
fn a_scope_waits_for_forgotten_requests_even_after_an_early_return() {
    let started = Barrier::new(2);
    job(2, |comm| {
        let mut data = vec![comm.rank() as u8; LARGE];
        if comm.rank() == 1 {
            started.wait();
            return comm.send(&data, 0, 0);
        }
        let outcome = tutti_ccl::scope(|scope| {
            let request = scope.start(comm, Call::receive(&mut data, 1, 0))?;
            assert!(request.test().is_none());
            std::mem::forget(request);
            started.wait();
            Err::<(), _>(Error::new(ErrorKind::Usage, "leaving early"))
        });
        assert_eq!(outcome.unwrap_err().to_string(), "leaving early");
        assert!(data == [1; LARGE] && comm.error().is_none());
        Ok(())
    });
}

#[test]
fn a_panic_aborts_calls_in_flight_before_their_buffers_are_freed() {
    for owned in [false, true] {
        let unwound = Barrier::new(2);
        job(2, |comm| {
            let mut data = vec![comm.rank() as u8; LARGE];
            if comm.rank() == 1 {
                unwound.wait();
                let error = comm.send(&data, 0, 0).unwrap_err();
                assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(0)));
                return Ok(());
            }
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                if owned {
                    let _pending = comm.start(data.clone(), |data| Call::receive(data, 1, 0));
                    panic!("with a pending call");
                }
                tutti_ccl::scope::<()>(|scope| {
                    scope.start(comm, Call::receive(&mut data, 1, 0))?;
                    panic!("in a scope")
                })
            }));
            unwound.wait();
            assert!(outcome.is_err());
            assert_eq!(comm.error().map(|error| error.kind()), Some(ErrorKind::Aborted));
            Ok(())
        });
    }
}

#[test]
fn owned_buffers_are_returned_by_waiting_freed_by_dropping_and_leaked_by_forgetting() {
    job(2, |comm| {
        let witness = Arc::new(());
        let start =
            || comm.start((vec![1_u8; LARGE], witness.clone()), |(data, _)| Call::allreduce_in_place(data, Op::Sum));
        drop(start()?);
        assert_eq!(Arc::strong_count(&witness), 1);
        std::mem::forget(start()?);
        let pending = start()?;
        let ((data, _), _) = std::thread::spawn(|| pending.wait()).join().unwrap()?;
        assert!(data == [2; LARGE]);
        assert_eq!(Arc::strong_count(&witness), 2);
        Ok(())
    });
}

#[test]
fn a_started_call_moves_while_its_rank_does_something_else() {
    let finished = Barrier::new(2);
    job(2, |comm| {
        let pending = comm.start(vec![1_u8; 8 * LARGE], |data| Call::allreduce_in_place(data, Op::Sum))?;
        if comm.rank() == 0 {
            while !pending.is_finished() {
                std::thread::yield_now();
            }
        }
        finished.wait();
        assert!(pending.wait()?.0.iter().all(|&sum| sum == 2));
        Ok(())
    });
}

#[test]
fn a_scope_returns_the_error_of_a_call_that_nobody_waited_for() {
    job(1, |comm| {
        let mut room = [0];
        let outcome = tutti_ccl::scope(|scope| {
            scope.start(comm, Call::receive(&mut room, None, None))?;
            comm.abort();
            Ok(())
        });
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Aborted);
        Ok(())
    });
}
