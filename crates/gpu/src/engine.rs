//! The state and memory that a rank's kernels use. The calling threads and the proxy thread share it.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use tutti_cuda::{Device, DeviceMemory, Event};
use tutti_plan::Rank;
use tutti_plan::gpu::GpuConfig;
use tutti_runtime::{Communicator, Result, Settings};

use crate::compile::Kernels;
use crate::hold::Hold;
use crate::layout::{Context, Progress, Report, State};
use crate::links::Links;
use crate::memory::{Words, zeroed};
use crate::planner::Planner;
use crate::plans::Names;
use crate::queue::Queue;
use crate::wake::Waker;
use crate::{attach, cuda_error};

pub struct Engine {
    pub rank: Rank,
    pub device: Device,
    pub settings: Settings,
    pub kernels: Kernels,
    pub config: GpuConfig,
    pub links: Links,
    pub names: Mutex<Names>,
    /// Recorded after the last launch.
    pub done: Event,
    /// The id of the last launch outside graphs.
    pub launched: AtomicU64,
    /// A launch has been captured in a CUDA graph, so kernels may start without a call into Tutti.
    pub has_graphs: AtomicBool,
    /// A thread increments `flushes_asked` to wait until all data of finished kernels has left this rank. The proxy
    /// then copies that number to `flushes_done`. If a failure has left data unsent, it first sets `has_lost_data`.
    pub flushes_asked: AtomicU64,
    pub flushes_done: AtomicU64,
    pub has_lost_data: AtomicBool,
    pub waker: Arc<Waker>,
    pub hold: Arc<Hold>,
    pub queue: Mutex<Queue>,
    /// Scratch, the kernel's state, and each gated block's progress.
    memory: DeviceMemory,
}

impl Engine {
    pub fn new(communicator: &Communicator, device: Device, channels: Option<u32>) -> Result<Self> {
        let settings = communicator.settings().clone();
        let kernels = Kernels::on(device, &settings)?;
        let (config, links) = attach::attach(communicator, device, channels)?;
        let report = Words::<Report>::private(device, 1)?;
        report[0].gate.store(1, Release);
        let saved = if config.is_gated { size_of::<Progress>() } else { 0 };
        Ok(Self {
            rank: communicator.rank() as Rank,
            device,
            settings,
            kernels,
            links,
            names: Mutex::default(),
            done: Event::new(device).map_err(cuda_error)?,
            launched: 0.into(),
            has_graphs: false.into(),
            flushes_asked: 0.into(),
            flushes_done: 0.into(),
            has_lost_data: false.into(),
            waker: Arc::default(),
            hold: Hold::new(report),
            queue: Queue::new(device)?.into(),
            memory: zeroed(device, config.channels * (config.scratch_bytes + saved) + size_of::<State>())?,
            config,
        })
    }

    pub fn report(&self) -> &Report {
        &self.hold.report[0]
    }

    /// The device address of the low 32 bits of [`Report::gate`], on which streams wait.
    pub fn gate(&self) -> *const u32 {
        std::ptr::with_exposed_provenance(self.hold.report.address + std::mem::offset_of!(Report, gate))
    }

    pub fn planner(&self) -> Planner<'_> {
        Planner { rank: self.rank, config: &self.config, settings: &self.settings }
    }

    /// The kernel arguments that all launches share. Call it after opening the launch's links, since it counts them.
    pub fn context(&self) -> Context {
        let config = &self.config;
        let scratch = self.memory.as_ptr().addr();
        let state = scratch + config.channels * config.scratch_bytes;
        let (heard, told, mirrored) = if config.is_gated { self.links.mirrors() } else { (0, 0, 0) };
        Context {
            report: self.hold.report.address,
            state,
            scratch,
            saved: state + size_of::<State>(),
            inbox: self.links.proxy_signals.inbox.address,
            outbox: self.links.proxy_signals.outbox.address,
            heard,
            told,
            scratch_bytes: config.scratch_bytes as u32,
            line_bytes: config.direct.line_bytes as u32,
            mirrored: mirrored as u32,
            channels: config.channels as u16,
            is_gated: config.is_gated.into(),
            rotates: config.rotates.into(),
        }
    }

    /// Whether kernels need the proxy to make progress.
    pub fn needs_proxy(&self) -> bool {
        self.config.is_gated || self.config.uses_proxy
    }

    /// Whether a launch has yet to finish. Those of graphs are counted only if kernels need the proxy.
    pub fn is_busy(&self) -> bool {
        let report = self.report();
        report.finished_launch.load(Acquire) < self.launched.load(Acquire)
            || report.finished_replays.load(Acquire) < self.waker.replays.load(Acquire)
    }

    pub fn is_stopped(&self) -> bool {
        self.report().abort.load(Acquire) != 0
    }

    /// Makes every launch fail, now and in future. A failed launch then [holds its stream](crate::hold).
    pub fn stop(&self) {
        self.report().abort.store(1, Release);
        self.report().gate.store(1, Release);
    }

    /// Whether no kernel is queued or running. It fails if the context is broken.
    pub fn has_ended(&self) -> Result<bool> {
        self.device.enter().and_then(|_entered| self.done.has_passed()).map_err(cuda_error)
    }

    /// Like [`Self::has_ended`], but true for a broken CUDA context, since no kernel can run in it.
    pub fn is_drained(&self) -> bool {
        self.has_ended().unwrap_or(true)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // A broken context cannot close its local peers' pools, so they stay open for as long as the process lives.
        if !self.links.near.local_peers.is_empty() && self.has_ended().is_err() {
            self.links.near.lease.keep();
        }
    }
}
