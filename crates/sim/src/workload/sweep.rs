//! Ranks the ways to lay a model out on a cluster.
//!
//! For each set of parallel sizes, a [formula](super::estimate) finds the best interleaving, micro batch, recomputation
//! and sharding that fit the memory. The best sets are then simulated as `tutti sim model` would.

use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde::Serialize;

use super::{Breakdown, Forecast, Model, Plan, Recompute, Sharding, Timer, Training};
use crate::error::{ensure, error};
use crate::{Axis, Cluster, Options, Parallelism, Result, Simulator};

/// How many sets of sizes are simulated at least. More are, until no estimate beats the first of them.
const SIMULATED: usize = 16;
/// A context group leaves each rank at least so many tokens of a sample. With fewer, attention cannot hide its calls.
const LEAST_CONTEXT: u32 = 1024;
/// The same in the published runs that the model of kernels was checked with. A layout that leaves fewer is ranked
/// only if it beats all others by more than the model's error.
pub(crate) const CHECKED_CONTEXT: u32 = 4096;
const CLEAR_GAIN: f64 = 1.05;
const MICRO_BATCHES: [u32; 5] = [1, 2, 4, 8, 16];
const MOST_INTERLEAVE: u32 = 32;
/// The GPUs of all the simulators that work side by side, which keeps them to about 2 GiB.
const MOST_GPUS: u32 = 400_000;

/// What a sweep must keep to. It searches all that is not given.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Search {
    /// The batch, the precision and the other choices that are not searched.
    pub training: Training,
    /// The sizes of the tensor, pipeline, context and expert groups.
    pub sizes: [Option<u32>; 4],
    /// The ranks that share each expert.
    pub expert_tensor: Option<u32>,
    /// As in a [`Training`].
    pub micro_batch: Option<u32>,
    /// As in a [`Training`].
    pub interleave: Option<u32>,
    /// As in a [`Training`].
    pub recompute: Option<Recompute>,
    /// As in a [`Training`].
    pub sharding: Option<Sharding>,
    /// The tokens of the whole run.
    pub tokens: f64,
}

/// One set of sizes with its best choices, and what a step then takes.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Layout {
    /// The sizes of the groups.
    #[serde(flatten)]
    pub parallelism: Parallelism,
    /// The other choices.
    #[serde(flatten)]
    pub training: Training,
    /// How many pass the pipeline.
    pub microbatches: u32,
    /// The step.
    pub total_us: f64,
    /// What that means for the run.
    #[serde(flatten)]
    pub forecast: Forecast,
    /// The busiest stage's time.
    #[serde(flatten)]
    pub breakdown: Breakdown,
}

/// A set of sizes that is not ranked.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Dropped {
    /// The sizes of the groups.
    #[serde(flatten)]
    pub parallelism: Parallelism,
    /// `slower`, `context`, `memory` or `shape`.
    pub cause: &'static str,
    /// The same in words.
    pub why: String,
    /// Within a cause, those that come nearest are first.
    #[serde(skip)]
    distance: f64,
}

/// The layouts of a model on a cluster.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Sweep {
    /// The fastest first.
    pub layouts: Vec<Layout>,
    /// The other sets of sizes, by their causes.
    pub dropped: Vec<Dropped>,
    /// How many of those would not fit the GPUs' memory.
    pub too_large: usize,
}

fn divisors(number: u32, most: u32) -> impl Iterator<Item = u32> {
    (1..=number.min(most)).filter(move |&divisor| number.is_multiple_of(divisor))
}

fn given_or<T>(given: Option<T>, all: impl IntoIterator<Item = T>) -> Vec<T> {
    given.map_or_else(|| all.into_iter().collect(), |only| vec![only])
}

struct Sweeper<'a> {
    model: &'a Model,
    cluster: &'a Cluster,
    world: u32,
    options: &'a Options,
    search: &'a Search,
}

impl<'a> Sweeper<'a> {
    /// Tensor groups stay within an NVLink domain.
    fn sets(&self) -> Result<Vec<Parallelism>> {
        let Self { model, world, search, .. } = *self;
        let [tensor, stages, context, expert] = search.sizes;
        let least = |given: Option<u32>| given.unwrap_or(1);
        Parallelism::folded(world, search.sizes.map(least), Some(least(search.expert_tensor)))?;
        let mut sets = Vec::new();
        for tensor in given_or(tensor, divisors(self.cluster.gpus_per_domain(), world)) {
            let splits = if model.experts > 1 && tensor > 1 { vec![tensor, 1] } else { vec![tensor] };
            let splits = given_or(search.expert_tensor, splits);
            for stages in given_or(stages, divisors(world / tensor, model.layers)) {
                for context in
                    given_or(context, divisors(world / tensor / stages, (model.sequence / LEAST_CONTEXT).max(1)))
                {
                    for expert in given_or(expert, divisors(model.experts, world)) {
                        let sizes = [tensor, stages, context, expert];
                        sets.extend(
                            splits.iter().filter_map(|&split| Parallelism::folded(world, sizes, Some(split)).ok()),
                        );
                    }
                }
            }
        }
        Ok(sets)
    }

