//! What containers, limits and signals do to a rank: it works, or fails at start-up with the remedy.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tutti_runtime::{Collective, Communicator, ErrorKind};

use crate::bed::{Bed, succeeds};
use crate::collectives::cases;
use crate::faults::assert_names;
use crate::job::{
    DONE, KILLED, Launcher, allreduce, as_rank, barrier, eventually, finish, processes, processes_on_any_hosts, signal,
    skip,
};
use crate::messages::{receive, send};
use crate::reference::Case;
use crate::resources::count;

/// Checks random calls, and one that is large enough for every way of copying.
fn work(comm: &Communicator) {
    let mut cases = cases(5, Collective::ALL.into(), 20);
    cases.push(Case { collective: Collective::Allgather, count: 100_000, ..cases[0].clone() });
    cases.iter().for_each(|case| case.check(comm));
}

/// Runs each rank in new namespaces of the kinds that `flags` name, after a shell there has run `preparation`.
fn run_contained(size: usize, flags: &str, preparation: &str) {
    let script = format!("{preparation} && exec \"$@\"");
    let wrapper = ["unshare", flags, "sh", "-c", &script, "sh"];
    if !succeeds(&[&wrapper[..], &["true"]].concat()) {
        return skip("it needs root and unshare");
    }
    let launcher = Launcher::new(size);
    assert_eq!(
        finish((0..size).map(|rank| launcher.command(rank, &wrapper).spawn().unwrap()).collect()),
        vec![DONE; size]
    );
}

#[test]
fn a_small_or_full_dev_shm_does_not_matter() {
    as_rank(&[], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        work(&comm);
        assert!(!comm.spans_hosts());
    });
    run_contained(8, "-m", "mount -t tmpfs -o size=64m none /dev/shm");
    run_contained(8, "-m", "mount -t tmpfs -o size=4k none /dev/shm && head -c 4096 /dev/zero > /dev/shm/full");
}

#[test]
fn containers_with_one_name_and_network_share_memory_but_read_no_process() {
    as_rank(&[("copy", "direct")], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        work(&comm);
        assert!(!comm.spans_hosts() && comm.single_copy_obstacle().is_some());
    });
    run_contained(3, "-mipfu", "mount -t tmpfs none /dev/shm");
}

#[test]
fn containers_with_their_own_names_are_hosts_of_their_own() {
    as_rank(&[], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        work(&comm);
        assert_eq!(comm.hosts(), [0, 1]);
    });
    run_contained(2, "-u", "echo node$TEST_rank > /proc/sys/kernel/hostname");
}

#[test]
fn containers_with_one_name_but_their_own_networks_use_tcp() {
    as_rank(&[], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        work(&comm);
        assert_eq!(comm.hosts(), [0, 1, 0]);
    });
    Bed::new().inspect(|bed| assert_eq!(finish(bed.spawn(&Launcher::new(3), &[0, 1, 0], &[])), [DONE; 3]));
}

#[test]
fn a_host_that_knows_its_own_name_only_as_loopback_is_reached_all_the_same() {
    as_rank(&[], |mut settings| {
        let hosts = tempfile::NamedTempFile::new().unwrap();
        let address = if settings.rank == Some(1) { "10.89.0.1" } else { "127.0.1.1" };
        std::fs::write(&hosts, format!("{address} head\n")).unwrap();
        // A rank in a bed has mounts of its own.
        assert!(succeeds(&["mount", "--bind", hosts.path().to_str().unwrap(), "/etc/hosts"]));
        settings.set("rendezvous", "head:29400").unwrap();
        settings.interfaces = Default::default();
        work(&Communicator::from_env(&settings).unwrap());
    });
    Bed::new().inspect(|bed| assert_eq!(finish(bed.spawn(&Launcher::new(3), &[0, 1, 0], &[])), [DONE; 3]));
}

