//! The memory that the host shares with the kernel. `kernel/layout.cuh` has the same types.
//!
//! A work [`Item`] names a *program*: a list of [`Strand`]s, followed by all that they refer to by byte offsets. A strand
//! is a list of [`Move`]s that run in order, once for each tile; strands run concurrently. A move folds one chunk, in a
//! few *turns* of one slice each, and every block that takes part has a *share* of each slice.

use std::sync::atomic::AtomicU64;

use bytemuck::{Pod, Zeroable};
pub use tutti_plan::gpu::SLOTS;
use tutti_plan::gpu::{SIGNAL_BYTES, Terms};

pub const MAX_CHANNELS: usize = Terms::MAX_CHANNELS;
pub const MAX_STRANDS: usize = 512;
pub const MAX_OPERANDS: usize = 96;
/// A *record* is a collective's number, above this many bits of its [name](Item::name).
pub const NAME_BITS: u32 = 24;
/// A *wait* is a link's id plus one, above this many bits of the arrivals or credits that it needs.
pub const NEED_BITS: u32 = 44;
pub const FINGERPRINT_SHIFT: u32 = 20;
/// The bytes of a block's saved progress, which only the kernel reads.
pub const PROGRESS_BYTES: usize = 8232;
/// The bytes that a communicator's launches share, which only the kernel reads.
pub const STATE_BYTES: usize = 40;

/// An address as kernels see it.
pub type Address = usize;

/// What one end of a link says to the other, on one channel.
#[repr(C)]
pub struct Signals {
    /// From the sender, for each slot: see [`is_stamped`] and [`payload_bytes`].
    pub headers: [AtomicU64; SLOTS],
    /// From the receiver: the slices that it has finished reading.
    pub credit: AtomicU64,
    /// From the receiver to its monitor: the slices that are sure to come.
    pub wanted: AtomicU64,
    revoked: AtomicU64,
    /// From the receiver's monitor: one more than the headers that it has copied, or zero once it has gone.
    pub relayed: AtomicU64,
    addresses: [AtomicU64; SLOTS],
    padding: [AtomicU64; 4],
}

/// Whether `header` is that of the slice at `position`.
pub fn is_stamped(header: u64, position: u64) -> bool {
    header & 3 == position / SLOTS as u64 % 3 + 1
}

/// The length of a header's slice, rounded up.
pub fn payload_bytes(header: u64) -> usize {
    ((header as usize % (1 << FINGERPRINT_SHIFT)) >> 3) * 256
}

/// One end of a link, which goes one way.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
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
    pub traits: u32,
}

impl Link {
    /// Both ends are in one context, so a sender may lend its memory.
    pub const NEAR: u32 = 1;
    /// Its slots are followed by room for LL128's and LL's lines.
    pub const LINES: u32 = 2;
    /// Its slots are in host memory, and the monitors carry them across.
    pub const CARRIED: u32 = 4;
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Place {
    Input,
    Output,
    Scratch,
    Link,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Operand {
    /// The chunk of the input or output, the cell of scratch, or the offset of the [`Link`].
    pub index: u32,
    pub place: u8,
    /// Indexes [`Call::forms`].
    pub kind: u8,
    /// On a link and on memory together: the receiver may read that memory in place of a slot.
    pub may_lend: u8,
    pub padding: u8,
}

/// A move waits until a counter of finished turns has covered `moves` of the current tile.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Need {
    /// That of a lane, or after those, of a strand.
    pub counter: u32,
    pub per_tile: u32,
    pub moves: i32,
    /// The counter must also cover the same turn of the move after those.
    pub trails: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Move {
    /// The sources, and then the destinations.
    pub operands: u32,
    pub needs: u32,
    /// Zero for the item's.
    pub call: u32,
    /// The chunk whose length it has, or [`NO_BLOCK`].
    pub block: u32,
    pub sources: u16,
    pub destinations: u16,
    pub need_count: u16,
    pub lane: u8,
    /// It moves nothing, but waits until all that was sent to its destinations has been read.
    pub settles: u8,
}

pub const NO_BLOCK: u32 = u32::MAX;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Strand {
    pub moves: u32,
    pub move_count: u32,
}

/// How elements are stored.
#[derive(Clone, Copy)]
pub enum Storage {
    Raw,
    Wide,
    Final,
}

/// The arguments of a collective or message, and how its elements are cut.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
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
    pub data_type: u8,
    pub operation: u8,
    pub protocol: u8,
    /// The logarithms of the element sizes.
    pub narrow_shift: u8,
    pub wide_shift: u8,
    /// The [`Storage`] of the caller's input, and then of each of a schedule's forms.
    pub forms: [u8; 5],
    pub padding: [u8; 6],
}

/// A collective, or a batch of messages.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Item {
    pub program: Address,
    pub program_words: u32,
    pub strands: u32,
    pub tiles: u32,
    /// The tiles that may be under way, and the chunks of scratch that each has.
    pub in_flight: u32,
    pub cells: u32,
    /// Which of the launch's collectives it is, from one; zero for messages.
    pub ordinal: u32,
    /// Finds its signature when the kernel reports it.
    pub name: u32,
    pub padding: u32,
    pub call: Call,
}

