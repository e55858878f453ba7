//! How far an answer can be trusted. An error is stated only where measurements like the question were checked.

use std::fmt;

use serde::Serialize;

use crate::workload::{Model, Plan, Precision};
use crate::{Axis, Blueprint, Cluster, Gpu, Library, Network, Operation, Options};

/// What `tutti sim fit --leave-out` scores on published tables, from 1 KiB and from 64 MiB: of hosts, and of racks.
const CALL_ERRORS: [[f64; 2]; 2] = [[12.1, 7.7], [14.6, 12.2]];
/// The most GPUs of a published table, and of a published step.
const MOST_IN_CALLS: u32 = 2048;
const MOST_IN_STEPS: u32 = 3072;
/// The longest sequence of a published step, on A100 and on later GPUs.
const LONGEST_SEQUENCES: [u32; 2] = [2048, 8192];
/// What the same command scores on published steps: the mean for dense models, and the median with experts. No step in
/// bf16 on H100 is fitted, so that figure is by `--check`.
const STEP_ERRORS: [(StepKind, f64); 6] = [
    (StepKind { has_experts: false, gpu: Gpu::A100, precision: Precision::Bf16 }, 4.2),
    (StepKind { has_experts: false, gpu: Gpu::H100, precision: Precision::Bf16 }, 7.9),
    (StepKind { has_experts: false, gpu: Gpu::H100, precision: Precision::Fp8 }, 4.7),
    (StepKind { has_experts: false, gpu: Gpu::B200, precision: Precision::Fp8 }, 9.3),
    (StepKind { has_experts: true, gpu: Gpu::H100, precision: Precision::Fp8 }, 9.8),
    (StepKind { has_experts: true, gpu: Gpu::B200, precision: Precision::Fp8 }, 17.1),
];

/// Steps that have one figure for their error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StepKind {
    pub has_experts: bool,
    gpu: Gpu,
    precision: Precision,
}

impl StepKind {
    pub fn of(model: &Model, gpu: Gpu, precision: Precision) -> Self {
        Self { has_experts: model.experts > 1, gpu, precision }
    }
}

impl fmt::Display for StepKind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = if self.has_experts { "steps with experts" } else { "dense steps" };
        write!(out, "{steps} in {} on {}", self.precision, self.gpu)
    }
}

/// What a question is about.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    /// No time.
    Groups,
    /// A collective, in so many groups at once, on so many GPUs.
    Call(Operation, usize, u32),
    /// The step in one of SimAI's files.
    File,
    /// A model's step.
    Step(&'a Plan<'a>),
}

/// The error that was measured for answers like one, or what in it was not checked.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Accuracy {
    /// Of a call, on clusters that the fit did not see.
    pub error_percent: Option<f64>,
    /// The same from 64 MiB.
    pub large_error_percent: Option<f64>,
    /// Of a step, for models that the fit did not see.
    pub step_error_percent: Option<f64>,
    /// A key for each thing that no measurement has checked.
    pub unchecked: Vec<&'static str>,
    /// The file of constants, unless they are the built-in ones.
    pub constants: Option<String>,
    /// The same in sentences.
    #[serde(skip)]
    pub lines: Vec<String>,
}