    /// The choices to try, apart from recomputation.
    fn trainings(&self, groups: Parallelism) -> Vec<Training> {
        let search = self.search;
        let stages = groups.size(Axis::Pipeline);
        let most = ((self.model.layers + 2) / stages).clamp(1, MOST_INTERLEAVE);
        let interleaves = if stages == 1 { vec![1] } else { given_or(search.interleave, 1..=most) };
        // Full sharding in a pipeline is no different from sharding the optimiser.
        let shardings = [Sharding::Optimizer, Sharding::None, Sharding::Full];
        let shardings =
            given_or(search.sharding, shardings.into_iter().filter(|&it| it != Sharding::Full || stages == 1));
        let global_batch =
            search.training.global_batch.or(Some(self.world.saturating_mul(search.micro_batch.unwrap_or(1))));
        let mut all = Vec::new();
        for micro_batch in given_or(search.micro_batch, MICRO_BATCHES) {
            for &interleave in &interleaves {
                let like = Training { global_batch, micro_batch, interleave, ..search.training.clone() };
                all.extend(shardings.iter().map(|&sharding| Training { sharding, ..like.clone() }));
            }
        }
        all
    }

    /// The best plan for one set of sizes by the formula, and its estimate.
    fn best<'b>(&self, simulator: &'b Simulator<'b>, groups: Parallelism) -> Result<Result<(Plan<'a>, f64), Dropped>> {
        let dropped = |cause, why, distance| Ok(Err(Dropped { parallelism: groups, cause, why, distance }));
        let tensor = groups.size(Axis::Tensor);
        if self.search.sizes[0].is_none() && !self.model.heads.is_multiple_of(tensor) {
            return dropped("shape", format!("tensor {tensor} does not divide the {} heads", self.model.heads), 0.0);
        }
        let mut timer = Timer::new(simulator);
        let mut best = None::<(Plan, f64)>;
        let mut least_gib = f64::INFINITY;
        let mut obstacle = None;
        for training in self.trainings(groups) {
            let mut plan = match Plan::new(self.model, self.cluster.gpu, groups, training) {
                Ok(plan) => plan,
                Err(cause) => {
                    obstacle.get_or_insert(cause.0);
                    continue;
                }
            };
            // Megatron-LM interleaves only whole rounds of microbatches.
            let microbatches = plan.microbatches();
            if plan.training.interleave > 1 && !microbatches.is_multiple_of(groups.size(Axis::Pipeline)) {
                obstacle
                    .get_or_insert(format!("interleaving needs stages that divide the {microbatches} microbatches"));
                continue;
            }
            // More recomputation is never faster, so the least that fits is the best.
            let fits = |recompute: Recompute| {
                plan.training.recompute = recompute;
                let memory = plan.memory();
                least_gib = least_gib.min(memory.total_gib());
                memory.fits()
            };
            if given_or(self.search.recompute, Recompute::ALL.iter().copied()).into_iter().any(fits) {
                let estimate_us = timer.estimate_us(&plan.workload(&self.options.constants))?;
                if best.as_ref().is_none_or(|&(_, best_us)| estimate_us < best_us) {
                    best = Some((plan, estimate_us));
                }
            }
        }
        let capacity_gib = self.cluster.gpu.datasheet().memory_gib;
        match best {
            Some(best) => Ok(Ok(best)),
            None if least_gib.is_finite() => dropped(
                "memory",
                format!("needs at least {:.0} GiB of a GPU's {capacity_gib}", least_gib.ceil()),
                least_gib,
            ),
            None => dropped("shape", obstacle.unwrap_or_default(), 0.0),
        }
    }

    /// Takes out the plans whose context groups are larger than was checked, unless they clearly gain by it.
    fn drop_short_contexts(&self, plans: &mut Vec<(Plan, f64)>) -> Vec<Dropped> {
        let context = |plan: &Plan| plan.groups.size(Axis::Context);
        let tokens = |plan: &Plan| self.model.sequence / context(plan);
        let is_short = |plan: &Plan| context(plan) > 1 && tokens(plan) < CHECKED_CONTEXT;
        let best_us = plans.iter().filter(|(plan, _)| !is_short(plan)).map(|it| it.1).fold(f64::INFINITY, f64::min);
        let short = plans.extract_if(.., |(plan, estimate_us)| is_short(plan) && CLEAR_GAIN * *estimate_us > best_us);
        let dropped = |(plan, estimate_us): (Plan, f64)| {
            let why = format!(
                "at {:.2} s, gains too little to leave a rank only {} tokens",
                estimate_us / 1e6,
                tokens(&plan)
            );
            Dropped { parallelism: plan.groups, cause: "context", why, distance: estimate_us }
        };
        short.map(dropped).collect()
    }

    fn simulate<'b>(&self, simulator: &'b Simulator<'b>, plan: &Plan) -> Result<Layout> {
        let mut step = plan.workload(&self.options.constants).run_briefly(simulator)?;
        Ok(Layout {
            parallelism: plan.groups,
            training: plan.training.clone(),
            microbatches: step.microbatches,
            total_us: step.total_us,
            forecast: plan.forecast(step.total_us, self.search.tokens),
            breakdown: step.stages.swap_remove(step.busiest_stage),
        })
    }

    /// Does some work for each item on all cores, and keeps the order.
    fn on_all_cores<T: Sync, R: Send>(
        &self,
        task: &str,
        items: &[T],
        work: impl for<'b> Fn(&'b Simulator<'b>, &T) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        let next = AtomicUsize::new(0);
        let worker = || {
            let simulator = Simulator::new(self.cluster, Options { progress: |_, _| {}, ..self.options.clone() })?;
            let mut results = Vec::new();
            loop {
                let at = next.fetch_add(1, Relaxed);
                let Some(item) = items.get(at) else { return Ok(results) };
                (self.options.progress)(task, at as f64 / items.len() as f64);
                results.push((at, work(&simulator, item).inspect_err(|_| next.store(items.len(), Relaxed))?));
            }
        };
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let threads = cores.min(items.len()).min((MOST_GPUS / self.cluster.gpus()).max(1) as usize);
        let mut all = Vec::new();
        std::thread::scope(|scope| -> Result<()> {
            for thread in Vec::from_iter((0..threads).map(|_| scope.spawn(worker))) {
                let results: Result<Vec<_>> = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                all.extend(results?);
            }
            Ok(())
        })?;
        all.sort_by_key(|&(at, _)| at);
        Ok(all.into_iter().map(|(_, result)| result).collect())
    }
}

