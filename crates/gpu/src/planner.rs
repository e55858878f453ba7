//! What a rank works out about a call before it makes a program: its buffers, its algorithm and its protocol.

use std::ops::Range;

use tutti_plan::gpu::{Choice, GpuConfig, Limits, Model, Protocol};
use tutti_plan::{BufferExtent, Collective, Preferences, Query, Rank, Task};
use tutti_runtime::{Call, Settings, depends_on_order};
use tutti_settings::GpuWait;

use crate::call::widening;

/// What the settings allow a communicator. `channels` is the most thread blocks.
pub fn limits(settings: &Settings, channels: Option<u32>) -> Limits {
    let gates = (settings.gpu_wait != GpuWait::Auto).then_some(settings.gpu_wait == GpuWait::Gate);
    Limits { memory: (settings.gpu_memory as usize) << 20, channels, gates }
}

/// The memory of one of a call's buffers, from the first element that this rank uses to the last.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub name: &'static str,
    pub start: *const u8,
    pub bytes: usize,
}

impl Buffer {
    pub fn addresses(&self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.bytes
    }
}

/// One rank's view of its communicator. The calls that it is given must have been checked.
pub struct Planner<'a> {
    pub rank: Rank,
    pub config: &'a GpuConfig,
    pub settings: &'a Settings,
}

impl<'a> Planner<'a> {
    pub fn task(&self, call: &Call) -> Task {
        Task {
            collective: call.collective,
            ranks: self.config.layout.ranks(),
            rank: self.rank,
            root: call.root as Rank,
        }
    }

    /// The elements of the larger buffer, as every rank would count them.
    pub fn total(&self, call: &Call) -> usize {
        match (call.collective, &call.blocks) {
            (Collective::Barrier | Collective::Alltoallv, _) => 0,
            (_, Some(blocks)) => blocks.of_input().iter().map(Range::len).sum(),
            (collective, None) if collective.has_blocks() => call.count * self.task(call).ranks as usize,
            (_, None) => call.count,
        }
    }

    pub fn choose(&self, call: &Call) -> Choice {
        let Self { settings, .. } = self;
        let collective = call.collective;
        let query = Query {
            collective,
            ranks: self.task(call).ranks,
            bytes: (self.total(call) * call.data_type.size()) as u64,
            widening: widening(call.data_type, collective.reduces().then_some(call.operation)).factor as u32,
        };
        let preferences = Preferences {
            algorithm: settings.gpu_algorithm.forced(collective),
            allows_hierarchy: settings.hierarchy,
            needs_rank_order: settings.reproducible && depends_on_order(collective, call.data_type, call.operation),
            segment: settings.segment.bytes(collective),
            ..Preferences::default()
        };
        self.model(collective).collective(&query, &preferences)
    }

    /// Sends and receives may use the protocols that an alltoall may.
    pub fn for_messages(&self) -> Model<'a> {
        self.model(Collective::Alltoall)
    }

    pub fn model(&self, collective: Collective) -> Model<'a> {
        Model {
            config: self.config,
            protocols: Protocol::ALL.map(|protocol| self.settings.gpu_protocol.allows(collective, protocol)),
            rails: self.settings.interfaces.len() as u32,
        }
    }

    /// The input and the output, if this rank uses any of their elements.
    pub fn buffers(&self, call: &Call) -> [Option<Buffer>; 2] {
        let task = self.task(call);
        let size = call.data_type.size();
        let buffer = |name, start: *const u8, extent, blocks: Option<&[Range<usize>]>| {
            let elements = match (extent, blocks) {
                (BufferExtent::Nothing, _) => return None,
                (BufferExtent::Own, Some(blocks)) => 0..blocks[self.rank as usize].len(),
                (BufferExtent::Own, None) => 0..call.count,
                (BufferExtent::All, Some(blocks)) => tutti_plan::segments::extent(blocks),
                (BufferExtent::All, None) => 0..self.total(call),
            };
            let buffer =
                Buffer { name, start: start.wrapping_add(elements.start * size), bytes: elements.len() * size };
            (buffer.bytes > 0).then_some(buffer)
        };
        let blocks = call.blocks.as_deref();
        [
            buffer("input", call.input, task.input(), blocks.map(|blocks| blocks.of_input())),
            buffer("output", call.output.cast_const(), task.output(), blocks.map(|blocks| blocks.of_output())),
        ]
    }

    /// A call whose buffers overlap in any other way has been refused.
    pub fn is_in_place(&self, call: &Call) -> bool {
        let [Some(input), Some(output)] = self.buffers(call) else { return false };
        input.addresses().start < output.addresses().end && output.addresses().start < input.addresses().end
    }
}
