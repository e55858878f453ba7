//! The collectives, and which chunks of a rank's buffers each one reads and writes.

use std::fmt;

/// A process's or thread's place in a communicator, from zero.
pub type Rank = u32;

/// What all ranks compute together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the reduction of all inputs.
    Allreduce,
    /// The root gets the reduction of all inputs.
    Reduce,
    /// Every rank gets the root's input.
    Broadcast,
    /// Every rank gets all inputs, in rank order.
    Allgather,
    /// Rank `r` gets block `r` of the reduction of all inputs.
    ReduceScatter,
    /// Block `j` of rank `i`'s input becomes block `i` of rank `j`'s output.
    Alltoall,
    /// The root gets all inputs, in rank order.
    Gather,
    /// Rank `r` gets block `r` of the root's input.
    Scatter,
    /// [`Self::Allgather`] with a count for each rank.
    Allgatherv,
    /// [`Self::ReduceScatter`] with a count for each rank.
    ReduceScatterv,
    /// [`Self::Alltoall`] with a count for each pair of ranks, known to that pair alone.
    Alltoallv,
    /// [`Self::Gather`] with a count for each rank.
    Gatherv,
    /// [`Self::Scatter`] with a count for each rank.
    Scatterv,
    /// Rank `r` gets the reduction of the inputs of ranks `0..=r`.
    Scan,
    /// Rank `r` gets the reduction of the inputs of ranks `0..r`; rank 0's output is left alone.
    ExclusiveScan,
    /// No rank leaves before all have entered.
    Barrier,
}

/// The chunks that one of a rank's two buffers holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BufferExtent {
    /// None: the rank does not use this buffer.
    Nothing,
    /// Only the chunk whose number is the rank's own.
    Own,
    /// All chunks.
    All,
}

impl BufferExtent {
    /// Whether a buffer of `rank` has room for `chunk`.
    pub fn has(self, chunk: u32, rank: Rank) -> bool {
        self == Self::All || (self == Self::Own && chunk == rank)
    }
}

/// Whether two names differ only in letter case, `-` and `_`.
pub(crate) fn same_name(left: &str, right: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes().filter(|byte| !b"-_".contains(byte)).map(|byte| byte.to_ascii_lowercase())
    }
    letters(left).eq(letters(right))
}

impl Collective {
    /// Every collective, in the order of their discriminants.
    pub const ALL: [Self; 16] = [
        Self::Allreduce,
        Self::Reduce,
        Self::Broadcast,
        Self::Allgather,
        Self::ReduceScatter,
        Self::Alltoall,
        Self::Gather,
        Self::Scatter,
        Self::Allgatherv,
        Self::ReduceScatterv,
        Self::Alltoallv,
        Self::Gatherv,
        Self::Scatterv,
        Self::Scan,
        Self::ExclusiveScan,
        Self::Barrier,
    ];

    /// The spelling used in commands, settings and messages.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Allreduce => "allreduce",
            Self::Reduce => "reduce",
            Self::Broadcast => "broadcast",
            Self::Allgather => "allgather",
            Self::ReduceScatter => "reduce_scatter",
            Self::Alltoall => "alltoall",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::Allgatherv => "allgatherv",
            Self::ReduceScatterv => "reduce_scatterv",
            Self::Alltoallv => "alltoallv",
            Self::Gatherv => "gatherv",
            Self::Scatterv => "scatterv",
            Self::Scan => "scan",
            Self::ExclusiveScan => "exclusive_scan",
            Self::Barrier => "barrier",
        }
    }

    /// Looks a collective up by name, ignoring letter case, `-` and `_`.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|collective| same_name(collective.name(), name))
    }

    /// The form with one count for all ranks, which is `self` for most.
    pub const fn uniform(self) -> Self {
        match self {
            Self::Allgatherv => Self::Allgather,
            Self::ReduceScatterv => Self::ReduceScatter,
            Self::Alltoallv => Self::Alltoall,
            Self::Gatherv => Self::Gather,
            Self::Scatterv => Self::Scatter,
            other => other,
        }
    }

    /// Whether all ranks end with the same output.
    pub(crate) fn gives_all_the_same(self) -> bool {
        matches!(self.uniform(), Self::Allreduce | Self::Allgather | Self::Broadcast)
    }

    /// Whether it takes a count for each rank.
    pub const fn has_counts(self) -> bool {
        self.uniform() as u8 != self as u8
    }

    /// Whether it takes an operation.
    pub const fn reduces(self) -> bool {
        matches!(
            self.uniform(),
            Self::Allreduce | Self::Reduce | Self::ReduceScatter | Self::Scan | Self::ExclusiveScan
        )
    }

    /// Whether it takes a root.
    pub const fn has_root(self) -> bool {
        matches!(self.uniform(), Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }

    /// Whether its chunks are the ranks' blocks. Otherwise the algorithm cuts one vector as it likes.
    pub const fn has_blocks(self) -> bool {
        matches!(self.uniform(), Self::Allgather | Self::ReduceScatter | Self::Alltoall | Self::Gather | Self::Scatter)
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name())
    }
}

