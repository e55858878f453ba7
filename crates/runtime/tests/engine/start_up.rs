//! Who gets into a job, and what happens when it cannot start.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use tutti_runtime::{Communicator, Error, ErrorKind, Settings, UniqueId};

use crate::faults::assert_names;
use crate::job::{
    allreduce, barrier, each, eventually, freeze, has_ipv6, is_stopped, processes, secret, settings, signal,
};
use crate::messages::{receive, send};
use crate::network::{own_port, tcp_sockets};

type Pairs<'a> = &'a [(&'a str, &'a str)];

/// The settings of one rank of the job that has `secret`.
pub fn member(secret: &str, rank: usize, size: usize, pairs: Pairs<'_>) -> Settings {
    settings(&[&[("secret", secret), ("rank", &rank.to_string()), ("world_size", &size.to_string())], pairs].concat())
}

/// An address that nothing listens on, and that no other test or ephemeral port takes meanwhile.
pub fn free_address() -> String {
    let random = u32::from_str_radix(&secret()[..4], 16).unwrap();
    format!("127.77.{}.{}:29400", random >> 8, random % 250 + 1)
}

fn failure(settings: &Settings) -> Error {
    Communicator::from_env(settings).err().expect("the job must not start")
}

#[test]
fn a_fault_reaches_every_rank_that_came() {
    let check = |ranks: &[(usize, usize, Pairs<'_>)], kind, culprits: &[usize], words: &str| {
        let secret = secret();
        each(ranks, |&(rank, size, pairs)| {
            let error = failure(&member(&secret, rank, size, &[&[("timeout", "2")], pairs].concat()));
            assert_names(
                &error,
                kind,
                *culprits.iter().find(|&&it| Some(it) == error.rank()).unwrap_or(&culprits[0]),
                words,
            );
        });
    };
    let far: Pairs<'_> = &[("host_id", "far")];
    let checks: [&(dyn Fn() + Sync); 11] = [
        &|| {
            check(
                &[(0, 3, &[]), (1, 3, &[]), (1, 3, far)],
                ErrorKind::Usage,
                &[1],
                "both rank 1 (on the meeting's host) and rank 1",
            )
        },
        &|| check(&[(0, 2, &[]), (0, 2, &[])], ErrorKind::Usage, &[0], "both rank 0"),
        &|| {
            check(
                &[(0, 2, &[]), (1, 3, &[])],
                ErrorKind::Setting,
                &[1],
                "world size, but rank 0 (on the meeting's host) has 2 and rank 1 (on the meeting's host) has 3",
            )
        },
        &|| {
            check(
                &[(0, 3, &[]), (1, 3, &[]), (2, 3, &[("algorithm", "ring")])],
                ErrorKind::Setting,
                &[2],
                "`algorithm`",
            )
        },
        &|| check(&[(0, 2, &[]), (1, 2, &[("endpoints", "2")])], ErrorKind::Setting, &[1], "`endpoints`"),
        &|| check(&[(0, 4, &[]), (2, 4, &[])], ErrorKind::Timeout, &[1], "rank 1 and rank 3 did not join"),
        &|| check(&[(1, 2, &[])], ErrorKind::Timeout, &[0], "did not find rank 0"),
        &|| {
            check(
                &[(0, 2, &[]), (1, 2, &[("interfaces", "eth77")])],
                ErrorKind::Setting,
                &[1],
                "rank 1: TUTTI_INTERFACES names \"eth77\"",
            )
        },
        &|| {
            check(
                &[(0, 2, far), (1, 2, &[("interfaces", "lo,127.0.0.2")])],
                ErrorKind::Setting,
                &[1],
                "TUTTI_INTERFACES",
            )
        },
        &|| {
            check(
                &[(0, 2, &[("transports", "shm")]), (1, 2, &[("transports", "shm"), far[0]])],
                ErrorKind::Setting,
                &[0, 1],
                "does not allow tcp",
            )
        },
        &|| {
            if !has_ipv6() {
                return;
            }
            check(
                &[(0, 2, far), (1, 2, &[("interfaces", "::1")])],
                ErrorKind::PeerLost,
                &[0, 1],
                "one is IPv4 and the other IPv6",
            );
        },
    ];
    each(checks, |check| check());
}

#[test]
fn a_busy_port_is_named_on_every_rank() {
    let (address, secret) = (free_address(), secret());
    let _squatter = TcpListener::bind(&address).unwrap();
    each(0..2, |rank| {
        let error = failure(&member(&secret, rank, 2, &[("rendezvous", &address)]));
        assert_names(
            &error,
            ErrorKind::System,
            0,
            &format!("cannot listen at {address}, the TUTTI_RENDEZVOUS: Address already in use"),
        );
    });
}

#[test]
fn a_job_across_hosts_needs_a_secret_and_one_on_one_host_does_not() {
    let address = free_address();
    let join = |rank: usize, host: &str| {
        Communicator::from_env(&settings(&[
            ("rank", &rank.to_string()),
            ("world_size", "2"),
            ("rendezvous", &address),
            ("host_id", host),
        ]))
    };
    each(0..2, |rank| {
        assert_eq!(allreduce(&join(rank, "same").unwrap(), &[1]).unwrap(), [2]);
        let error = join(rank, &rank.to_string()).err().unwrap();
        assert!(error.to_string().contains("a job across hosts needs TUTTI_SECRET"), "{error}");
    });
}

/// Silent, short and junk connections, kept open.
fn pester(address: &str) -> Vec<TcpStream> {
    let connect = || {
        (0..2000).find_map(|_| {
            TcpStream::connect(address).inspect_err(|_| std::thread::sleep(Duration::from_millis(5))).ok()
        })
    };
    let stray = |junk: &[u8]| connect().inspect(|mut stream| stream.write_all(junk).unwrap()).unwrap();
    [&b""[..], b"GET /", &[0xff; 200]].map(stray).into()
}

fn assert_dropped(mut stream: &TcpStream) {
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let ended = stream.read_to_end(&mut Vec::new());
    assert!(ended.is_ok() || ended.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionReset));
}

