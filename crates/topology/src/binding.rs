//! Deals a host's CPUs out to its ranks. Consecutive ranks become neighbours, which suits rings and trees.

use std::cmp::Reverse;

use crate::{BusId, Core, Error, IdSet, Result, Topology};

/// What each rank is bound to. Only the CPUs that the process is allowed are dealt out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Binding {
    /// An equal share of the cores, within one node unless there are more nodes than ranks.
    Share,
    /// One hardware thread. Ranks share a core only when each core has one.
    Thread,
    /// One core.
    Core,
    /// The CPUs that share an L3 cache.
    L3,
    /// A NUMA node.
    Node,
    /// A socket.
    Package,
    /// The CPUs beside one of these GPUs, which the ranks take in turn.
    Gpu(Vec<BusId>),
}

impl Topology {
    /// The CPUs of each of `ranks` ranks. Where there are more ranks than things to bind to, neighbours share one.
    pub fn bind(&self, binding: &Binding, ranks: usize) -> Result<Vec<IdSet>> {
        let cores = self.usable_cores();
        if cores.is_empty() {
            return Err(Error::System("cannot bind ranks: no usable CPU is known".into()));
        }
        let whole = |what: &str, groups: Vec<&IdSet>| {
            let groups = group(&cores, &groups);
            if groups.is_empty() {
                return Err(Error::System(format!("cannot bind ranks: the machine shows no {what} for its CPUs")));
            }
            let counts = apportion(ranks, &groups).into_iter().zip(&groups);
            Ok(counts.flat_map(|(count, cores)| vec![cpus_of(cores); count]).collect())
        };
        let nodes = || self.numa_nodes.iter().map(|node| &node.cpus).collect::<Vec<_>>();
        match binding {
            Binding::Core => Ok(divide(&fastest(&cores, ranks), ranks).map(cpus_of).collect()),
            Binding::Thread => Ok(threads(&fastest(&cores, ranks), ranks)),
            Binding::Share => {
                let mut groups = group(&cores, &nodes());
                if groups.len() > ranks || groups.iter().map(Vec::len).sum::<usize>() < cores.len() {
                    groups = vec![cores];
                }
                let counts = apportion(ranks, &groups).into_iter().zip(&groups);
                Ok(counts.flat_map(|(count, cores)| divide(cores, count).map(cpus_of)).collect())
            }
            Binding::L3 => whole("L3 cache", self.l3_caches().map(|cache| &cache.cpus).collect()),
            Binding::Node => whole("NUMA node", nodes()),
            Binding::Package => whole("package", self.packages.iter().map(|package| &package.cpus).collect()),
            Binding::Gpu(gpus) if gpus.is_empty() => Err(Error::System("cannot bind ranks: no GPU is visible".into())),
            Binding::Gpu(gpus) => gpus.iter().cycle().take(ranks).map(|&gpu| self.usable_beside(gpu)).collect(),
        }
    }

    fn usable_beside(&self, bus_id: BusId) -> Result<IdSet> {
        let gpu = self.gpu(bus_id).ok_or_else(|| Error::Input(format!("this machine has no GPU {bus_id}")))?;
        let beside = self.cpus_beside(gpu)?;
        let allowed = &self.allowed.cpus;
        Some(beside.and(allowed)).filter(|cpus| !cpus.is_empty()).ok_or_else(|| {
            Error::System(format!("GPU {bus_id} is beside CPUs {beside}, but this process may run only on {allowed}"))
        })
    }

    /// The allowed part of each core, with those of one package, node and cache together. A CPU whose core is unknown
    /// stands for one.
    fn usable_cores(&self) -> Vec<Core> {
        let mut cores = self.cores.clone();
        let known = cpus_of(&cores);
        let loose = self.cpus.iter().filter(|&cpu| !known.contains(cpu));
        cores.extend(loose.map(|cpu| Core { cpus: vec![cpu].into(), capacity: None }));
        cores.iter_mut().for_each(|core| core.cpus = core.cpus.and(&self.allowed.cpus));
        cores.retain(|core| !core.cpus.is_empty());
        cores.sort_by_cached_key(|Core { cpus, .. }| {
            let package = self.packages.iter().position(|package| cpus.meets(&package.cpus));
            let node = self.numa_nodes.iter().position(|node| cpus.meets(&node.cpus));
            (package, node, self.l3_caches().position(|cache| cpus.meets(&cache.cpus)), cpus.first())
        });
        cores
    }
}

fn cpus_of(cores: &[Core]) -> IdSet {
    cores.iter().flat_map(|core| core.cpus.iter()).collect()
}

/// The cores in each of `sets` that has any.
fn group(cores: &[Core], sets: &[&IdSet]) -> Vec<Vec<Core>> {
    let mut groups: Vec<(usize, Vec<Core>)> = Vec::new();
    for core in cores {
        let Some(set) = sets.iter().position(|set| core.cpus.is_within(set)) else { continue };
        match groups.iter_mut().find(|(known, _)| *known == set) {
            Some((_, members)) => members.push(core.clone()),
            None => groups.push((set, vec![core.clone()])),
        }
    }
    groups.into_iter().map(|(_, members)| members).collect()
}

/// How many ranks each group gets. Each rank in turn goes where it would have the most cores to itself.
fn apportion(ranks: usize, groups: &[Vec<Core>]) -> Vec<usize> {
    let mut counts = vec![0; groups.len()];
    for _ in 0..ranks {
        let crowding = |at: usize| (counts[at] + 1) as f64 / groups[at].len() as f64;
        let roomiest = (0..groups.len()).min_by(|&one, &other| crowding(one).total_cmp(&crowding(other)));
        counts[roomiest.expect("there is a group")] += 1;
    }
    counts
}

/// As many cores as there are ranks, the fastest where they differ, in their old order.
fn fastest(cores: &[Core], ranks: usize) -> Vec<Core> {
    let mut order: Vec<_> = (0..cores.len()).collect();
    order.sort_by_key(|&at| Reverse(cores[at].capacity));
    order.truncate(ranks);
    order.sort_unstable();
    order.into_iter().map(|at| cores[at].clone()).collect()
}

/// Cuts `things` into `ranks` even runs. If there are too few, neighbouring runs are the same single thing.
fn divide<T>(things: &[T], ranks: usize) -> impl Iterator<Item = &[T]> {
    (0..ranks).map(move |rank| {
        let [start, end] = [rank, rank + 1].map(|rank| rank * things.len() / ranks);
        &things[start..end.max(start + 1)]
    })
}

fn threads(cores: &[Core], ranks: usize) -> Vec<IdSet> {
    let all = (0..).zip(cores).flat_map(|(at, core)| (0..).zip(core.cpus.iter()).map(move |(nth, cpu)| (nth, at, cpu)));
    let mut chosen: Vec<(u32, u32, u32)> = all.collect();
    chosen.sort_unstable();
    chosen.truncate(ranks);
    chosen.sort_unstable_by_key(|&(nth, core, _)| (core, nth));
    divide(&chosen, ranks).map(|run| vec![run[0].2].into()).collect()
}
