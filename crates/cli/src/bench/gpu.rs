//! The benchmark's GPU: its buffers, and calls timed through a stream.

use std::time::Instant;

use tutti_cuda::{Device, DeviceMemory, Entered, OwnedStream};
use tutti_gpu::{Gpu, Queued, launch_nothing};
use tutti_runtime::{Communicator, Settings};

use crate::Result;

/// Microseconds for each call.
#[derive(Clone, Copy)]
pub struct Times {
    /// With all calls queued back to back, and one wait at the end.
    pub queued_us: f64,
    /// With a wait after each call.
    pub synchronized_us: f64,
}

/// What the GPU takes for work without communication, while the other ranks are idle.
#[derive(Clone, Copy)]
pub struct Baselines {
    /// A copy of the case's size within the GPU's memory.
    pub copy: Times,
    pub empty_kernel: Times,
}

pub struct GpuMemory {
    pub engine: Gpu,
    stream: OwnedStream,
    buffers: [DeviceMemory; 2],
    _entered: Entered,
}

impl GpuMemory {
    /// The ranks of a host take its GPUs in turn.
    pub fn new(comm: &Communicator, bytes: usize) -> Result<Self> {
        let hosts = comm.hosts();
        let place = hosts[..comm.rank()].iter().filter(|&&host| host == hosts[comm.rank()]).count();
        let device = Device::new(place % Device::count()?.max(1))?;
        let allocate = || DeviceMemory::new(device, bytes).map_err(|cause| format!("{cause}; lower -e"));
        let buffers = [allocate()?, allocate()?];
        let stream = OwnedStream::new(device)?;
        Ok(Self { engine: Gpu::attach(comm, device)?, stream, buffers, _entered: device.enter()? })
    }

    pub fn pointers(&self) -> [*mut u8; 2] {
        self.buffers.each_ref().map(DeviceMemory::as_ptr)
    }

    fn wait(&self) -> Result<()> {
        Ok(self.engine.synchronize(*self.stream)?)
    }

    /// Copies between the host and a buffer, and waits.
    ///
    /// # Safety
    /// Both have `bytes` bytes.
    pub unsafe fn copy(&self, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.stream.copy(to, from, bytes) }?;
        self.wait()
    }

    /// The seconds that queueing something `times` times takes, until it has run.
    fn repeat(&self, times: u32, waits: bool, queue: impl Fn() -> Result<()>) -> Result<f64> {
        let start = Instant::now();
        for _ in 0..times {
            queue()?;
            if waits {
                self.wait()?;
            }
        }
        self.wait()?;
        Ok(start.elapsed().as_secs_f64())
    }

    /// The seconds that `times` launches of `works` take, with a wait after each if `waits`.
    ///
    /// # Safety
    /// The work lies within this GPU's buffers.
    pub unsafe fn run(&self, works: &[Queued], times: u32, waits: bool) -> Result<f64> {
        // SAFETY: passed on from the caller. Freeing the buffers waits until the GPU is idle.
        self.repeat(times, waits, || Ok(unsafe { self.engine.enqueue(works, &[*self.stream]) }?))
    }

    /// # Safety
    /// The buffers have `bytes` bytes.
    pub unsafe fn baselines(&self, bytes: usize, times: u32, settings: &Settings) -> Result<Baselines> {
        let time = |queue: &dyn Fn() -> Result<()>| -> Result<Times> {
            let each =
                |waits| Ok::<_, Box<dyn std::error::Error>>(self.repeat(times, waits, queue)? * 1e6 / f64::from(times));
            self.repeat(times.div_ceil(2), false, queue)?;
            Ok(Times { queued_us: each(false)?, synchronized_us: each(true)? })
        };
        let [from, to] = self.pointers();
        Ok(Baselines {
            // SAFETY: passed on from the caller.
            copy: time(&|| Ok(unsafe { self.stream.copy(to, from, bytes) }?))?,
            empty_kernel: time(&|| Ok(launch_nothing(self.engine.device(), *self.stream, settings)?))?,
        })
    }
}
