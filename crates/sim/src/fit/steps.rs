//! Measured training steps, and the constants of computation that fit them.
//!
//! Each generation of GPU is fitted by itself. Its dense models set all constants but those of layers with experts,
//! which its mixtures of experts then set. Every model has the same weight, however many runs it has.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::Score;
use super::calls::Setup;
use super::search::search;
use super::sheet::{self, Row};
use crate::accuracy::StepKind;
use crate::constants::Owner;
use crate::error::{ensure, error};
use crate::text::{quoted, same_name};
use crate::workload::{Model, Plan, Precision, Recompute, Sharding, Timer, Training};
use crate::{Blueprint, Cluster, Constants, Gpu, Library, Options, Parallelism, Result, Simulator};

const TRIALS: [u32; 2] = [2500, 500];

pub(super) struct Run {
    name: String,
    model: Model,
    cluster: Cluster,
    groups: Parallelism,
    training: Training,
    measured_us: f64,
}

fn model(row: &Row) -> Result<Model> {
    let usual = Model::new(row.needed("layers", Row::whole)?, row.needed("hidden", Row::whole)?);
    let heads: u32 = row.whole("heads")?.unwrap_or(usual.heads);
    let head: u32 = row.whole("head_dim")?.unwrap_or(usual.hidden / heads.max(1));
    let is_gated = row.flag("gated")?.unwrap_or(false);
    Ok(Model {
        name: row.text("model").ok_or_else(|| error!("the row has no model"))?.into(),
        heads,
        query: head.saturating_mul(heads),
        key_value: head.saturating_mul(row.whole("kv_heads")?.unwrap_or(heads)),
        feed_forward: row.whole("ffn")?.unwrap_or(usual.feed_forward),
        is_gated,
        is_tied: !is_gated,
        experts: row.whole("experts")?.unwrap_or(1),
        top_k: row.whole("top_k")?.unwrap_or(1),
        vocabulary: row.whole("vocab")?.unwrap_or(usual.vocabulary),
        sequence: row.needed("seq", Row::whole)?,
        ..usual
    })
}

fn training(row: &Row) -> Result<Training> {
    let usual = Training::default();
    // Recipes of fp8 have many names, such as `mxfp8` and `fp8-cs`.
    let precision = match row.text("precision").map(str::to_ascii_lowercase) {
        Some(name) if name.contains("fp8") => Precision::Fp8,
        Some(name) if name != "fp16" => name.parse()?,
        _ => Precision::Bf16,
    };
    let is_fsdp = row.text("sharding").is_some_and(|name| same_name(name, "fsdp"));
    Ok(Training {
        global_batch: Some(row.needed("global_batch", Row::whole)?),
        micro_batch: row.whole("micro_batch")?.unwrap_or(1),
        interleave: row.whole("vpp")?.unwrap_or(1),
        precision,
        recompute: row.named("recompute")?.unwrap_or(Recompute::None),
        sharding: if is_fsdp { Sharding::Full } else { row.named("sharding")?.unwrap_or(usual.sharding) },
        is_sequence_parallel: row.flag("seq_parallel")?.unwrap_or(true),
        ..usual
    })
}

impl Run {
    fn new(row: &Row, setup: &Setup, step_s: f64) -> Result<Self> {
        ensure!((1e-6..1e6).contains(&step_s), "{step_s} is not a time in seconds");
        let name = row.text("gpu").ok_or_else(|| error!("the row has no gpu"))?;
        let gpu = Gpu::in_name(name).ok_or_else(|| error!("{} is not a known GPU", quoted(name)))?;
        ensure!(
            !gpu.is_card_in(name),
            "{} is a PCIe card, which is slower than the {gpu} with NVLink; write {gpu} to take it for that",
            quoted(name)
        );
        let gpus: u32 = row.needed("gpus", Row::whole)?;
        let host = setup.host(gpu);
        let size = |name| row.whole(name).map(|size| size.unwrap_or(1));
        let model = model(row)?;
        let run = Self {
            name: format!("{}, line {}", model.name, row.line),
            model,
            cluster: Blueprint { nodes: gpus.div_ceil(host.gpus_per_node.max(1)), ..host }.build()?,
            groups: Parallelism::folded(gpus, [size("tp")?, size("pp")?, size("cp")?, size("ep")?], row.whole("etp")?)?,
            training: training(row)?,
            measured_us: 1e6 * step_s,
        };
        run.plan()?;
        Ok(run)
    }

    fn plan(&self) -> Result<Plan<'_>> {
        Plan::new(&self.model, self.cluster.gpu, self.groups, self.training.clone())
    }

    pub fn kind(&self) -> StepKind {
        StepKind::of(&self.model, self.cluster.gpu, self.training.precision)
    }

    pub fn owner(&self) -> Owner {
        Owner::Compute(self.cluster.gpu.generation())
    }

    fn simulator(&self, constants: &Constants) -> Result<Simulator<'_>> {
        Simulator::new(
            &self.cluster,
            Options { library: Library::Nccl, constants: constants.clone(), ..Options::default() },
        )
    }

    pub fn score(&self, constants: &Constants) -> Result<Score> {
        let step = self.plan()?.workload(constants).run_briefly(&self.simulator(constants)?)?;
        let error = 100.0 * (step.total_us / self.measured_us - 1.0).abs();
        Ok(Score { name: self.name.clone(), error, large_error: None, cluster: Some(self.cluster.to_string()) })
    }
}

