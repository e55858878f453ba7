//! What the ranks of a GPU communicator work out alike: their [`GpuConfig`], and each call's [`Choice`].
//!
//! The GPU engine acts on these, and the simulator predicts from them.

mod config;
mod model;
mod route;
mod slicing;

pub use config::{
    DIRECT_LANES, GpuConfig, GpuLocation, Limits, PeerAccess, SIGNAL_BYTES, SLOTS, Slots, THREADS, Width,
};
pub use model::{Choice, Model};
pub use route::{Route, Spread, Widening};
pub use slicing::{GRAIN, Sizes, Slicing};

/// How data crosses between two GPU kernels. The discriminants are NCCL's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    /// Every 4 bytes of data travel with a flag, so no fence is needed.
    Ll,
    /// Every 120 bytes of data travel with a flag, where 128-byte stores are seen whole.
    Ll128,
    /// Plain bytes, then a fence and a signal.
    Simple,
}

impl Protocol {
    /// Every protocol, in the order of the discriminants.
    pub const ALL: [Self; 3] = [Self::Ll, Self::Ll128, Self::Simple];

    /// The spelling used in settings and messages.
    pub const fn name(self) -> &'static str {
        ["ll", "ll128", "simple"][self as usize]
    }
}
