//! Pairs a communicator with a GPU, and queues calls there.
//!
//! The order is [`attach`](Communicator::attach), any number of [`enqueue`](Communicator::enqueue) and waits, and then
//! [`detach`](Communicator::detach) or the communicator's end. A stream never passes a call that has failed, unless the
//! program has asked about the failure by one of the waits, or has aborted or shrunk the communicator.

use std::sync::Arc;

use tutti_cuda::{Device, Stream};
use tutti_gpu::Gpu;
use tutti_sys::thread::unpoisoned;

use super::Communicator;
use crate::{Error, ErrorKind, Queued, Result, Work, cuda_error, invalid};

impl Communicator {
    pub(super) fn gpu(&self) -> Option<Arc<Gpu>> {
        unpoisoned(self.0.gpu.lock()).clone()
    }

    fn required_gpu(&self) -> Result<Arc<Gpu>> {
        self.gpu().ok_or_else(|| invalid(format_args!("the communicator has no GPU")))
    }

    /// Whether a GPU is attached.
    pub fn has_gpu(&self) -> bool {
        self.gpu().is_some()
    }

    /// The GPU that is attached.
    pub fn device(&self) -> Option<Device> {
        self.gpu().map(|gpu| gpu.device())
    }

    /// About how many bytes of that GPU's memory the communicator holds.
    pub fn gpu_memory(&self) -> usize {
        self.gpu().map_or(0, |gpu| gpu.memory())
    }

    /// Gives this rank a GPU, with at most `max_blocks` thread blocks. All ranks call it at the same point among their
    /// collectives.
    ///
    /// `device` is how opening the GPU went. The other ranks are waiting for this one, so an error fails the
    /// communicator.
    pub fn attach(&self, device: tutti_cuda::Result<Device>, max_blocks: Option<u32>) -> Result<()> {
        if self.has_gpu() {
            return Err(Error::new(ErrorKind::Usage, "the communicator has a GPU already"));
        }
        let device = device.map_err(|cause| self.host().fail(cuda_error(cause)))?;
        let gpu = Gpu::attach_within(self.host(), device, max_blocks)?;
        *unpoisoned(self.0.gpu.lock()) = Some(Arc::new(gpu));
        Ok(())
    }

    /// Checks that this rank has the GPU and can run the kernel. Unlike a failed attach, an error here fails nothing.
    pub fn check_gpu(&self, ordinal: usize) -> Result<()> {
        tutti_gpu::load_kernel(Device::new(ordinal).map_err(cuda_error)?, self.host().settings())
    }

    /// Attaches a GPU if every rank names one that it can use. All ranks call it.
    pub fn attach_if_all_can(&self, ordinal: Option<usize>, max_blocks: Option<u32>) -> Result<()> {
        let usable = ordinal.filter(|&ordinal| self.check_gpu(ordinal).is_ok());
        let mut is_any_unable = [u8::from(usable.is_none())];
        self.allreduce_max(&mut is_any_unable)?;
        match usable {
            Some(ordinal) if is_any_unable == [0] => self.attach(Device::new(ordinal), max_blocks),
            _ => Ok(()),
        }
    }

    /// Gives the GPU up. That takes under a second. Work that is still queued goes on, and failed streams stay held.
    pub fn detach(&self) {
        let gpu = unpoisoned(self.0.gpu.lock()).take();
        drop(gpu);
    }

    /// Queues `work` as one launch on the first of `streams`, and returns. The others wait for it, and it for them.
    /// Collectives run in their order, and then all messages together. A refused argument queues nothing.
    ///
    /// # Safety
    /// The buffers must be valid for the calls' sizes, and left alone, until the streams have passed the launch.
    pub unsafe fn enqueue(&self, work: &[Queued], streams: &[Stream]) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.required_gpu()?.enqueue(work, streams) }?;
        work.iter().for_each(|queued| self.host().count_on_device(&queued.work));
        Ok(())
    }

    /// The nanoseconds that the cost model expects work on the GPU to take.
    pub fn estimate_on_gpu(&self, work: &Work) -> Result<f64> {
        Ok(self.required_gpu()?.estimate(&[work.clone().into()])?.as_nanos() as f64)
    }

    /// Waits for `stream`. Success means that the outputs of all calls on it are right.
    pub fn synchronize(&self, stream: Stream) -> Result<()> {
        self.required_gpu()?.synchronize(stream)
    }

    /// Waits until all work on the GPU is done and its data has left this rank, and returns the communicator's error.
    /// Without a GPU it does nothing.
    pub fn finish(&self) -> Result<()> {
        self.gpu().map_or(Ok(()), |gpu| gpu.finish())
    }

    /// Like [`Self::finish`], but a failure is no error if it spoilt none of this rank's work, or if the program has
    /// asked about it before.
    pub fn finish_own_work(&self) -> Result<()> {
        self.gpu().map_or(Ok(()), |gpu| gpu.finish_own_work())
    }

    /// Like [`Self::finish`], for a caller that cannot give the program an error. Failed streams stay held.
    pub fn let_gpu_work_end(&self) {
        if let Some(gpu) = self.gpu() {
            gpu.let_work_end();
        }
    }
}
