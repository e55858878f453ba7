//! One collective at many sizes. Each algorithm that they get is unrolled once, and large ones side by side.

use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::{Fidelity, Operation, Prediction, Result, Simulator, Team};

/// The ranks that are unrolled at once. An allreduce takes about 4 KiB for each, so this keeps to 2 GiB.
const MOST_RANKS: usize = 400_000;
/// Fewer are unrolled in about the time that another thread needs to prepare the cluster.
const LEAST_RANKS: usize = 1024;

impl Team<'_> {
    /// As [`Self::predict`], for each size in order.
    ///
    /// # Errors
    ///
    /// That of the first size that has one.
    pub fn predict_sizes(&self, operation: Operation, sizes: &[u64]) -> Result<Vec<Prediction>> {
        let cluster = self.simulator.cluster();
        let options = &self.simulator.options;
        let groups = &self.groups;
        let mut batches = Vec::<(String, Vec<usize>)>::new();
        for (at, &bytes) in sizes.iter().enumerate() {
            let algorithm = self.choose(operation, bytes)?.algorithm;
            self.admit(operation, bytes)?;
            match batches.iter_mut().find(|(known, _)| *known == algorithm) {
                Some((_, batch)) => batch.push(at),
                None => batches.push((algorithm, vec![at])),
            }
        }
        // This team takes the last size, so that it can tell that call's busiest links at once.
        batches.sort_by_key(|(_, batch)| std::cmp::Reverse(batch.last().copied()));
        let next = AtomicUsize::new(1);
        let done = AtomicUsize::new(0);
        let work = |team: &Team, first: usize| {
            let mine = std::iter::once(first).chain(std::iter::repeat_with(|| next.fetch_add(1, Relaxed)));
            let predict = |&at: &usize| {
                let prediction = team.predict(operation, sizes[at]);
                (options.progress)("the sizes", (done.fetch_add(1, Relaxed) + 1) as f64 / sizes.len() as f64);
                (at, prediction)
            };
            mine.map_while(|batch| batches.get(batch)).flat_map(|(_, batch)| batch).map(predict).collect::<Vec<_>>()
        };
        let help = || {
            let simulator = Simulator::new(cluster, options.clone())?;
            Ok(work(&Team::new(&simulator, groups.clone()), next.fetch_add(1, Relaxed)))
        };
        let ranks = groups.iter().map(Vec::len).sum::<usize>();
        let threads = match options.fidelity {
            Fidelity::Analytical if ranks >= LEAST_RANKS => {
                std::thread::available_parallelism().map_or(1, NonZero::get)
            }
            _ => 1,
        };
        let threads = threads.min(batches.len()).min(MOST_RANKS / cluster.gpus() as usize);
        std::thread::scope(|scope| {
            let others: Vec<_> = (1..threads).map(|_| scope.spawn(help)).collect();
            let mut all = work(self, 0);
            for other in others {
                all.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
            }
            all.sort_by_key(|&(at, _)| at);
            all.into_iter().map(|(_, prediction)| prediction).collect()
        })
    }
}
