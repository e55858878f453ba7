//! A timeout names the ranks that hold the others up, and only those.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use tutti_runtime::{Blocks, Call, Collective, Communicator, Drive, ErrorKind, Work};

use crate::bed::{Bed, cut};
use crate::faults::assert_names;
use crate::job::{
    DONE, Launcher, allreduce, as_rank, barrier, call, finish, freeze, idle_error, on_any_hosts, processes_on_any_hosts,
};
use crate::messages::{post, receive, send};

/// Short, but long enough for a busy machine to run every rank that is not stopped.
pub const TIMEOUT: Duration = Duration::from_secs(2);

#[test]
fn a_timeout_names_the_absent_ranks_with_their_last_calls_and_not_their_neighbours() {
    on_any_hosts(6, &[("algorithm", "ring")], |comm, together| {
        allreduce(&comm, &[1; 3]).unwrap();
        comm.set_timeout(TIMEOUT).unwrap();
        if comm.rank() % 3 != 1 {
            let last = "(its last collective: allreduce(3 u32, sum), number 1)";
            let text = format!(
                "timed out after 2s waiting for rank 1 {last} and rank 4 {last} to reach allreduce(64 u32, sum), number 2"
            );
            let error = allreduce(&comm, &[1; 64]).unwrap_err();
            assert_eq!((error.kind(), error.rank()), (ErrorKind::Timeout, Some(1)));
            assert_eq!(error.to_string().lines().next(), Some(&*text));
        }
        together.wait();
    });
}

#[test]
fn a_timeout_follows_a_chain_of_receives_to_its_end() {
    on_any_hosts(4, &[], |comm, together| {
        // Only the rank farthest from the culprit has a short timeout.
        (comm.rank() == 0).then(|| comm.set_timeout(TIMEOUT).unwrap());
        let error = match comm.rank() {
            3 => idle_error(&comm),
            rank => receive(&comm, 1, Some(rank + 1), Some(8)).unwrap_err(),
        };
        assert_names(&error, ErrorKind::Timeout, 3, "waiting for rank 3 (its last collective: none), which holds up");
        // A message between two live ranks goes on until one of them gives the communicator up.
        assert!(comm.error().is_some());
        together.wait();
    });
}

#[test]
fn a_deadlock_shows_what_each_rank_waits_for() {
    on_any_hosts(2, &[], |comm, _| {
        (comm.rank() == 0).then(|| comm.set_timeout(TIMEOUT).unwrap());
        let error = if comm.rank() == 0 { barrier(&comm).err() } else { receive(&comm, 1, Some(0), Some(8)).err() };
        assert_names(
            &error.unwrap(),
            ErrorKind::Timeout,
            1,
            "it waits for rank 0 to send a message with tag 8) to reach barrier",
        );
    });
}

#[test]
fn a_rank_that_is_stopped_inside_the_call_is_told_from_those_that_wait_in_it() {
    processes_on_any_hosts(&[DONE; 4], &[("algorithm", "ring")], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        barrier(&comm).unwrap();
        comm.set_timeout(TIMEOUT).unwrap();
        let (input, mut output) = (vec![1; 400_000], vec![0; 400_000]);
        // SAFETY: the buffers outlive the wait.
        let sum = unsafe {
            comm.start(Work::Collective(call(Collective::Allreduce, 400_000, &input, &mut output)), Drive::Caller)
        };
        let sum = sum.unwrap();
        if comm.rank() == 2 {
            assert!(sum.test().is_none());
            freeze();
        }
        assert_names(&sum.wait().unwrap_err(), ErrorKind::Timeout, 2, "waiting for rank 2 (");
    });
}

