//! The calls that can be simulated.

use tutti_plan::Collective;

use crate::text::named;

named! {
    /// What a group of ranks does. Its size is that of the larger buffer, as nccl-tests counts it.
    Operation, "collective" {
        /// Every rank gets the reduction of all inputs.
        Allreduce = "allreduce",
        /// Every rank gets all inputs.
        Allgather = "allgather",
        /// Every rank gets its block of the reduction.
        ReduceScatter = "reduce_scatter",
        /// Every rank sends a block to every other.
        Alltoall = "alltoall",
        /// Every rank gets the first rank's input.
        Broadcast = "broadcast",
        /// The first rank gets the reduction.
        Reduce = "reduce",
        /// Every rank sends to the next and receives from the one before.
        SendRecv = "sendrecv",
        /// The first rank sends to the last.
        Send = "send",
    }
}

impl Operation {
    /// The operation with this name, or the one that a program of nccl-tests such as `all_reduce_perf` runs.
    ///
    /// # Errors
    ///
    /// If there is none.
    pub fn of_test(name: &str) -> crate::Result<Self> {
        name.trim().strip_suffix("_perf").unwrap_or(name).parse()
    }

    pub(crate) fn collective(self) -> Option<Collective> {
        Collective::named(self.name())
    }

    /// What nccl-tests multiplies the rate of a call by to get its bus bandwidth.
    pub fn bus_factor(self, ranks: u32) -> f64 {
        let others = f64::from(ranks - 1) / f64::from(ranks);
        match self {
            Self::Allreduce => 2.0 * others,
            Self::Allgather | Self::ReduceScatter | Self::Alltoall => others,
            _ => 1.0,
        }
    }
}
