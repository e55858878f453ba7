//! Queues a group of work as one launch, after the communicator's earlier ones.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use bytemuck::{Zeroable, cast_slice};
use tutti_driver::{Device, Event, Stream};
use tutti_runtime::{Error, ErrorKind, Result, Work};

use crate::engine::Engine;
use crate::fifo::{Arena, Fifo};
use crate::group::Group;
use crate::layout::{Address, Item, Launch};
use crate::plans::Plans;
use crate::{cuda_error, disposal, messages};

/// What only the thread that is queueing uses.
pub struct Queue {
    plans: Plans,
    arena: Arena,
    fifo: Fifo,
    items: Vec<Item>,
    /// Joins the streams of a group.
    join: Event,
    /// Stands for the last launch in the capture with this number.
    captured: (Event, Option<u64>),
}

impl Queue {
    pub fn new(device: Device) -> Result<Self> {
        let [join, captured] = [(); 2].map(|()| Event::new(device).map_err(cuda_error));
        let (arena, fifo) = (Arena::new(device)?, Fifo::new(device)?);
        Ok(Self { plans: Plans::default(), arena, fifo, items: Vec::new(), join: join?, captured: (captured?, None) })
    }

    /// The group runs on `stream`, and `others` wait for it as it does for them. The GPU must be entered.
    ///
    /// # Safety
    /// The group's buffers must be valid until it has run.
    pub unsafe fn launch(&mut self, engine: &Engine, group: &Group, stream: Stream, others: &[Stream]) -> Result<()> {
        let capture = stream.capture().map_err(cuda_error)?;
        let id = if capture.is_some() { 0 } else { engine.launched.load(Relaxed) + 1 };
        let (collectives, waits) = self.gather(engine, group, id)?;
        refuse_shared_stream(engine, stream, collectives)?;
        let items = std::mem::take(&mut self.items);
        let launch = Launch {
            rest: self.store(engine, cast_slice(&items[1..]), id)?,
            context: engine.context(),
            first: items[0],
            id,
            items: items.len() as u32,
            collectives,
            ..Launch::zeroed()
        };
        let channels = items.iter().map(|item| item.call.channels).max().unwrap_or(1);
        self.items = items;
        // Each time that the gate opens, one more of the things that can hold the launch up has happened for good.
        let (blocks, passes) =
            if engine.terms.is_gated { (engine.terms.channels as u32, 1 + waits) } else { (channels, 1) };

        let _launching = disposal::launching(engine);
        engine.launched.fetch_max(id, Release);
        engine.has_graphs.fetch_or(capture.is_some(), Release);
        let mut queue = || {
            for other in others {
                other.record(&self.join, false).and_then(|()| stream.wait(&self.join, false))?;
            }
            // A graph waits for, and is waited for by, whatever came last when it is run.
            match capture.is_some() && capture == self.captured.1 {
                true => stream.wait(&self.captured.0, false)?,
                false => stream.wait(&engine.done, capture.is_some())?,
            }
            for pass in 0..passes {
                // SAFETY: the engine outlives its launches, and the caller vouches for the buffers.
                unsafe {
                    if pass > 0 {
                        stream.wait_for_value(engine.gate(), 1)?;
                    }
                    let (resumes, is_last) = ((pass > 0).into(), (pass + 1 == passes).into());
                    engine.kernels.run.launch(stream, blocks, &Launch { resumes, is_last, ..launch })?;
                }
            }
            stream.record(&engine.done, capture.is_some())?;
            if capture.is_some() {
                self.captured.1 = capture;
                stream.record(&self.captured.0, false)?;
            }
            let last = if capture.is_some() { &self.captured.0 } else { &engine.done };
            others.iter().try_for_each(|other| other.wait(last, false))
        };
        queue().map_err(cuda_error)
    }

    /// Lists the group's items. Returns how many are collectives, and how often other ranks can hold them up.
    fn gather(&mut self, engine: &Engine, group: &Group, id: u64) -> Result<(u32, usize)> {
        let (planner, mut waits) = (engine.planner(), 0);
        self.items.clear();
        for queued in group.work {
            let Work::Collective(call) = &queued.work else { continue };
            let plan = self.plans.find(call, id == 0, &planner, &mut self.arena)?;
            let mut item = Item { ordinal: self.items.len() as u32 + 1, ..plan.item };
            (item.call.input, item.call.output) = (call.input.expose_provenance(), call.output.expose_provenance());
            (item.call.scale, item.call.scale_at) = (call.scale, queued.scale_at.expose_provenance());
            self.items.push(item);
            waits += plan.waits;
        }
        let collectives = self.items.len() as u32;
        let open = |end| engine.links.open(end, &engine.terms);
        for draft in messages::drafts(&group.messages, &group.own, engine.rank, &planner.for_messages(), open)? {
            let (words, mut item) = (draft.finish(), Item { tiles: 1, in_flight: 1, ..Item::zeroed() });
            (item.program, item.program_words) = (self.store(engine, &words, id)?, words.len() as u32);
            item.strands = draft.strands.len() as u32;
            for (step, call) in draft.steps().filter_map(|step| Some((step, step.call?))) {
                item.call.channels = item.call.channels.max(call.channels);
                waits += step.links() * call.turns as usize;
            }
            self.items.push(item);
        }
        Ok((collectives, waits))
    }

    /// Puts words where the launch with this id can read them.
    fn store(&mut self, engine: &Engine, words: &[u64], id: u64) -> Result<Address> {
        match id {
            _ if words.is_empty() => Ok(0),
            0 => self.arena.keep(words),
            _ => self.fifo.push(words, id, engine.report().finished_launch.load(Acquire)),
        }
    }
}

/// Two ranks' kernels for one collective must run side by side, which they never do on one stream.
fn refuse_shared_stream(engine: &Engine, stream: Stream, collectives: u32) -> Result<()> {
    const PER_THREAD: usize = 2;
    const LEGACY: usize = 1;
    let Some(own) = engine.links.pool.as_ref().filter(|_| collectives > 0) else { return Ok(()) };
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
