//! A rank that dies, aborts or leaves is named by the others.

use std::time::Duration;

use tutti_runtime::{Collective, Communicator, Drive, Error, ErrorKind, Work};

use crate::job::{
    DONE, KILLED, allreduce, barrier, call, die, die_after, each, eventually, freeze, idle_error, is_stopped,
    on_any_hosts, processes_on_any_hosts, promptly, run,
};
use crate::messages::{post, receive, send, try_send};

#[track_caller]
pub fn assert_names(error: &Error, kind: ErrorKind, rank: usize, words: &str) {
    assert!(error.kind() == kind && error.rank() == Some(rank) && error.to_string().contains(words), "{error:?}");
}

#[test]
fn a_killed_rank_is_named_by_all_although_its_child_lives() {
    processes_on_any_hosts(&[DONE, DONE, KILLED, DONE, DONE], &[("algorithm", "ring")], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        allreduce(&comm, &[1; 50_000]).unwrap();
        if comm.rank() == 2 {
            // SAFETY: the child only sleeps and exits.
            unsafe {
                if libc::fork() == 0 {
                    (0..3).for_each(|standard| _ = libc::close(standard));
                    libc::sleep(6);
                    libc::_exit(0);
                }
            }
            die();
        }
        let error = promptly(|| allreduce(&comm, &[1; 50_000]).unwrap_err());
        assert_names(&error, ErrorKind::PeerLost, 2, "rank 2 has died");
    });
}

#[test]
fn a_death_is_named_by_all_ranks_and_messages_between_the_others_go_on() {
    processes_on_any_hosts(&[DONE, DONE, DONE, DONE, DONE, DONE, KILLED, DONE], &[], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        let (rank, rest) = (comm.rank(), comm.split((comm.rank() != 6).then_some(0), 0).unwrap());
        let trade = || try_send(&comm, &[1], rank ^ 1, 0)?.wait().and_then(|_| receive(&comm, 1, Some(rank ^ 1), None));
        if rank < 4 {
            // Two are busy with each other through the death, and one waits for another.
            for round in 0..if rank < 2 { 100 } else { 1 } {
                trade().unwrap_or_else(|error| panic!("round {round}: {error}"));
                std::thread::sleep(Duration::from_millis(if rank == 2 { 1200 } else { 12 }));
            }
            trade().unwrap();
        }
        let error = promptly(|| match rank {
            4 => receive(&comm, 1, None, None).unwrap_err(),
            6 => die_after(300),
            _ => idle_error(&comm),
        });
        assert_names(&error, ErrorKind::PeerLost, 6, "rank 6 has died");
        assert_names(&barrier(&comm).unwrap_err(), ErrorKind::PeerLost, 6, "rank 6 has died");
        // A communicator without that rank is none the worse.
        let rest = rest.unwrap();
        assert!(rest.error().is_none() && allreduce(&rest, &[1]).unwrap() == [7]);
    });
}

#[test]
fn a_death_is_still_noticed_when_the_ranks_that_watched_have_left() {
    processes_on_any_hosts(&[DONE, DONE, DONE, KILLED, DONE, DONE], &[], |settings| {
        let world = Communicator::from_env(&settings).unwrap();
        let Some(pair) = world.split(world.rank().is_multiple_of(3).then_some(0), 0).unwrap() else { return };
        if pair.rank() == 1 {
            receive(&world, 1, Some(4), None).unwrap_err();
            std::thread::sleep(Duration::from_secs(1));
            die();
        }
        assert_names(&idle_error(&pair), ErrorKind::PeerLost, 1, "rank 1 has died");
    });
}

#[test]
fn a_rank_that_left_or_exited_is_no_fault_until_it_is_needed() {
    processes_on_any_hosts(&[DONE, Some(0), DONE, DONE], &[("algorithm", "one_shot")], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        let watchers = [0, 1].map(|_| comm.split(Some(0), 0).unwrap().unwrap());
        let broadcast = |root| {
            let mut output = [0; 500];
            run(&comm, &tutti_runtime::Call { root, ..call(Collective::Broadcast, 500, &[7; 500], &mut output) })
                .unwrap();
            assert_eq!(output, [7; 500]);
        };
        if comm.rank() < 2 {
            (0..2).for_each(broadcast);
            (comm.rank() == 1).then(|| std::process::exit(0));
            return;
        }
        for (root, watcher) in watchers.iter().enumerate() {
            let error = receive(watcher, 1, Some(root), None).unwrap_err();
            assert_names(&error, ErrorKind::PeerLost, root, &format!("rank {root} "));
        }
        std::thread::sleep(Duration::from_secs(1));
        assert_eq!(comm.error().map(|error| error.to_string()), None);
        (0..2).for_each(broadcast);
        // Neither goes on to fail before the other has its data.
        let (peer, sent) = (comm.rank() ^ 1, send(&comm, &[], comm.rank() ^ 1, 0));
        sent.wait().and(receive(&comm, 0, Some(peer), None)).unwrap();
        let error = barrier(&comm).unwrap_err();
        assert!(error.kind() == ErrorKind::PeerLost && matches!(error.rank(), Some(0 | 1)), "{error}");
    });
}

