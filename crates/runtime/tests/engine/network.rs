//! Links over TCP, on loopback.

use std::sync::Barrier;
use std::time::Duration;

use tutti_plan::ALGORITHMS;
use tutti_runtime::{Collective, Communicator, ErrorKind};

use crate::collectives::{cases, supported};
use crate::faults::assert_names;
use crate::job::{allreduce, barrier, call, each, eventually, has_ipv6, placed, processes, run, settings};
use crate::messages::{receive, send};

/// The local address and state of each of this process's TCP sockets, as the kernel spells them.
pub fn tcp_sockets() -> Vec<(String, String)> {
    let own = std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| entry.ok()?.path().read_link().ok());
    let own: Vec<_> = own.map(|name| name.display().to_string()).collect();
    let tables = ["tcp", "tcp6"]
        .map(|table| std::fs::read_to_string(format!("/proc/self/net/{table}")).unwrap_or_default())
        .concat();
    let rows = tables.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let rows: std::collections::BTreeMap<_, _> =
        rows.map(|row| (format!("socket:[{}]", row[9]), (row[1].into(), row[3].into()))).collect();
    own.iter().filter_map(|name| rows.get(name).cloned()).collect()
}

pub const LISTENING: &str = "0A";

/// In a job of six, the connections by which a rank watches the others.
const WATCHES: usize = 5;

/// Where this process's only listener is.
pub fn own_port() -> u16 {
    let (own, _) = tcp_sockets().into_iter().find(|(_, state)| state == LISTENING).unwrap();
    u16::from_str_radix(own.split_once(':').unwrap().1, 16).unwrap()
}

fn connections() -> usize {
    tcp_sockets().iter().filter(|(_, state)| state != LISTENING).count()
}

#[test]
fn every_algorithm_matches_the_reference_over_tcp_and_mixed_links() {
    let placements: [(&[usize], _); 4] = [
        (&[0, 1], "lo"),
        (&[0, 1, 2], "127.0.0.1,127.0.0.2,127.0.0.3"),
        (&[0, 0, 1, 1], "lo"),
        (&[0, 1, 0, 2, 0], "lo,127.0.0.2"),
    ];
    for (at, algorithm) in ALGORITHMS.iter().enumerate() {
        for (hosts, rails) in placements {
            let collectives = supported(algorithm);
            let cases = cases((at * 77 + hosts.len()) as u64, collectives.clone(), collectives.len() * 8);
            let settings = settings(&[("algorithm", algorithm.name()), ("interfaces", rails)]);
            placed(hosts, &settings, |comm| cases.iter().for_each(|case| case.check(&comm)));
        }
    }
}

#[test]
fn links_work_over_ipv6() {
    if !has_ipv6() {
        return;
    }
    let sums = placed(&[0, 1, 2], &settings(&[("interfaces", "::1")]), |comm| allreduce(&comm, &[2; 100_000]).unwrap());
    assert!(sums == vec![vec![6; 100_000]; 3]);
}

#[test]
fn buffers_larger_than_the_kernels_are_traded_in_place() {
    for rails in ["lo", "127.0.0.1,127.0.0.2"] {
        placed(&[0, 1], &settings(&[("interfaces", rails), ("algorithm", "one_shot")]), |comm| {
            let mut data = Vec::from_iter(0..10_000_000);
            let mut sum = call(Collective::Allreduce, data.len(), &[], &mut data);
            sum.input = sum.output;
            run(&comm, &sum).unwrap();
            assert!((0..).zip(&data).all(|(at, &sum)| sum == 2 * at));
        });
    }
}

#[test]
fn sockets_open_only_when_a_schedule_needs_them_and_on_every_rail() {
    let pairs = [
        ("transports", "tcp"),
        ("algorithm", "allreduce:ring"),
        ("interfaces", "127.0.0.1,127.0.0.2"),
        ("endpoints", "3"),
    ];
    processes(6, &pairs, |mut settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        settings.set("transports", "shm").unwrap();
        let local = Communicator::from_env(&settings).unwrap();
        let listeners = tcp_sockets().iter().filter(|(_, state)| state == LISTENING).count();
        assert!(listeners == 6 && eventually(|| connections() == WATCHES), "{:?}", tcp_sockets());
        barrier(&local).unwrap();
        assert_eq!(allreduce(&comm, &[1; 200_000]).unwrap(), [6; 200_000]);
        // A call that crossed with the neighbour's may still be closing.
        assert!(eventually(|| connections() == WATCHES + 4), "two neighbours on two rails, but {:?}", tcp_sockets());
        barrier(&local).unwrap();
    });
}

