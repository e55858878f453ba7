//! How far an answer can be trusted. An error is stated only where measurements like the question were checked.

use std::fmt;
use std::ops::RangeInclusive;

use serde::Serialize;

use crate::workload::{CHECKED_CONTEXT, Model, Plan, Precision};
use crate::{Axis, Blueprint, Cluster, Constants, Gpu, Library, Network, Operation, Options};

/// What `tutti sim fit --leave-out` scores on published tables, from 1 KiB and from 64 MiB: of hosts, and of racks.
const CALL_ERRORS: [[f64; 2]; 2] = [[12.1, 7.7], [14.6, 12.2]];
/// The most GPUs of a published table, and of a published step.
const MOST_IN_CALLS: u32 = 2048;
const MOST_IN_STEPS: u32 = 3072;
/// The longest sequence of a published step, on A100 and on later GPUs.
const LONGEST_SEQUENCES: [u32; 2] = [2048, 8192];
/// What else the published steps span.
const LEAST_IN_STEPS: u32 = 8;
const SHORTEST_SEQUENCE: u32 = 2048;
const LAYERS: RangeInclusive<u32> = 24..=128;
const HIDDEN: RangeInclusive<u32> = 2048..=25600;
const MOST_STAGES: u32 = 64;
const MOST_MICRO_BATCH: u32 = 16;
/// Their stages differ by one layer at most. Moving one more off the last stage is taken to be alike.
const MOST_UNEVEN: u32 = 2;
/// The billions of weights of the smallest published model: dense on A100, dense on later GPUs, and with experts. A
/// model that has half of them is taken to be alike.
const LEAST_WEIGHTS: [f64; 3] = [1.7, 8.0, 30.0];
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
    pub gpu: Gpu,
    pub precision: Precision,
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

/// Calls that have one figure for the error of a fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CallKind {
    pub collective: Operation,
    pub gpu: Gpu,
    pub fabric: Option<Network>,
}

impl CallKind {
    pub fn of(cluster: &Cluster, collective: Operation, gpus: u32) -> Self {
        Self { collective, gpu: cluster.gpu, fabric: (gpus > cluster.gpus_per_domain()).then_some(cluster.network) }
    }
}

impl fmt::Display for CallKind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} on {} over {}", self.collective, self.gpu, self.fabric.map_or("NVLink", Network::name))
    }
}

