//! The words of the questions and answers. They mirror the simulator's, which are free to change.

use std::fmt;

macro_rules! mirror {
    ($(#[$doc:meta])+ $kind:ident = $inner:ident { $($(#[$about:meta])+ $value:ident,)+ }) => {
        $(#[$doc])+
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $kind {
            $($(#[$about])+ $value,)+
        }

        impl $kind {
            pub(super) fn inner(self) -> tutti_sim::$inner {
                match self {
                    $(Self::$value => tutti_sim::$inner::$value,)+
                }
            }
        }

        /// As `tutti sim` spells it.
        impl fmt::Display for $kind {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.pad(self.inner().name())
            }
        }
    };
}

mirror! {
    /// A way in which a job is parallel.
    Axis = Axis {
        /// Neighbouring ranks among which each layer is split.
        Tensor,
        /// Ranks with copies of the weights other than experts'.
        Data,
        /// Ranks that hold successive layers.
        Pipeline,
        /// The part of a data group among which the experts are split.
        Expert,
        /// Ranks with copies of the same experts.
        ExpertData,
    }
}

mirror! {
    /// A kind of call.
    Collective = Operation {
        /// [`Communicator::allreduce`](crate::Communicator::allreduce).
        Allreduce,
        /// [`Communicator::allgather`](crate::Communicator::allgather).
        Allgather,
        /// [`Communicator::reduce_scatter`](crate::Communicator::reduce_scatter).
        ReduceScatter,
        /// [`Communicator::alltoall`](crate::Communicator::alltoall).
        Alltoall,
        /// From the group's first rank.
        Broadcast,
        /// To the group's first rank.
        Reduce,
        /// Each rank sends to the next one, round a ring.
        SendRecv,
        /// From the group's first rank to its last.
        Send,
    }
}

mirror! {
    /// One of NVIDIA's GPUs, with the links of the host that it usually comes in.
    GpuModel = Gpu {
        /// On an NVSwitch that cannot reduce.
        A100,
        /// On an NVSwitch that reduces.
        H100,
        /// As H100.
        H200,
        /// As H100, with fewer multiprocessors.
        H20,
        /// As H100, with links that are twice as fast.
        B200,
        /// Linked to each other directly.
        Gh200,
    }
}

mirror! {
    /// Whose cost model chooses.
    Library = Library {
        /// Without tuning tables or settings.
        Tutti,
        /// An estimate of NCCL 2.30's choices.
        Nccl,
    }
}

mirror! {
    /// How a kernel tells its peer that data has arrived.
    Protocol = Protocol {
        /// By a flag for every 4 bytes.
        Ll,
        /// By a flag for every 120 bytes.
        Ll128,
        /// By a fence and a signal.
        Simple,
    }
}

impl Protocol {
    pub(super) fn of(inner: tutti_sim::Protocol) -> Self {
        match inner {
            tutti_sim::Protocol::Ll => Self::Ll,
            tutti_sim::Protocol::Ll128 => Self::Ll128,
            tutti_sim::Protocol::Simple => Self::Simple,
        }
    }
}
