//! NCCL's trees, and its algorithms that reduce in switches, as schedules.
//!
//! Each has a way within a host (a chain, direct links or the NVSwitch) and a way between hosts (two trees, or the
//! fabric's switches). Going up and coming down are steps of one round, so slices stream all the way round.

use tutti_plan::Form::{Final, Partial};
use tutti_plan::Operand::{Input, Output, Peer, Switch};
use tutti_plan::{Collective, Lane, Operand, Round, RoundId, Schedule, Span, Step};

use super::{HostMap, Method};

/// Odd switch links are in the fabric, and even ones in an NVSwitch.
pub(crate) fn is_fabric_switch(link: u32) -> bool {
    link % 2 == 1
}

/// A host's parent and children in one of NCCL's two trees over `hosts` hosts.
pub(super) fn host_tree(hosts: u32, tree: u32, host: u32) -> (Option<u32>, Vec<u32>) {
    // The second tree is the first in a mirror or, if that would leave the middle host in place, moved on by one.
    let relabel = |at: u32, shift: u32| match (tree, hosts % 2) {
        (0, _) => at,
        (_, 0) => hosts - 1 - at,
        _ => (at + shift) % hosts,
    };
    let own = relabel(host, hosts - 1);
    let height = if own == 0 { hosts.next_power_of_two() } else { 1 << own.trailing_zeros() };
    let parent =
        (own > 0).then(|| Some((own ^ height) | (height << 1)).filter(|&up| up < hosts).unwrap_or(own ^ height));
    let mut gaps = (1..=height.ilog2()).map(|halvings| height >> halvings).peekable();
    let left = gaps.peek().and_then(|&gap| own.checked_sub(gap));
    let right = gaps.map(|gap| own + gap).find(|&at| at < hosts);
    (parent.map(|at| relabel(at, 1)), left.into_iter().chain(right).map(|at| relabel(at, 1)).collect())
}

/// What a rank folds and passes up, and where it passes the result that comes down.
struct Relay {
    sources: Vec<Operand>,
    destinations: Vec<Operand>,
    /// The link up, and the link from above.
    above: Option<[Operand; 2]>,
}

impl Relay {
    fn new(source: Operand, destination: Operand) -> Self {
        Self { sources: vec![source], destinations: vec![destination], above: None }
    }

    fn adopt(&mut self, child: u32) {
        self.sources.push(Peer(child, Partial));
        self.destinations.push(Peer(child, Final));
    }

    /// Links a head to its like on the other hosts.
    fn join(&mut self, method: Method, host_map: &HostMap, [host, head, tree]: [u32; 3]) {
        if matches!(method, Method::Tree | Method::NvlsTree) {
            let (parent, children) = host_tree(host_map.hosts(), tree, host);
            self.above = parent.map(|parent| [Partial, Final].map(|form| Peer(host_map.head(parent, head), form)));
            children.into_iter().for_each(|child| self.adopt(host_map.head(child, head)));
        } else if host_map.hosts() > 1 {
            self.above = Some([Partial, Final].map(|form| Switch(2 * head + 1, form)));
        }
    }

    fn steps(self, span: Span) -> Vec<Step> {
        match self.above {
            Some([up, down]) => vec![Step::new(span, self.sources, [up]), Step::new(span, [down], self.destinations)],
            None => vec![Step::new(span, self.sources, self.destinations)],
        }
    }
}

pub(super) fn schedule(method: Method, collective: Collective, host_map: &HostMap, rank: u32) -> Schedule {
    let trees = if matches!(method, Method::Tree | Method::NvlsTree) { 2 } else { 1 };
    let lanes = |lane: &dyn Fn(u32) -> Vec<Step>| (0..trees).map(|tree| vec![Round::new(lane(tree))]).collect();
    match method {
        Method::Tree | Method::CollnetChain => {
            Schedule::new(trees, 0, lanes(&|tree| chain(method, host_map, rank, tree)))
        }
        Method::CollnetDirect => Schedule::new(host_map.heads(), 0, direct(host_map, rank)),
        _ => Schedule::new(
            trees * host_map.heads(),
            0,
            lanes(&|tree| nvswitch(method, collective, host_map, rank, tree)),
        ),
    }
}