/// The words for each kind of call or step that constants were fitted to, the same with its count, and the error on it.
fn fits(constants: &Constants) -> Vec<(String, String, f64)> {
    let fit = |kind: String, count: usize, noun: &str, error: f64| {
        let counted = format!("{count} {noun}{} of {kind}", if count == 1 { "" } else { "s" });
        (kind, counted, error)
    };
    let calls = constants.fitted_calls.iter().map(|it| {
        let kind = CallKind { collective: it.collective, gpu: it.gpu, fabric: it.fabric };
        fit(kind.to_string(), it.tables, "table", it.error_percent)
    });
    let steps = constants.fitted_steps.iter().map(|it| {
        let precision = if it.is_fp8 { Precision::Fp8 } else { Precision::Bf16 };
        let kind = StepKind { has_experts: it.has_experts, gpu: it.gpu, precision };
        fit(kind.to_string(), it.runs, "run", it.error_percent)
    });
    calls.chain(steps).collect()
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
    /// The error of their fit on its own measurements of this kind of call or step.
    pub fit_error_percent: Option<f64>,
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
    let Model { layers, hidden, heads, sequence, .. } = *plan.model;
    let [tensor, stages, context] = [Axis::Tensor, Axis::Pipeline, Axis::Context].map(|axis| plan.groups.size(axis));
    let least = LEAST_WEIGHTS[if kind.has_experts { 2 } else { usize::from(plan.gpu != Gpu::A100) }] / 2.0;
    let is_usual_shape = LAYERS.contains(&layers) && HIDDEN.contains(&hidden);
    let parts = plan.stage_layers();
    let spread = parts.iter().max().unwrap_or(&0) - parts.iter().min().unwrap_or(&0);
    let is_split_short = context > 1 && sequence / context < CHECKED_CONTEXT;
    let is_large_micro = plan.training.micro_batch > MOST_MICRO_BATCH;
    vec![
        (STEP_ERRORS.iter().all(|&(known, _)| known != kind), "steps", kind.to_string()),
        (plan.groups.world() > MOST_IN_STEPS, "scale", format!("steps on over {MOST_IN_STEPS} GPUs")),
        (plan.model.sequence > longest, "sequence", format!("sequences of over {longest} tokens on {}", plan.gpu)),
        (plan.groups.world() < LEAST_IN_STEPS, "scale", format!("steps on under {LEAST_IN_STEPS} GPUs")),
        (sequence < SHORTEST_SEQUENCE, "sequence", format!("sequences of under {SHORTEST_SEQUENCE} tokens")),
        (plan.model.parameters() < 1e9 * least, "weights", format!("such models of under {least} B weights")),
        (!is_usual_shape, "shape", format!("{layers} layers of hidden size {hidden}")),
        (spread > MOST_UNEVEN, "stage_layers", format!("stages that differ by over {MOST_UNEVEN} layers")),
        (stages > MOST_STAGES, "pipeline", format!("pipelines of over {MOST_STAGES} stages")),
        (plan.microbatches() < stages, "microbatches", "fewer microbatches than stages".into()),
        (is_large_micro, "micro_batch", format!("microbatches of over {MOST_MICRO_BATCH} samples")),
        (is_split_short, "context", format!("context groups that leave a rank under {CHECKED_CONTEXT} tokens")),
        (!heads.is_multiple_of(tensor), "heads", "tensor groups that do not divide the heads".into()),
        (crosses_hosts(tensor), "tensor", "tensor groups across hosts".into()),
        (gathers_far, "sharding", "full sharding across hosts".into()),
        (plan.model.latent.is_some(), "latent_attention", "latent attention".into()),
        (plan.training.efficiency.is_some(), "efficiency", "the given efficiency".into()),
    ]
}

impl Accuracy {
    /// Says what the constants of a file were fitted to. Their error counts only for the `asked` kind of call or step.
    fn tell_of_fit(&mut self, file: &str, options: &Options, asked: Option<String>, doubts: &mut Doubts) {
        let fits = fits(&options.constants);
        let counted: Vec<_> = fits.iter().map(|(_, counted, _)| counted.as_str()).collect();
        self.lines.push(format!("The constants are from {file}, not the built-in ones"));
        self.lines.push(if counted.is_empty() {
            "That file does not say what they were fitted to".into()
        } else {
            format!("They were fitted to {}", counted.join(", "))
        });
        let Some(asked) = asked else { return };
        // The fit's measurements take the place of the published ones.
        doubts.retain(|&(_, key, _)| !matches!(key, "steps" | "collective"));
        match fits.iter().find(|(kind, ..)| *kind == asked) {
            None => doubts.push((true, "fit", format!("{asked} with these constants"))),
            Some((_, counted, error)) if doubts.is_empty() && options.library == Library::Nccl => {
                self.fit_error_percent = Some(*error);
                self.lines.push(format!("The fit is {error} % off on its own {counted}; expect more on others"));
            }
            Some(_) => {}
        }
    }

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
        if let Some(file) = &options.constants.file {
            let asked = match subject {
                Subject::Call(operation, _, gpus) => Some(CallKind::of(cluster, operation, gpus).to_string()),
                Subject::Step(plan) => Some(kind(plan).to_string()),
                Subject::Groups | Subject::File => None,
            };
            accuracy.tell_of_fit(file, options, asked, &mut doubts);
        }
        accuracy.unchecked = doubts.iter().map(|&(_, key, _)| key).collect();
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
