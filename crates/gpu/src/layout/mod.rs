//! The memory that the host shares with the kernel. `kernel/layout.cuh` has the same types, which a test checks.
//!
//! A work [`Item`] names a *program*: a list of [`OpQueue`]s, a list of [`Link`]s, and then all that op queues refer to
//! by byte offsets. An op queue is a list of [`Move`]s that run in order, once for each segment; op queues run
//! concurrently. A move folds one chunk, in a few *turns* of one slice each, and every block that takes part has a
//! *share* of each slice.
//!
//! A kernel normally spins while it waits for a peer. A *gated* kernel exits instead, so that another process can use
//! the GPU. Its stream then waits on [`Report::gate`], and the next launch, called a *pass*, resumes the work.
//!
//! A sender *lends* a buffer when the receiver reads that buffer directly, without a copy into a slot.

#[cfg(test)]
mod tests;

use std::sync::atomic::AtomicU64;

use bytemuck::{Pod, Zeroable};
use tutti_plan::MAX_LANES;
pub use tutti_plan::gpu::SLOTS;
use tutti_plan::gpu::{GpuConfig, SIGNAL_BYTES};

/// The dynamic shared memory of a block. A GPU of capability 7.5 has no more.
pub const SHARED_BYTES: u32 = 64 << 10;
/// A block copies a program of up to this length to its shared memory.
pub const STAGED_PROGRAM_WORDS: usize = 1024;
pub const MAX_CHANNELS: usize = GpuConfig::MAX_CHANNELS;
pub const MAX_OP_QUEUES: usize = 512;
pub const MAX_OPERANDS: usize = 96;
const HISTORY: usize = 16;
/// A *record* identifies a collective. Its low bits, this many, hold the [name](Item::name). The rest hold the sequence
/// number.
pub const NAME_BITS: u32 = 24;
/// A *wait* says what an op queue is blocked on. Its low bits, this many, hold the arrivals or credits that it needs.
/// The rest hold the link's id plus one.
pub const NEED_BITS: u32 = 44;
pub const NO_BLOCK: u32 = u32::MAX;

/// A slot's header has a stamp, a flag for lent data, the slice's length in grains, and the call's fingerprint.
const STAMP_MASK: u64 = 3;
const LENGTH_SHIFT: u32 = 3;
const LENGTH_GRAIN: usize = 256;
pub const FINGERPRINT_SHIFT: u32 = 20;

/// A fault code: a slice of a different call arrived.
pub const STRAY: u64 = 1;
/// A fault code: a gated launch was still blocked in its last pass.
pub const OVERRUN: u64 = 3;

/// An address as kernels see it.
pub type Address = usize;

/// Whether `header` is that of the slice at `position`.
pub fn is_stamped(header: u64, position: u64) -> bool {
    header & STAMP_MASK == position / SLOTS as u64 % 3 + 1
}

