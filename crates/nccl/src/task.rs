//! A call that has been checked, and waits to be started.

use std::ffi::c_void;
use std::sync::Arc;

use tutti_core::Work;

use crate::gpu::{self, Place};
use crate::handle::{Comm, Handle};
use crate::result::{Result, invalid, misuse};

/// Communication whose arguments have been checked, and whose buffers stay valid until it is complete.
pub struct Task {
    pub comm: Arc<Comm>,
    pub work: Work,
    pub place: Place,
    pub queueing: Queueing,
}

/// What only a call on a GPU has. The C caller vouches for all of it.
#[derive(Clone, Copy)]
pub struct Queueing {
    pub stream: *mut c_void,
    /// To be recorded at the launch, unless it is null.
    pub event: *mut c_void,
    /// The address of a pre-multiplied sum's factor.
    pub factor: Option<usize>,
}

impl Task {
    pub fn new(comm: Option<Handle>, work: Work, queueing: Queueing) -> Result<Self> {
        let comm = Handle::share(comm)?;
        let communicator = comm.communicator()?;
        communicator.check(&work)?;
        let place = gpu::place(&comm, &work)?;
        if place == Place::Host && queueing.factor.is_some() {
            return Err(invalid(format_args!(
                "op's scalar is CUDA's memory, but the buffers are ordinary host memory"
            )));
        }
        // Attaching a GPU needs all ranks. A send or receive involves only two, so it cannot attach in a larger
        // communicator.
        let is_private = communicator.size() > 2 && !matches!(work, Work::Collective(_));
        if matches!(place, Place::Cuda(_)) && is_private && !communicator.has_gpu() {
            if let Some(error) = communicator.error() {
                return Err(error);
            }
            communicator.check_gpu(comm.device())?;
            return Err(misuse(
                "comm has no GPU to send or receive with; call cudaSetDevice on every rank before making it, or start \
                 with a collective on device memory",
            ));
        }
        Ok(Self { comm, work, place, queueing })
    }

    /// Whether a GPU runs it, and is attached.
    pub fn is_on_gpu(&self) -> bool {
        self.place != Place::Host && self.comm.with_gpu().is_some()
    }
}