fn chain(method: Method, host_map: &HostMap, rank: u32, tree: u32) -> Vec<Step> {
    let host = host_map.host(rank);
    let mut relay = Relay::new(Input, Output);
    if rank + 1 < host_map.members(host).end {
        relay.adopt(rank + 1);
    }
    if rank == host_map.members(host).start {
        relay.join(method, host_map, [host, 0, tree]);
    } else {
        relay.above = Some([Partial, Final].map(|form| Peer(rank - 1, form)));
    }
    relay.steps(Span::one(tree))
}

fn nvswitch(method: Method, collective: Collective, host_map: &HostMap, rank: u32, tree: u32) -> Vec<Step> {
    let host = host_map.host(rank);
    let heads = host_map.heads();
    let mut steps = Vec::new();
    let folds = collective != Collective::Allgather;
    let spreads = collective != Collective::ReduceScatter;
    for head in 0..heads {
        let span = Span::one(tree * heads + head);
        let link = 4 * (host * heads + head);
        let folded = Switch(link, Partial);
        let spread = Switch(link + 2, Final);
        steps.extend(folds.then(|| Step::copy(span, Input, folded)));
        if rank == host_map.head(host, head) {
            let mut relay = Relay::new(if folds { folded } else { Input }, if spreads { spread } else { Output });
            relay.join(method, host_map, [host, head, tree]);
            steps.extend(relay.steps(span));
        }
        steps.extend(spreads.then(|| Step::copy(span, spread, Output)));
    }
    steps
}

/// Two heads send to each other both on the way up and on the way down, so each way has a lane.
fn direct(host_map: &HostMap, rank: u32) -> Vec<Lane> {
    let host = host_map.host(rank);
    let mut up = Vec::new();
    let mut down = Vec::new();
    let others = || host_map.members(host).filter(|&other| other != rank);
    for head in 0..host_map.heads() {
        let span = Span::one(head);
        let owner = host_map.head(host, head);
        if rank == owner {
            let mut relay = Relay::new(Input, Output);
            relay.sources.extend(others().map(|other| Peer(other, Partial)));
            relay.join(Method::CollnetDirect, host_map, [host, head, 0]);
            up.extend(relay.steps(span));
            down.extend(others().next().map(|_| Step::new(span, [Output], others().map(|other| Peer(other, Final)))));
        } else {
            up.push(Step::copy(span, Input, Peer(owner, Partial)));
            down.push(Step::copy(span, Peer(owner, Final), Output));
        }
    }
    vec![vec![Round::new(up)], vec![Round { after: Some(RoundId { lane: 0, round: 0 }), ..Round::new(down) }]]
}

#[cfg(test)]
mod tests {
    #[test]
    fn trees_are_those_of_nccl() {
        let known: [[&[i32]; 2]; 4] = [
            [&[-1, 0], &[1, -1]],
            [&[-1, 2, 4, 2, 0], &[1, -1, 3, 0, 3]],
            [&[-1, 2, 4, 2, 0, 4], &[1, 5, 3, 1, 3, -1]],
            [&[-1, 2, 4, 2, 8, 6, 4, 6, 0, 10, 12, 10, 8], &[9, -1, 3, 5, 3, 9, 7, 5, 7, 1, 11, 0, 11]],
        ];
        for (tree, parents) in known.into_iter().flat_map(|both| (0..).zip(both)) {
            let hosts = parents.len() as u32;
            let parent = |host| super::host_tree(hosts, tree, host).0.map_or(-1, |parent| parent as i32);
            assert_eq!(Vec::from_iter((0..hosts).map(parent)), parents);
        }
    }
}
