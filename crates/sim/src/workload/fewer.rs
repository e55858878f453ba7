//! Whether a job is better off with fewer GPUs, because its own number divides badly.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{Layout, Model, Search};
use crate::{Cluster, Options};

/// A number of GPUs is rounded down to multiples of at least this part of it.
const FINEST_PART: u64 = 16;

/// A smaller job that trains faster than the one that was asked about, or that has a layout where that has none.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Fewer {
    /// How many GPUs it has.
    pub gpus: u32,
    /// Its fastest layout.
    pub layout: Layout,
}

/// Rounder numbers than `world`, the largest first. They divide by powers of two, by the given sizes, or by the batch.
fn rounder(world: u32, search: &Search) -> impl Iterator<Item = u32> {
    let odd = |size: Option<u32>| size.filter(|&it| it > 0).map_or(1, |it| u64::from(it >> it.trailing_zeros()));
    let fixed = search.sizes.into_iter().map(odd).fold(1, u64::saturating_mul);
    let world = u64::from(world);
    let mut numbers = BTreeSet::new();
    for unit in [fixed, fixed.saturating_mul(odd(search.training.global_batch))] {
        let steps = (0..32).map(|power| unit.saturating_mul(1 << power));
        let steps = steps.filter(|step| (world.div_ceil(FINEST_PART)..world).contains(step));
        numbers.extend(steps.map(|step| world - world % step).filter(|&gpus| gpus < world));
    }
    numbers.into_iter().rev().map(|gpus| gpus as u32)
}

impl Model {
    /// Sweeps a few rounder numbers of GPUs than `world`, and gives the one that trains most tokens a second.
    ///
    /// It must beat `best`, the fastest layout of all the GPUs, if there is one. `cluster_of` gives a job's cluster.
    pub fn on_fewer_gpus(
        &self,
        world: u32,
        best: Option<&Layout>,
        cluster_of: impl Fn(u32) -> Option<Cluster>,
        options: &Options,
        search: &Search,
    ) -> Option<Fewer> {
        let mut found = None::<Fewer>;
        for gpus in rounder(world, search) {
            let rival = found.as_ref().map(|it| &it.layout).or(best);
            // So few GPUs would lose even at their peak rate.
            if rival.is_some_and(|it| f64::from(gpus) <= f64::from(it.parallelism.world()) * it.forecast.utilization) {
                break;
            }
            let to_beat = rival.map_or(0.0, |it| it.forecast.tokens_per_s);
            let has_whole_hosts = |it: &Cluster| gpus < it.gpus_per_node() || gpus.is_multiple_of(it.gpus_per_node());
            let Some(cluster) = cluster_of(gpus).filter(has_whole_hosts) else { continue };
            let Ok(mut sweep) = self.sweep(&cluster, gpus, options, search) else { continue };
            let layout = sweep.layouts.swap_remove(0);
            if layout.forecast.tokens_per_s > to_beat {
                found = Some(Fewer { gpus, layout });
            }
        }
        found
    }
}

impl Fewer {
    /// A sentence that sets it beside `best`, the fastest layout of all the GPUs.
    pub fn advice(&self, best: Option<&Layout>) -> String {
        let gpus = self.gpus;
        let step = crate::report::time(self.layout.total_us);
        let Some(best) = best else { return format!("Fewer GPUs fit: --gpus {gpus} takes {step} a step") };
        let gain = 100.0 * (self.layout.forecast.tokens_per_s / best.forecast.tokens_per_s - 1.0);
        format!("Fewer GPUs are faster: --gpus {gpus} takes {step} a step, and trains {gain:.1} % more tokens a second")
    }
}