#[test]
fn strays_and_a_wrong_secret_at_the_rendezvous_are_dropped() {
    let (address, secret) = (free_address(), secret());
    let join = |secret: &str, rank: usize| {
        Communicator::from_env(&member(secret, rank, 2, &[("rendezvous", &address), ("transports", "tcp")]))
    };
    each(0..2, |rank| {
        let mut strays = Vec::new();
        if rank == 1 {
            strays = pester(&address);
            assert_dropped(&strays[2]);
            assert_names(&join("another", 1).err().unwrap(), ErrorKind::PeerLost, 0, "another TUTTI_SECRET");
        }
        // Twice, since a second communicator starts as the first did.
        (0..2).for_each(|_| assert_eq!(allreduce(&join(&secret, rank).unwrap(), &[3]).unwrap(), [6]));
        strays.iter().for_each(assert_dropped);
    });
}

#[test]
fn strays_at_a_rank_do_not_hold_up_its_links() {
    processes(2, &[("transports", "tcp")], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        let address = format!("127.0.0.1:{}", own_port());
        // More silent ones than are kept, so the first must go.
        let strays: Vec<_> = (0..150).flat_map(|_| pester(&address)).collect();
        strays[..3].iter().for_each(assert_dropped);
        assert_eq!(allreduce(&comm, &[4]).unwrap(), [8]);
    });
}

