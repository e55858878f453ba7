//! Which algorithm, protocol and channels a call gets.

mod nccl;
mod tutti;

use serde::Serialize;
use tutti_plan::gpu::Protocol;

use crate::error::ensure;
use crate::schedules::{HostMap, Pattern};
use crate::text::named;
use crate::{Cluster, Gpu, Operation, Options, Result};

named! {
    /// Whose choices are predicted.
    Library, "library" {
        /// By Tutti's own cost models.
        Tutti = "tutti",
        /// By NCCL's cost model, as of version 2.30.
        Nccl = "nccl",
    }
}

/// What a call gets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Choice {
    /// Such as `ring`, `nvls_tree` or `columns(one_shot,ring,one_shot)`.
    pub algorithm: String,
    /// Between the kernels.
    #[serde(serialize_with = "by_name")]
    pub protocol: Protocol,
    /// The thread blocks on each GPU.
    pub channels: u32,
    /// The threads of each block.
    pub threads: u32,
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "serde lends the field")]
fn by_name<S: serde::Serializer>(protocol: &Protocol, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(protocol.name())
}

/// A choice as the simulator works with it.
#[derive(Clone)]
pub(crate) struct Decision {
    pub pattern: Pattern,
    pub protocol: Protocol,
    pub channels: u32,
    pub threads: u32,
    /// The most bytes of a chunk in a segment.
    pub segment_bytes: u64,
    /// For Tutti on GPUs.
    pub engine: Option<Engine>,
}

/// What the cost model of Tutti's GPU engine expects of a call.
#[derive(Clone, Copy)]
pub(crate) struct Engine {
    /// What the same plan takes with no bytes.
    pub latency_us: f64,
    /// The GB/s of a thread block.
    pub block_gbyte: f64,
    /// The blocks that the call's links allow. A short call uses fewer, but its latency includes their time.
    pub blocks: f64,
}

/// A call of one group.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub cluster: &'a Cluster,
    pub options: &'a Options,
    pub host_map: &'a HostMap,
    pub operation: Operation,
    pub bytes: u64,
}

impl Request<'_> {
    pub fn decide(&self) -> Result<Decision> {
        if self.options.library == Library::Tutti {
            return tutti::decide(self);
        }
        ensure!(self.cluster.gpu != Gpu::None, "NCCL needs GPUs");
        nccl::decide(self)
    }

    /// What NCCL chooses among, each with the microseconds that its cost model expects. None for Tutti.
    pub fn alternatives(&self) -> Result<Vec<(Decision, f64)>> {
        if self.options.library == Library::Nccl { nccl::alternatives(self) } else { Ok(Vec::new()) }
    }
}

impl Decision {
    pub fn choice(&self) -> Choice {
        let Self { channels, threads, .. } = *self;
        Choice { algorithm: self.pattern.name(), protocol: self.protocol, channels, threads }
    }
}
