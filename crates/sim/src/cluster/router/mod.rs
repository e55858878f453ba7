//! Finds the links between two GPUs.
//!
//! A *link* here has one direction. Link `2 g` leaves GPU `g` over NVLink and link `2 g + 1` enters it; the fabric's
//! follow, also in pairs, then one for each GPU's thread blocks, and last one for each GPU's proxy thread. Under
//! adaptive routing, all cables between two [pools](super::pools) are one link.

mod climb;
mod stripes;

use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;

pub(crate) use climb::Climb;
use rustc_hash::FxHashMap;

use super::pools::{self, scramble};
use super::{Cluster, Routing};
use crate::Result;
use crate::error::{ensure, error};
use crate::graph::{FABRIC_SWITCH, NVSWITCH};

/// The queue pairs over which hashed routing splits a flow.
const CONNECTIONS: u32 = 2;
const FAR: u8 = u8::MAX;
const MAX_TABLE_BYTES: usize = 1 << 30;

/// A link, and the share of a flow that crosses it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Use {
    pub link: u32,
    pub weight: f32,
}

/// What a link is made of.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Medium {
    Nvlink,
    Fabric,
    Blocks,
    /// The CPU thread that carries Tutti's data between a GPU's pinned slots and the network, both ways.
    Proxy,
}

/// How many kinds of [`Medium`] there are.
pub(crate) const MEDIA: usize = 4;

#[derive(Clone, Copy)]
struct Edge {
    to: u32,
    link: u32,
}

/// A pair of the fabric's links.
struct Trunk {
    ends: [u32; 2],
    cables: u32,
    delay_us: f64,
}

pub(crate) struct Router<'a> {
    pub cluster: &'a Cluster,
    /// Bytes a microsecond, for each link.
    pub rates: Vec<f64>,
    /// Whether data between hosts passes through proxy threads.
    has_proxies: bool,
    trunks: Vec<Trunk>,
    /// From each vertex to switches.
    edges: Vec<Vec<Edge>>,
    /// The number of each switch's pool, and each pool's neighbours.
    pools: Vec<u32>,
    neighbours: Vec<Vec<u32>>,
    /// Ports on the same leaves share a table of each pool's distance from them.
    access: Vec<u32>,
    distances: Vec<OnceCell<Vec<u8>>>,
    /// Each pool's distance from the nearest leaf.
    heights: OnceCell<Vec<u8>>,
    spray: RefCell<Spray>,
    stripes: RefCell<stripes::Stripes>,
}

/// Room to work out one adaptive route.
#[derive(Default)]
struct Spray {
    /// Vertices in the order of their hops, and the ways between them as (from, to, link).
    vertices: Vec<u32>,
    ways: Vec<(usize, usize, u32)>,
    next: Vec<Edge>,
    /// For each vertex, what it can carry to the end, and the share of the flow that reaches it.
    widths: Vec<f64>,
    weights: Vec<f64>,
}

