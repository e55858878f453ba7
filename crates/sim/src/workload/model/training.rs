//! How a model is trained, apart from the sizes of its groups.

use serde::Serialize;

use crate::error::ensure;
use crate::text::named;
use crate::{Gpu, Result};

named! {
    /// The type in which the layers' matrices are multiplied.
    Precision, "precision" {
        /// 16 bits, as fp16 too.
        Bf16 = "bf16",
        /// 8 bits. Attention, the output layer and all else stay in bf16.
        Fp8 = "fp8",
    }
}

named! {
    /// What a backward pass computes again, so that the forward pass need not keep it.
    Recompute, "kind of recomputation" {
        /// Nothing.
        None = "none",
        /// Attention's scores, the norms and the activation function.
        Selective = "selective",
        /// Each layer, from its input.
        Full = "full",
    }
}

named! {
    /// What the ranks of a data group share out.
    Sharding, "kind of sharding" {
        /// Nothing, as in DDP.
        None = "none",
        /// The optimiser's state, as in ZeRO-1 and Megatron's distributed optimiser.
        Optimizer = "optimizer",
        /// Weights and gradients too, as in FSDP and ZeRO-3.
        Full = "full",
    }
}

/// The choices of a run.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Training {
    /// The samples of a step; a microbatch for each GPU unless given.
    #[serde(skip)]
    pub global_batch: Option<u32>,
    /// The samples of a microbatch.
    pub micro_batch: u32,
    /// The parts of the model that each stage holds.
    pub interleave: u32,
    /// The layers of each part, in the order that a microbatch passes them; as even as can be unless given.
    #[serde(skip)]
    pub stage_layers: Option<Vec<u32>>,
    /// Of the layers' matrices.
    pub precision: Precision,
    /// What is computed again.
    #[serde(rename = "recomputation")]
    pub recompute: Recompute,
    /// What data groups share out.
    pub sharding: Sharding,
    /// Whether a tensor group shares out the tokens between its matrices.
    #[serde(rename = "sequence_parallel")]
    pub is_sequence_parallel: bool,
    /// If given, all computation is its operations at this share of the GPU's peak rate.
    #[serde(skip)]
    pub efficiency: Option<f64>,
}

impl Default for Training {
    fn default() -> Self {
        Self {
            global_batch: None,
            micro_batch: 1,
            interleave: 1,
            stage_layers: None,
            precision: Precision::Bf16,
            recompute: Recompute::None,
            sharding: Sharding::Optimizer,
            is_sequence_parallel: true,
            efficiency: None,
        }
    }
}

impl Training {
    /// The samples of a step on `world` GPUs.
    pub fn samples(&self, world: u32) -> u64 {
        self.global_batch.map_or(u64::from(world) * u64::from(self.micro_batch), u64::from)
    }

    pub(crate) fn check(&self, gpu: Gpu) -> Result<()> {
        let has_fp8 = gpu.datasheet().capability >= 90;
        ensure!(self.precision != Precision::Fp8 || has_fp8, "--gpu {gpu} cannot compute in fp8; use bf16");
        let sizes = [
            ("micro_batch", self.micro_batch, 1 << 16),
            ("global_batch", self.global_batch.unwrap_or(1), 1 << 30),
            ("interleave", self.interleave, 1 << 12),
        ];
        for (name, size, most) in sizes {
            ensure!((1..=most).contains(&size), "{name} must be from 1 to {most}, not {size}");
        }
        let efficiency = self.efficiency.unwrap_or(1.0);
        ensure!((0.001..=1.0).contains(&efficiency), "efficiency must be from 0.001 to 1, as in 55%, not {efficiency}");
        Ok(())
    }
}

/// Such as `bf16, micro batch 1, interleave 2, recompute none, sharding optimizer`.
impl std::fmt::Display for Training {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { precision, micro_batch, interleave, recompute, sharding, .. } = self;
        write!(
            out,
            "{precision}, micro batch {micro_batch}, interleave {interleave}, recompute {recompute}, sharding {sharding}"
        )?;
        if !self.is_sequence_parallel {
            out.write_str(", no sequence parallelism")?;
        }
        self.efficiency.map_or(Ok(()), |share| write!(out, ", computation at {:.1} % of peak", 100.0 * share))
    }
}