/// The length of a header's slice, rounded up.
pub fn payload_bytes(header: u64) -> usize {
    ((header as usize % (1 << FINGERPRINT_SHIFT)) >> LENGTH_SHIFT) * LENGTH_GRAIN
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Place {
    Input,
    Output,
    Scratch,
    Link,
}

/// How elements are stored.
#[derive(Clone, Copy)]
pub enum Storage {
    Raw,
    Wide,
    Final,
}

/// What the kernel of a failed launch is to do.
#[derive(Clone, Copy)]
pub enum Verdict {
    /// Keep running, so that its stream does not go on.
    Hold,
    /// End.
    Release,
    /// End, and break the CUDA context.
    Trap,
}

/// Declares the shared structs, and for the test where each field lies.
macro_rules! shared {
    ($($(#[$attribute:meta])* pub struct $name:ident { $($(#[$doc:meta])* $visibility:vis $field:ident: $type:ty,)+ })+) => {
        $($(#[$attribute])* #[repr(C)] pub struct $name { $($(#[$doc])* $visibility $field: $type,)+ })+

        #[cfg(test)]
        const STRUCTS: &[tests::Struct] = &[$(tests::Struct {
            name: stringify!($name),
            bytes: size_of::<$name>(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),+],
        }),+];
    };
}

shared! {
    /// What one end of a link says to the other, on one channel.
    pub struct Signals {
        /// From the sender, for each slot: see [`is_stamped`] and [`payload_bytes`].
        pub headers: [AtomicU64; SLOTS],
        /// From the receiver: the slices that it has finished reading.
        pub credit: AtomicU64,
        /// From the receiver to its proxy: the slices that are sure to come.
        pub wanted: AtomicU64,
        /// From a sender that has given up: its lent buffers may have changed.
        revoked: AtomicU64,
        /// From the receiver's proxy: one more than the headers that it has copied, or zero once it has gone.
        pub proxied: AtomicU64,
        /// From the sender, for each slot: where the data is, if it is lent.
        addresses: [AtomicU64; SLOTS],
        padding: [AtomicU64; 4],
    }

    /// One end of a link, which goes one way.
    #[derive(Clone, Copy, Pod, Zeroable)]
    pub struct Link {
        /// The [`Signals`] that this end reads, and those that it writes, for each channel.
        pub heard: Address,
        pub told: Address,
        pub slots: Address,
        /// For each block, the slices that it has moved.
        pub counts: Address,
        pub slot_stride: u32,
        pub channel_stride: u32,
        pub id: u32,
        /// The communicator's channel that is the link's first.
        pub first_channel: u16,
        /// How many plain slots it has: two or four.
        pub depth: u8,
        pub traits: u8,
    }

    #[derive(Clone, Copy, Pod, Zeroable)]
    pub struct Operand {
        /// The chunk of the input or output, the cell of scratch, or the number of the program's [`Link`].
        pub index: u32,
        /// What each repeat of the move adds to that.
        pub step: i32,
        pub place: u8,
        /// Indexes [`Call::forms`].
        pub kind: u8,
        /// On a link and on memory together: the receiver may read that memory in place of a slot.
        pub may_lend: u8,
        pub padding: [u8; 5],
    }

    /// A move waits until a counter of finished turns has covered `moves` of the current segment.
    #[derive(Clone, Copy, Pod, Zeroable)]
    pub struct Need {
        pub per_segment: u32,
        pub moves: i32,
        /// What each repeat of the move adds to `moves`.
        pub step: i32,
        /// A lane's number, or [`MAX_LANES`] plus an op queue's number.
        pub counter: u16,
        /// The counter must also cover the same turn of the move after those.
        pub trails: u16,
    }

    #[derive(Clone, Copy, Pod, Zeroable)]
    pub struct Move {
        /// The offset of its [`Operand`]s: the sources, and then the destinations.
        pub operands: u32,
        pub needs: u32,
        /// The offset of the move's own [`Call`], or zero to use the item's.
        pub call: u32,
        /// How many moves it stands for.
        pub repeats: u32,
        /// The chunk whose length it has, or [`NO_BLOCK`], and what each repeat adds to that.
        pub block: u32,
        pub block_step: i32,
        pub sources: u16,
        pub destinations: u16,
        pub need_count: u16,
        pub lane: u8,
        /// It moves nothing, but waits until all that was sent to its destinations has been read.
        pub settles: u8,
    }

    #[derive(Clone, Copy, Pod, Zeroable)]
    pub struct OpQueue {
        pub moves: u32,
        pub move_count: u32,
    }

    /// The arguments of a collective or message, and how its elements are cut.
    #[derive(Clone, Copy, Pod, Zeroable)]
    pub struct Call {
        pub input: Address,
        pub output: Address,
        /// The elements of all chunks, and of one. The last chunks may be short.
        pub total: u64,
        pub length: u64,
        /// Its low [`FINGERPRINT_SHIFT`] bits are zero.
        pub fingerprint: u64,
        pub scale: u64,
        /// Where to read the scale instead, or zero.
        pub scale_at: Address,
        /// In elements.
        pub share: u32,
        pub turns: u32,
        pub channels: u32,
        pub divisor: u32,
        /// The channel that has the first share. The kernel works out a collective's from its number.
        pub first_channel: u16,
        pub data_type: u8,
        pub operation: u8,
        pub protocol: u8,
        /// The logarithms of the element sizes, and of the room for an element in scratch memory.
        pub narrow_shift: u8,
        pub wide_shift: u8,
        pub scratch_shift: u8,
        /// The [`Storage`] of the caller's input, and then of each of a schedule's forms.
        pub forms: [u8; 5],
        pub padding: [u8; 3],
    }

    /// A collective, or a batch of messages.
    #[derive(Clone, Copy, Pod, Zeroable)]
    pub struct Item {
        pub program: Address,
        pub program_words: u32,
        pub op_queues: u32,
        pub links: u32,
        pub segments: u32,
        /// The segments that may be under way, and the chunks of scratch that each has.
        pub in_flight: u32,
        pub cells: u32,
        pub padding: u32,
        /// The key by which the host looks up the call's signature when the kernel reports the call.
        pub name: u32,
        pub call: Call,
    }

    /// A channel that has been waiting for a while.
    pub struct Stall {
        /// Differs for every wait of a spinning kernel, and is zero between them.
        pub token: AtomicU64,
        pub record: AtomicU64,
        /// How many of [`Report::waits`] count.
        pub op_queues: AtomicU64,
        /// Counts a spinning kernel's reports, which stop while another process has the GPU.
        pub beats: AtomicU64,
    }

    /// What the kernel and the proxy tell each other, in host memory.
    pub struct Report {
        /// Makes every launch fail.
        pub abort: AtomicU64,
        /// A gated kernel that is blocked clears it, and its stream waits for the proxy to set it.
        pub gate: AtomicU64,
        /// A [`Verdict`].
        pub verdict: AtomicU64,
        padding: [AtomicU64; 13],
        /// The id of the last launch outside graphs that has ended, and how many launches in graphs have.
        pub finished_launch: AtomicU64,
        pub finished_replays: AtomicU64,
        pub finished_call: AtomicU64,
        /// Not zero once a launch has failed.
        pub failed_launch: AtomicU64,
        /// The low byte is [`STRAY`], [`OVERRUN`] or the code for a lender that has left. The bits above it hold a
        /// link's id.
        pub fault: AtomicU64,
        pub fault_record: AtomicU64,
        /// What was expected, and what came.
        pub fault_headers: [AtomicU64; 2],
        /// The records of the collectives that began last.
        pub history: [AtomicU64; HISTORY],
        pub stalls: [Stall; MAX_CHANNELS],
        /// For each op queue, a wait or zero.
        pub waits: [AtomicU64; MAX_OP_QUEUES],
    }

    /// What a communicator's launches keep on the GPU, which is what lets a graph replay. Only the kernel reads it.
    #[allow(dead_code, reason = "the host needs only its size")]
    pub struct State {
        /// How many collectives, kernels, and launches in graphs have ended.
        sequence: u64,
        runs: u64,
        replays: u64,
        /// The sum of the fingerprints of those collectives.
        fingerprints: u64,
        /// A gated kernel has copied its signals.
        mirrored: u64,
        /// The blocks that have started, and those that have left.
        entered: u32,
        left: u32,
        /// The launch needs no more passes.
        is_done: u32,
        faulted: u32,
    }

    /// How far an op queue has come.
    #[allow(dead_code, reason = "the host needs only its size")]
    pub struct Cursor {
        segment: u32,
        /// Which of its [`Move`]s it is at.
        entry: u32,
        repeat: u32,
        turn: u32,
        /// All its turns so far.
        done: u32,
    }

    /// How far a block has come, which a gated kernel keeps from one pass to the next.
    #[allow(dead_code, reason = "the host needs only its size")]
    pub struct Progress {
        item: u32,
        /// The op queues that have yet to end.
        open: u32,
        /// The turns that each lane has done.
        lanes: [u32; MAX_LANES],
        op_queues: [Cursor; MAX_OP_QUEUES],
    }

    /// What is the same for a communicator's launches.
    #[derive(Clone, Copy, Pod, Zeroable)]
    pub struct Context {
        pub report: Address,
        pub state: Address,
        pub scratch: Address,
        pub saved: Address,
        /// The [`Signals`] in host memory that the proxy writes and reads, and a gated kernel's copies of them.
        pub inbox: Address,
        pub outbox: Address,
        pub heard: Address,
        pub told: Address,
        /// The bytes of scratch memory for each channel.
        pub scratch_bytes: u32,
        pub line_bytes: u32,
        /// How many of those signals are in use.
        pub mirrored: u32,
        pub channels: u16,
        pub is_gated: u8,
        /// Successive collectives start at successive channels.
        pub rotates: u8,
    }

    /// The kernel's argument.
    #[derive(Clone, Copy, Pod, Zeroable)]
    pub struct Launch {
        pub context: Context,
        pub first: Item,
        /// The other items. Collectives come before messages.
        pub rest: Address,
        /// For [`Report::finished_launch`]; zero in a graph.
        pub id: u64,
        /// The sum of its collectives' fingerprints.
        pub fingerprints: u64,
        pub items: u32,
        pub collectives: u32,
        /// The channel of block 0, if the launch has no collective. Otherwise block 0 has the first share of the first
        /// collective.
        pub first_channel: u32,
        /// A gated launch is queued many times, and each pass goes on where the last was blocked.
        pub resumes: u16,
        pub is_last: u16,
    }
}

impl Link {
    /// Both ends are in one context, so a sender may lend its memory.
    pub const NEAR: u8 = 1;
    /// Its slots are followed by room for LL128's and LL's lines.
    pub const LINES: u8 = 2;
    /// Its slots are in host memory, and the proxies carry them across.
    pub const PROXIED: u8 = 4;
}

const _: () = assert!(size_of::<Signals>() == SIGNAL_BYTES);