#[test]
fn an_exit_with_a_failure_is_a_death() {
    processes_on_any_hosts(&[DONE, Some(3), DONE], &[], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        (comm.rank() == 1).then(|| std::process::exit(3));
        assert_names(&idle_error(&comm), ErrorKind::PeerLost, 1, "rank 1 has died");
    });
}

#[test]
fn abort_frees_a_waiting_thread_and_tells_waiting_and_idle_peers() {
    on_any_hosts(4, &[], |comm, together| {
        let wait = || allreduce(&comm, &[1; 300_000]).unwrap_err();
        let abort =
            || (std::thread::sleep(Duration::from_millis(50)), promptly(|| comm.abort()), comm.error().unwrap()).2;
        let errors = match comm.rank() {
            0 => each([&wait as &(dyn Fn() -> Error + Sync), &abort], |act| act()),
            1 => vec![wait()],
            _ => vec![idle_error(&comm)],
        };
        let kind = if comm.rank() == 0 { ErrorKind::Aborted } else { ErrorKind::PeerLost };
        errors.iter().for_each(|error| assert_names(error, kind, 0, "rank 0 aborted"));
        together.wait();
    });
}

#[test]
fn a_rank_that_aborts_after_its_part_does_not_fail_the_call_of_a_slower_one() {
    on_any_hosts(3, &[("algorithm", "one_shot")], |comm, together| {
        let gather = || run(&comm, &call(Collective::Gather, 1, &[1], &mut [0; 3]));
        match comm.rank() {
            0 => return (gather().unwrap(), together.wait()).0,
            1 => _ = gather().map(|()| comm.abort()),
            _ => _ = (std::thread::sleep(Duration::from_millis(900)), gather()),
        }
        together.wait();
    });
}

#[test]
fn abort_and_an_idle_destroy_need_no_help_from_a_stopped_peer() {
    processes_on_any_hosts(&[DONE; 3], &[], |settings| {
        let world = Communicator::from_env(&settings).unwrap();
        let mut comms = Vec::from_iter((0..3).map(|_| world.split(Some(0), 0).unwrap().unwrap()));
        let peer = allreduce(&world, &[u32::from(world.rank() == 2) * std::process::id()]).unwrap()[0];
        if world.rank() == 2 {
            freeze();
            return assert_eq!(barrier(&world).unwrap_err().kind(), ErrorKind::PeerLost);
        }
        assert!(eventually(|| is_stopped(peer)));
        let (input, mut output) = (vec![1; 4 << 20], vec![0; 4 << 20]);
        let sum = Work::Collective(call(Collective::Allreduce, 4 << 20, &input, &mut output));
        // SAFETY: the buffers outlive the communicator.
        drop(unsafe { comms[1].start(sum, Drive::Background) });
        // In either order: one aborted while idle, one aborted in the midst of a call, one idle.
        (world.rank() == 1).then(|| comms.reverse());
        comms[..2].iter().for_each(|comm| promptly(|| comm.abort()));
        if settings.ofi_provider.is_some() {
            // There the peer's process acknowledges, and not its kernel. A destroy would wait for that.
            [&comms[2], &world].into_iter().for_each(|comm| promptly(|| comm.abort()));
        }
        comms.into_iter().chain([world]).for_each(|comm| promptly(|| drop(comm)));
    });
}

#[test]
fn after_an_error_nothing_writes_to_the_buffers() {
    on_any_hosts(2, &[], |comm, together| {
        let (input, mut rooms) = (vec![1; 100_000], [vec![9; 100_000], vec![9; 100_000]]);
        let sum = Work::Collective(call(Collective::Allreduce, 100_000, &input, &mut rooms[0]));
        if comm.rank() == 1 {
            // It is not sent until this rank drives it.
            let sent = send(&comm, &input, 0, 0);
            (0..2).for_each(|_| together.wait());
            // SAFETY: the buffers outlive the wait.
            assert!(unsafe { comm.start(sum, Drive::Background) }.unwrap().wait().is_err() && sent.wait().is_err());
            return together.wait();
        }
        together.wait();
        // SAFETY: the buffers outlive the failure.
        let requests =
            [unsafe { comm.start(sum, Drive::Background) }.unwrap(), post(&comm, &mut rooms[1], None, None).unwrap()];
        comm.set_timeout(Duration::from_millis(100)).unwrap();
        assert_eq!(requests[0].wait().unwrap_err().kind(), ErrorKind::Timeout);
        rooms.iter_mut().for_each(|room| room.fill(5));
        (0..2).for_each(|_| together.wait());
        assert!(requests[1].test().unwrap().is_err() && rooms.iter().flatten().all(|&it| it == 5));
    });
}

#[test]
fn a_forked_child_cannot_use_or_harm_the_communicator() {
    processes_on_any_hosts(&[DONE; 3], &[], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        allreduce(&comm, &[4]).unwrap();
        let mut status = 0;
        // SAFETY: the child only calls the library, which is what is tested, and exits.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let refusals = [barrier(&comm).err(), comm.recover().err()];
                let is_refused = refusals.iter().all(|it| it.as_ref().is_some_and(|it| it.kind() == ErrorKind::Usage));
                comm.abort();
                drop(comm);
                libc::exit(i32::from(!is_refused));
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!((status, allreduce(&comm, &[4]).unwrap()), (0, vec![12]));
        assert!(comm.error().is_none());
    });
}
