//! Runs the rendezvous of each new communicator: side by side, and in the background for nonblocking ones.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::thread;

use tutti_core::{Communicator, Error, ErrorKind};

use crate::gpu;
use crate::handle::Comm;
use crate::result::{Progress, Result};

/// Waits for the other ranks, and gives the communicator unless this rank asked for none.
pub type Rendezvous = Box<dyn FnOnce() -> Result<Option<Communicator>> + Send>;

/// A communicator about to be made.
pub struct Setup {
    pub comm: Arc<Comm>,
    /// What it is split, shrunk or grown from.
    pub parent: Option<Arc<Comm>>,
    pub rendezvous: Rendezvous,
}

impl Setup {
    /// As in NCCL, a call on a parent blocks if the parent does.
    fn blocks(&self) -> bool {
        self.parent.as_ref().unwrap_or(&self.comm).options.blocks
    }

    fn meet(self) -> Result<()> {
        let Some(made) = (self.rendezvous)().transpose() else { return Ok(()) };
        if let Ok(made) = &made {
            // The GPU is attached now if every rank has started CUDA. Later the ranks might never all be in one call,
            // or a kernel might be waiting. A failure is left for the first call that it concerns: there may be none.
            let ordinal = gpu::is_cuda_started().then(|| self.comm.device());
            _ = made.attach_if_all_can(ordinal, self.comm.options.max_blocks);
        }
        self.comm.settle(made)
    }
}

pub fn run(setups: Vec<Setup>) -> Result<Progress> {
    let made: Vec<_> = setups.iter().map(|setup| Arc::clone(&setup.comm)).collect();
    if setups.iter().any(Setup::blocks) {
        return meet_all(setups, &made).map(|()| Progress::Complete);
    }
    let busy: Vec<_> =
        setups.iter().flat_map(|setup| setup.parent.iter().chain([&setup.comm]).map(Comm::busy)).collect();
    let kept = made.clone();
    let started = thread::Builder::new().name("tutti set-up".into()).spawn(move || {
        // Each communicator keeps its own failure for `ncclCommGetAsyncError`.
        let _ = meet_all(setups, &kept);
        drop((kept, busy));
    });
    started.map(|_| Progress::Continuing).map_err(|cause| abandon(&made, no_thread(&cause)))
}

/// Marks the communicators that will now never be made.
pub fn abandon<'a>(comms: impl IntoIterator<Item = &'a Arc<Comm>>, error: Error) -> Error {
    comms.into_iter().for_each(|comm| _ = comm.settle(Err(error.clone())));
    error
}

/// The children of one parent are made one by one, since all its ranks must make them in the same order.
fn meet_all(setups: Vec<Setup>, made: &[Arc<Comm>]) -> Result<()> {
    let mut series = BTreeMap::<_, Vec<_>>::new();
    for setup in setups {
        series.entry(Arc::as_ptr(setup.parent.as_ref().unwrap_or(&setup.comm))).or_default().push(setup);
    }
    let meet = |series: Vec<Setup>| series.into_iter().map(Setup::meet).reduce(Result::and).unwrap_or(Ok(()));
    side_by_side(series.into_values().collect(), meet).map_err(|error| abandon(made, error))
}

/// Each job blocks until its other ranks come, which may be among these very jobs, so each gets a thread.
pub fn side_by_side<T: Send>(mut jobs: Vec<T>, run: impl Fn(T) -> Result<()> + Sync) -> Result<()> {
    if jobs.len() <= 1 {
        return jobs.pop().map_or(Ok(()), run);
    }
    // No job begins until all have their threads, or it would wait for one that never comes.
    let gate = &OnceLock::<Result<()>>::new();
    let run = &run;
    thread::scope(|scope| {
        let spawn =
            |job| thread::Builder::new().spawn_scoped(scope, move || gate.wait().clone().and_then(|()| run(job)));
        let threads =
            jobs.into_iter().map(spawn).collect::<std::io::Result<Vec<_>>>().map_err(|cause| no_thread(&cause));
        gate.get_or_init(|| threads.as_ref().map(drop).map_err(Error::clone));
        let join =
            |thread: thread::ScopedJoinHandle<'_, _>| thread.join().unwrap_or_else(|it| std::panic::resume_unwind(it));
        threads?.into_iter().try_for_each(join)
    })
}

fn no_thread(cause: &std::io::Error) -> Error {
    Error::new(ErrorKind::System, format!("cannot start a thread for a rank: {cause}"))
}