impl Model {
    /// Ranks the layouts of `world` GPUs that fit the model, the batch and the memory.
    ///
    /// # Errors
    ///
    /// If there is none.
    pub fn sweep(&self, cluster: &Cluster, world: u32, options: &Options, search: &Search) -> Result<Sweep> {
        self.check()?;
        search.training.check(cluster.gpu)?;
        ensure!(search.training.stage_layers.is_none(), "a sweep shares out the layers itself");
        let sweeper = Sweeper { model: self, cluster, world, options, search };
        let mut plans = Vec::new();
        let mut dropped = Vec::new();
        for found in sweeper
            .on_all_cores("the search", &sweeper.sets()?, |simulator, &groups| sweeper.best(simulator, groups))?
        {
            match found {
                Ok(plan) => plans.push(plan),
                Err(set) => dropped.push(set),
            }
        }
        dropped.extend(sweeper.drop_short_contexts(&mut plans));
        dropped.sort_by(|one, other| one.cause.cmp(other.cause).then(one.distance.total_cmp(&other.distance)));
        if plans.is_empty() {
            let nearest = dropped
                .first()
                .map_or("no sizes divide them".into(), |it| format!("with {}, {}", it.parallelism, it.why));
            return Err(error!("no layout fits {world} GPUs: {}", nearest.replace(", needs", ", the smallest needs")));
        }
        let too_large = dropped.iter().filter(|set| set.cause == "memory").count();
        plans.sort_by(|one, other| one.1.total_cmp(&other.1));
        let mut layouts = Vec::<Layout>::new();
        // Faults and contention are not in the formula, so they can put an estimate ahead of all that were simulated.
        while plans
            .get(layouts.len())
            .is_some_and(|(_, estimate_us)| layouts.iter().all(|it| it.total_us > *estimate_us))
        {
            let batch = &plans[layouts.len()..plans.len().min(layouts.len() + SIMULATED)];
            batch.iter().try_for_each(|(plan, _)| plan.workload(&options.constants).admit(false).map(drop))?;
            layouts.extend(
                sweeper.on_all_cores("the layouts", batch, |simulator, (plan, _)| sweeper.simulate(simulator, plan))?,
            );
        }
        let slower = plans[layouts.len()..].iter().map(|(plan, estimate_us)| Dropped {
            parallelism: plan.groups,
            cause: "slower",
            why: format!("not among the fastest: a step is estimated at {:.2} s", estimate_us / 1e6),
            distance: *estimate_us,
        });
        dropped.splice(..0, slower);
        layouts.sort_by(|one, other| one.total_us.total_cmp(&other.total_us));
        Ok(Sweep { layouts, dropped, too_large })
    }
}