/// One rank's part in one collective: all that an algorithm is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Task {
    /// What is computed.
    pub collective: Collective,
    /// How many ranks take part; at least one.
    pub ranks: u32,
    /// Whose schedule is wanted.
    pub rank: Rank,
    /// The root, or zero where the collective has none.
    pub root: Rank,
}

impl Task {
    /// What this rank's input holds.
    pub fn input(&self) -> BufferExtent {
        match self.collective.uniform() {
            Collective::Broadcast | Collective::Scatter if self.rank != self.root => BufferExtent::Nothing,
            Collective::Barrier => BufferExtent::Nothing,
            Collective::Allgather | Collective::Gather => BufferExtent::Own,
            _ => BufferExtent::All,
        }
    }

    /// What this rank's output holds. In place, input and output are the same memory for the chunks that both hold.
    pub fn output(&self) -> BufferExtent {
        match self.collective.uniform() {
            Collective::Reduce | Collective::Gather if self.rank != self.root => BufferExtent::Nothing,
            Collective::ExclusiveScan if self.rank == 0 => BufferExtent::Nothing,
            Collective::Barrier => BufferExtent::Nothing,
            Collective::ReduceScatter | Collective::Scatter => BufferExtent::Own,
            _ => BufferExtent::All,
        }
    }

    /// How many of a buffer's `chunks` make up one rank's block; one where there are no blocks. Chunk `c` is part
    /// `c % parts` of block `c / parts`. Different parts may differ in length.
    pub fn parts(&self, chunks: u32) -> u32 {
        if self.collective.has_blocks() { (chunks / self.ranks).max(1) } else { 1 }
    }

    /// How many inputs make up this rank's result, by which an average divides.
    pub fn divisor(&self) -> u32 {
        match self.collective {
            Collective::Scan => self.rank + 1,
            Collective::ExclusiveScan => self.rank.max(1),
            _ => self.ranks,
        }
    }

    /// The rank `distance` places further round the ring.
    pub(crate) fn ahead(&self, distance: u32) -> Rank {
        ((u64::from(self.rank) + u64::from(distance)) % u64::from(self.ranks)) as Rank
    }

    /// The rank `distance` places back round the ring.
    pub(crate) fn behind(&self, distance: u32) -> Rank {
        self.ahead(self.ranks - distance % self.ranks)
    }

    /// This rank's place when counting starts at the root, so that rooted algorithms need only handle root zero.
    pub(crate) fn place(&self) -> u32 {
        self.behind(self.root)
    }

    /// The rank in a given [place](Self::place).
    pub(crate) fn rank_at(&self, place: u32) -> Rank {
        Self { rank: self.root, ..*self }.ahead(place)
    }

    /// All other ranks, from the next one on, so that ranks which serve them in order do not all start with the same.
    pub(crate) fn others(self) -> impl Iterator<Item = Rank> + Clone {
        (1..self.ranks).map(move |distance| self.ahead(distance))
    }
}
