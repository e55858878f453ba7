//! A graph laid on the cluster, once for each group and order that runs it.

use rustc_hash::FxHashMap;
use tutti_plan::MAX_LANES;

use crate::Result;
use crate::cluster::{Climb, Router, Use};
use crate::graph::{FABRIC_SWITCH, Graph, Message};
use crate::pace::{HOPS, Hops};

/// One group in one [order](crate::schedules::HostMap::turned).
pub(crate) struct Instance {
    pub group: u32,
    pub order: u32,
    /// The GPU of each member.
    gpus: Vec<u32>,
    /// The route of each in-network reduction, by its step. The route's load is counted on the messages of one member,
    /// whose GPU is stored with it.
    climbs: FxHashMap<u32, (u32, Climb)>,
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
    pub fn new(router: &Router, graph: &Graph, [group, order]: [u32; 2], gpus: Vec<u32>) -> Result<Self> {
        let mut members = FxHashMap::<u32, Vec<u32>>::default();
        if router.cluster.collnet {
            for message in graph.messages.iter().filter(|message| message.ends[1] == FABRIC_SWITCH) {
                members.entry(message.steps[1]).or_default().push(gpus[message.ends[0] as usize]);
            }
        }
        let climb = |(step, gpus): (u32, Vec<u32>)| Ok((step, (gpus[0], router.climb(&gpus)?)));
        Ok(Self { group, order, gpus, climbs: members.into_iter().map(climb).collect::<Result<_>>()? })
    }

    pub fn ends(&self, message: &Message) -> [u32; 2] {
        message.ends.map(|end| self.gpus.get(end as usize).copied().unwrap_or(end))
    }
}

impl Placed<'_> {
    /// Adds a message's links, and returns what one turn of it counts for.
    pub fn route(&self, instance: &Instance, message: &Message, uses: &mut Vec<Use>) -> Result<Hops> {
        let ends = instance.ends(message);
        let mut delay_us = self.router.route(ends, self.pxn, instance.order, uses)?;
        if let Some(side) = ends.iter().position(|&end| end == FABRIC_SWITCH) {
            let (booked, climb) = &instance.climbs[&message.steps[side]];
            delay_us += climb.delay_us;
            if ends[1 - side] == *booked {
                uses.extend(climb.uses.iter().map(|&it| Use { link: it.link ^ u32::from(side == 0), ..it }));
            }
        }
        Ok(Hops::of(message, ends, self.router.cluster, delay_us))
    }

    /// What each message adds to a chain. Over many turns a chain meets all of a lane's links, so a message that stands
    /// for several turns takes their mean.
    pub fn hops(&self, instance: &Instance) -> Result<Vec<Hops>> {
        let mut uses = Vec::new();
        let mut sums = [([0.0_f64; HOPS], 0.0_f64); MAX_LANES];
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