/// Has `process_vm_readv` fail on this thread and those that it starts, as a container's profile does.
fn deny_reading_processes() {
    let step = |code: u32, jt, jf, k| libc::sock_filter { code: code as u16, jt, jf, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 0, 1, libc::SYS_process_vm_readv as u32),
        step(libc::BPF_RET, 0, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET, 0, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: 4, filter: filter.as_mut_ptr() };
    // SAFETY: the kernel copies the program, which outlives the call.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

#[test]
fn if_one_rank_may_not_read_processes_none_does() {
    processes(3, &[("copy", "direct")], |settings| {
        (settings.rank == Some(1)).then(deny_reading_processes);
        let comm = Communicator::from_env(&settings).unwrap();
        work(&comm);
        assert!(comm.single_copy_obstacle().is_some_and(|why| why.contains("with process_vm_readv")));
    });
}

/// Leaves this process `spare` descriptors more than it has.
fn limit_descriptors(spare: u64) {
    let limit = count("fd") as u64 - 1 + spare;
    setrlimit(Resource::Nofile, Rlimit { current: Some(limit), ..getrlimit(Resource::Nofile) }).unwrap();
}

#[test]
fn with_few_descriptors_a_job_works_or_every_rank_gets_the_remedy_at_start_up() {
    processes_on_any_hosts(&[DONE; 4], &[], |settings| {
        let held = count("fd");
        // The hard limit too, since a rank raises the soft one.
        let limit = Some(held as u64 + 100);
        setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();
        let attempt = |spare| {
            assert!(eventually(|| count("fd") == held));
            let taken = if settings.rank == Some(2) { 101 - spare } else { 0 };
            let files = Vec::from_iter((0..taken).map(|_| std::fs::File::open("/dev/null").unwrap()));
            let outcome =
                Communicator::from_env(&settings).map(|comm| assert_eq!(allreduce(&comm, &[1]).unwrap(), [4]));
            drop(files);
            outcome
                .inspect_err(|error| assert!(error.to_string().contains("raise `ulimit -n` from "), "{spare}: {error}"))
                .is_ok()
        };
        let outcomes = Vec::from_iter((2..60).map(attempt));
        assert!(!outcomes[0] && outcomes[57]);
    });
}

#[test]
fn a_rank_that_cannot_take_a_connection_says_why() {
    processes(2, &[("transports", "tcp")], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        let mut files = Vec::new();
        barrier(&comm).unwrap();
        if comm.rank() == 1 {
            limit_descriptors(20);
            std::thread::sleep(Duration::from_millis(800));
            files.extend(std::iter::repeat_with(|| std::fs::File::open("/dev/null")).map_while(Result::ok));
        }
        let error = barrier(&comm).and_then(|()| match comm.rank() {
            0 => send(&comm, &[1; 99_000], 1, 0).wait().map(drop),
            _ => receive(&comm, 99_000, None, None).map(drop),
        });
        let error = error.unwrap_err();
        assert!(error.to_string().contains("raise `ulimit -n`"), "{error}");
        (comm.rank() == 0).then(|| assert_names(&error, ErrorKind::PeerLost, 1, "rank 1 failed: "));
    });
}

static SIGNALS: AtomicUsize = AtomicUsize::new(0);

extern "C" fn count_signal(_: libc::c_int) {
    SIGNALS.fetch_add(1, Ordering::Relaxed);
}

/// Without `SA_RESTART`, so that system calls fail.
fn handle(signal: libc::c_int) {
    // SAFETY: all zeros is a valid action, and the handler only counts.
    unsafe {
        let action = libc::sigaction { sa_sigaction: count_signal as *const () as usize, ..std::mem::zeroed() };
        assert_eq!(libc::sigaction(signal, &action, std::ptr::null_mut()), 0);
    }
}

#[test]
fn signals_may_interrupt_start_up_calls_and_shrinking() {
    processes_on_any_hosts(&[DONE; 3], &[], |settings| {
        handle(libc::SIGUSR1);
        static IS_OVER: AtomicBool = AtomicBool::new(false);
        // SAFETY: it only names this thread, which outlives the other.
        let target = unsafe { libc::pthread_self() };
        let storm = std::thread::spawn(move || {
            while !IS_OVER.load(Ordering::Relaxed) {
                // SAFETY: as above.
                unsafe { libc::pthread_kill(target, libc::SIGUSR1) };
                std::thread::sleep(Duration::from_micros(100));
            }
        });
        for round in 0..3 {
            (settings.rank == Some(round)).then(|| std::thread::sleep(Duration::from_millis(50)));
            work(&Communicator::from_env(&settings).unwrap().recover().unwrap().0);
        }
        IS_OVER.store(true, Ordering::Relaxed);
        storm.join().unwrap();
        assert!(SIGNALS.load(Ordering::Relaxed) > 20);
    });
}

