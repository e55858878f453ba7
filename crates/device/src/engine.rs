//! All that a rank's kernels use. The calling threads and the monitor share it.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use tutti_driver::{Device, DeviceMemory, Event};
use tutti_plan::Rank;
use tutti_plan::gpu::Terms;
use tutti_runtime::{Communicator, Result, Settings};

use crate::compile::Kernels;
use crate::launch::Queue;
use crate::layout::{Context, PROGRESS_BYTES, Report, STATE_BYTES};
use crate::links::Links;
use crate::memory::{Words, zeroed};
use crate::plans::{Names, Planner};
use crate::{attach, choice, cuda_error};

pub struct Engine {
    pub rank: Rank,
    pub device: Device,
    pub settings: Settings,
    pub kernels: Kernels,
    pub terms: Terms,
    pub links: Links,
    pub names: Mutex<Names>,
    pub queue: Mutex<Queue>,
    /// Stands for the last launch.
    pub done: Event,
    /// The id of the last launch outside graphs, and of the last whose slices have all left this rank.
    pub launched: AtomicU64,
    pub flushed: AtomicU64,
    /// Kernels may start without the host's knowing.
    pub has_graphs: AtomicBool,
    /// A launch is about to be queued.
    pub is_called: AtomicBool,
    report: Words<Report>,
    /// Scratch, the kernel's state, and each block's saved progress.
    memory: DeviceMemory,
}

impl Engine {
    pub fn new(communicator: &Communicator, device: Device) -> Result<Self> {
        let settings = communicator.settings().clone();
        let kernels = Kernels::on(device, &settings)?;
        let (queue, report) = (Queue::new(device)?, Words::<Report>::private(device, 1)?);
        report[0].gate.store(1, Release);
        let most = choice::limits(&settings).budget().1 + STATE_BYTES + crate::layout::MAX_CHANNELS * PROGRESS_BYTES;
        let (memory, done) = (zeroed(device, most)?, Event::new(device).map_err(cuda_error)?);
        let (terms, links) = attach::attach(communicator, device)?;
        let (names, launched, flushed, has_graphs, is_called) = Default::default();
        let (rank, queue) = (communicator.rank() as Rank, Mutex::new(queue));
        Ok(Self {
            rank,
            device,
            settings,
            kernels,
            terms,
            links,
            names,
            queue,
            done,
            launched,
            flushed,
            has_graphs,
            is_called,
            report,
            memory,
        })
    }

    pub fn report(&self) -> &Report {
        &self.report[0]
    }

    /// Where streams find the low half of the report's gate.
    pub fn gate(&self) -> *const u32 {
        std::ptr::with_exposed_provenance(self.report.address + std::mem::offset_of!(Report, gate))
    }

    pub fn planner(&self) -> Planner<'_> {
        Planner {
            rank: self.rank,
            terms: &self.terms,
            settings: &self.settings,
            links: &self.links,
            names: &self.names,
        }
    }

    /// For a launch whose links are all open.
    pub fn context(&self) -> Context {
        let (terms, scratch) = (&self.terms, self.memory.as_ptr().addr());
        let state = scratch + terms.channels * terms.scratch_bytes;
        let (heard, told, mirrored) = if terms.is_gated { self.links.mirrors() } else { (0, 0, 0) };
        Context {
            report: self.report.address,
            state,
            scratch,
            saved: state + STATE_BYTES,
            inbox: self.links.boxes.inbox.address,
            outbox: self.links.boxes.outbox.address,
            heard,
            told,
            scratch_bytes: terms.scratch_bytes as u32,
            slot_bytes: terms.slot_bytes as u32,
            mirrored: mirrored as u32,
            is_gated: terms.is_gated.into(),
            is_relayed: (terms.is_gated || terms.has_carried).into(),
        }
    }

    /// Whether a launch outside graphs has yet to finish.
    pub fn is_busy(&self) -> bool {
        self.report().finished_launch.load(Acquire) < self.launched.load(Acquire)
    }

    pub fn is_stopped(&self) -> bool {
        self.report().abort.load(Acquire) != 0
    }

    /// Makes every kernel leave, now and in future, and lets the stream go on.
    pub fn stop(&self) {
        self.report().abort.store(1, Release);
        self.report().gate.store(1, Release);
    }

    /// Whether no kernel is queued or running, or none can run any more because the context is broken.
    pub fn is_drained(&self) -> bool {
        self.device.enter().and_then(|_entered| self.done.has_passed()).unwrap_or(true)
    }
}