impl<'a> Router<'a> {
    pub fn new(cluster: &'a Cluster, has_proxies: bool) -> Result<Self> {
        let firsts = pools::find(cluster);
        let ports = cluster.ports();
        let mut numbers = FxHashMap::default();
        let number = |(vertex, &first): (u32, &u32)| {
            let next = numbers.len() as u32;
            if vertex < ports { 0 } else { *numbers.entry(first).or_insert(next) }
        };
        let pools: Vec<_> = (0..).zip(&firsts).map(number).collect();

        let mut rates: Vec<_> = cluster.nvlink.iter().flat_map(|&rate| [rate; 2]).collect();
        let mut trunks = Vec::<Trunk>::new();
        let mut known = FxHashMap::default();
        let mut edges = vec![Vec::new(); firsts.len()];
        let mut neighbours = vec![Vec::new(); numbers.len()];
        for cable in &cluster.cables {
            let stand_in = |end: u32| if cluster.routing == Routing::Adaptive { firsts[end as usize] } else { end };
            let mut ends = cable.ends.map(stand_in);
            ends.sort_unstable();
            let (at, link) = *known.entry(ends).or_insert_with(|| {
                let link = rates.len() as u32;
                let [low, high] = ends;
                edges[low as usize].push(Edge { to: high, link });
                if low >= ports {
                    edges[high as usize].push(Edge { to: low, link: link + 1 });
                    neighbours[pools[low as usize] as usize].push(pools[high as usize]);
                    neighbours[pools[high as usize] as usize].push(pools[low as usize]);
                }
                rates.extend([0.0; 2]);
                trunks.push(Trunk { ends, cables: 0, delay_us: cable.delay_us });
                (trunks.len() - 1, link as usize)
            });
            trunks[at].cables += 1;
            rates[link..link + 2].iter_mut().for_each(|rate| *rate += cable.rate);
        }
        let blocks = rates.len();
        rates.resize(blocks + cluster.places() as usize, 1.0);
        cluster.slow.iter().for_each(|&(gpu, factor)| rates[blocks + gpu as usize] /= factor);
        if has_proxies {
            rates.extend_from_within(blocks..);
        }
        for list in &mut neighbours {
            list.sort_unstable();
            list.dedup();
        }

        let mut tables = FxHashMap::default();
        let table = |edges: &Vec<Edge>| {
            let next = tables.len() as u32;
            *tables.entry(edges.iter().map(|edge| pools[edge.to as usize]).collect::<Vec<_>>()).or_insert(next)
        };
        let access = edges[..ports as usize].iter().map(table).collect();
        let leaves = tables.len();
        let kinds = numbers.len();
        ensure!(
            leaves * kinds <= MAX_TABLE_BYTES,
            "a fabric of {leaves} leaves and {kinds} distinct switches is too large"
        );
        let distances = vec![OnceCell::new(); leaves];
        let spray = RefCell::default();
        Ok(Self {
            cluster,
            rates,
            has_proxies,
            trunks,
            edges,
            pools,
            neighbours,
            access,
            distances,
            heights: OnceCell::new(),
            spray,
            stripes: RefCell::default(),
        })
    }

    fn nvlinks(&self) -> u32 {
        2 * self.cluster.places()
    }

    pub fn medium(&self, link: u32) -> Medium {
        match link {
            _ if link < self.nvlinks() => Medium::Nvlink,
            _ if link < self.blocks(0).link => Medium::Fabric,
            _ if link < self.proxy(0).link => Medium::Blocks,
            _ => Medium::Proxy,
        }
    }

    fn blocks(&self, gpu: u32) -> Use {
        Use { link: self.nvlinks() + 2 * self.trunks.len() as u32 + gpu, weight: 1.0 }
    }

    fn proxy(&self, gpu: u32) -> Use {
        self.blocks(self.cluster.places() + gpu)
    }

    fn trunk(&self, link: u32) -> &Trunk {
        &self.trunks[(link - self.nvlinks()) as usize / 2]
    }

    /// A link's name, and how many cables it pools.
    pub fn name(&self, link: u32) -> (String, u32) {
        let (mut ends, cables) = match self.medium(link) {
            Medium::Nvlink => ([format!("gpu{}", link / 2), "nvlink".into()], 1),
            Medium::Fabric => (self.trunk(link).ends.map(|end| self.cluster.vertex_name(end)), self.trunk(link).cables),
            Medium::Blocks => return (format!("gpu{} thread blocks", link - self.blocks(0).link), 1),
            Medium::Proxy => return (format!("gpu{} proxy thread", link - self.proxy(0).link), 1),
        };
        ends.rotate_left(link as usize % 2);
        (ends.join(" > "), cables)
    }

    fn leave(&self, gpu: u32) -> Use {
        Use { link: 2 * gpu, weight: 1.0 }
    }

    fn enter(&self, gpu: u32) -> Use {
        Use { link: 2 * gpu + 1, weight: 1.0 }
    }

    /// The first port of the GPU's host from `rail` on that has a cable, and the GPU beside it.
    fn port(&self, gpu: u32, rail: u32) -> (u32, u32) {
        let Cluster { rails, per_node, .. } = *self.cluster;
        let host = self.cluster.host(gpu);
        let is_live = |rail: &u32| !self.edges[(host * rails + rail) as usize].is_empty();
        let rail = (rail..rails).chain(0..rail).find(is_live).unwrap_or(rail);
        let is_own = rail == self.cluster.rail(gpu);
        (host * rails + rail, if is_own { gpu } else { host * per_node + (rail * per_node).div_ceil(rails) })
    }

