//! The work of streams. Each stream is a thread.

use std::ffi::c_void;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, OnceLock, RwLock, Weak};
use std::time::Duration;

use super::device;
use super::user_object::UserObject;
use crate::gpu::{self, Launch};
use crate::lock;

/// Is set once some work is done.
pub type Done = Arc<OnceLock<()>>;

/// Addresses are those at which the CPU finds the contents.
#[derive(Clone)]
pub enum Work {
    Kernel(Launch),
    Copy {
        to: usize,
        from: usize,
        bytes: usize,
    },
    Fill {
        to: usize,
        byte: u8,
        bytes: usize,
    },
    WaitForValue {
        word: usize,
        value: u32,
    },
    Host {
        function: extern "C" fn(*mut c_void),
        argument: usize,
    },
    /// Keeps a graph's objects alive until the work before it has run.
    Release(Vec<Arc<UserObject>>),
    Nothing,
}

unsafe extern "C" {
    fn madvise(start: *mut u8, bytes: usize, advice: i32) -> i32;
    fn sigfillset(set: *mut [u64; 16]) -> i32;
    fn pthread_sigmask(how: i32, set: *const [u64; 16], old: *mut [u64; 16]) -> i32;
}

impl Work {
    pub fn run(self, gpu: usize) {
        const PAGE: usize = 4096;
        const GIVE_PAGES_BACK: i32 = 9;
        let pointer = std::ptr::with_exposed_provenance_mut::<u8>;
        match self {
            Self::Kernel(launch) => gpu::run(&launch),
            // SAFETY: the ranges were checked, and freeing waits for all streams.
            Self::Copy { to, from, bytes } => unsafe { pointer(to).copy_from(pointer(from), bytes) },
            // SAFETY: as above.
            Self::Fill { to, byte, bytes } => unsafe {
                // Long runs of zeros are made by giving pages back, so that untouched pools cost nothing.
                let pages = if byte == 0 && to % PAGE == 0 { bytes - bytes % PAGE } else { 0 };
                let done = if madvise(pointer(to), pages, GIVE_PAGES_BACK) == 0 { pages } else { 0 };
                pointer(to + done).write_bytes(byte, bytes - done);
            },
            Self::WaitForValue { word, value } => {
                // SAFETY: as above.
                let word = unsafe { AtomicU32::from_ptr(pointer(word).cast()) };
                while word.load(Acquire) != value && device::check(gpu).is_ok() {
                    std::thread::sleep(Duration::from_micros(100));
                }
            }
            Self::Host { function, argument } => function(pointer(argument).cast()),
            Self::Release(objects) => drop(objects),
            Self::Nothing => {}
        }
    }
}

struct Job {
    after: Vec<Done>,
    work: Work,
    done: Done,
}

pub struct Queue {
    pub gpu: usize,
    kind: Kind,
    /// Dropping it ends the thread, once that has run what is queued.
    jobs: Mutex<Option<Sender<Job>>>,
    last: Mutex<Done>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The legacy default stream, which waits for the blocking ones and they for it.
    Legacy,
    Blocking,
    NonBlocking,
}

static QUEUES: Mutex<Vec<Weak<Queue>>> = Mutex::new(Vec::new());
/// Whoever waits for the GPU inside the driver holds up the process's other calls.
static DRIVER_LOCK: RwLock<()> = RwLock::new(());

fn all_queues() -> Vec<Arc<Queue>> {
    let mut queues = lock(&QUEUES);
    queues.retain(|queue| queue.strong_count() > 0);
    queues.iter().filter_map(Weak::upgrade).collect()
}

/// Does `act` once all work of `gpu`, or of all GPUs, is done. Nothing can be queued meanwhile.
pub fn when_idle<T>(gpu: Option<usize>, act: impl FnOnce() -> T) -> T {
    let _alone = DRIVER_LOCK.write();
    for queue in all_queues().iter().filter(|queue| gpu.is_none_or(|gpu| gpu == queue.gpu)) {
        queue.last().wait();
    }
    act()
}

impl Queue {
    pub fn new(gpu: usize, kind: Kind) -> Arc<Self> {
        const BLOCK: i32 = 0;
        let (sender, jobs) = channel::<Job>();
        let this = Arc::new(Self { gpu, kind, jobs: Some(sender).into(), last: Done::new(().into()).into() });
        lock(&QUEUES).push(Arc::downgrade(&this));
        let alive = this.clone();
        std::thread::spawn(move || {
            let mut signals = [0; 16];
            // SAFETY: the set has the size of a `sigset_t`.
            unsafe {
                sigfillset(&mut signals);
                pthread_sigmask(BLOCK, &signals, std::ptr::null_mut());
            }
            for Job { after, work, done } in jobs {
                after.iter().for_each(|earlier| *earlier.wait());
                if device::check(gpu).is_ok() {
                    work.run(gpu);
                }
                done.get_or_init(|| ());
            }
            drop(alive);
        });
        this
    }

    pub fn close(&self) {
        lock(&self.jobs).take();
    }

    pub fn last(&self) -> Done {
        lock(&self.last).clone()
    }

    pub fn synchronizes_with(&self, other: &Self) -> bool {
        let is_pair =
            matches!((self.kind, other.kind), (Kind::Legacy, Kind::Blocking) | (Kind::Blocking, Kind::Legacy));
        is_pair && self.gpu == other.gpu
    }

    pub fn push(&self, work: Work, after: Option<Done>) -> Done {
        let _shared = DRIVER_LOCK.read();
        let mut after = Vec::from_iter(after);
        if self.kind != Kind::NonBlocking {
            after.extend(all_queues().iter().filter(|other| self.synchronizes_with(other)).map(|other| other.last()));
        }
        let done = Done::default();
        let jobs = lock(&self.jobs);
        jobs.as_ref()
            .expect("the stream was destroyed")
            .send(Job { after, work, done: done.clone() })
            .expect("it runs");
        *lock(&self.last) = done.clone();
        done
    }
}
