//! What a process's surroundings, or a fault in the library, must not be able to do to a job.

use std::io::Read;

use socket2::{Domain, SockAddr, Socket, Type};
use tutti_runtime::{Collective, Communicator, Drive, ErrorKind, Options, Staging, Status, UniqueId, Work};

use crate::job::{allreduce, barrier, call, each, processes, settings, threads};

#[test]
fn a_panic_in_the_engine_fails_the_communicator_on_all_ranks() {
    struct Faulty;
    impl Staging for Faulty {
        fn copy_in(&self) {}
        fn copy_out(&self, _: Status) {
            panic!("a fault");
        }
    }
    for drive in [Drive::Caller, Drive::Background] {
        threads(2, &settings(&[]), |comm| {
            let work = Work::Collective(call(Collective::Barrier, 0, &[], &mut []));
            let options = Options { staging: (comm.rank() == 0).then(|| Box::new(Faulty) as _), timeout: None };
            // SAFETY: it has no buffers.
            let first = unsafe { comm.start_with(work, drive, options) }.and_then(|request| request.wait());
            let error = first.and_then(|_| barrier(&comm)).unwrap_err();
            assert!(error.to_string().contains("an internal error in Tutti: a fault"), "{error}");
            assert!(comm.has_failed());
        });
    }
}

#[test]
fn a_unique_id_admits_no_rank_that_lacks_its_makers_secret() {
    let own = settings(&[("secret", "a long secret of the maker's"), ("timeout", "1")]);
    let id = UniqueId::generate(&own).unwrap();
    let others = [settings(&[]), settings(&[("secret", "another secret, as long")])];
    let errors = each([(0, &own), (1, &others[0]), (1, &others[1])], |(rank, settings)| {
        Communicator::join(&id, rank, 2, settings).err().unwrap()
    });
    assert_eq!((errors[0].kind(), errors[0].rank()), (ErrorKind::Timeout, Some(1)));
    assert!(errors[1..].iter().all(|error| error.to_string().contains("TUTTI_SECRET differs")), "{errors:?}");
}

/// The names at which this process hands out its memory.
fn own_doors() -> Vec<String> {
    let links =
        std::fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(|it| std::fs::read_link(it.path()).ok());
    let own = Vec::from_iter(links.map(|link| link.display().to_string()));
    let table = std::fs::read_to_string("/proc/net/unix").unwrap();
    let name = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [.., inode, name] if own.contains(&format!("socket:[{inode}]")) => Some(name.strip_prefix('@')?.to_owned()),
        _ => None,
    };
    table.lines().filter_map(name).filter(|name| name.starts_with("tutti/process/")).collect()
}

#[test]
fn shared_memory_goes_only_to_a_caller_that_knows_the_password() {
    processes(2, &[], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        let call = || {
            let socket = Socket::new(Domain::UNIX, Type::SEQPACKET, None).unwrap();
            socket.connect(&SockAddr::unix(format!("\0{}", own_doors()[0])).unwrap()).unwrap();
            socket
        };
        let (_silent, mut guessing) = (call(), call());
        guessing.send(&[0; 16]).unwrap();
        assert_eq!(guessing.read(&mut [0; 8]).unwrap(), 0);
        drop(comm);
        assert_eq!(allreduce(&Communicator::from_env(&settings).unwrap(), &[1]).unwrap(), [2]);
    });
}

fn set_soft_limit(resource: rustix::process::Resource, limit: u64) {
    let before = rustix::process::getrlimit(resource);
    rustix::process::setrlimit(resource, rustix::process::Rlimit { current: Some(limit), ..before }).unwrap();
}

#[test]
fn a_low_soft_limit_on_descriptors_is_raised() {
    processes(12, &[], |settings| {
        set_soft_limit(rustix::process::Resource::Nofile, 16);
        assert_eq!(allreduce(&Communicator::from_env(&settings).unwrap(), &[1]).unwrap(), [12]);
    });
}

#[test]
fn a_rank_without_address_space_is_named_with_its_limit() {
    processes(3, &[], |settings| {
        if settings.rank == Some(1) {
            let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
            let used = pages.split(' ').next().unwrap().parse::<u64>().unwrap() * rustix::param::page_size() as u64;
            set_soft_limit(rustix::process::Resource::As, used + (500 << 20));
        }
        let error = Communicator::from_env(&settings).err().unwrap();
        assert!(error.rank() == Some(1) && error.to_string().contains("raise `ulimit -v`"), "{error}");
    });
}
