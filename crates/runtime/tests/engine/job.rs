//! Starts a test's ranks, and wraps the runtime's raw calls for slices.

use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use tutti_runtime::{Call, Collective, Communicator, DataType, Error, Meaning, Operation, Result, Settings, UniqueId};
pub use tutti_test_support::skip;

pub fn settings(pairs: &[(&str, &str)]) -> Settings {
    let mut settings = Settings::default();
    // A hang becomes a failure that names the rank.
    settings.set("timeout", "60").unwrap();
    settings.set("interfaces", "lo").unwrap();
    // So that the same tests can run over another transport. A line is `name=value`.
    let imposed = std::env::var("TEST_SETTINGS").unwrap_or_default();
    let imposed = imposed.lines().map(|line| line.split_once('=').unwrap());
    imposed.chain(pairs.iter().copied()).for_each(|(name, value)| settings.set(name, value).unwrap());
    settings
}

/// Runs `body` on a thread for each item, and returns the results in order.
pub fn each<I: Send, T: Send>(items: impl IntoIterator<Item = I>, body: impl Fn(I) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| body(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn threads<T: Send>(size: usize, settings: &Settings, body: impl Fn(Communicator) -> T + Sync) -> Vec<T> {
    placed(&vec![0; size], settings, body)
}

/// Runs a rank on a thread for each entry of `hosts`, which names the host that it pretends to be on.
pub fn placed<T: Send>(hosts: &[usize], settings: &Settings, body: impl Fn(Communicator) -> T + Sync) -> Vec<T> {
    let id = UniqueId::generate(settings).unwrap();
    each(hosts.iter().enumerate(), |(rank, host)| {
        let mut settings = settings.clone();
        settings.set("host_id", &host.to_string()).unwrap();
        body(Communicator::join(&id, rank, hosts.len(), &settings).unwrap())
    })
}

/// The numbers of hosts over which tests of faults deal their ranks: shared memory, both kinds of link, and TCP.
const SPREADS: [usize; 3] = [1, 2, 1000];

/// Runs `body` on threads, with the ranks dealt out in each of those ways.
pub fn on_any_hosts(size: usize, pairs: &[(&str, &str)], body: impl Fn(Communicator, &Barrier) + Sync) {
    each(SPREADS, |hosts| {
        let together = Barrier::new(size);
        placed(&Vec::from_iter((0..size).map(|rank| rank % hosts)), &settings(pairs), |comm| body(comm, &together));
    });
}

/// Makes threads wait for each other, but not for ever if one has panicked.
pub struct Barrier(usize, AtomicUsize);

impl Barrier {
    pub fn new(threads: usize) -> Self {
        Self(threads, AtomicUsize::new(0))
    }

    pub fn wait(&self) {
        let full = (self.1.fetch_add(1, Ordering::SeqCst) + 1).next_multiple_of(self.0);
        assert!((0..6).any(|_| eventually(|| self.1.load(Ordering::SeqCst) >= full)), "a thread did not come");
    }
}

/// In a rank that `command` started, the job's settings.
pub fn own_job(pairs: &[(&str, &str)]) -> Option<Settings> {
    let mut settings = settings(pairs);
    for name in ["rank", "world_size", "secret"] {
        settings.set(name, &std::env::var(format!("TEST_{name}")).ok()?).unwrap();
    }
    for name in ["host_id", "rendezvous", "interfaces"] {
        _ = std::env::var(format!("TEST_{name}")).map(|value| settings.set(name, &value).unwrap());
    }
    Some(settings)
}

pub fn has_ipv6() -> bool {
    std::net::TcpListener::bind("[::1]:0").inspect_err(|error| skip(&format!("IPv6 does not work: {error}"))).is_ok()
}

/// Whether `holds` comes true. Other threads close their sockets, and joined ones are unlisted, a moment late.
pub fn eventually(holds: impl Fn() -> bool) -> bool {
    (0..2000).any(|_| {
        holds() || {
            std::thread::sleep(Duration::from_millis(5));
            false
        }
    })
}

pub fn secret() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/uuid").unwrap().trim().into()
}

/// Starts a test again, once for each rank of a job.
pub struct Launcher {
    test: String,
    size: usize,
    secret: String,
}

impl Launcher {
    /// For the test on this thread.
    pub fn new(size: usize) -> Self {
        Self::of(std::thread::current().name().unwrap(), size)
    }

    pub fn of(test: &str, size: usize) -> Self {
        Self { test: test.into(), size, secret: secret() }
    }

    /// The command for `rank`, behind a `wrapper` that runs its arguments.
    pub fn command(&self, rank: usize, wrapper: &[&str]) -> Command {
        let program = std::env::current_exe().unwrap();
        let emulator = std::env::var("TUTTI_TEST_EMULATOR").ok();
        let test = [program.to_str().unwrap(), &self.test, "--exact", "--nocapture", "--include-ignored"];
        let words = [wrapper, emulator.as_deref().as_slice(), &test].concat();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).stdout(Stdio::null()).env("TEST_secret", &self.secret);
        command.env("TEST_rank", rank.to_string()).env("TEST_world_size", self.size.to_string());
        command
    }

    /// Starts the ranks, dealt out over that many pretended hosts.
    pub fn spawn(&self, hosts: usize) -> Vec<Child> {
        let start = |rank| self.command(rank, &[]).env("TEST_host_id", (rank % hosts).to_string()).spawn().unwrap();
        (0..self.size).map(start).collect()
    }
}

