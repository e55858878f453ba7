//! What is particular to links through libfabric, with each library in `TUTTI_TEST_LIBFABRICS`.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use tutti_runtime::{Collective, Communicator, Drive, Error, ErrorKind, Settings, Work, inspect};

use crate::job::{
    DONE, Launcher, allreduce, as_rank, barrier, call, each, eventually, finish, freeze, idle_error, is_stopped,
    processes, provider_files, run, signal, skip,
};
use crate::messages::{post, send};
use crate::network::{LISTENING, tcp_sockets};

fn libraries() -> Vec<String> {
    let listed = std::env::var("TUTTI_TEST_LIBFABRICS").unwrap_or_default();
    let libraries = Vec::from_iter(listed.split(':').filter(|path| !path.is_empty()).map(String::from));
    if libraries.is_empty() {
        skip("it needs TUTTI_TEST_LIBFABRICS, which .ci/libfabric prints");
    }
    libraries
}

/// Runs `body` in a process for each rank, each a host of its own, with each library and each of `providers`. Returns
/// the processes' ids.
fn over(providers: &[&str], size: usize, body: impl FnOnce(Settings)) -> Vec<u32> {
    as_rank(&[("ofi_direct", "on")], body);
    let (test, libraries) = (std::thread::current(), libraries());
    let jobs = libraries.iter().flat_map(|library| providers.iter().map(move |provider| (library, provider)));
    let job = |(library, provider)| {
        let (launcher, imposed) =
            (Launcher::of(test.name().unwrap(), size), format!("ofi_library={library}\nofi_provider={provider}"));
        let start = |rank: usize| {
            launcher.command(rank, &[]).env("TEST_SETTINGS", &imposed).env("TEST_host_id", rank.to_string()).spawn()
        };
        let ranks = Vec::from_iter((0..size).map(|rank| start(rank).unwrap()));
        let pids = Vec::from_iter(ranks.iter().map(|rank| rank.id()));
        assert_eq!(finish(ranks), vec![DONE; size], "{imposed}");
        pids
    };
    each(jobs, job).concat()
}

fn is_loaded() -> bool {
    std::fs::read_to_string("/proc/self/maps").unwrap().contains("libfabric.so")
}

fn listeners() -> usize {
    tcp_sockets().iter().filter(|(_, state)| state == LISTENING).count()
}

/// A machine for the `sysroot` setting, with these folders among its InfiniBand devices.
fn machine(folders: &[&str]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(root.path().join("sys/devices/system/cpu")).unwrap();
    std::fs::write(root.path().join("sys/devices/system/cpu/online"), "0-1\n").unwrap();
    folders.iter().for_each(|it| std::fs::create_dir_all(root.path().join("sys/class/infiniband").join(it)).unwrap());
    root
}

#[test]
fn it_is_not_loaded_unasked_even_beside_a_fabrics_nic() {
    over(&["tcp"], 2, |mut settings| {
        let root = machine(&["mlx5_0/device"]);
        (settings.ofi_provider, settings.sysroot) = (None, root.path().to_str().map(String::from));
        let comm = Communicator::from_env(&settings).unwrap();
        assert!(allreduce(&comm, &[1]).unwrap() == [2] && eventually(|| listeners() == 1) && !is_loaded());
    });
}

#[test]
fn the_providers_of_version_1_17_that_crash_are_refused() {
    processes(2, &[], |mut settings| {
        settings.ofi_library = None;
        if !inspect::libfabric(&settings).is_ok_and(|system| system.version == "1.17") {
            return skip("the refusal of old providers: the system's libfabric is not version 1.17");
        }
        for provider in ["tcp", "shm"] {
            settings.set("ofi_provider", provider).unwrap();
            let error = Communicator::from_env(&settings).err().unwrap().to_string();
            assert!(error.contains(&format!("{provider} of libfabric 1.17")) && error.contains("1.18"), "{error}");
        }
    });
}

#[test]
fn a_library_or_provider_that_is_not_there_is_an_error_on_every_rank() {
    over(&["tcp"], 2, |settings| {
        let refusal = |pairs: &[(&str, &str)]| {
            let mut settings = settings.clone();
            pairs.iter().for_each(|(name, value)| settings.set(name, value).unwrap());
            let error = Communicator::from_env(&settings).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::Setting, "{error}");
            error.to_string()
        };
        let text = refusal(&[("ofi_library", "/no/libfabric.so")]);
        assert!(text.contains("/no/libfabric.so") && text.contains("TUTTI_OFI_LIBRARY"), "{text}");
        for host in ["the same", settings.host_id.as_ref().unwrap()] {
            let text = refusal(&[("ofi_provider", "pigeon"), ("host_id", host)]);
            let (wanted, present) = text.split_once("it has ").unwrap();
            assert!(wanted.contains("\"pigeon\"") && present.contains("tcp") && present.contains("shm"), "{text}");
        }
        let text = refusal(&[("ofi_provider", ["tcp", "shm"][settings.rank.unwrap() as usize])]);
        assert!(text.contains("the same `ofi_provider` setting"), "{text}");
        assert!(refusal(&[("ofi_rails", "2")]).contains("takes its rails from TUTTI_INTERFACES"));
        assert!(refusal(&[("ofi_provider", "shm"), ("ofi_nics", "ib0")]).ends_with("has only shm"));
        assert!(refusal(&[("ofi_provider", "shm"), ("ofi_exclude", "shm")]).contains("`ofi_exclude` leaves none"));
        assert!(refusal(&[("ofi_provider", "^shm")]).contains("has no provider \"^shm\""));

        let mut shouted = settings.clone();
        shouted.set("ofi_provider", ["tcp", "TCP"][settings.rank.unwrap() as usize]).unwrap();
        assert_eq!(allreduce(&Communicator::from_env(&shouted).unwrap(), &[1]).unwrap(), [2]);
    });
}

