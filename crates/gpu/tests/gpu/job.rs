//! Starts a test's ranks, each with a GPU, a stream and a buffer.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tutti_cuda::{Device, DeviceMemory, OwnedStream};
use tutti_gpu::{Gpu, Queued};
use tutti_runtime::{Communicator, Result, Settings, UniqueId};

pub const BUFFER_BYTES: usize = 96 << 20;
/// Unlike zero, this shows that a process found its test and ran it to the end.
pub const FINISHED: i32 = 42;

pub type Pairs<'a> = &'a [(&'a str, &'a str)];

pub fn is_real() -> bool {
    std::env::var_os("TUTTI_TEST_GPU").is_some()
}

/// Whether there are so many GPUs. If not, it says so past the harness, which would hide it.
pub fn has_gpus(wanted: usize) -> bool {
    device(0);
    let count = Device::count().unwrap();
    if count < wanted {
        tutti_test_support::skip(&format!("it needs {wanted} GPUs"));
    }
    count >= wanted
}

pub fn device(ordinal: usize) -> Device {
    if !is_real() {
        tutti_mock_cuda::load();
    }
    Device::new(ordinal).unwrap()
}

/// Whether kernels can run. If not, it says that the test is skipped.
pub fn can_run() -> bool {
    is_real() || tutti_mock_cuda::compiler_settings().is_some()
}

/// Like `can_run`, for a test that needs the mock's hooks or its GPUs.
pub fn has_mock() -> bool {
    if is_real() {
        tutti_test_support::skip("it needs the mock driver");
    }
    !is_real() && can_run()
}

/// On the mock: the blocks and slots that an H100 gets by default.
pub const FULL_SIZE: Pairs = &[("gpu_memory", "768"), ("gpu_channels", "")];

pub fn settings(pairs: Pairs) -> Settings {
    let mut settings = Settings::default();
    let mut set = |pairs: Pairs| pairs.iter().for_each(|(name, value)| settings.set(name, value).unwrap());
    set(&[("timeout", "60"), ("interfaces", "lo")]);
    if is_real() {
        set(&[("kernel_cache", &std::env::var("TUTTI_KERNEL_CACHE").unwrap_or_default()), ("timeout", "20")]);
    } else {
        // Small slots make short buffers take many segments, and few blocks keep the tests quick.
        set(&[("gpu_memory", "1"), ("gpu_channels", "3"), ("gpu_peer_distance", "sys")]);
        tutti_mock_cuda::compiler_settings().unwrap().iter().for_each(|(name, value)| set(&[(name, value)]));
    }
    set(pairs);
    settings
}

/// What a rank has before it joins, and until all ranks are done: allocating and freeing may wait for their kernels.
pub struct Desk {
    pub stream: OwnedStream,
    pub other_stream: OwnedStream,
    pub buffer: DeviceMemory,
}

impl Desk {
    pub fn new(ordinal: usize) -> Self {
        let device = device(ordinal);
        let [stream, other_stream] = [(); 2].map(|()| OwnedStream::new(device).unwrap());
        Self { stream, other_stream, buffer: DeviceMemory::new(device, BUFFER_BYTES).unwrap() }
    }

    pub fn at(&self, offset: usize) -> *mut u8 {
        assert!(offset <= BUFFER_BYTES);
        self.buffer.as_ptr().wrapping_add(offset)
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let _entered = self.buffer.device().enter().unwrap();
        self.at(offset + bytes.len());
        // SAFETY: the range lies in the buffer, and `bytes` outlives the wait.
        unsafe { self.stream.copy(self.at(offset), bytes.as_ptr(), bytes.len()) }.unwrap();
        self.stream.synchronize().unwrap();
    }

    /// Waits for the stream first.
    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let (_entered, mut bytes) = (self.buffer.device().enter().unwrap(), vec![0; len]);
        self.at(offset + len);
        self.stream.synchronize().unwrap();
        // SAFETY: as above.
        unsafe { self.stream.copy(bytes.as_mut_ptr(), self.at(offset), len) }.unwrap();
        self.stream.synchronize().unwrap();
        bytes
    }

    pub fn join(&self, host: Communicator) -> Rank<'_> {
        Rank {
            gpu: Gpu::attach(&host, self.buffer.device()).unwrap(),
            me: host.rank(),
            ranks: host.size(),
            host,
            desk: self,
        }
    }
}

pub struct Rank<'a> {
    pub gpu: Gpu,
    pub host: Communicator,
    pub me: usize,
    pub ranks: usize,
    pub desk: &'a Desk,
}

