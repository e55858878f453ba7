//! Queues a group of work as one launch, after the communicator's earlier ones.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use bytemuck::{Zeroable, cast_slice};
use tutti_cuda::{Capture, OwnedStream, Stream};
use tutti_runtime::{Error, ErrorKind, Result, Signature, Work};

use crate::captured::Captured;
use crate::engine::Engine;
use crate::group::Group;
use crate::layout::{Address, Item, Launch, Link, STAGED_PROGRAM_WORDS};
use crate::links::End;
use crate::plans::Resources;
use crate::queue::{GraphSoFar, Queue, WorkMemory};
use crate::{cuda_error, deferred_free, messages, unpoisoned};

/// The resources for the launch with this id.
struct LaunchResources<'a> {
    engine: &'a Engine,
    memory: &'a mut WorkMemory,
    id: u64,
}

impl Resources for LaunchResources<'_> {
    fn open(&mut self, end: End) -> Result<Link> {
        self.engine.links.open(end, &self.engine.config)
    }

    fn keep(&mut self, words: &[u64]) -> Result<Address> {
        self.memory.keep(words)
    }

    fn store(&mut self, words: &[u64]) -> Result<Address> {
        self.memory.store(self.engine.report(), words, self.id, false)
    }

    fn name(&mut self, signature: Signature, is_lasting: bool) -> u32 {
        unpoisoned(self.engine.names.lock()).give(signature, is_lasting)
    }
}

/// What a group's items add up to.
#[derive(Default)]
struct Demand {
    collectives: u32,
    /// The most times that they can block on another rank.
    waits: usize,
    /// The channels that the collectives use, counted from the first one's first.
    collective_channels: usize,
    /// The channels that the messages use. They may wrap round.
    message_channels: Option<std::ops::Range<usize>>,
}

impl Demand {
    /// The channel of block 0 if there is no collective, and how many blocks to launch.
    fn grid(&self, engine: &Engine) -> (u32, u32) {
        let all = engine.config.channels;
        let channels = match self.message_channels.clone() {
            _ if engine.config.is_gated => 0..all,
            None => 0..self.collective_channels,
            Some(channels) if self.collectives == 0 => channels,
            // Only the GPU knows where collectives start.
            Some(_) if engine.config.rotates => 0..all,
            Some(channels) => 0..channels.end.max(self.collective_channels),
        };
        (channels.start as u32, channels.len().min(all) as u32)
    }
}

impl Queue {
    /// Launches the group on `stream`. The launch waits for earlier work on `others`, and their later work waits for
    /// it. The GPU's context must be current.
    ///
    /// # Safety
    /// The group's buffers must be valid until it has run.
    pub unsafe fn launch(&mut self, engine: &Engine, group: &Group, stream: Stream, others: &[Stream]) -> Result<()> {
        let capture = Capture::of(stream).map_err(cuda_error)?;
        let id = if capture.is_some() { 0 } else { engine.launched.load(Relaxed) + 1 };
        let demand = self.gather(engine, group, id)?;
        refuse_shared_stream(engine, stream, demand.collectives)?;
        let (first_channel, blocks) = demand.grid(engine);
        // A collective's slices carry the sum over all collectives so far, to which the kernel adds those of earlier
        // launches. So a rank that receives learns of any call on which it differed, even one in which both only sent.
        let mut fingerprints = 0_u64;
        for item in &mut self.items[..demand.collectives as usize] {
            fingerprints = fingerprints.wrapping_add(item.call.fingerprint);
            item.call.fingerprint = fingerprints;
        }
        let launch = Launch {
            rest: self.memory.store(engine.report(), cast_slice(&self.items[1..]), id, true)?,
            context: engine.context(),
            first: self.items[0],
            id,
            fingerprints,
            items: self.items.len() as u32,
            collectives: demand.collectives,
            first_channel,
            ..Launch::zeroed()
        };
        // Each opening of the gate ends at least one of the launch's waits for good, so this many passes are enough.
        let passes = if engine.config.is_gated { 1 + demand.waits } else { 1 };

        let _launching = deferred_free::launching(engine);
        engine.launched.fetch_max(id, Release);
        engine.has_graphs.fetch_or(capture.is_some(), Release);
        // The proxy must be awake before the launch, which blocks while the stream's queue is full.
        if engine.needs_proxy() {
            engine.waker.wake();
        }
        let mut queue = || {
            for other in others {
                other.record(&self.join)?;
                stream.wait(&self.join)?;
            }
            match &capture {
                Some(capture) => self.begin_in_graph(engine, stream, capture)?,
                None => self.wait_and_upload(engine, stream)?,
            }
            for pass in 0..passes {
                let launch = Launch { resumes: (pass > 0).into(), is_last: (pass + 1 == passes).into(), ..launch };
                // SAFETY: the engine outlives its launches, and the caller vouches for the buffers.
                unsafe {
                    if pass > 0 {
                        stream.wait_for_value(engine.gate(), 1)?;
                    }
                    engine.kernels.run.launch(stream, blocks, &launch)?;
                }
            }
            if capture.is_some() {
                self.end_in_graph(engine, stream)?;
            }
            let last = if capture.is_some() { &self.last_captured } else { &engine.done };
            stream.record(last)?;
            others.iter().try_for_each(|other| other.wait(last))
        };
        queue().map_err(cuda_error)
    }

