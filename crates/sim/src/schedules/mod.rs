//! The schedules that a call runs: Tutti's own, and NCCL's algorithms written in the same language.

mod channels;
mod nccl;

use std::cell::OnceCell;
use std::ops::Range;

use tutti_plan::Operand::{Input, Output, Peer};
use tutti_plan::gpu::GpuConfig;
use tutti_plan::{Algorithm, Collective, Form, Round, Schedule, Span, Step, Strategy, Task};

pub use channels::{Channels, TreeNode};
pub(crate) use nccl::is_fabric_switch;

use crate::text::named;
use crate::{Cluster, Operation};

named! {
    /// One of NCCL's algorithms, in the order of its numbers.
    Method, "algorithm of NCCL" {
        /// A chain in each host, and two binary trees over the hosts.
        Tree = "tree",
        /// A ring for each rail.
        Ring = "ring",
        /// Shares go straight to the GPUs beside the NICs, and the fabric reduces them.
        CollnetDirect = "collnet_direct",
        /// A chain in each host, and the fabric reduces.
        CollnetChain = "collnet_chain",
        /// The NVSwitch reduces and multicasts, and between hosts the fabric does.
        Nvls = "nvls",
        /// The NVSwitch in each host, and two binary trees over the hosts.
        NvlsTree = "nvls_tree",
        /// Logarithmic steps among hosts with one rank each.
        Pat = "pat",
    }
}

/// How the *members* of a group, numbered from zero, fall into hosts.
pub(crate) struct HostMap {
    /// The first member of each host, and the end of the last.
    starts: Vec<u32>,
    /// The rails that NCCL's channels use on every host.
    pub rails: u32,
    /// The most members on a host.
    pub ranks_per_host: u32,
    /// Made when Tutti first chooses.
    pub config: OnceCell<Result<GpuConfig, String>>,
}

impl PartialEq for HostMap {
    fn eq(&self, other: &Self) -> bool {
        (&self.starts, self.rails) == (&other.starts, other.rails)
    }
}

impl HostMap {
    pub fn new(cluster: &Cluster, gpus: &[u32]) -> Self {
        let mut starts = vec![0];
        let mut rails = u32::MAX;
        let mut ranks_per_host = 0;
        for host in gpus.chunk_by(|&one, &other| cluster.host(one) == cluster.host(other)) {
            starts.push(starts[starts.len() - 1] + host.len() as u32);
            rails = rails.min(host.chunk_by(|&one, &other| cluster.rail(one) == cluster.rail(other)).count() as u32);
            ranks_per_host = ranks_per_host.max(host.len() as u32);
        }
        // A rack has more NICs than NCCL has channels. It takes 16, or 32 if those do not fill the NVLinks.
        let most = if 16.0 * cluster.port_rate >= 0.8 * cluster.nvlink_rate() { 16 } else { 32 };
        Self { starts, rails: rails.min(most), ranks_per_host, config: OnceCell::new() }
    }

    pub fn ranks(&self) -> u32 {
        self.starts[self.starts.len() - 1]
    }

    pub fn hosts(&self) -> u32 {
        self.starts.len() as u32 - 1
    }

    pub fn host(&self, member: u32) -> u32 {
        self.starts.partition_point(|&start| start <= member) as u32 - 1
    }

    pub fn members(&self, host: u32) -> Range<u32> {
        self.starts[host as usize]..self.starts[host as usize + 1]
    }

    /// The number of *heads*: the members of a host that each handle a share of the buffer. There is one for each rail.
    /// On a single host every member is one.
    pub fn heads(&self) -> u32 {
        if self.hosts() == 1 { self.ranks() } else { self.rails }
    }

    fn head(&self, host: u32, number: u32) -> u32 {
        let members = self.members(host);
        members.start + number * members.len() as u32 / self.heads()
    }

    /// The members in the order of a channel, in which each host starts at that head. A root stays first.
    pub fn turned(&self, channel: u32, has_root: bool) -> Vec<u32> {
        let mut order: Vec<_> = (0..self.ranks()).collect();
        for host in 0..self.hosts() {
            let members = self.members(host);
            let part = &mut order[members.start.max(has_root.into()) as usize..members.end as usize];
            part.rotate_left(((self.head(host, channel) - members.start) as usize).min(part.len()));
        }
        order
    }
}

