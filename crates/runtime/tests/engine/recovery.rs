//! Survivors make a new communicator and go on.

use std::time::Duration;

use tutti_runtime::{Communicator, ErrorKind};

use crate::bed::{Bed, cut, mend};
use crate::faults::assert_names;
use crate::job::{
    DONE, KILLED, Launcher, allreduce, as_rank, barrier, die, die_after, each, eventually, finish, freeze,
    on_any_hosts, processes_on_any_hosts, promptly,
};
use crate::timeouts::TIMEOUT;

#[test]
fn any_rank_may_be_the_one_that_died() {
    processes_on_any_hosts(&[KILLED, KILLED, KILLED, KILLED, DONE], &[], |settings| {
        let mut comm = Communicator::from_env(&settings).unwrap();
        let own = comm.rank() as u32;
        for (round, (victim, sum)) in [(0, 0b11110), (2, 0b10110), (1, 0b10010), (0, 0b10000)].into_iter().enumerate() {
            if comm.rank() == victim {
                // Once the others have finished the last call.
                die_after(300);
            }
            assert_names(&barrier(&comm).unwrap_err(), ErrorKind::PeerLost, victim, "has died");
            let rest = Vec::from_iter((0..comm.size()).filter(|&rank| rank != victim));
            let rank = rest.binary_search(&comm.rank()).unwrap();
            comm = match round % 2 {
                0 => comm.shrink(&[victim]).unwrap(),
                _ => comm.recover().inspect(|(_, survivors)| assert_eq!(*survivors, rest)).unwrap().0,
            };
            assert_eq!((comm.rank(), comm.size()), (rank, rest.len()));
            assert!(allreduce(&comm, &[1 << own; 9000]).unwrap() == [sum; 9000]);
        }
    });
}

#[test]
fn the_leader_may_die_while_the_survivors_agree() {
    processes_on_any_hosts(&[KILLED, KILLED, DONE, DONE, DONE], &[], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        let pause = |milliseconds| std::thread::sleep(Duration::from_millis(milliseconds));
        (comm.rank() == 1).then(|| die());
        barrier(&comm).unwrap_err();
        match comm.rank() {
            0 => _ = std::thread::spawn(|| die_after(200)),
            4 => pause(700),
            _ => {}
        }
        let (mut comm, mut survivors) = comm.recover().unwrap();
        // On a busy machine it may die only afterwards.
        (survivors[comm.rank()] == 0).then(|| pause(60_000));
        if barrier(&comm).is_err() {
            let (smaller, kept) = comm.recover().unwrap();
            (comm, survivors) = (smaller, kept.iter().map(|&rank| survivors[rank]).collect());
        }
        assert_eq!((survivors, allreduce(&comm, &[1]).unwrap()), (vec![2, 3, 4], vec![3]));
    });
}

#[test]
fn a_listed_survivor_that_has_died_is_named_and_a_longer_list_works() {
    processes_on_any_hosts(&[DONE, KILLED, DONE, KILLED, DONE], &[], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        (comm.rank() % 2 == 1).then(|| die_after(100 * comm.rank() as u64));
        assert_names(&comm.shrink(&[1]).err().unwrap(), ErrorKind::PeerLost, 3, "cannot shrink: rank 3 has");
        assert_eq!(allreduce(&comm.shrink(&[3, 1]).unwrap(), &[1]).unwrap(), [3]);
    });
}

#[test]
fn an_excluded_rank_that_wakes_up_after_the_others_have_ended_gets_errors() {
    processes_on_any_hosts(&[DONE; 4], &[], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        barrier(&comm).unwrap();
        comm.set_timeout(TIMEOUT).unwrap();
        (comm.rank() == 0).then(freeze);
        let error = (0..2).find_map(|_| allreduce(&comm, &[1]).err()).unwrap();
        assert_names(&error, ErrorKind::Timeout, 0, "rank 0");
        if comm.rank() == 0 {
            assert_names(&comm.recover().err().unwrap(), ErrorKind::PeerLost, 0, "rank 0 has been excluded");
            return assert_names(&comm.shrink(&[1, 2, 3]).err().unwrap(), ErrorKind::PeerLost, 0, "has been excluded");
        }
        let (rest, survivors) = comm.recover().unwrap();
        assert_eq!((survivors, allreduce(&rest, &[1]).unwrap()), (vec![1, 2, 3], vec![3]));
    });
}

