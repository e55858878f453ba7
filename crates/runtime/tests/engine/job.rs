//! Starts a test's ranks, and wraps the runtime's raw calls for slices.

use std::io::Write;
use std::process::{Child, Command, Stdio};

use tutti_runtime::{Call, Collective, Communicator, DataType, Operation, Result, Settings, UniqueId};

pub fn settings(pairs: &[(&str, &str)]) -> Settings {
    let mut settings = Settings::default();
    // A hang becomes a failure that names the rank.
    settings.set("timeout", "60").unwrap();
    settings.set("interfaces", "lo").unwrap();
    pairs.iter().for_each(|(name, value)| settings.set(name, value).unwrap());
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

/// In a rank that `spawn` started, the job's settings.
pub fn own_job(pairs: &[(&str, &str)]) -> Option<Settings> {
    let mut settings = settings(pairs);
    for name in ["rank", "world_size", "secret"] {
        settings.set(name, &std::env::var(format!("TEST_{name}")).ok()?).unwrap();
    }
    Some(settings)
}

/// Whether there is an IPv6 loopback. If not, it says so past the harness, which would hide it.
pub fn has_ipv6() -> bool {
    let listening = std::net::TcpListener::bind("[::1]:0");
    listening
        .inspect_err(|error| writeln!(std::io::stderr().lock(), "skipped a test of IPv6: {error}").unwrap())
        .is_ok()
}

/// Whether `holds` comes true. Other threads close their sockets, and joined ones are unlisted, a moment late.
pub fn eventually(holds: impl Fn() -> bool) -> bool {
    (0..2000).any(|_| holds() || (std::thread::sleep(std::time::Duration::from_millis(5)), false).1)
}

pub fn secret() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/uuid").unwrap().trim().into()
}

/// Starts the running test again, once for each rank.
pub fn spawn(size: usize) -> Vec<Child> {
    let test = std::thread::current().name().unwrap().to_owned();
    let secret = secret();
    let start = |rank: usize| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([&test, "--exact", "--nocapture", "--include-ignored"]).stdout(Stdio::null());
        command.env("TEST_rank", rank.to_string()).env("TEST_world_size", size.to_string()).env("TEST_secret", &secret);
        command.spawn().unwrap()
    };
    (0..size).map(start).collect()
}

/// Runs `body` in a process for each rank, and returns their exit codes; none for a signal.
/// It must be the first thing that its test does.
pub fn exit_codes(size: usize, pairs: &[(&str, &str)], body: impl FnOnce(Settings)) -> Vec<Option<i32>> {
    if let Some(settings) = own_job(pairs) {
        body(settings);
        std::process::exit(FINISHED);
    }
    spawn(size).iter_mut().map(|child| child.wait().unwrap().code()).collect()
}

/// Unlike zero, this shows that the rank found its test and ran it to the end.
pub const FINISHED: i32 = 42;

pub fn processes(size: usize, pairs: &[(&str, &str)], body: impl FnOnce(Settings)) {
    assert_eq!(exit_codes(size, pairs, body), vec![Some(FINISHED); size]);
}

/// A call on `u32` elements.
pub fn call(collective: Collective, count: usize, input: &[u32], output: &mut [u32]) -> Call {
    let (input, output) = (input.as_ptr().cast(), output.as_mut_ptr().cast());
    let (data_type, operation) = (DataType::U32, Operation::Sum);
    Call { collective, data_type, operation, scale: 0, root: 0, count, input, output, blocks: None }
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
    // SAFETY: it only ends this process.
    unsafe { libc::raise(libc::SIGKILL) };
    unreachable!("SIGKILL cannot be caught")
}
