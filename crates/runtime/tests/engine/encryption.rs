//! Jobs whose traffic between hosts is encrypted.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Mutex;

use tutti_runtime::{Collective, Communicator, ErrorKind};

use crate::collectives::cases;
use crate::job::{allreduce, each, eventually, placed, secret, settings};
use crate::messages::{receive, send};
use crate::start_up::{free_address, member};

#[test]
fn calls_messages_and_shrinking_work_on_one_rail_and_on_several() {
    for rails in ["lo", "127.0.0.1,127.0.0.2,127.0.0.3"] {
        let settings = settings(&[("encryption", "true"), ("secret", &secret()), ("interfaces", rails)]);
        placed(&[0, 1, 0, 2], &settings, |comm| {
            cases(7, Collective::ALL.into(), 60).iter().for_each(|case| case.check(&comm));
            let long = Vec::from_iter(0..5_000_000);
            let sent = send(&comm, &long, (comm.rank() + 1) % 4, 0);
            assert!(receive(&comm, long.len(), None, None).unwrap().2 == long);
            sent.wait().unwrap();
            assert_eq!(allreduce(&comm.shrink(&[]).unwrap(), &[1]).unwrap(), [4]);
        });
    }
}

#[test]
fn it_needs_a_secret_and_tcp_and_all_ranks() {
    let refusal = |pairs: &[(&str, &str)]| {
        let error = Communicator::from_env(&settings(&[&[("encryption", "true")], pairs].concat())).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Setting);
        error.to_string()
    };
    assert!(refusal(&[]).contains("needs TUTTI_SECRET"));
    assert!(refusal(&[("secret", "x"), ("transports", "shm,ofi")]).contains("libfabric"));
    let secret = secret();
    each(["true", "false"].into_iter().enumerate(), |(rank, value)| {
        let error = Communicator::from_env(&member(&secret, rank, 2, &[("encryption", value)])).err().unwrap();
        assert!(error.to_string().contains("the same `encryption` setting"), "{error}");
    });
}

/// Passes one connection at `listener` on to `address`, and returns all that crossed.
fn tap(listener: &TcpListener, address: &str) -> Vec<u8> {
    let (caller, _) = listener.accept().unwrap();
    let callee = Mutex::new(None);
    assert!(eventually(|| TcpStream::connect(address).map(|it| callee.lock().unwrap().replace(it)).is_ok()));
    let callee = callee.into_inner().unwrap().unwrap();
    let pass = |(mut from, mut to): (&TcpStream, &TcpStream)| {
        let mut seen = Vec::new();
        let mut room = [0; 4096];
        while let Ok(bytes @ 1..) = from.read(&mut room) {
            seen.extend(&room[..bytes]);
            let _ = to.write_all(&room[..bytes]);
        }
        let _ = to.shutdown(std::net::Shutdown::Write);
        seen
    };
    each([(&caller, &callee), (&callee, &caller)], pass).concat()
}

#[test]
fn the_start_up_cannot_be_read_on_the_way() {
    for encryption in ["false", "true"] {
        let (root, detour, secret) = (free_address(), free_address(), secret());
        let listener = TcpListener::bind(&detour).unwrap();
        let seen = std::thread::scope(|threads| {
            let seen = threads.spawn(|| tap(&listener, &root));
            each([&root, &detour].into_iter().enumerate(), |(rank, address)| {
                let pairs = [("encryption", encryption), ("rendezvous", address), ("transports", "tcp")];
                let comm = Communicator::from_env(&member(&secret, rank, 2, &pairs)).unwrap();
                assert_eq!(allreduce(&comm, &[1]).unwrap(), [2]);
            });
            seen.join().unwrap()
        });
        assert_eq!(seen.windows(16).any(|bytes| bytes == b"version of Tutti"), encryption == "false");
    }
}
