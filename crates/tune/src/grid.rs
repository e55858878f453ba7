//! The numbers of hosts and of ranks a host that are tuned for, and which of a job's ranks stand for each.

use std::collections::HashMap;
use std::fs;

use tutti_plan::{Collective, Constraints, Query};
use tutti_runtime::Communicator;

use crate::Result;
use crate::digest;
use crate::stopwatch::greatest;

/// A shape of communicator. The job is cut into as many *groups* of that shape as it holds, and all run at once, as a
/// program's would.
pub struct Point {
    /// How many hosts it has.
    pub hosts: u32,
    /// How many ranks each of them has.
    pub ranks_per_host: u32,
    /// Each rank's group, if it is in one. Rank 0 always is.
    pub groups: Vec<Option<u32>>,
}

/// The points for a job whose ranks have these hosts, the smallest first. Empty lists of counts take the defaults.
pub fn points(labels: &[u32], hosts: &[u32], ranks_per_host: &[u32]) -> Result<Vec<Point>, String> {
    let mut members: Vec<Vec<usize>> = Vec::new();
    let mut places = HashMap::new();
    for (rank, label) in labels.iter().enumerate() {
        let place = *places.entry(label).or_insert(members.len());
        members.resize(members.len().max(place + 1), Vec::new());
        members[place].push(rank);
    }
    let all = members.len() as u32;
    let own = members[0].len() as u32;
    let most = members.iter().map(Vec::len).fold(0, usize::max) as u32;

    let mut shapes: Vec<(u32, u32)> = if hosts.is_empty() && ranks_per_host.is_empty() {
        let within = [2, 4, 8, own].into_iter().filter(|&ranks| ranks <= own).map(|ranks| (1, ranks));
        within.chain([(all, 1), (all, most)]).collect()
    } else {
        let or = |given: &[u32], whole| if given.is_empty() { vec![whole] } else { given.to_vec() };
        let ranks = or(ranks_per_host, most);
        or(hosts, all).into_iter().flat_map(|hosts| ranks.iter().map(move |&ranks| (hosts, ranks))).collect()
    };
    shapes.retain(|&shape| shape != (1, 1));
    shapes.sort_by_key(|&(hosts, ranks)| (u64::from(hosts) * u64::from(ranks), hosts));
    shapes.dedup();
    if shapes.is_empty() {
        return Err("a single rank has nothing to tune".into());
    }

    let point = |(hosts, ranks_per_host): (u32, u32)| {
        let mut point = Point { hosts, ranks_per_host, groups: vec![None; labels.len()] };
        if (hosts, ranks_per_host) == (all, most) {
            point.groups.fill(Some(0));
            return Ok(point);
        }
        let hosts = hosts as usize;
        let each = ranks_per_host as usize;
        let roomy: Vec<_> = members.iter().filter(|ranks| ranks.len() >= each).collect();
        if roomy.len() < hosts || own < ranks_per_host {
            let lack = if roomy.len() < hosts {
                format!("the job's hosts with that many ranks number {}", roomy.len())
            } else {
                format!("rank 0 must take part, and its host has only {own}")
            };
            return Err(format!("cannot tune for {hosts} x {each} ranks: {lack}"));
        }
        for block in roomy.chunks_exact(hosts) {
            for turn in 0..block.iter().map(|ranks| ranks.len() / each).fold(usize::MAX, usize::min) {
                let ranks = block.iter().flat_map(|ranks| &ranks[turn * each..][..each]);
                ranks.for_each(|&rank| point.groups[rank] = Some(block[0][turn * each] as u32));
            }
        }
        Ok(point)
    };
    shapes.into_iter().map(point).collect()
}

impl Point {
    /// The ranks that take part, and this one's group, if it is among them. All ranks of `world` must call it.
    pub(crate) fn communicators(&self, world: &Communicator) -> Result<Option<(Communicator, Communicator)>> {
        let group = world.split(self.groups[world.rank()], 0)?;
        // Groups that lie differently across NUMA nodes have other strategies, so only those like rank 0's take part.
        let outline = group.as_ref().map(|group| {
            let selection = group.selection();
            let strategies = |collective| {
                let query = Query { collective, ranks: group.size() as u32, bytes: 1 << 20, widening: 1 };
                format!("{:?}", Vec::from_iter(selection.placement.candidates(&query, &Constraints::default())))
            };
            digest((selection.key(Collective::Barrier), Collective::ALL.map(strategies)))
        });
        let [first] = greatest(world, [outline.filter(|_| world.rank() == 0).unwrap_or(0)])?;
        Ok(world.split((outline == Some(first)).then_some(0), 0)?.zip(group))
    }
}

/// Whether any two of the job's hosts have one kernel and one network namespace, so that no network lies between them.
/// All ranks of `world` must call it.
pub fn has_pretended_hosts(world: &Communicator) -> Result<bool> {
    if !world.spans_hosts() {
        return Ok(false);
    }
    let boot = fs::read("/proc/sys/kernel/random/boot_id").map_err(|_| world.hosts()[world.rank()]);
    let site = digest((boot, fs::read_link("/proc/self/ns/net").ok()));
    let alike = world.split(Some((site >> 33) as u32), 0)?.expect("every rank has a color");
    // Among thousands of hosts, two may get one color by chance.
    let [most, least] = greatest(&alike, [site, !site])?;
    Ok(greatest(world, [(alike.spans_hosts() && most == !least).into()])? == [1])
}