#[test]
fn split_communicators_work_at_once_from_their_own_threads() {
    placed(&[0, 1, 0, 1], &settings(&[("endpoints", "2")]), |world| {
        let rank = world.rank() as u32;
        // Across hosts in reverse, within a host, and one rank from each host.
        let splits = [(0, -i64::from(rank)), (rank % 2, 0), (rank / 2, 0)]
            .map(|(color, key)| world.split(Some(color), key).unwrap().unwrap());
        let nested = splits[0].split(Some(u32::from(rank > 0)), 0).unwrap().unwrap();
        drop(world);
        let members = each(splits.iter().chain([&nested]), |comm| {
            let mut members = vec![0; comm.size()];
            (0..50).for_each(|_| run(comm, &call(Collective::Allgather, 1, &[rank], &mut members)).unwrap());
            members
        });
        let last = if rank > 0 { vec![3, 2, 1] } else { vec![0] };
        assert_eq!(members, [vec![3, 2, 1, 0], vec![rank % 2, rank % 2 + 2], vec![rank & 2, rank | 1], last]);
    });
}

#[test]
fn what_a_rank_sent_arrives_after_it_has_left() {
    let gone = Barrier::new(2);
    placed(&[0, 1], &settings(&[]), |comm| {
        let mut output = [0; 500];
        let broadcast = call(Collective::Broadcast, 500, &[7; 500], &mut output);
        if comm.rank() == 0 {
            run(&comm, &broadcast).unwrap();
            (0..4).for_each(|at| _ = send(&comm, &[at; 1000], 1, 0).wait().unwrap());
            drop(comm);
            gone.wait();
            return;
        }
        gone.wait();
        run(&comm, &broadcast).unwrap();
        assert_eq!(output, [7; 500]);
        (0..4).for_each(|at| assert_eq!(receive(&comm, 1000, Some(0), None).unwrap().2, [at; 1000]));
        assert_names(&receive(&comm, 1, Some(0), None).unwrap_err(), ErrorKind::PeerLost, 0, "rank 0 has left");
    });
}

#[test]
fn a_thread_with_another_host_id_frees_no_unread_message_when_it_leaves() {
    // A process of its own has few slots, so that the allreduces below use them all.
    processes(1, &[], |_| {
        let together = Barrier::new(3);
        placed(&[0, 0, 1], &settings(&[("algorithm", "one_shot")]), |comm| {
            let rank = comm.rank();
            let mut output = [0; 500];
            let broadcast = call(Collective::Broadcast, 500, &[7; 500], &mut output);
            if rank != 1 {
                run(&comm, &broadcast).unwrap();
            }
            let comm = Some(comm).filter(|_| rank != 2);
            together.wait();
            if rank == 0 {
                placed(&[0, 0], &settings(&[]), |other| {
                    for _ in 0..300 {
                        allreduce(&other.split(Some(0), 0).unwrap().unwrap(), &[1; 50_000]).unwrap();
                    }
                });
            }
            together.wait();
            if let Some(comm) = comm.filter(|_| rank == 1) {
                run(&comm, &broadcast).unwrap();
            }
            assert_eq!(output, [7; 500]);
        });
    });
}

#[test]
fn a_long_reduction_between_hosts_is_cut_into_segments() {
    for (hosts, segments) in [([0, 0], 1), ([0, 1], 5)] {
        placed(&hosts, &settings(&[("algorithm", "one_shot")]), |comm| {
            let input = Vec::from_iter(0..(1 << 19) + 1);
            let mut output = vec![0; input.len()];
            let sum = call(Collective::Allreduce, input.len(), &input, &mut output);
            assert_eq!(comm.explain(&sum).unwrap().segments, segments);
            run(&comm, &sum).unwrap();
            assert!(output.iter().zip(input).all(|(&sum, own)| sum == 2 * own));
        });
    }
}

#[test]
fn many_hosts_need_few_sockets() {
    processes(128, &[], |mut settings| {
        settings.set("host_id", &(settings.rank.unwrap() / 4).to_string()).unwrap();
        let comm = Communicator::from_env(&settings).unwrap();
        for count in [1, 1000, 200_000] {
            assert!(allreduce(&comm, &vec![1; count]).unwrap() == vec![128; count]);
        }
        barrier(&comm).unwrap();
        let is_socket = |name: &std::path::PathBuf| name.to_string_lossy().starts_with("socket:");
        let files = || std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|it| it.ok()?.path().read_link().ok());
        let sockets = || files().filter(is_socket).count();
        // Those by which waiting ranks have asked each other close when they are idle.
        assert!(eventually(|| sockets() <= 32), "rank {} has {} sockets", comm.rank(), sockets());
        barrier(&comm).unwrap();
    });
}

#[test]
fn a_rank_that_leaves_delivers_the_sends_that_its_kernel_still_holds() {
    placed(&[0, 1], &settings(&[]), |comm| {
        if comm.rank() == 0 {
            // More than a new socket's window, and less than the sender's credit.
            (0..30).for_each(|at| _ = send(&comm, &[at; 2000], 1, 0).wait().unwrap());
        } else {
            std::thread::sleep(Duration::from_secs(1));
            (0..30).for_each(|at| assert!(receive(&comm, 2000, Some(0), None).unwrap().2 == [at; 2000]));
        }
    });
}
