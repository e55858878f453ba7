//! The physical constants that turn flows into time: a few for each GPU, for each fabric, and for the protocols.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::ensure;
use crate::{Gpu, Network, Operation, Result, text};

const TIME: RangeInclusive<f64> = 0.01..=1000.0;
const SHARE: RangeInclusive<f64> = 0.005..=1.0;
/// Every packet has a header.
const PAYLOAD: RangeInclusive<f64> = 0.005..=0.99;
const AMOUNT: RangeInclusive<f64> = 1e-6..=1e6;

/// A constant's name, what is physically possible for it, and its value.
pub(crate) type Knob<'a> = (&'static str, RangeInclusive<f64>, &'a mut f64);

macro_rules! table {
    ($kind:ident { $($(#[$about:meta])* $name:ident: $range:expr,)+ }) => {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub(crate) struct $kind {
            $($(#[$about])* pub $name: f64,)+
        }

        impl $kind {
            fn knobs(&mut self) -> Vec<Knob<'_>> {
                vec![$((stringify!($name), $range, &mut self.$name)),+]
            }
        }
    };
}

table!(OfGpu {
    /// From a call's start to its first move, under LL.
    launch_us: TIME,
    /// A hop to another GPU of the host under LL, and under Simple, which needs a fence.
    hop_us: TIME,
    fence_us: TIME,
    /// The share of NVLink's rate that long transfers reach.
    efficiency: SHARE,
    /// Pipelines fill slowly: a call of this size takes twice as long as its rate says, and the loss falls with the
    /// square root of the size.
    ramp_kib: AMOUNT,
    /// What one thread block moves under Simple.
    block_gbyte: AMOUNT,
    /// A trip through the NVSwitch when it reduces or multicasts, and the share of NVLink's rate then.
    switch_us: TIME,
    switch_efficiency: SHARE,
    /// Like `ramp_kib`, for 8 GPUs. Each GPU fills a pipeline of its own, so it grows with their number.
    switch_ramp_kib: AMOUNT,
    /// The protocols' `ll128_gap` is multiplied by this on these GPUs' hosts.
    #[serde(default = "one")]
    ll128_gap: AMOUNT,
});

fn one() -> f64 {
    1.0
}

table!(OfCompute {
    /// The share of the peak rate that a very large product of bf16 matrices reaches.
    matrix_efficiency: SHARE,
    /// How many times faster such a product is in fp8.
    fp8_speedup: 1.0..=2.0,
    /// A product of an m x k and a k x n matrix takes longer by the share `matrix_width * (1/m + 1/k + 1/n)`.
    matrix_width: AMOUNT,
    /// The share of the bf16 peak that causal attention reaches.
    attention_efficiency: SHARE,
    /// The share of the memory's rate that norms, activation functions, casts and the optimiser reach.
    memory_efficiency: SHARE,
    /// The share of a tensor group's call that runs beside the products of matrices.
    tensor_overlap: SHARE,
    /// The share of an expert group's alltoall that runs beside another microbatch's computation.
    expert_overlap: SHARE,
    /// What the CPU takes to launch a layer's forward and backward passes: a dense layer's, and one with experts.
    layer_us: AMOUNT,
    expert_layer_us: AMOUNT,
});

table!(OfFabric {
    /// A hop to another host under LL, apart from the delay of the cables.
    hop_us: TIME,
    /// What a hop takes more once its message is too long to be sent at once with its header.
    long_us: TIME,
    /// What Simple adds to a hop that passes on what it receives.
    fence_us: TIME,
    /// The least time from one turn of a link to the next, under Simple.
    gap_us: TIME,
    /// The share of the line rate that long transfers reach.
    efficiency: PAYLOAD,
    /// What remains of that under LL and LL128, whose lines hold flags that the CPU checks.
    ll_efficiency: SHARE,
    ll128_efficiency: SHARE,
    /// What remains where streams from several hosts meet in a tree.
    tree_efficiency: SHARE,
    /// Like a GPU's `ramp_kib`, for the bytes of one rail.
    ramp_kib: AMOUNT,
});

table!(OfProtocols {
    /// LL128's and Simple's launches as multiples of LL's.
    ll128_launch: AMOUNT,
    simple_launch: AMOUNT,
    /// LL128's hops as multiples of LL's, within a host and between hosts.
    ll128_hop: AMOUNT,
    ll128_network_hop: AMOUNT,
    /// The share of NVLink's rate that LL keeps.
    ll_efficiency: SHARE,
    /// What a thread block moves under LL and under LL128, as shares of Simple's.
    ll_block: SHARE,
    ll128_block: SHARE,
    /// What passing data on adds to a hop between hosts under LL and LL128, and what each message that is posted
    /// earlier adds, as shares of a hop.
    relay_hop: AMOUNT,
    post_hop: AMOUNT,
    /// LL128's gap as a share of Simple's.
    ll128_gap: SHARE,
    /// The largest message that a forwarding rank passes on in one slice.
    slice_kib: AMOUNT,
    /// The share of a slice's time for which a rank holds it before forwarding it within a host, under Simple.
    near_relay: SHARE,
    /// The share of the network's rate that remains in an alltoall.
    alltoall_efficiency: SHARE,
    /// An alltoall fills a pipeline for each peer, so its ramps are so many times longer.
    alltoall_ramp: AMOUNT,
    /// The launch of sends and receives as a multiple of LL's.
    matching_launch: AMOUNT,
});

/// Tables of one kind that a fit was given, and its mean error on them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct FittedCalls {
    pub collective: Operation,
    pub gpu: Gpu,
    /// None within an NVLink domain.
    pub fabric: Option<Network>,
    pub tables: usize,
    pub error_percent: f64,
}

/// The same for steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct FittedSteps {
    pub gpu: Gpu,
    pub has_experts: bool,
    pub is_fp8: bool,
    pub runs: usize,
    pub error_percent: f64,
}

/// Latencies and efficiencies. The default ones are [fitted](crate::fit) to published nccl-tests tables and steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Constants {
    version: u32,
    /// The mean error of the last fit in a file of version 2, which does not say what was fitted.
    pub(crate) fit_error_percent: Option<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) fitted_calls: Vec<FittedCalls>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) fitted_steps: Vec<FittedSteps>,
    pub(crate) protocols: OfProtocols,
    gpu: BTreeMap<Gpu, OfGpu>,
    fabric: BTreeMap<Network, OfFabric>,
    #[serde(default)]
    compute: BTreeMap<Gpu, OfCompute>,
    /// The file that they were read from.
    #[serde(skip)]
    pub(crate) file: Option<String>,
}