fn field(status: &str, name: &str) -> String {
    status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().into()
}

#[test]
fn handlers_masks_and_bindings_are_left_alone_and_library_threads_take_no_signal() {
    processes_on_any_hosts(&[DONE; 2], &[], |settings| {
        [libc::SIGUSR1, libc::SIGTERM, libc::SIGPIPE].into_iter().for_each(handle);
        let mut one = rustix::thread::CpuSet::new();
        one.set(rustix::thread::sched_getcpu());
        rustix::thread::sched_setaffinity(None, &one).unwrap();
        let state = || {
            let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
            let handler = |signal| {
                // SAFETY: all zeros is a valid action, for the kernel to overwrite.
                unsafe {
                    let mut action = std::mem::zeroed::<libc::sigaction>();
                    libc::sigaction(signal, std::ptr::null(), &mut action);
                    (action.sa_sigaction, action.sa_flags)
                }
            };
            (Vec::from_iter((1..32).map(handler)), field(&status, "SigBlk:"), field(&status, "Cpus_allowed_list:"))
        };
        let (before, comm) = (state(), Communicator::from_env(&settings).unwrap());
        work(&comm);
        let threads = std::fs::read_dir("/proc/self/task").unwrap();
        let threads = threads.filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("status")).ok());
        let threads = Vec::from_iter(threads.filter(|status| field(status, "Name:").starts_with("tutti-")));
        let unblockable = 1 << (libc::SIGKILL - 1) | 1 << (libc::SIGSTOP - 1);
        for status in &threads {
            let blocked = u64::from_str_radix(&field(status, "SigBlk:"), 16).unwrap();
            assert_eq!(
                ((blocked | unblockable) & 0x7fff_ffff, field(status, "Cpus_allowed_list:")),
                (0x7fff_ffff, before.2.clone())
            );
        }
        drop(comm);
        assert!(!threads.is_empty() && state() == before && SIGNALS.load(Ordering::Relaxed) == 0);
    });
}

#[test]
fn a_job_that_is_killed_while_it_starts_or_calls_leaves_nothing() {
    as_rank(&[], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        while allreduce(&comm, &[1; 100_000]).is_ok() {}
        std::thread::sleep(Duration::from_secs(60));
    });
    let sockets = || std::fs::read_to_string("/proc/net/unix").unwrap();
    // With one rank of three missing, the others stay in start-up.
    for (started, arenas) in [(2, 1), (3, 3)] {
        let launcher = Launcher::new(3);
        let ranks = Vec::from_iter((0..started).map(|rank| launcher.command(rank, &[]).spawn().unwrap()));
        let mut names = Vec::new();
        for pid in ranks.iter().map(std::process::Child::id) {
            let maps = || std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
            assert!(eventually(|| maps().matches("/memfd:tutti ").count() == arenas));
            // All that it shares has no name, and so ends with its last holder.
            assert!(maps().lines().filter(|line| line.contains("s 0")).all(|line| line.contains("/memfd:tutti")));
            let files =
                std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().filter_map(|it| it.ok()?.path().read_link().ok());
            let files = Vec::from_iter(files.map(|name| name.display().to_string()));
            assert!(!files.iter().any(|name| name.starts_with("/dev/shm")), "{files:?}");
            let table = sockets();
            let rows = table.lines().map(|line| Vec::from_iter(line.split_whitespace()));
            names.extend(
                rows.filter(|row| row.len() == 8 && files.contains(&format!("socket:[{}]", row[6])))
                    .map(|row| row[7].to_owned()),
            );
        }
        ranks.iter().for_each(|rank| signal(rank.id(), libc::SIGKILL));
        assert_eq!(finish(ranks), vec![KILLED; started]);
        assert!(
            !names.is_empty() && names.iter().all(|name| name.starts_with('@') && !sockets().contains(name)),
            "{names:?}"
        );
    }
}