    fn within(&self, from: u32, to: u32, uses: &mut Vec<Use>) {
        if from != to {
            uses.extend([self.leave(from), self.enter(to)]);
        }
    }

    /// Adds the links of a message, whose ends are GPUs or switches that reduce, and returns the delay of the cables.
    /// `salt` tells channels apart.
    pub fn route(&self, ends: [u32; 2], pxn: bool, salt: u32, uses: &mut Vec<Use>) -> Result<f64> {
        let start = uses.len();
        let mut delay_us = 0.0;
        match ends {
            [NVSWITCH, to] => uses.push(self.enter(to)),
            [from, NVSWITCH] => uses.push(self.leave(from)),
            [FABRIC_SWITCH, to] => delay_us = self.to_switch(to, false, uses),
            [from, FABRIC_SWITCH] => delay_us = self.to_switch(from, true, uses),
            [from, _] => {
                uses.push(self.blocks(from));
                delay_us = self.between(ends, pxn, salt, uses)?;
            }
        }
        // Only NVLinks have numbers within the list.
        let delays_us = &self.cluster.nvlink_delays_us;
        Ok(delay_us + uses[start..].iter().filter_map(|it| delays_us.get(it.link as usize / 2)).sum::<f64>())
    }

    fn between(&self, [from, to]: [u32; 2], pxn: bool, salt: u32, uses: &mut Vec<Use>) -> Result<f64> {
        let cluster = self.cluster;
        if cluster.host(from) == cluster.host(to) {
            self.within(from, to, uses);
            return Ok(0.0);
        }
        if self.has_proxies {
            uses.extend([self.proxy(from), self.proxy(to)]);
            return self.striped([from, to], salt, uses);
        }
        let (sink, last) = self.port(to, cluster.rail(to));
        let (source, first) = self.port(from, if pxn { sink % cluster.rails } else { cluster.rail(from) });
        self.within(from, first, uses);
        self.within(last, to, uses);
        self.across([source, sink], salt, uses)
    }

    /// Adds the fabric's links from one port to another, and returns the delay of the cables.
    fn across(&self, [source, sink]: [u32; 2], salt: u32, uses: &mut Vec<Use>) -> Result<f64> {
        let distances = self.distances(sink);
        let depth = self.depth(source, sink)?;
        let onward = |at: u32, left: Option<u8>, next: &mut Vec<Edge>| match left {
            Some(left) => {
                let edges = self.edges[at as usize].iter();
                next.extend(edges.filter(|edge| distances[self.pools[edge.to as usize] as usize] == left));
            }
            None => {
                let edges = self.edges[sink as usize].iter().filter(|edge| edge.to == at);
                next.extend(edges.map(|edge| Edge { to: sink, link: edge.link + 1 }));
            }
        };
        let hops = (0..=depth).rev().map(Some).chain([None]);
        let start = uses.len();
        match self.cluster.routing {
            Routing::Adaptive => self.spray(source, hops, onward, uses),
            Routing::Hashed => {
                let mut next = Vec::new();
                for connection in 0..CONNECTIONS {
                    hops.clone().fold(source, |at, left| {
                        next.clear();
                        onward(at, left, &mut next);
                        // A NIC with two cables puts a connection on each.
                        let pick = if at == source {
                            connection.into()
                        } else {
                            scramble((source, sink, salt, connection, at))
                        };
                        let edge = next[(pick % next.len() as u64) as usize];
                        uses.push(Use { link: edge.link, weight: 1.0 / CONNECTIONS as f32 });
                        edge.to
                    });
                }
                merge(uses, start);
            }
        }
        Ok(uses[start..].iter().map(|it| f64::from(it.weight) * self.trunk(it.link).delay_us).sum())
    }