/// The version of the files that are written.
const VERSION: u32 = 3;

/// The hardware that a constant describes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Owner {
    All,
    Gpu(Gpu),
    Fabric(Network),
    Compute(Gpu),
}

/// The name of its section in a file.
impl std::fmt::Display for Owner {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::All => out.write_str("protocols"),
            Self::Gpu(gpu) => write!(out, "gpu.{gpu}"),
            Self::Fabric(network) => write!(out, "fabric.{network}"),
            Self::Compute(gpu) => write!(out, "compute.{gpu}"),
        }
    }
}

impl Gpu {
    /// The GPU whose constants this one shares.
    pub(crate) fn twin(self) -> Self {
        match self {
            Self::H200 | Self::H20 => Self::H100,
            Self::Gb300 => Self::Gb200,
            _ => self,
        }
    }

    /// The GPU whose constants of computation this one shares.
    pub(crate) fn generation(self) -> Self {
        match self.datasheet().capability {
            ..90 => Self::A100,
            90..100 => Self::H100,
            _ => Self::B200,
        }
    }
}

impl Default for Constants {
    fn default() -> Self {
        Self::parse("fitted.toml", include_str!("../constants/fitted.toml")).expect("the built-in constants are valid")
    }
}

impl Constants {
    /// Where a fit starts, and stays for hardware that no table shows.
    #[cfg(feature = "studies")]
    pub(crate) fn priors() -> Self {
        Self::parse("priors.toml", include_str!("../constants/priors.toml")).expect("the built-in constants are valid")
    }

    /// Reads a file that [`Self::to_toml`] wrote.
    ///
    /// # Errors
    ///
    /// If it lacks a constant, or has an impossible one.
    pub fn read(path: &Path) -> Result<Self> {
        let (file, text) = text::read(path)?;
        Ok(Self { file: Some(file.clone()), ..Self::parse(&file, &text)? })
    }

    fn parse(file: &str, text: &str) -> Result<Self> {
        let mut constants: Self = text::versioned_toml(file, text, VERSION)?;
        if constants.version == 1 {
            // Version 1 had neither GB200 nor computation.
            let mut built_in = Self::default();
            constants.gpu.extend(built_in.gpu.remove_entry(&Gpu::Gb200));
            constants.compute = built_in.compute;
        }
        constants.version = VERSION;
        for gpu in Gpu::ALL {
            ensure!(constants.gpu.contains_key(&gpu.twin()), "{file}: there is no [gpu.{}]", gpu.twin());
            let generation = gpu.generation();
            ensure!(constants.compute.contains_key(&generation), "{file}: there is no [compute.{generation}]");
        }
        for network in Network::ALL {
            ensure!(constants.fabric.contains_key(network), "{file}: there is no [fabric.{network}]");
        }
        for (_, (name, range, value)) in constants.knobs() {
            ensure!(
                range.contains(value),
                "{file}: {name} must be from {} to {}, not {value}",
                range.start(),
                range.end()
            );
        }
        Ok(constants)
    }

    /// The text of a file of these constants.
    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("tables of numbers are TOML")
    }

    /// A sentence on the constants that are over twice or under half those of `earlier`, if any are.
    pub fn large_changes(&self, earlier: &Self) -> Option<String> {
        let [mut own, mut earlier] = [self.clone(), earlier.clone()];
        let mut changes = Vec::new();
        for ((owner, (name, _, after)), (_, (_, _, before))) in own.knobs().into_iter().zip(earlier.knobs()) {
            if !(0.5..=2.0).contains(&(*after / *before)) {
                changes.push(format!("{owner}.{name} from {before} to {after}"));
            }
        }
        let advice = "check that the cluster is as the table says";
        (!changes.is_empty()).then(|| format!("the fit moved {}; {advice}", changes.join(", ")))
    }

    pub(crate) fn of(&self, gpu: Gpu, network: Network) -> (&OfGpu, &OfFabric) {
        (&self.gpu[&gpu.twin()], &self.fabric[&network])
    }

    #[cfg(feature = "studies")]
    pub(crate) fn compute(&self, gpu: Gpu) -> &OfCompute {
        &self.compute[&gpu.generation()]
    }

    pub(crate) fn knobs(&mut self) -> Vec<(Owner, Knob<'_>)> {
        let gpus = self.gpu.iter_mut().map(|(&gpu, table)| (Owner::Gpu(gpu), table.knobs()));
        let fabrics = self.fabric.iter_mut().map(|(&network, table)| (Owner::Fabric(network), table.knobs()));
        let computes = self.compute.iter_mut().map(|(&gpu, table)| (Owner::Compute(gpu), table.knobs()));
        let tables = [(Owner::All, self.protocols.knobs())].into_iter().chain(gpus).chain(fabrics).chain(computes);
        tables.flat_map(|(owner, knobs)| knobs.into_iter().map(move |knob| (owner, knob))).collect()
    }
}