fn broadcast(comm: &Communicator, count: usize) {
    let (input, mut output) = (Vec::from_iter(0..count as u32), vec![0; count]);
    run(comm, &call(Collective::Broadcast, count, &input, &mut output)).unwrap();
    assert!(output == input);
}

#[test]
fn signal_handlers_stay_and_an_exit_leaves_no_file() {
    let pids = over(&["tcp", "shm"], 2, |settings| {
        let handlers = || {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
            // SAFETY: all zeros is a valid action, and the call only writes it.
            let on_fault = unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                libc::sigaction(libc::SIGSEGV, std::ptr::null(), &mut action);
                action.sa_sigaction
            };
            (u64::from_str_radix(caught.trim(), 16).unwrap() as u32, on_fault)
        };
        let (before, comm) = (handlers(), Communicator::from_env(&settings).unwrap());
        broadcast(&comm, 1 << 20);
        assert!(is_loaded() && handlers() == before);
        assert_eq!(provider_files(std::process::id()).is_empty(), settings.ofi_provider.unwrap() == "tcp");
        barrier(&comm).unwrap();
        std::mem::forget(comm);
    });
    assert!(pids.into_iter().all(|pid| provider_files(pid).is_empty()));
}

#[test]
fn an_exit_while_another_thread_polls_is_clean() {
    over(&["tcp", "shm"], 2, |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        barrier(&comm).unwrap();
        std::thread::spawn(move || while allreduce(&comm, &[1; 100]).is_ok() {});
        std::thread::sleep(Duration::from_millis(50));
    });
}

#[test]
fn peers_and_ports_for_long_copies_are_added_only_when_needed() {
    over(&["tcp"], 6, |mut settings| {
        settings.set("algorithm", "allreduce:ring,broadcast:chain").unwrap();
        let is_direct = settings.rank != Some(5);
        settings.ofi_direct = is_direct.then_some(true);
        let comm = Communicator::from_env(&settings).unwrap();
        assert_eq!(allreduce(&comm, &[1; 1000]).unwrap(), [6; 1000]);
        // The failure detector's listener and the provider's, a watch with each rank, and a link to each neighbour.
        assert!(eventually(|| (listeners(), tcp_sockets().len()) == (2, 9)), "{:?}", tcp_sockets());
        allreduce(&comm, &[1; 1000]).unwrap();
        let (text, mut room) = (vec![7; 4 << 20], vec![0; 4 << 20]);
        let requests = [send(&comm, &text, (comm.rank() + 1) % 6, 0), post(&comm, &mut room, None, None).unwrap()];
        tutti_runtime::wait_all(&requests).unwrap();
        assert!(room == text && listeners() == 2 + usize::from(is_direct));
    });
}

#[test]
fn a_sender_that_resumes_in_the_midst_of_a_long_copy_cannot_write_to_a_buffer_that_was_given_up() {
    const COUNT: usize = 16 << 20;
    over(&["tcp", "shm"], 2, |settings| {
        let world = Communicator::from_env(&settings).unwrap();
        let comm = world.split(Some(0), 0).unwrap().unwrap();
        let sender = allreduce(&world, &[u32::from(world.rank() == 0) * std::process::id()]).unwrap()[0];
        let mut data = vec![1 - world.rank() as u32; COUNT];
        let (start, marker) = (data.as_mut_ptr(), COUNT / 16);
        let mut copy = call(Collective::Broadcast, COUNT, &[], &mut data);
        copy.input = copy.output;
        // SAFETY: the data outlives the failure.
        let request = unsafe { comm.start(Work::Collective(copy), Drive::Caller) }.unwrap();
        if world.rank() == 0 {
            let mut word = [0];
            let told = post(&world, &mut word, Some(1), None).unwrap();
            while told.test().is_none() {
                request.test();
            }
            freeze();
            assert_eq!(request.wait().unwrap_err().kind(), ErrorKind::PeerLost);
        } else {
            // SAFETY: the word is within the data.
            while unsafe { start.add(marker).read_volatile() } == 0 {
                assert!(request.test().is_none());
            }
            send(&world, &[0], 0, 0).wait().unwrap();
            assert!(eventually(|| is_stopped(sender)));
            // So that receives are posted, which the sender will answer.
            assert!(request.wait_for(Duration::from_millis(50)).is_none());
            comm.abort();
            data.fill(5);
            signal(sender, libc::SIGCONT);
        }
        // The same endpoint still serves other communicators.
        assert_eq!(allreduce(&world, &[1; 100_000]).unwrap(), [2; 100_000]);
        assert!(world.rank() == 0 || data.iter().all(|&it| it == 5));
    });
}

