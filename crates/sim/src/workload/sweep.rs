//! Ranks the ways to lay a model out on a cluster.

use serde::Serialize;

use super::{Breakdown, Model, Training};
use crate::error::error;
use crate::{Axis, Cluster, Options, Parallelism, Result, Simulator};

/// One way, and what a step then takes.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Layout {
    /// The sizes of the groups.
    #[serde(flatten)]
    pub parallelism: Parallelism,
    /// How many pass the pipeline.
    pub microbatches: u32,
    /// The step.
    pub total_us: f64,
    /// Of all GPUs together.
    pub tokens_per_s: f64,
    /// The model's operations as a share of what all GPUs could do at their peak in that time.
    pub utilization: f64,
    /// An estimate for the fullest GPU.
    pub memory_gib: f64,
    /// The busiest stage's time.
    #[serde(flatten)]
    pub breakdown: Breakdown,
}

/// The layouts of a model on a cluster.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Sweep {
    /// The fastest first.
    pub layouts: Vec<Layout>,
    /// How many more would not fit the GPUs' memory.
    pub too_large: usize,
}

fn divisors(number: u32, most: u32) -> impl Iterator<Item = u32> {
    (1..=number.min(most)).filter(move |&divisor| number.is_multiple_of(divisor))
}

impl Model {
    /// Simulates every layout of `world` GPUs whose tensor groups stay within hosts, and that fits the model, the batch
    /// and the memory. Layouts without a pipeline do not interleave.
    ///
    /// # Errors
    ///
    /// If there is none.
    pub fn sweep(&self, cluster: &Cluster, world: u32, options: &Options, training: &Training) -> Result<Sweep> {
        self.check(training)?;
        let room_gib = cluster.gpu.datasheet().memory_gib;
        let mut all = Vec::new();
        let mut obstacle = None;
        for tensor in divisors(cluster.gpus_per_node(), world).filter(|&tensor| world.is_multiple_of(tensor)) {
            for stages in divisors(world / tensor, self.layers) {
                let training = Training { interleave: if stages == 1 { 1 } else { training.interleave }, ..*training };
                for expert in divisors(world / tensor / stages, self.experts) {
                    let groups = Parallelism::new(world, tensor, stages, expert)?;
                    match self.microbatches(&groups, &training) {
                        Ok(count) => all.push((groups, training, count, self.memory_gib(&groups, &training, count))),
                        Err(cause) => obstacle = obstacle.or(Some(cause)),
                    }
                }
            }
        }
        let least_gib = all.iter().map(|&(.., memory_gib)| memory_gib).reduce(f64::min);
        let too_large = all.extract_if(.., |&mut (.., memory_gib)| memory_gib > room_gib).count();
        if all.is_empty() {
            let memory =
                least_gib.map(|least| format!("the smallest needs about {least:.0} GiB of a GPU's {room_gib}"));
            return Err(error!(
                "no layout fits {world} GPUs: {}",
                memory.or(obstacle.map(|it| it.0)).unwrap_or_default()
            ));
        }
        let simulator = Simulator::new(cluster, Options { progress: |_, _| {}, ..options.clone() })?;
        let mut layouts = Vec::new();
        for &(parallelism, training, microbatches, memory_gib) in &all {
            (options.progress)("the layouts", layouts.len() as f64 / all.len() as f64);
            let mut step = self.workload(cluster.gpu, parallelism, &training)?.run(&simulator, false)?;
            let work_us = self.ideal_us(cluster.gpu, &training)
                * f64::from(microbatches)
                * f64::from(parallelism.size(Axis::Data));
            let total_us = step.total_us;
            let breakdown = step.stages.swap_remove(step.busiest_stage);
            let utilization = work_us / f64::from(world) / total_us;
            let tokens_per_s = self.tokens_per_s(&training, world, total_us);
            layouts.push(Layout {
                parallelism,
                microbatches,
                total_us,
                tokens_per_s,
                utilization,
                memory_gib,
                breakdown,
            });
        }
        layouts.sort_by(|one, other| one.total_us.total_cmp(&other.total_us));
        Ok(Sweep { layouts, too_large })
    }
}
