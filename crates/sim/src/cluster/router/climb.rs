//! A reduction in the fabric's switches, above the leaves.
//!
//! Every switch folds what comes from below and passes one copy up, as far as the lowest tier that joins all ranks.
//! Whatever the routing, the copy is spread over the switch's links up in proportion to their rates.

use std::collections::BTreeMap;

use super::{Edge, Router, Use};
use crate::Result;
use crate::error::ensure;

/// The way up. The result comes down the same links.
pub(crate) struct Climb {
    /// For all ranks together.
    pub uses: Vec<Use>,
    pub delay_us: f64,
}

impl Router<'_> {
    pub fn climb(&self, gpus: &[u32]) -> Result<Climb> {
        let ports: Vec<_> = gpus.iter().map(|&gpu| self.port(gpu, self.cluster.rail(gpu)).0).collect();
        let widest = ports.iter().try_fold(0, |most, &port| self.depth(port, ports[0]).map(|depth| depth.max(most)))?;
        let heights = self.heights.get_or_init(|| self.distances_from(0..self.cluster.ports()));
        // The share of the buffer that each vertex of a tier holds.
        let mut held: BTreeMap<_, _> = ports.iter().map(|&port| (port, 1.0)).collect();
        let mut climb = Climb { uses: Vec::new(), delay_us: 0.0 };
        for height in 0..=widest.div_ceil(2) {
            let mut above = BTreeMap::new();
            let mut delay_us = 0.0_f64;
            for (vertex, share) in held {
                let is_up = |edge: &&Edge| heights[self.pools[edge.to as usize] as usize] == height;
                let ups = self.edges[vertex as usize].iter().filter(is_up);
                let total: f64 = ups.clone().map(|edge| self.rates[edge.link as usize]).sum();
                for &Edge { to, link } in ups {
                    let weight = share * self.rates[link as usize] / total;
                    above.entry(to).and_modify(|most: &mut f64| *most = most.max(weight)).or_insert(weight);
                    if height > 0 {
                        climb.uses.push(Use { link, weight: weight as f32 });
                        delay_us = delay_us.max(self.trunk(link).delay_us);
                    }
                }
            }
            ensure!(!above.is_empty(), "the fabric cannot reduce: no switch lies above all these ranks");
            held = above;
            climb.delay_us += delay_us;
        }
        Ok(climb)
    }
}
