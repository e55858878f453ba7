//! The route of a message that a proxy thread deals out over all its host's rails, in equal stripes.

use rustc_hash::FxHashMap;

use super::{Router, Use};
use crate::Result;
use crate::cluster::Routing;
use crate::cluster::pools::scramble;

/// The most links that are remembered, which take 32 MiB.
const MOST_USES: usize = 1 << 22;

/// Routes that have been worked out. Under adaptive routing, all ranks of two hosts have the same one.
#[derive(Default)]
pub(super) struct Stripes {
    /// By the two hosts, the links in `uses` and the delay of the cables.
    routes: FxHashMap<[u32; 2], (std::ops::Range<usize>, f64)>,
    uses: Vec<Use>,
}

impl Router<'_> {
    /// Adds the fabric's links between two GPUs, and returns the delay of the slowest rail.
    pub(super) fn striped(&self, ends: [u32; 2], salt: u32, uses: &mut Vec<Use>) -> Result<f64> {
        if self.cluster.routing == Routing::Hashed {
            // Each pair of ranks has connections of its own.
            return self.over_all_rails(ends, scramble((salt, ends)) as u32, uses);
        }
        let hosts = ends.map(|gpu| self.cluster.host(gpu));
        let stripes = &mut *self.stripes.borrow_mut();
        if !stripes.routes.contains_key(&hosts) {
            if stripes.uses.len() > MOST_USES {
                stripes.routes.clear();
                stripes.uses.clear();
            }
            let start = stripes.uses.len();
            let delay_us = self.over_all_rails(ends, salt, &mut stripes.uses)?;
            stripes.routes.insert(hosts, (start..stripes.uses.len(), delay_us));
        }
        let (links, delay_us) = stripes.routes[&hosts].clone();
        uses.extend_from_slice(&stripes.uses[links]);
        Ok(delay_us)
    }

    fn over_all_rails(&self, ends: [u32; 2], salt: u32, uses: &mut Vec<Use>) -> Result<f64> {
        let rails = self.cluster.rails;
        let start = uses.len();
        let mut delay_us = 0.0_f64;
        for rail in 0..rails {
            let ports = ends.map(|gpu| self.port(gpu, rail).0);
            delay_us = delay_us.max(self.across(ports, salt, uses)?);
        }
        uses[start..].iter_mut().for_each(|it| it.weight /= rails as f32);
        Ok(delay_us)
    }
}