#[test]
fn of_two_sides_of_a_cut_only_one_goes_on_and_it_is_not_disturbed_when_the_link_returns() {
    as_rank(&[("timeout", "6")], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        let hosts = comm.hosts();
        let (near, far): (Vec<_>, Vec<_>) = (0..comm.size()).partition(|&rank| hosts[rank] == hosts[comm.rank()]);
        barrier(&comm).unwrap();
        (comm.rank() == 0).then(cut);
        let error = std::iter::repeat_with(|| barrier(&comm)).find_map(Result::err).unwrap();
        assert!(error.kind() == ErrorKind::Timeout && far.contains(&error.rank().unwrap()), "{error}");
        let outcome = if comm.size() == 4 { comm.shrink(&far) } else { comm.recover().map(|(rest, _)| rest) };
        if (near.len(), far[0]) < (far.len(), near[0]) {
            let error = outcome.err().unwrap();
            // Which it is depends on whether the link has returned by then.
            assert!(
                ["may be going on as the job", "has been excluded"].iter().any(|it| error.to_string().contains(it)),
                "{error}"
            );
            return std::thread::sleep(TIMEOUT);
        }
        let rest = outcome.unwrap();
        if rest.rank() == 0 {
            std::thread::sleep(TIMEOUT);
            mend();
        }
        barrier(&rest).unwrap();
        std::thread::sleep(TIMEOUT / 2);
        assert!(rest.error().is_none() && allreduce(&rest, &[1]).unwrap() == [near.len() as u32]);
    });
    let jobs = [&[0, 1, 1, 0][..], &[0, 1, 1, 0, 1]].map(|hosts| (Launcher::new(hosts.len()), hosts));
    each(jobs, |(launcher, hosts)| {
        Bed::new().map(|bed| assert_eq!(finish(bed.spawn(&launcher, hosts, &[])), vec![DONE; hosts.len()]))
    });
}

#[test]
fn a_healthy_parent_stays_usable_and_an_aborted_one_can_be_made_whole() {
    on_any_hosts(4, &[], |comm, _| {
        // A minority may go on too, since the others can be told.
        for _ in (0..2).filter(|_| comm.rank() == 2) {
            assert_eq!(comm.shrink(&[0, 1, 3, 1]).unwrap().size(), 1);
        }
        assert_eq!(allreduce(&comm, &[1]).unwrap(), [4]);
    });
    on_any_hosts(3, &[], |comm, _| {
        comm.abort();
        let whole = comm.shrink(&[]).unwrap();
        drop(comm);
        assert_eq!(allreduce(&whole.split(Some(0), 0).unwrap().unwrap(), &[1]).unwrap(), [3]);
    });
}

#[test]
fn lists_that_are_wrong_or_differ_are_errors() {
    on_any_hosts(4, &[], |comm, together| {
        for (list, words) in [([comm.rank()], "is the caller"), ([4], "is not one of 4")] {
            let error = comm.shrink(&list).err().unwrap();
            assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(words), "{error}");
        }
        if comm.rank() < 2 {
            let error = comm.shrink(&[2 + comm.rank()]).err().unwrap();
            assert!(error.kind() == ErrorKind::Mismatch && error.to_string().contains("excludes ranks [3]"), "{error}");
        }
        together.wait();
    });
}

#[test]
fn abort_ends_a_shrink_that_waits() {
    on_any_hosts(2, &[], |comm, together| {
        if comm.rank() == 0 {
            std::thread::scope(|threads| {
                let shrinking = threads.spawn(|| comm.recover().err().unwrap());
                promptly(|| eventually(|| (comm.abort(), shrinking.is_finished()).1));
                assert_eq!(shrinking.join().unwrap().kind(), ErrorKind::Aborted);
            });
        }
        together.wait();
    });
}