#[test]
fn a_rank_that_was_dropped_as_a_silent_stranger_calls_again() {
    processes(3, &[("transports", "tcp")], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        let mut own = [0; 4];
        match comm.rank() {
            0 => own[..2].copy_from_slice(&[std::process::id(), own_port().into()]),
            1 => own[2] = std::process::id(),
            _ => {}
        }
        let [listener, port, caller, _] = allreduce(&comm, &own).unwrap()[..] else { unreachable!() };
        // Rank 1 calls while rank 0 cannot answer, and cannot reply when it does.
        if comm.rank() == 0 {
            freeze();
            assert_eq!(receive(&comm, 1, None, None).unwrap().2, [7]);
        } else if comm.rank() == 1 {
            assert!(eventually(|| is_stopped(listener)));
            let sent = send(&comm, &[7], 0, 0);
            freeze();
            sent.wait().unwrap();
        } else {
            assert!(eventually(|| is_stopped(caller)));
            signal(listener, libc::SIGCONT);
            let strays: Vec<_> = (0..150).flat_map(|_| pester(&format!("127.0.0.1:{port}"))).collect();
            assert_dropped(&strays[0]);
            signal(caller, libc::SIGCONT);
        }
        barrier(&comm).unwrap();
    });
}

#[test]
fn a_started_job_on_one_host_has_no_tcp_socket() {
    processes(3, &[], |mut settings| {
        let first = Communicator::from_env(&settings).unwrap();
        let mut id = [0; 32];
        if first.rank() == 0 {
            id = UniqueId::generate(&settings)
                .unwrap()
                .to_bytes()
                .as_chunks()
                .0
                .iter()
                .map(|word| u32::from_ne_bytes(*word))
                .collect::<Vec<_>>()
                .try_into()
                .unwrap();
        }
        let id: Vec<u8> = allreduce(&first, &id).unwrap().iter().flat_map(|word| word.to_ne_bytes()).collect();
        let id = UniqueId::from_bytes(id.try_into().unwrap()).unwrap();
        let second = Communicator::join(&id, first.rank(), 3, &settings).unwrap();
        let port = allreduce(&second, &[std::process::id() % 80]).unwrap()[0];
        settings.set("rendezvous", &format!("127.78.{port}.1:29400")).unwrap();
        let third = Communicator::from_env(&settings).unwrap();
        barrier(&third).unwrap();
        assert_eq!(tcp_sockets(), []);

        let again = Communicator::join(&id, first.rank(), 3, &settings).err().unwrap();
        assert!(again.to_string().contains("an id serves one communicator"), "{again}");
    });
}

#[test]
fn an_id_that_one_rank_uses_alone_keeps_nothing_open() {
    processes(1, &[], |settings| {
        let before = crate::resources::count("fd");
        let comm = Communicator::join(&UniqueId::generate(&settings).unwrap(), 0, 1, &settings).unwrap();
        assert_eq!((comm.size(), crate::resources::count("fd")), (1, before));
    });
}

#[test]
fn jobs_that_share_a_secret_and_a_port_stay_apart() {
    let (addresses, secret) = ([free_address(), free_address()], secret());
    each([(0, 0), (1, 1), (1, 0), (0, 1)], |(job, rank)| {
        let comm = Communicator::from_env(&member(&secret, rank, 2, &[("rendezvous", &addresses[job])])).unwrap();
        assert_eq!(allreduce(&comm, &[1 << (4 * job)]).unwrap(), [2 << (4 * job)]);
    });
}

#[test]
fn a_latecomer_hears_of_a_duplicate_too() {
    let secret = secret();
    each([0, 1, 1, 2], |rank| {
        std::thread::sleep(Duration::from_millis(if rank == 2 { 100 } else { 0 }));
        assert_names(&failure(&member(&secret, rank, 3, &[])), ErrorKind::Usage, 1, "both rank 1");
    });
}

#[test]
fn processes_that_keep_other_communicators_can_meet_again() {
    processes(3, &[], |settings| {
        let world = Communicator::from_env(&settings).unwrap();
        let (rank, name) = (world.rank(), format!("again {}", std::os::unix::process::parent_id()));
        // Each end keeps only the middle rank's memory mapped.
        let kept = [0, 2].map(|end| world.split((rank == 1 || rank == end).then_some(0), 0).unwrap());
        drop(world);
        for _ in (0..5).filter(|_| rank != 1) {
            let comm = Communicator::from_env(&member(&name, rank / 2, 2, &[])).unwrap();
            assert_eq!(allreduce(&comm, &[1]).unwrap(), [2]);
        }
        kept.iter().flatten().for_each(|comm| barrier(comm).unwrap());
    });
}