impl Rank<'_> {
    pub fn enqueue(&self, work: &[Queued]) -> Result<()> {
        // SAFETY: tests build work over the desk's buffer, or work that must be refused.
        unsafe { self.gpu.enqueue(work, &[*self.desk.stream]) }
    }

    /// Queues the work, waits for it, and says whether its results can be trusted.
    pub fn run(&self, work: &[Queued]) -> Result<()> {
        self.enqueue(work)?;
        self.gpu.synchronize(*self.desk.stream)
    }
}

/// Runs a thread for each place, which is a pretended host and a GPU, and gives it a communicator.
pub fn hosted<T: Send>(
    places: &[(usize, usize)],
    pairs: Pairs,
    body: impl Fn(&Desk, Communicator) -> T + Sync,
) -> Vec<T> {
    if !can_run() {
        return Vec::new();
    }
    let _turn = tutti_mock_cuda::take_turn();
    let desks: Vec<_> = places.iter().map(|place| Desk::new(place.1)).collect();
    let (id, body) = (&UniqueId::generate(&settings(pairs)).unwrap(), &body);
    std::thread::scope(|scope| {
        let start = |(rank, desk): (usize, _)| {
            let desk: &Desk = desk;
            let settings = settings(&[pairs, &[("host_id", &places[rank].0.to_string())]].concat());
            scope.spawn(move || {
                let _entered = desk.buffer.device().enter().unwrap();
                body(desk, Communicator::join(id, rank, places.len(), &settings).unwrap())
            })
        };
        let threads: Vec<_> = desks.iter().enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn placed<T: Send>(places: &[(usize, usize)], pairs: Pairs, body: impl Fn(Rank) -> T + Sync) -> Vec<T> {
    hosted(places, pairs, |desk, host| body(desk.join(host)))
}

pub fn threads<T: Send>(size: usize, pairs: Pairs, body: impl Fn(Rank) -> T + Sync) -> Vec<T> {
    placed(&vec![(0, 0); size], pairs, body)
}

/// Two ranks on one GPU in each way that their data can cross: directly, at gates, and proxied, spinning or at gates.
pub fn each_route(pairs: Pairs, body: impl Fn(Rank) + Sync) {
    for (host, wait) in [(0, "spin"), (0, "gate"), (1, "spin"), (1, "gate")] {
        placed(&[(0, 0), (host, 0)], &[pairs, &[("gpu_wait", wait)]].concat(), &body);
    }
}

/// One of the processes that `exit_codes` starts.
pub struct Process {
    pub rank: usize,
    pub size: usize,
    jobs: usize,
}

impl Process {
    /// All processes must call it alike.
    pub fn join<'a>(&mut self, desk: &'a Desk, pairs: Pairs) -> Rank<'a> {
        self.jobs += 1;
        let secret = format!("{}-{}", std::env::var("TEST_SECRET").unwrap(), self.jobs);
        let own = [("rank", &*self.rank.to_string()), ("world_size", &self.size.to_string()), ("secret", &secret)];
        desk.join(Communicator::from_env(&settings(&[pairs, &own].concat())).unwrap())
    }
}

/// Starts the running test again in a process for each rank, once for each size, and returns the exit codes; none for a
/// signal. It must be the first thing that its test does.
pub fn exit_codes(sizes: &[usize], variables: Pairs, body: impl FnOnce(Process)) -> Vec<Option<i32>> {
    let number = |name| std::env::var(name).ok().map(|text| text.parse().unwrap());
    if let (Some(rank), Some(size)) = (number("TEST_RANK"), number("TEST_SIZE")) {
        let _entered = device(0).enter().unwrap();
        body(Process { rank, size, jobs: 0 });
        std::process::exit(FINISHED);
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let job = |&size: &usize| {
        let secret = std::fs::read_to_string("/proc/sys/kernel/random/uuid").unwrap();
        let start = |rank: usize| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args([&test, "--exact", "--nocapture"]).stdout(Stdio::null()).env("TEST_SECRET", secret.trim());
            command.envs(variables.iter().copied());
            if variables.contains(&("TEST_QUIET", "1")) {
                command.stderr(Stdio::null());
            }
            command.env("TEST_RANK", rank.to_string()).env("TEST_SIZE", size.to_string()).spawn().unwrap()
        };
        (0..size).map(start).collect::<Vec<_>>().into_iter().map(|mut child| child.wait().unwrap().code())
    };
    sizes.iter().flat_map(job).collect()
}

pub fn processes(sizes: &[usize], body: impl FnOnce(Process)) {
    processes_with(sizes, &[], body);
}

pub fn processes_with(sizes: &[usize], variables: Pairs, body: impl FnOnce(Process)) {
    if can_run() {
        assert_eq!(exit_codes(sizes, variables, body), vec![Some(FINISHED); sizes.iter().sum()]);
    }
}

/// Waits until `holds`, which it must within a minute.
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(2));
    }
}
