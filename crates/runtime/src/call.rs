//! Descriptions of work, as front ends hand them over.

use std::fmt;
use std::sync::Arc;

use tutti_plan::segments::Blocks;
use tutti_plan::{Collective, WireFormat};
use tutti_reduce::{DataType, Operation};

/// What the numbers of a [`DataType`] stand for, where a front end has more types than the runtime. Ranks must agree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Meaning(pub(crate) u32);

impl Meaning {
    pub(crate) const BITS: u32 = 24;
    /// Each is a number.
    pub const NUMBER: Self = Self(0);
    /// Each is a truth value.
    pub const BOOL: Self = Self(1);
    /// Each two are a complex number.
    pub const COMPLEX: Self = Self(2);
    /// They are values, each with its location.
    pub const LOCATED: Self = Self(3);

    /// They are the bytes of a type that can only be moved, whose description has this hash.
    pub fn opaque(hash: u64) -> Self {
        let first = Self::LOCATED.0 + 1;
        Self(first + (hash % u64::from((1 << Self::BITS) - first)) as u32)
    }

    /// Names elements of `data_type` that have this meaning.
    pub fn describe(self, data_type: DataType) -> impl fmt::Display {
        fmt::from_fn(move |out| match self {
            Self::NUMBER => write!(out, "{data_type}"),
            Self::BOOL => out.write_str("bool"),
            Self::COMPLEX => write!(out, "{data_type} as complex numbers"),
            Self::LOCATED => write!(out, "{data_type} as values with locations"),
            Self(hash) => write!(out, "bytes of the non-numeric type {hash:06x}"),
        })
    }
}

/// One rank's arguments to a collective.
///
/// In place, `input` equals `output`, or the buffer that holds one block lies at this rank's block of the other.
/// A buffer that the rank does not use is ignored.
#[derive(Clone, Debug)]
pub struct Call {
    /// What to compute.
    pub collective: Collective,
    /// The elements' type.
    pub data_type: DataType,
    /// What they stand for.
    pub meaning: Meaning,
    /// The reduction; `Sum` where there is none.
    pub operation: Operation,
    /// For a pre-multiplied sum, the bits of this rank's factor.
    pub scale: u64,
    /// The root; zero where there is none.
    pub root: usize,
    /// The elements in the vector, or in one block where the collective has blocks; zero for the forms with counts.
    pub count: usize,
    /// What is read.
    pub input: *const u8,
    /// What is written.
    pub output: *mut u8,
    /// Where the blocks lie. The forms with a count for each rank need it. In host memory a rank may also give it to
    /// the other forms, with blocks of `count` elements, whatever the other ranks do.
    pub blocks: Option<Arc<Blocks>>,
    /// A gatherv or scatterv in which only the root gives all blocks, and each other rank just its own. All ranks must
    /// say so.
    pub has_private_counts: bool,
    /// The format that the call asks for between hosts. A plain call follows the `compression` setting.
    pub compression: WireFormat,
    /// Null, or an f32 for each element of an allreduce in int8. Each is added to its element before this rank
    /// quantises that, and is then replaced by what the quantisation has lost.
    pub residual: *mut f32,
}

impl Call {
    /// A call at root 0, with no factor and no blocks, that has no buffers yet.
    pub fn new(collective: Collective, data_type: DataType, operation: Operation, count: usize) -> Self {
        let input = std::ptr::null();
        let output = std::ptr::null_mut();
        Self {
            collective,
            data_type,
            meaning: Meaning::NUMBER,
            operation,
            scale: 0,
            root: 0,
            count,
            input,
            output,
            blocks: None,
            has_private_counts: false,
            compression: WireFormat::Plain,
            residual: std::ptr::null_mut(),
        }
    }

    /// Whether only the two ends of each message know its length.
    pub(crate) fn has_pairwise_counts(&self) -> bool {
        self.collective == Collective::Alltoallv || self.has_private_counts
    }

    /// The same on these buffers.
    pub fn between<T>(self, input: *const T, output: *mut T) -> Self {
        Self { input: input.cast(), output: output.cast(), ..self }
    }

    /// An allreduce of `values` in place. They must be of `data_type`.
    pub fn allreduce<T>(data_type: DataType, operation: Operation, values: &mut [T]) -> Self {
        let data = values.as_mut_ptr();
        Self::new(Collective::Allreduce, data_type, operation, values.len()).between(data, data)
    }
}

/// A message to send.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing {
    /// Its first element.
    pub data: *const u8,
    /// How many elements.
    pub count: usize,
    /// Their type, which the receiver must name too.
    pub data_type: DataType,
    /// What they stand for.
    pub meaning: Meaning,
    /// The receiver, which may be the sender.
    pub to: usize,
    /// Messages with the same sender and tag arrive in order.
    pub tag: u32,
}

impl Outgoing {
    /// A message of plain numbers.
    pub fn new<T>(data: *const T, count: usize, data_type: DataType, to: usize, tag: u32) -> Self {
        Self { data: data.cast(), count, data_type, meaning: Meaning::NUMBER, to, tag }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.count * self.data_type.size()
    }
}

/// Room for a message.
#[derive(Clone, Copy, Debug)]
pub struct Incoming {
    /// The first element.
    pub data: *mut u8,
    /// How many elements fit.
    pub count: usize,
    /// Their type.
    pub data_type: DataType,
    /// What they stand for.
    pub meaning: Meaning,
    /// The sender, or any.
    pub from: Option<usize>,
    /// The tag, or any.
    pub tag: Option<u32>,
    /// Whether a shorter message is a mismatch.
    pub exact: bool,
}

impl Incoming {
    /// Room for up to `count` plain numbers.
    pub fn new<T>(data: *mut T, count: usize, data_type: DataType, from: Option<usize>, tag: Option<u32>) -> Self {
        Self { data: data.cast(), count, data_type, meaning: Meaning::NUMBER, from, tag, exact: false }
    }

    /// Room for a message of just that length, from one sender.
    pub fn exactly<T>(data: *mut T, count: usize, data_type: DataType, from: usize, tag: u32) -> Self {
        Self { exact: true, ..Self::new(data, count, data_type, Some(from), Some(tag)) }
    }

    /// Whether it can take a message of `count` such elements.
    #[inline]
    pub(crate) fn fits(&self, data_type: DataType, meaning: Meaning, count: usize) -> bool {
        let has_room = if self.exact { count == self.count } else { count <= self.count };
        has_room && (data_type, meaning) == (self.data_type, self.meaning)
    }
}

/// Anything that can be started.
#[derive(Clone, Debug)]
pub enum Work {
    /// A collective. Those of a communicator run in the order started.
    Collective(Call),
    /// A send.
    Send(Outgoing),
    /// A receive.
    Receive(Incoming),
}

impl Work {
    /// The bytes of its vector or message, or of its longest block.
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Collective(call) => {
                call.blocks.as_ref().map_or(call.count, |it| it.longest()) * call.data_type.size()
            }
            Self::Send(message) => message.bytes(),
            Self::Receive(room) => room.count * room.data_type.size(),
        }
    }
}

/// What a receive got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The sender.
    pub source: usize,
    /// The message's tag.
    pub tag: u32,
    /// How many elements came.
    pub count: usize,
}