/// A channel that has been waiting for a while.
#[repr(C)]
pub struct Stall {
    /// Differs for every wait of a spinning kernel, and is zero between them.
    pub token: AtomicU64,
    pub record: AtomicU64,
    /// How many of [`Report::waits`] count.
    pub strands: AtomicU64,
    /// Counts a spinning kernel's reports, which stop while another process has the GPU.
    pub beats: AtomicU64,
}

/// What the kernel and the monitor tell each other, in host memory.
#[repr(C)]
pub struct Report {
    /// Makes every kernel leave.
    pub abort: AtomicU64,
    /// A gated kernel that is blocked clears it, and its stream waits for the monitor to set it.
    pub gate: AtomicU64,
    padding: [AtomicU64; 14],
    pub finished_launch: AtomicU64,
    pub finished_call: AtomicU64,
    /// A link's id, above a byte that is [`STRAY`], [`OVERRUN`] or says that a lender has left.
    pub fault: AtomicU64,
    pub fault_record: AtomicU64,
    /// What was expected, and what came.
    pub fault_headers: [AtomicU64; 2],
    /// The records of the collectives that began last.
    pub history: [AtomicU64; 16],
    pub stalls: [Stall; MAX_CHANNELS],
    /// For each strand, a wait or zero.
    pub waits: [AtomicU64; MAX_STRANDS],
}

/// A slice of another call came.
pub const STRAY: u64 = 1;
/// A gated launch was blocked in its last pass.
pub const OVERRUN: u64 = 3;

/// What is the same for a communicator's launches.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Context {
    pub report: Address,
    pub state: Address,
    pub scratch: Address,
    pub saved: Address,
    /// The [`Signals`] in host memory that the monitor writes and reads, and a gated kernel's copies of them.
    pub inbox: Address,
    pub outbox: Address,
    pub heard: Address,
    pub told: Address,
    /// For each channel.
    pub scratch_bytes: u32,
    pub slot_bytes: u32,
    /// How many of those signals are in use.
    pub mirrored: u32,
    pub is_gated: u16,
    /// The monitor reads what the kernel has written.
    pub is_relayed: u16,
}

/// The kernel's argument.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Launch {
    pub context: Context,
    pub first: Item,
    /// The other items.
    pub rest: Address,
    /// For [`Report::finished_launch`]; zero in a graph.
    pub id: u64,
    pub items: u32,
    pub collectives: u32,
    /// A gated launch is queued many times, and each pass goes on where the last was blocked.
    pub resumes: u32,
    pub is_last: u32,
}

const _: () = assert!(size_of::<Signals>() == SIGNAL_BYTES && size_of::<Link>() == 48 && size_of::<Move>() == 24);
const _: () = assert!(size_of::<Launch>() == 240 && size_of::<Report>() == 12592);