pub fn is_stopped(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| status.contains("State:\tT"))
}

/// For a process of the test's own job.
pub fn signal(pid: u32, signal: libc::c_int) {
    // SAFETY: it touches no memory.
    assert_eq!(unsafe { libc::kill(pid as libc::pid_t, signal) }, 0);
}

/// What libfabric's `shm` provider has made for a process.
pub fn provider_files(pid: u32) -> Vec<std::path::PathBuf> {
    let files = std::fs::read_dir("/dev/shm").into_iter().flatten().flatten();
    files.filter(|it| it.file_name().to_string_lossy().starts_with(&format!("{pid}:"))).map(|it| it.path()).collect()
}

/// The exit code of a rank that had to be ended.
pub const HUNG: i32 = -1;

/// Returns the ranks' exit codes; none for a signal. Ranks that have been stopped go on once all others have ended.
pub fn finish(mut ranks: Vec<Child>) -> Vec<Option<i32>> {
    let deadline = Instant::now() + Duration::from_secs(300);
    loop {
        let running: Vec<_> =
            ranks.iter_mut().filter_map(|it| it.try_wait().unwrap().is_none().then(|| it.id())).collect();
        if running.is_empty() || Instant::now() > deadline {
            running.iter().for_each(|&pid| signal(pid, libc::SIGKILL));
            let code = |it: &mut Child| it.wait().unwrap().code().or(running.contains(&it.id()).then_some(HUNG));
            let codes = Vec::from_iter(ranks.iter_mut().map(code));
            let killed = ranks.iter().zip(&codes).filter(|&(_, &code)| code == KILLED || code == Some(HUNG));
            killed.flat_map(|(it, _)| provider_files(it.id())).for_each(|file| _ = std::fs::remove_file(file));
            return codes;
        }
        if running.iter().all(|&pid| is_stopped(pid)) {
            running.iter().for_each(|&pid| signal(pid, libc::SIGCONT));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// If this process is a rank, runs `body` and exits. It must be the first thing that its test does.
pub fn as_rank(pairs: &[(&str, &str)], body: impl FnOnce(Settings)) {
    if let Some(settings) = own_job(pairs) {
        body(settings);
        std::process::exit(FINISHED);
    }
}

/// Runs `body` in a process for each rank, with the ranks dealt out in each way, and expects these exit codes.
pub fn processes_on_any_hosts(codes: &[Option<i32>], pairs: &[(&str, &str)], body: impl FnOnce(Settings)) {
    as_rank(pairs, body);
    let jobs = SPREADS.map(|hosts| Launcher::new(codes.len()).spawn(hosts));
    assert_eq!(each(jobs, finish), [codes; 3]);
}

/// Unlike zero, this shows that the rank found its test and ran it to the end.
const FINISHED: i32 = 42;
pub const DONE: Option<i32> = Some(FINISHED);
pub const KILLED: Option<i32> = None;

pub fn processes(size: usize, pairs: &[(&str, &str)], body: impl FnOnce(Settings)) {
    as_rank(pairs, body);
    assert_eq!(finish(Launcher::new(size).spawn(1)), vec![DONE; size]);
}

/// A call on `u32` elements.
pub fn call(collective: Collective, count: usize, input: &[u32], output: &mut [u32]) -> Call {
    let (input, output) = (input.as_ptr().cast(), output.as_mut_ptr().cast());
    let (data_type, operation) = (DataType::U32, Operation::Sum);
    Call {
        has_private_counts: false,
        compression: tutti_runtime::WireFormat::Plain,
        residual: std::ptr::null_mut(),
        collective,
        data_type,
        meaning: Meaning::NUMBER,
        operation,
        scale: 0,
        root: 0,
        count,
        input,
        output,
        blocks: None,
    }
}

pub fn run(comm: &Communicator, call: &Call) -> Result<()> {
    // SAFETY: tests build calls over buffers that are large enough and still alive, or that the runtime must refuse.
    unsafe { comm.run(call) }
}

pub fn allreduce(comm: &Communicator, input: &[u32]) -> Result<Vec<u32>> {
    let mut output = vec![0; input.len()];
    run(comm, &call(Collective::Allreduce, input.len(), input, &mut output)).map(|()| output)
}

pub fn barrier(comm: &Communicator) -> Result<()> {
    run(comm, &call(Collective::Barrier, 0, &[], &mut []))
}

pub fn die() -> ! {
    signal(std::process::id(), libc::SIGKILL);
    loop {
        std::thread::park();
    }
}

pub fn die_after(milliseconds: u64) -> ! {
    std::thread::sleep(Duration::from_millis(milliseconds));
    die();
}

/// Stops this process, and returns when it has been let go on.
pub fn freeze() {
    // SAFETY: it touches no memory.
    unsafe { libc::raise(libc::SIGSTOP) };
}

/// Runs `call`, for which a second is promised. A busy machine gets more, but far less than any timeout.
#[track_caller]
pub fn promptly<T>(call: impl FnOnce() -> T) -> T {
    let (started, value) = (Instant::now(), call());
    assert!(started.elapsed() < Duration::from_secs(4), "it took {:?}", started.elapsed());
    value
}

/// Waits until the communicator has an error, without making a call.
pub fn idle_error(comm: &Communicator) -> Error {
    assert!(eventually(|| comm.error().is_some()), "rank {} has noticed nothing", comm.rank());
    comm.error().unwrap()
}
