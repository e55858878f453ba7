//! Time spent waiting is charged to the rank at the end of the chain, and to no other.
//!
//! The late rank sleeps for a known time. A busy machine can only add to every rank's total, so the bounds are wide.

use std::time::Duration;

use tutti_runtime::{Communicator, ErrorKind};

use crate::job::{Barrier, allreduce, barrier, eventually, on_any_hosts, placed, settings};
use crate::messages::{receive, send};

const LATE: Duration = Duration::from_secs(2);

/// Runs `body` on four ranks of each spread, in which rank 2 is to be late once. One spread at a time, since ranks that
/// are threads of one process share their ledgers out by rank.
fn assert_only_rank_2_is_charged(pairs: &[(&str, &str)], body: impl Fn(&Communicator) + Sync) {
    for hosts in [[0, 0, 0, 0], [0, 0, 1, 1], [0, 1, 2, 3]] {
        let together = Barrier::new(hosts.len());
        placed(&hosts, &settings(pairs), |comm| {
            barrier(&comm).unwrap();
            body(&comm);
            together.wait();
            if comm.rank() == 1 {
                let is_whole = || comm.stragglers().unwrap().iter().any(|it| it.delayed_others >= LATE * 3 / 4);
                assert!(eventually(is_whole), "{hosts:?}: {:?}", comm.stragglers());
                let mut ranking = comm.stragglers().unwrap();
                ranking.sort_by_key(|it| std::cmp::Reverse(it.delayed_others));
                assert_eq!((ranking.len(), ranking[0].rank), (4, 2), "{hosts:?}: {ranking:?}");
                // Three ranks have waited, but the time counts once.
                assert!(ranking[0].delayed_others < LATE * 7 / 4, "{hosts:?}: {ranking:?}");
                assert!(ranking[1].delayed_others < LATE / 2, "{hosts:?}: {ranking:?}");
            }
            together.wait();
        });
    }
}

fn be_late(comm: &Communicator) {
    if comm.rank() == 2 {
        std::thread::sleep(LATE);
    }
}

#[test]
fn a_late_rank_is_charged_once_through_a_ring_of_messages_and_through_other_communicators() {
    // In a process of its own, so that no other test's ranks share these ledgers.
    crate::job::processes(1, &[], |_| {
        assert_only_rank_2_is_charged(&[("algorithm", "ring")], |comm| {
            be_late(comm);
            allreduce(comm, &[1; 4096]).unwrap();
        });
        assert_only_rank_2_is_charged(&[], |comm| {
            be_late(comm);
            if comm.rank() != 2 {
                receive(comm, 1, Some((comm.rank() + 3) % 4), Some(5)).unwrap();
            }
            if comm.rank() != 1 {
                send(comm, &[7], (comm.rank() + 1) % 4, 5).wait().unwrap();
            }
        });
        assert_only_rank_2_is_charged(&[], |comm| {
            let rank = comm.rank() as u32;
            let [row, column] = [rank / 2, rank % 2].map(|color| comm.split(Some(color), 0).unwrap().unwrap());
            be_late(comm);
            barrier(&row).and_then(|()| barrier(&column)).unwrap();
        });
    });
}

#[test]
fn a_timeout_gives_the_late_ranks_host_process_and_group() {
    on_any_hosts(3, &[], |comm, together| {
        let reversed = comm.split(Some(0), -(comm.rank() as i64)).unwrap().unwrap();
        reversed.set_name("rows \"1\"\n").unwrap();
        reversed.set_timeout(crate::timeouts::TIMEOUT * 2).unwrap();
        if comm.rank() != 2 {
            let text = barrier(&reversed).unwrap_err().to_string();
            let place = format!("\nrank 0, which is rank 2 of the job, is process {} on host ", std::process::id());
            assert!(text.contains(", in the group \"rows \"1\"\\n\"") && text.contains(&place), "{text}");
        }
        for name in [String::new(), "x".repeat(1001)] {
            assert_eq!(comm.set_name(&name).unwrap_err().kind(), ErrorKind::InvalidArgument);
        }
        together.wait();
    });
}
