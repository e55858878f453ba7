//! A group's channels, read off its schedules.

use serde::Serialize;
use tutti_plan::{Form, Operand};

use super::{HostMap, Method, Pattern};
use crate::{Cluster, Operation};

/// A rank's neighbours in a tree.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TreeNode {
    /// Whose neighbours they are.
    pub rank: u32,
    /// The root has none.
    pub parent: Option<u32>,
    /// At most three.
    pub children: Vec<u32>,
}

/// The distinct orders in which NCCL's algorithms link a group. A call's channels take them in turn.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Channels {
    /// The ranks of each ring, in order.
    pub rings: Vec<Vec<u32>>,
    /// Two trees for each ring.
    pub trees: Vec<Vec<TreeNode>>,
    /// For each share that NVSwitches reduce, its *head* on every host: two trees of heads, or a lone head. Empty
    /// without such switches.
    pub nvls: Vec<Vec<TreeNode>>,
}

impl Channels {
    /// Those of a group that is not empty.
    pub fn new(cluster: &Cluster, gpus: &[u32]) -> Self {
        let host_map = &HostMap::new(cluster, gpus);
        // Running results go up, so a rank's parent is whom it sends them to.
        let node = |method, gpus: &[u32], member: u32, lane: usize| {
            let schedule = Pattern::Nccl(method).schedule(Operation::Allreduce, host_map, member);
            let steps = || schedule.lanes[lane].iter().flat_map(|round| &round.steps);
            let rising = |link: &Operand| Some(gpus[link.peer().filter(|_| link.form() == Form::Partial)? as usize]);
            TreeNode {
                rank: gpus[member as usize],
                parent: steps().flat_map(|step| &step.destinations).find_map(rising),
                children: steps().flat_map(|step| &step.sources).filter_map(rising).collect(),
            }
        };
        let mut channels = Self::default();
        for order in 0..Pattern::Nccl(Method::Ring).orders(host_map) {
            let ring: Vec<_> = host_map.turned(order, false).into_iter().map(|member| gpus[member as usize]).collect();
            let tree = |lane| (0..host_map.ranks()).map(|member| node(Method::Tree, &ring, member, lane)).collect();
            channels.trees.extend([0, 1].map(tree));
            channels.rings.push(ring);
        }
        let (method, lanes) = if host_map.hosts() == 1 { (Method::Nvls, 1) } else { (Method::NvlsTree, 2) };
        if method.obstacle(Operation::Allreduce, cluster, host_map).is_none() {
            for (head, lane) in (0..host_map.heads()).flat_map(|head| (0..lanes).map(move |lane| (head, lane))) {
                channels.nvls.push(
                    (0..host_map.hosts()).map(|host| node(method, gpus, host_map.head(host, head), lane)).collect(),
                );
            }
        }
        channels
    }
}
