//! A graph laid on the cluster, once for each group and channel that runs it.

use tutti_plan::MAX_LANES;

use crate::Result;
use crate::cluster::{Router, Use};
use crate::graph::{Graph, Message};
use crate::pace::Hops;

/// One channel of one group.
pub(crate) struct Instance {
    pub group: u32,
    pub channel: u32,
    /// The GPU of each member.
    pub gpus: Vec<u32>,
}

pub(crate) struct Placed<'a> {
    pub router: &'a Router<'a>,
    pub graph: &'a Graph,
    pub instances: &'a [Instance],
    /// Each instance's share of its group's buffer.
    pub share: f64,
    pub pxn: bool,
}

impl Instance {
    pub fn ends(&self, message: &Message) -> [u32; 2] {
        message.ends.map(|end| self.gpus.get(end as usize).copied().unwrap_or(end))
    }
}

impl Placed<'_> {
    /// Adds a message's links, and returns what one turn of it counts for.
    pub fn route(&self, instance: &Instance, message: &Message, uses: &mut Vec<Use>) -> Result<Hops> {
        let ends = instance.ends(message);
        let delay_us = self.router.route(ends, self.pxn, instance.channel, uses)?;
        Ok(Hops::of(message, ends, self.router.cluster, delay_us))
    }

    /// What each message adds to a chain. Over many turns a chain meets all of a lane's links, so a message that stands
    /// for several turns takes their mean.
    pub fn hops(&self, instance: &Instance) -> Result<Vec<Hops>> {
        let (mut uses, mut sums) = (Vec::new(), [([0.0_f64; 7], 0.0_f64); MAX_LANES]);
        let mut all = Vec::with_capacity(self.graph.messages.len());
        for message in &self.graph.messages {
            uses.clear();
            let hops = self.route(instance, message, &mut uses)?;
            if message.turns > 1.0 {
                let (sum, count) = &mut sums[usize::from(message.lane)];
                sum.iter_mut().zip(hops.0).for_each(|(sum, amount)| *sum += f64::from(amount));
                *count += 1.0;
            }
            all.push(hops);
        }
        let means = sums.map(|(sum, count)| Hops(sum.map(|sum| (sum / count) as f32)));
        for (hops, message) in all.iter_mut().zip(&self.graph.messages).filter(|(_, message)| message.turns > 1.0) {
            *hops = means[usize::from(message.lane)] * message.turns;
        }
        Ok(all)
    }
}