    /// Splits a flow at each switch in proportion to what each way can carry to the end.
    fn spray(
        &self,
        source: u32,
        hops: impl Iterator<Item = Option<u8>>,
        onward: impl Fn(u32, Option<u8>, &mut Vec<Edge>),
        uses: &mut Vec<Use>,
    ) {
        let Spray { vertices, ways, next, widths, weights } = &mut *self.spray.borrow_mut();
        vertices.clear();
        vertices.push(source);
        let mut level = 0..1;
        for left in hops {
            for from in level.clone() {
                onward(vertices[from], left, next);
                for edge in next.drain(..) {
                    let known = vertices[level.end..].iter().position(|&vertex| vertex == edge.to);
                    ways.push((from, known.map_or(vertices.len(), |at| level.end + at), edge.link));
                    vertices.extend(known.is_none().then_some(edge.to));
                }
            }
            level = level.end..vertices.len();
        }
        for list in [&mut *widths, weights] {
            list.clear();
            list.resize(vertices.len(), 0.0);
        }
        widths[level.start] = f64::INFINITY;
        weights[0] = 1.0;
        for &(from, to, link) in ways.iter().rev() {
            widths[from] += self.rates[link as usize].min(widths[to]);
        }
        for (from, to, link) in ways.drain(..) {
            let weight = weights[from] * self.rates[link as usize].min(widths[to]) / widths[from];
            weights[to] += weight;
            uses.push(Use { link, weight: weight as f32 });
        }
    }

    fn distances(&self, sink: u32) -> &[u8] {
        self.distances[self.access[sink as usize] as usize].get_or_init(|| self.distances_from(sink..sink + 1))
    }

    /// Each pool's distance from the nearest leaf of these ports.
    fn distances_from(&self, ports: Range<u32>) -> Vec<u8> {
        let mut distances = vec![FAR; self.neighbours.len()];
        let mut queue: VecDeque<_> = ports
            .flat_map(|port| &self.edges[port as usize])
            .map(|edge| self.pools[edge.to as usize])
            .filter(|&pool| std::mem::replace(&mut distances[pool as usize], 0) == FAR)
            .collect();
        while let Some(pool) = queue.pop_front() {
            let further = distances[pool as usize] + 1;
            for &next in &self.neighbours[pool as usize] {
                if further < distances[next as usize] {
                    distances[next as usize] = further;
                    queue.push_back(next);
                }
            }
        }
        distances
    }

    /// The hops between switches from a port's leaves to those of `sink`.
    fn depth(&self, source: u32, sink: u32) -> Result<u8> {
        let distances = self.distances(sink);
        let nearest =
            self.edges[source as usize].iter().map(|edge| distances[self.pools[edge.to as usize] as usize]).min();
        let depth = nearest.filter(|&depth| depth < FAR);
        depth.ok_or_else(|| error!("the fabric is disconnected: nic{source} cannot reach nic{sink}"))
    }

    /// Adds the links between a GPU and the leaves of its NIC, where a [`Climb`] starts. Returns their delay.
    fn to_switch(&self, gpu: u32, is_upward: bool, uses: &mut Vec<Use>) -> f64 {
        let (port, beside) = self.port(gpu, self.cluster.rail(gpu));
        let (from, to) = if is_upward { (gpu, beside) } else { (beside, gpu) };
        self.within(from, to, uses);
        let edges = &self.edges[port as usize];
        let total: f64 = edges.iter().map(|edge| self.rates[edge.link as usize]).sum();
        let share = |edge: &Edge| (self.rates[edge.link as usize] / total) as f32;
        uses.extend(edges.iter().map(|edge| Use { link: edge.link + u32::from(!is_upward), weight: share(edge) }));
        edges.first().map_or(0.0, |edge| self.trunk(edge.link).delay_us)
    }
}

/// Lists each link from `start` on once.
fn merge(uses: &mut Vec<Use>, start: usize) {
    let mut added = uses.split_off(start);
    added.sort_unstable_by_key(|it| it.link);
    let runs = added.chunk_by(|one, other| one.link == other.link);
    uses.extend(runs.map(|run| Use { link: run[0].link, weight: run.iter().map(|it| it.weight).sum() }));
}
