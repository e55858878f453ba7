//! Resets, outages and suspensions, none of which is the death of a rank.

use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;

use socket2::SockRef;
use tutti_runtime::{Communicator, ErrorKind};

use crate::bed::{Bed, cut, ip, mend};
use crate::job::{DONE, Launcher, allreduce, as_rank, barrier, each, eventually, finish, freeze, processes};
use crate::messages::{receive, send};

fn pause(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

/// This process's TCP connections. `is_wanted` is told whether one is a link: only the failure detector's have a short
/// time limit.
fn connections(is_wanted: impl Fn(bool) -> bool) -> Vec<RawFd> {
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap();
    let descriptors = descriptors.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let is_connection = |&descriptor: &RawFd| {
        // SAFETY: it is only asked about, which is an error if it has been closed.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        let socket = SockRef::from(&descriptor);
        let is_long = |limit: Option<Duration>| limit.is_none_or(|limit| limit > Duration::from_hours(24));
        socket.peer_addr().is_ok() && socket.tcp_user_timeout().is_ok_and(|limit| is_wanted(is_long(limit)))
    };
    descriptors.filter(is_connection).collect()
}

/// Resets a connection at both ends, as a firewall does.
fn reset(connection: RawFd) {
    let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; _] };
    // SAFETY: the kernel reads one address.
    unsafe { libc::connect(connection, &raw const nowhere, size_of_val(&nowhere) as _) };
}

#[test]
fn idle_connections_that_are_reset_are_made_again() {
    processes(3, &[("transports", "tcp"), ("interfaces", "127.0.0.1,127.0.0.2")], |mut settings| {
        let mut local = settings.clone();
        local.set("transports", "shm").unwrap();
        let local = Communicator::from_env(&local).unwrap();
        for encryption in ["false", "true"] {
            settings.set("encryption", encryption).unwrap();
            let comm = Communicator::from_env(&settings).unwrap();
            for round in 0..6 {
                assert!(allreduce(&comm, &vec![round; 50_001]).unwrap() == vec![3 * round; 50_001]);
                let place = (comm.rank() + 3 - round as usize % 3) % 3;
                if place == 0 {
                    // This one is in the receiver's kernel at the reset.
                    send(&comm, &[round], (comm.rank() + 1) % 3, 0).wait().unwrap();
                }
                pause(100);
                barrier(&local).unwrap();
                if place == 0 {
                    connections(|_| true).into_iter().for_each(reset);
                }
                barrier(&local).unwrap();
                pause(100);
                barrier(&comm).unwrap();
                if place == 1 {
                    assert_eq!(receive(&comm, 1, None, None).unwrap().2, [round]);
                }
            }
            assert!(comm.error().is_none());
            barrier(&local).unwrap();
        }
    });
}

#[test]
fn a_connection_that_loses_data_fails_the_call_and_all_ranks_recover() {
    processes(3, &[("transports", "tcp"), ("algorithm", "ring")], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        barrier(&comm).unwrap();
        let data = vec![1; 4_000_000];
        let error = std::thread::scope(|threads| {
            if comm.rank() == 1 {
                threads.spawn(|| {
                    eventually(|| {
                        pause(50);
                        let links = connections(|is_link| is_link).into_iter();
                        links.filter(|_| !comm.has_failed()).for_each(reset);
                        comm.has_failed()
                    })
                });
            }
            std::iter::repeat_with(|| allreduce(&comm, &data).map(|sum| assert!(sum.iter().all(|&it| it == 3))))
                .find_map(Result::err)
                .unwrap()
        });
        let text = error.to_string();
        assert!(error.kind() == ErrorKind::PeerLost && text.contains("so the fault lies in the network"), "{text}");
        let (whole, survivors) = comm.recover().unwrap();
        assert_eq!((survivors, allreduce(&whole, &[1]).unwrap()), (vec![0, 1, 2], vec![3]));
    });
}

#[test]
fn an_outage_of_most_of_the_timeout_is_no_error() {
    as_rank(&[("timeout", "10")], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        let outage = std::env::var("TEST_outage").unwrap();
        let wire = |state| assert!(ip(&format!("-n {} link set wire {state}", std::env::var("TEST_bed").unwrap())));
        if outage == "in use" {
            allreduce(&comm, &[1]).unwrap();
        }
        std::thread::scope(|threads| {
            pause(500);
            if comm.rank() == 0 {
                if outage == "unplugged" {
                    wire("down")
                } else {
                    cut()
                }
                threads.spawn(|| {
                    pause(7000);
                    if outage == "unplugged" { wire("up") } else { mend() }
                });
            }
            pause(if comm.rank() == 0 { 0 } else { 300 });
            (0..2).for_each(|_| assert_eq!(allreduce(&comm, &[1]).unwrap(), [3]));
        });
    });
    let launcher = || Launcher::new(3);
    each(["in use", "unused", "unplugged"].map(|outage| (outage, launcher())), |(outage, launcher)| {
        let Some(bed) = Bed::new() else { return };
        assert_eq!(finish(bed.spawn(&launcher, &[0, 1, 0], &[("TEST_outage", outage)])), [DONE; 3], "{outage}");
    });
}

#[test]
fn time_during_which_the_job_is_stopped_is_not_waiting() {
    as_rank(&[("timeout", "4")], |settings| {
        let is_late = settings.rank == Some(1);
        // Rank 0 is stopped while it waits, and rank 1 a second of its own time before it comes.
        let suspend = || {
            let stopping = std::thread::spawn(|| {
                pause(500);
                freeze();
            });
            if is_late {
                stopping.join().unwrap();
                pause(1000);
            }
        };
        suspend();
        let comm = Communicator::from_env(&settings).unwrap();
        suspend();
        barrier(&comm).unwrap();
    });
    each([1, 2].map(|hosts| Launcher::new(2).spawn(hosts)), |ranks| {
        for _ in 0..2 {
            assert!(eventually(|| ranks.iter().all(|rank| crate::job::is_stopped(rank.id()))));
            pause(5000);
            ranks.iter().for_each(|rank| crate::job::signal(rank.id(), libc::SIGCONT));
        }
        assert_eq!(finish(ranks), [DONE; 2]);
    });
}