    /// Makes `stream` wait for the last launch, and then copy what is new to the GPU.
    fn wait_and_upload(&mut self, engine: &Engine, stream: Stream) -> tutti_cuda::Result<()> {
        stream.wait(&engine.done)?;
        // SAFETY: the arena keeps its memory for good, and the FIFO its words until the launch that follows has finished.
        self.memory.uploads.drain(..).try_for_each(|stored| unsafe { stored.upload(stream) })
    }

    /// Makes every replay of the graph wait for the engine's latest launch or upload. The uploads run once, outside the
    /// graph.
    fn begin_in_graph(&mut self, engine: &Engine, stream: Stream, capture: &Capture) -> tutti_cuda::Result<()> {
        if !self.memory.uploads.is_empty() {
            // Streams share a few hardware queues, so this one is made only if it is needed.
            let uploader = self.uploader.take().map_or_else(|| OwnedStream::new(engine.device), Ok)?;
            self.wait_and_upload(engine, *uploader)?;
            uploader.record(&engine.done)?;
            self.uploader = Some(uploader);
        }
        if self.graph.as_ref().is_some_and(|graph| graph.id == capture.id) {
            return stream.wait(&self.last_captured);
        }
        // SAFETY: the stream is being captured.
        let captured = unsafe { Captured::attach(capture, &engine.waker) }?;
        if engine.needs_proxy() {
            // SAFETY: as above.
            unsafe { captured.wake_at_replay(capture) }?;
        }
        self.graph = Some(GraphSoFar { id: capture.id, record: None, captured });
        stream.wait_at_replay(&engine.done)
    }

    /// Later launches wait for the graph through the engine's event. The program's next nodes need not wait for its
    /// record.
    fn end_in_graph(&mut self, engine: &Engine, stream: Stream) -> tutti_cuda::Result<()> {
        let Some(capture) = Capture::of(stream)? else { return Ok(()) };
        let Some(graph) = &mut self.graph else { return Ok(()) };
        // SAFETY: the stream is being captured, and the last record is of the same capture.
        graph.record = Some(unsafe { capture.record_aside(&engine.done, graph.record) }?);
        graph.captured.add_launch(&mut self.memory.reservations);
        Ok(())
    }

    /// Lists the group's items.
    fn gather(&mut self, engine: &Engine, group: &Group, id: u64) -> Result<Demand> {
        let planner = engine.planner();
        let open = |end| engine.links.open(end, &engine.config);
        let mut demand = Demand::default();
        self.items.clear();
        for queued in group.work {
            let Work::Collective(call) = &queued.work else { continue };
            let mut resources = LaunchResources { engine, memory: &mut self.memory, id };
            let plan = self.plans.find(call, id == 0, &planner, &mut resources)?;
            let mut item = plan.item;
            item.call.input = call.input.expose_provenance();
            item.call.output = call.output.expose_provenance();
            item.call.scale = call.scale;
            item.call.scale_at = queued.scale_at.expose_provenance();
            let start = if engine.config.rotates { self.items.len() } else { 0 };
            demand.collective_channels = demand.collective_channels.max(start + item.call.channels as usize);
            demand.collectives += 1;
            demand.waits += plan.waits;
            self.items.push(item);
        }
        let sender = messages::Sender {
            rank: engine.rank,
            model: planner.for_messages(),
            is_direct: &|peer| engine.links.is_direct(peer),
        };
        for builder in sender.builders(&group.messages, &group.own, open)? {
            for (step, call) in builder.steps().filter_map(|step| Some((step, step.call?))) {
                let first = usize::from(call.first_channel);
                let channels = demand.message_channels.get_or_insert(first..first);
                *channels = channels.start.min(first)..channels.end.max(first + call.channels as usize);
                demand.waits += step.links() * call.turns as usize;
            }
            let words = builder.finish();
            let is_read_once = words.len() <= STAGED_PROGRAM_WORDS && !engine.config.is_gated;
            self.items.push(Item {
                program: self.memory.store(engine.report(), &words, id, is_read_once)?,
                program_words: words.len() as u32,
                op_queues: builder.op_queues.len() as u32,
                links: builder.links.len() as u32,
                segments: 1,
                in_flight: 1,
                ..Item::zeroed()
            });
        }
        Ok(demand)
    }
}

/// Two ranks' kernels for one collective must run side by side, which they never do on one stream.
fn refuse_shared_stream(engine: &Engine, stream: Stream, collectives: u32) -> Result<()> {
    const PER_THREAD: usize = 2;
    const LEGACY: usize = 1;
    let Some(own) = engine.links.pool().filter(|_| collectives > 0) else { return Ok(()) };
    let stream = stream.as_raw().addr().max(LEGACY);
    own.stream.store(stream, Relaxed);
    let before = own.queued.fetch_add(collectives.into(), Release);
    let mut neighbours = engine.links.neighbours().filter(|_| stream != PER_THREAD);
    match neighbours.find(|(_, pool)| pool.queued.load(Acquire) > before && pool.stream.load(Relaxed) == stream) {
        Some((other, _)) => {
            let rank = engine.rank;
            let message =
                format!("rank {rank} and rank {other} share a GPU and a stream; give each rank a stream of its own");
            Err(Error::blaming(rank as usize, ErrorKind::Usage, message))
        }
        None => Ok(()),
    }
}