#[test]
fn a_rank_that_waits_in_another_communicator_comes_after_one_that_does_not() {
    processes_on_any_hosts(&[DONE; 3], &[], |settings| {
        let world = Communicator::from_env(&settings).unwrap();
        let other = world.split(Some(0), 0).unwrap().unwrap();
        world.set_timeout(TIMEOUT).unwrap();
        match world.rank() {
            0 => assert_names(&barrier(&world).unwrap_err(), ErrorKind::Timeout, 2, "2s waiting for rank 2 ("),
            1 => _ = receive(&other, 0, Some(2), None).unwrap(),
            _ => _ = (idle_error(&world), send(&other, &[], 1, 0).wait().unwrap()),
        }
    });
}

#[test]
fn a_slow_call_does_not_time_out_even_on_a_rank_that_sees_none_of_its_progress() {
    const COUNT: usize = 12 << 20;
    on_any_hosts(3, &[("copy", "cached"), ("ofi_direct", "off"), ("algorithm", "one_shot")], |comm, together| {
        let rank = comm.rank();
        let (input, mut output) =
            (vec![3; if rank == 0 { COUNT } else { 0 }], vec![0; if rank == 1 { COUNT } else { 0 }]);
        let blocks = Blocks { input: vec![0..0, 0..COUNT, 0..0], output: Vec::new() };
        let scatter = Call { blocks: Some(blocks.into()), ..call(Collective::Scatterv, 0, &input, &mut output) };
        together.wait();
        comm.set_timeout(TIMEOUT).unwrap();
        // SAFETY: the buffers outlive the wait.
        let (request, started) =
            (unsafe { comm.start(Work::Collective(scatter), Drive::Caller) }.unwrap(), Instant::now());
        while rank == 0 && started.elapsed() < 2 * TIMEOUT {
            assert!(request.test().is_none());
            std::thread::sleep(Duration::from_millis(200));
        }
        request.wait().and_then(|_| barrier(&comm)).unwrap();
        assert!(output.iter().all(|&it| it == 3));
    });
}

#[test]
fn a_rank_that_waits_long_uses_under_a_twentieth_of_a_core() {
    processes_on_any_hosts(&[DONE; 3], &[("wait", "spin")], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        barrier(&comm).unwrap();
        let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        let (started, before) = (Instant::now(), used());
        (comm.rank() == 0).then(|| std::thread::sleep(Duration::from_secs(2)));
        barrier(&comm).unwrap();
        let share = (used() - before).as_secs_f64() / started.elapsed().as_secs_f64();
        eprintln!("rank {} used {:.2} % of a core", comm.rank(), share * 100.0);
        assert!(share < 0.05);
    });
}

#[test]
fn a_wait_can_be_given_up_and_taken_up_again() {
    on_any_hosts(2, &[], |comm, together| {
        let mut room = [0];
        let request = post(&comm, &mut room, Some(1 - comm.rank()), None).unwrap();
        assert!(request.wait_for(Duration::from_millis(30)).is_none() && request.wait_for(Duration::ZERO).is_none());
        together.wait();
        send(&comm, &[6], 1 - comm.rank(), 0).wait().unwrap();
        assert_eq!((request.wait_for(Duration::MAX).unwrap().unwrap().count, room), (1, [6]));
        assert_eq!(comm.set_timeout(Duration::ZERO).unwrap_err().kind(), ErrorKind::InvalidArgument);
    });
}

#[test]
fn a_silent_host_is_named_even_by_idle_ranks() {
    as_rank(&[("timeout", "5")], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        barrier(&comm).unwrap();
        (comm.rank() == 0).then(cut);
        let (started, error) = (Instant::now(), idle_error(&comm));
        let (far, elapsed) = (error.rank().filter(|rank| rank % 2 != comm.rank() % 2), started.elapsed());
        assert_names(&error, ErrorKind::Timeout, far.unwrap(), "is on a host that has gone silent");
        eprintln!("rank {} took {elapsed:?}", comm.rank());
    });
    let Some(bed) = Bed::new() else { return };
    assert_eq!(finish(bed.spawn(&Launcher::new(4), &[0, 1, 0, 1], &[])), [DONE; 4]);
}