/// The runs of a file that have a time.
pub(super) fn read(path: &Path, setup: &Setup, notes: &mut Vec<String>) -> Result<Vec<Run>> {
    let needed = ["model", "layers", "hidden", "gpu", "gpus", "global_batch", "seq", "step_s"];
    let (file, rows) = sheet::read(path, &needed)?;
    let mut runs = Vec::new();
    for row in &rows {
        let run = row.real("step_s").and_then(|time| time.map(|step_s| Run::new(row, setup, step_s)).transpose());
        runs.extend(run.map_err(|cause| cause.at(&file, row.line))?);
    }
    if runs.len() < rows.len() {
        notes.push(format!("{file} has {} rows without step_s, which are left out", rows.len() - runs.len()));
    }
    Ok(runs)
}

/// Adds the mean of each kind of dense step, and the median of those with experts.
pub(super) fn with_summaries(runs: &[Run], mut scores: Vec<Score>) -> Vec<Score> {
    let mut kinds = BTreeMap::<StepKind, Vec<f64>>::new();
    for (run, score) in runs.iter().zip(&scores) {
        kinds.entry(run.kind()).or_default().push(score.error);
    }
    for (kind, mut errors) in kinds {
        errors.sort_by(f64::total_cmp);
        let count = errors.len();
        let (measure, error) = match kind.has_experts {
            true => ("median", f64::midpoint(errors[(count - 1) / 2], errors[count / 2])),
            false => ("mean", errors.iter().sum::<f64>() / count as f64),
        };
        scores.push(Score { name: format!("{measure} of {count} {kind}"), error, large_error: None, cluster: None });
    }
    scores
}

/// Fits the runs of one generation that all have experts or all have none.
fn fit_alike(runs: &[&Run], start: &Constants, has_experts: bool) -> Result<Constants> {
    let simulators = runs.iter().map(|run| run.simulator(start)).collect::<Result<Vec<_>>>()?;
    let plans = runs.iter().map(|run| run.plan()).collect::<Result<Vec<_>>>()?;
    let mut timers: Vec<_> = simulators.iter().map(Timer::new).collect();
    // The search goes by the formula, times how far the simulation is from it at the start.
    let mut scales = Vec::new();
    for (at, plan) in plans.iter().enumerate() {
        let workload = plan.workload(start);
        let simulated_us = workload.run_briefly(&simulators[at])?.total_us;
        scales.push(simulated_us / timers[at].estimate_us(&workload)? / runs[at].measured_us);
    }
    let runs_of = |model: &Model| runs.iter().filter(|run| run.model.name == model.name).count() as f64;
    let is_free = |owner: Owner, name: &str| owner == runs[0].owner() && name.starts_with("expert_") == has_experts;
    let loss = |at: usize, constants: &Constants, _: Option<&[Owner]>| {
        let ratio = scales[at] * timers[at].estimate_us(&plans[at].workload(constants))?;
        Ok(Some(ratio.ln().abs() / runs_of(&runs[at].model)))
    };
    search(start, is_free, TRIALS[usize::from(has_experts)], runs.len(), loss)
}

pub(super) fn fit(runs: &[&Run], start: &Constants, progress: fn(&str, f64)) -> Result<Constants> {
    let kind = |run: &Run| (run.cluster.gpu.generation(), run.model.experts > 1);
    let kinds: BTreeSet<_> = runs.iter().map(|run| kind(run)).collect();
    let mut fitted = start.clone();
    for (at, &own) in kinds.iter().enumerate() {
        progress("fitting the steps", at as f64 / kinds.len() as f64);
        fitted = fit_alike(&Vec::from_iter(runs.iter().copied().filter(|run| kind(run) == own)), &fitted, own.1)?;
    }
    Ok(fitted)
}

pub(super) fn held_out_scores(runs: &[Run], start: &Constants, progress: fn(&str, f64)) -> Result<Vec<Score>> {
    let mut fitted = BTreeMap::new();
    let mut scores = Vec::new();
    for (at, run) in runs.iter().enumerate() {
        progress("leaving out each model", at as f64 / runs.len() as f64);
        let key = (run.cluster.gpu.generation(), &run.model.name);
        let constants = match fitted.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let others = runs.iter().filter(|it| it.owner() == run.owner() && it.model.name != run.model.name);
                unknown.insert(fit(&Vec::from_iter(others), start, |_, _| {})?)
            }
        };
        scores.push(run.score(constants)?);
    }
    Ok(scores)
}