/// Whether each thing is in the question, its key, and its words.
type Doubts = Vec<(bool, &'static str, String)>;

fn doubts_of_cluster(cluster: &Cluster, options: &Options) -> Doubts {
    let is_nccl = options.library == Library::Nccl;
    let has_gpus = cluster.gpu != Gpu::None;
    let has_fabric = cluster.gpus() > cluster.gpus_per_domain();
    let usual = Blueprint::of(cluster.gpu);
    let is_usual = |plan: &Blueprint| {
        let rail_gbit = plan.nic_gbit * f64::from(plan.nics()) / f64::from(plan.gpus_per_node);
        let has_usual_rails = !has_fabric || (50.0..=usual.nic_gbit.max(400.0)).contains(&rail_gbit);
        let has_usual_domain = cluster.gpus_per_domain() <= usual.gpus_per_node.max(cluster.gpu.datasheet().per_rack);
        has_usual_rails && has_usual_domain && plan.nvlink_gbyte == usual.nvlink_gbyte
    };
    let all = [
        (!is_nccl && has_gpus, "tutti_on_gpus", "Tutti on GPUs"),
        (!has_gpus && !has_fabric, "shared_memory", "shared memory"),
        (cluster.gpu == Gpu::H20, "h20", "H20"),
        (has_gpus && !cluster.blueprint().is_some_and(is_usual), "links", "hosts with these links"),
        (is_nccl && has_fabric && cluster.network == Network::Tcp, "nccl_on_tcp", "NCCL on TCP"),
        (is_nccl && has_fabric && cluster.collnet, "collnet", "CollNet"),
        (has_fabric && cluster.may_congest(), "congestion", "congestion"),
        (cluster.has_faults, "faults", "faults"),
    ];
    all.map(|(holds, key, words)| (holds, key, words.into())).into()
}

fn doubts_of_call(cluster: &Cluster, options: &Options, operation: Operation, groups: usize, gpus: u32) -> Doubts {
    let is_rack = cluster.gpus_per_domain() > cluster.gpus_per_node();
    let is_measured = match operation {
        Operation::Allreduce => true,
        Operation::Alltoall => !is_rack || gpus <= cluster.gpus_per_domain(),
        Operation::Allgather | Operation::ReduceScatter => !is_rack,
        _ => false,
    };
    let is_forced =
        options.protocol.is_some() || options.algorithm.as_ref().is_some_and(|it| !it.eq_ignore_ascii_case("ring"));
    let all = [
        (!is_measured, "collective", format!("{operation} on such a cluster")),
        (is_forced, "forced", "this forced algorithm or protocol".into()),
        (groups > 1, "groups", "several groups at once".into()),
        (gpus > MOST_IN_CALLS, "scale", format!("calls on over {MOST_IN_CALLS} GPUs")),
    ];
    all.into_iter().filter(|_| options.library == Library::Nccl).collect()
}

fn doubts_of_step(cluster: &Cluster, plan: &Plan, kind: StepKind) -> Doubts {
    let crosses_hosts = |ranks: u32| ranks > cluster.gpus_per_domain();
    let gathers_far = plan.gathers_layers() && crosses_hosts(plan.groups.world());
    let longest = LONGEST_SEQUENCES[usize::from(plan.gpu != Gpu::A100)];
    vec![
        (STEP_ERRORS.iter().all(|&(known, _)| known != kind), "steps", kind.to_string()),
        (plan.groups.world() > MOST_IN_STEPS, "scale", format!("steps on over {MOST_IN_STEPS} GPUs")),
        (plan.model.sequence > longest, "sequence", format!("sequences of over {longest} tokens on {}", plan.gpu)),
        (crosses_hosts(plan.groups.size(Axis::Tensor)), "tensor", "tensor groups across hosts".into()),
        (gathers_far, "sharding", "full sharding across hosts".into()),
        (plan.model.latent.is_some(), "latent_attention", "latent attention".into()),
        (plan.training.efficiency.is_some(), "efficiency", "the given efficiency".into()),
    ]
}

impl Accuracy {
    /// That of an answer about `subject`.
    pub fn of(cluster: &Cluster, options: &Options, subject: Subject) -> Self {
        let mut accuracy = Self { constants: options.constants.file.clone(), ..Self::default() };
        let kind = |plan: &Plan| StepKind::of(plan.model, plan.gpu, plan.training.precision);
        let mut doubts = doubts_of_cluster(cluster, options);
        doubts.extend(match subject {
            Subject::Groups => Vec::new(),
            Subject::Call(operation, groups, gpus) => doubts_of_call(cluster, options, operation, groups, gpus),
            Subject::File => vec![(true, "steps", "the steps in SimAI's files".into())],
            Subject::Step(plan) => doubts_of_step(cluster, plan, kind(plan)),
        });
        doubts.retain(|&(holds, ..)| holds);
        accuracy.unchecked = doubts.iter().map(|&(_, key, _)| key).collect();
        if let Some(file) = &accuracy.constants {
            let fit = options.constants.fit_error_percent.map(|error| format!("; their fit was {error} % off"));
            accuracy
                .lines
                .push(format!("The constants are from {file}, not the built-in ones{}", fit.unwrap_or_default()));
        }
        if !doubts.is_empty() {
            let words: Vec<_> = doubts.into_iter().map(|(_, _, words)| words).collect();
            accuracy.lines.push(format!("Not checked against measurements: {}", words.join(", ")));
        }
        if !accuracy.lines.is_empty() || options.library != Library::Nccl {
            return accuracy;
        }
        if let Subject::Call(..) = subject {
            let [all, large] = CALL_ERRORS[usize::from(cluster.gpus_per_domain() > cluster.gpus_per_node())];
            accuracy.error_percent = Some(all);
            accuracy.large_error_percent = Some(large);
            accuracy
                .lines
                .push(format!("Mean error of a call against measured clusters: {all} %, and {large} % from 64 MiB"));
        }
        if let Subject::Step(plan) = subject {
            let kind = kind(plan);
            let measure = if kind.has_experts { "Median" } else { "Mean" };
            accuracy.step_error_percent =
                STEP_ERRORS.iter().find(|&&(known, _)| known == kind).map(|&(_, error)| error);
            let line = |error| format!("{measure} error against Megatron-LM's and NeMo's published {kind}: {error} %");
            accuracy.lines.extend(accuracy.step_error_percent.map(line));
        }
        accuracy
    }
}