/// What the members of a group run.
#[derive(Clone, PartialEq)]
pub(crate) enum Pattern {
    Tutti(Strategy),
    Nccl(Method),
    /// Sends and receives, all posted at once.
    Messages,
}

impl Pattern {
    pub fn name(&self) -> String {
        match self {
            Self::Tutti(strategy) => strategy.to_string(),
            Self::Nccl(method) => method.to_string(),
            Self::Messages => "send_recv".into(),
        }
    }

    /// How many copies of the schedules run side by side, each in the [order](HostMap::turned) of its channel.
    pub fn orders(&self, host_map: &HostMap) -> u32 {
        let is_turned = matches!(self, Self::Nccl(Method::Ring | Method::Tree | Method::CollnetChain));
        if is_turned && host_map.hosts() > 1 { host_map.rails } else { 1 }
    }

    pub fn schedule(&self, operation: Operation, host_map: &HostMap, rank: u32) -> Schedule {
        let ranks = host_map.ranks();
        let Some(collective) = operation.collective() else { return messages(operation, ranks, rank) };
        let task = Task { collective, ranks, rank, root: 0 };
        let flat = |name| Algorithm::named(name).expect("Tutti has this algorithm").schedule(&task);
        match self {
            Self::Tutti(strategy) => {
                strategy.schedule(&task, host_map.config.get().and_then(|config| Some(&config.as_ref().ok()?.layout)))
            }
            Self::Messages => flat("pairwise"),
            Self::Nccl(Method::Ring) => flat(if collective.has_root() { "chain" } else { "ring" }),
            Self::Nccl(Method::Pat) => flat(if collective == Collective::Allgather { "bruck" } else { "rabenseifner" }),
            Self::Nccl(method) => nccl::schedule(*method, collective, host_map, rank),
        }
    }
}

fn messages(operation: Operation, ranks: u32, rank: u32) -> Schedule {
    let (to, from) = match operation {
        Operation::Send => ((rank == 0).then_some(ranks - 1), (rank == ranks - 1).then_some(0)),
        _ => (Some((rank + 1) % ranks), Some((rank + ranks - 1) % ranks)),
    };
    let send = to.map(|to| Step::copy(Span::one(0), Input, Peer(to, Form::Final)));
    let receive = from.map(|from| Step::copy(Span::one(0), Peer(from, Form::Final), Output));
    Schedule::single(1, 0, vec![Round::new(send.into_iter().chain(receive))])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Blueprint, Gpu};

    #[test]
    fn the_verifier_proves_every_algorithm_of_nccl() {
        let mut proved = std::collections::BTreeSet::new();
        for (nodes, per_node, nics) in [(1, 8, 8), (2, 8, 8), (3, 4, 2), (5, 1, 1), (6, 2, 1), (13, 3, 3)] {
            let blueprint =
                Blueprint { nodes, gpus_per_node: per_node, nics_per_node: Some(nics), ..Blueprint::of(Gpu::H100) };
            let mut cluster = blueprint.build().unwrap();
            cluster.collnet = true;
            // Leaving out the first GPU makes the hosts unequal.
            for host_map in [0, 1].map(|first| HostMap::new(&cluster, &Vec::from_iter(first..cluster.gpus()))) {
                for (&method, &operation) in
                    Method::ALL.iter().flat_map(|it| Operation::ALL.iter().map(move |op| (it, op)))
                {
                    if method.obstacle(operation, &cluster, &host_map).is_none() {
                        let schedule = |rank| Pattern::Nccl(method).schedule(operation, &host_map, rank);
                        let schedules: Vec<_> = (0..host_map.ranks()).map(schedule).collect();
                        let proof = tutti_plan::verify_schedules(operation.collective().unwrap(), 0, &schedules);
                        proof.unwrap_or_else(|flaw| panic!("{method} {operation} on {nodes} x {per_node}: {flaw}"));
                        proved.insert(method);
                    }
                }
            }
        }
        assert_eq!(proved.len(), Method::ALL.len());
    }
}