/// Has the strict mode register memory in this process, or refuse to.
fn allow_pinning(is_allowed: bool) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: they write and read one limit.
    unsafe {
        libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit);
        limit.rlim_cur = if is_allowed { limit.rlim_max } else { 0 };
        assert_eq!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), 0);
    }
}

/// The first error of long broadcasts from rank 0, for which the others are late so that packets pile up.
fn failed_broadcast(comm: &Communicator) -> Error {
    let (input, mut output) = (vec![1; 1 << 20], vec![0; 1 << 20]);
    let attempt = |_| {
        std::thread::sleep(Duration::from_millis(200 * comm.rank() as u64));
        run(comm, &call(Collective::Broadcast, 1 << 20, &input, &mut output)).and_then(|()| barrier(comm)).err()
    };
    (0..20).find_map(attempt).expect("an error")
}

#[test]
fn a_rank_that_cannot_register_memory_is_named_and_not_its_peer() {
    over(&["tcp"], 2, |mut settings| {
        settings.ofi_strict = true;
        let own = settings.rank.unwrap();
        // At start-up, and for more packets.
        for (culprit, is_direct) in [(1, None), (1, Some(false))] {
            settings.ofi_direct = is_direct;
            allow_pinning(own != culprit || is_direct.is_some());
            let error = Communicator::from_env(&settings).map_or_else(
                |error| error,
                |comm| {
                    barrier(&comm).unwrap();
                    allow_pinning(own != culprit);
                    failed_broadcast(&comm)
                },
            );
            let (text, is_own) = (error.to_string(), own == culprit);
            assert!(text.contains(&format!("rank {culprit} cannot use")) && text.contains("ulimit -l"), "{text}");
            assert!(error.rank().map_or(is_own, |rank| rank == culprit as usize), "{text}");
            assert!(!is_own || error.kind() == ErrorKind::System, "{text}");
        }
    });
}

#[test]
fn a_long_copy_goes_in_packets_if_either_end_cannot_register_its_buffer() {
    over(&["tcp"], 2, |mut settings| {
        settings.ofi_strict = true;
        for culprit in [0, 1] {
            allow_pinning(true);
            let comm = Communicator::from_env(&settings).unwrap();
            // This registers the packets that the copy will need.
            for _ in 0..4 {
                allreduce(&comm, &vec![1; 1 << 20]).unwrap();
            }
            allow_pinning(comm.rank() != culprit);
            let (text, mut room) = (vec![7; 16 << 10], vec![0; 16 << 10]);
            let request =
                if comm.rank() == 0 { send(&comm, &text, 1, 0) } else { post(&comm, &mut room, None, None).unwrap() };
            request.wait().and_then(|_| barrier(&comm)).unwrap();
            assert!(comm.rank() == 0 || room == text);
        }
    });
}

/// The socket of this process's that has sent the most.
fn busiest_socket() -> RawFd {
    const BYTES_ACKED: usize = 15;
    let sent = |&fd: &RawFd| {
        let (mut info, mut len) = ([0u64; BYTES_ACKED + 1], 8 * (BYTES_ACKED as u32 + 1));
        // SAFETY: it writes at most that many bytes.
        unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut len) };
        info[BYTES_ACKED]
    };
    (0..1024).max_by_key(sent).unwrap()
}

#[test]
fn a_lost_packet_is_an_error_before_the_timeout_though_none_follows_it() {
    over(&["tcp"], 2, |mut settings| {
        settings.ofi_direct = Some(false);
        settings.set("timeout", "12").unwrap();
        let comm = Communicator::from_env(&settings).unwrap();
        broadcast(&comm, 1 << 18);
        let (mut word, (sink, _reader)) = ([0], UnixStream::pair().unwrap());
        let error = if comm.rank() == 0 {
            post(&comm, &mut word, Some(1), None).unwrap().wait().unwrap();
            let fd = busiest_socket();
            // SAFETY: the descriptor is open throughout, and only what it stands for changes.
            unsafe {
                let socket = BorrowedFd::borrow_raw(fd).try_clone_to_owned().unwrap();
                libc::dup2(sink.as_raw_fd(), fd);
                send(&comm, &[7], 1, 0).wait().unwrap();
                libc::dup2(socket.as_raw_fd(), fd);
            }
            post(&comm, &mut word, Some(1), None).and_then(|reply| reply.wait()).unwrap_err()
        } else {
            // It never waits on the link, so only its station can tell of the gap.
            send(&comm, &[7], 0, 0).wait().unwrap();
            idle_error(&comm)
        };
        assert!(error.kind() == ErrorKind::PeerLost && error.to_string().contains("was lost"), "{error}");
    });
}
