//! Collectives on GPU memory.

mod buffer;
mod calls;
mod pool;

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use tutti_core::cuda_error;
use tutti_cuda::{Device, OwnedStream};

use crate::{Communicator, Result};
pub use buffer::GpuBuffer;
pub use calls::GpuCall;
use pool::Pool;

/// A rank's GPU, with a CUDA stream on which its calls are queued.
///
/// A call returns once it is queued, and runs after those before it. [`Gpu::synchronize`] and [`GpuBuffer::to_vec`]
/// wait, and report what went wrong meanwhile. Several ranks may share one GPU.
///
/// The stream stops at a call that has failed, so that no kernel of yours reads its outputs. It goes on once such a
/// wait has returned the error, or the communicator has been aborted or shrunk, or all this has been dropped.
///
/// ```no_run
/// use tutti_ccl::{Communicator, Gpu, Op};
///
/// let comm = Communicator::from_env()?;
/// let gpu = Gpu::attach(&comm, comm.rank() % Gpu::count()?)?;
/// let mut gradients = gpu.upload(&[1.0_f32; 1000])?;
/// gpu.allreduce_in_place(&mut gradients, Op::Sum)?;
/// assert_eq!(gradients.to_vec()?, [comm.size() as f32; 1000]);
/// # Ok::<(), tutti_ccl::Error>(())
/// ```
pub struct Gpu(Arc<Queue>);

/// What a GPU's buffers keep alive.
struct Queue {
    device: Device,
    stream: OwnedStream,
    pool: Pool,
    comm: tutti_core::Communicator,
}

impl Queue {
    /// Waits until the stream is idle, which a failure brings about too. The error must reach the program.
    fn drain(&self) -> Result<()> {
        self.comm.synchronize(*self.stream)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // As for calls in flight on the host: a rank that panics will not make the calls that its peers wait for.
        if std::thread::panicking() {
            self.comm.abort();
        }
        _ = self.drain().and_then(|()| self.comm.finish());
        self.comm.detach();
        tutti_core::free_when_idle(self.pool.empty());
    }
}

impl Gpu {
    /// How many GPUs this process sees. Without NVIDIA's driver it is an error that says so.
    pub fn count() -> Result<usize> {
        Device::count().map_err(cuda_error)
    }

    /// Gives this rank the GPU that CUDA numbers `ordinal`. Every rank must call it, once for each communicator, and
    /// it waits for them all.
    pub fn attach(comm: &Communicator, ordinal: usize) -> Result<Self> {
        let opened = Device::new(ordinal).and_then(|device| Ok((device, OwnedStream::new(device)?)));
        comm.0.attach(opened.as_ref().map(|&(device, _)| device).map_err(Clone::clone), None)?;
        let (device, stream) = opened.map_err(cuda_error)?;
        Ok(Self(Arc::new(Queue { device, stream, pool: Pool::new(device), comm: comm.0.clone() })))
    }

    /// Waits for all that has been queued. If that fails, the outputs of the calls since the last wait are unspecified.
    pub fn synchronize(&self) -> Result<()> {
        self.0.drain()
    }

    /// The `cudaStream_t`, on which to queue the kernels that use this GPU's buffers. It is in the primary context.
    pub fn stream(&self) -> *mut c_void {
        self.0.stream.as_raw()
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Gpu").field("ordinal", &self.0.device.ordinal()).finish_non_exhaustive()
    }
}
