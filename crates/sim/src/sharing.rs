//! Flows that share links max-min fairly, from one event to the next.
//!
//! A link that could carry all its flows at their top rates holds none back. So a start or an end changes the rates
//! only of flows that *tight* links connect it to, and only those are worked out again.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// How far over its capacity a link may be by rounding alone.
const FULL: f64 = 1.0 + 1e-6;

#[derive(Default)]
struct Flow<T> {
    tag: T,
    /// Each link, and the share of its capacity that a unit of rate takes.
    links: Vec<(u32, f32)>,
    /// Its rate when alone.
    top: f64,
    rate: f64,
    started: f64,
    /// The work that was left when the rate last changed.
    left: f64,
    since: f64,
    /// Counts the uses of this slot, and the changes of its due time.
    life: u32,
    version: u32,
    /// Whether the current pass has yet to give it a rate.
    is_open: bool,
}

#[derive(Clone, Default)]
struct Link {
    /// Slots with their lives and weights. Those that have ended are dropped lazily.
    flows: Vec<(u32, u32, f32)>,
    live: u32,
    /// The share of its capacity that its flows would take at their top rates.
    demand: f64,
    /// During a pass: the capacity that is left, and the weight of the open flows.
    spare: f64,
    weight: f64,
    is_visited: bool,
}

/// Orders numbers that are not negative, least first.
type Queue = BinaryHeap<Reverse<(u64, u32, u32)>>;

#[derive(Default)]
pub(crate) struct Sharing<T> {
    pub now: f64,
    /// Flows that end within this share of the first one's duration end with it, which bounds the number of passes.
    slack: f64,
    flows: Vec<Flow<T>>,
    free: Vec<u32>,
    links: Vec<Link>,
    /// Due times with slots and versions.
    due: Queue,
    /// Flows that have just started, and tight links that have just lost one.
    fresh: Vec<u32>,
    relieved: Vec<u32>,
    /// Room for a pass.
    members: Vec<u32>,
    visited: Vec<u32>,
    limits: Queue,
}

impl<T: Copy + Default> Sharing<T> {
    pub fn new(links: usize, slack: f64) -> Self {
        Self { slack, links: vec![Link::default(); links], ..Self::default() }
    }

    /// Starts a flow that takes at least `least_us`. Its links must differ.
    pub fn start(&mut self, tag: T, work: f64, least_us: f64, links: &[(u32, f32)]) {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.flows.push(Flow::default());
            self.flows.len() as u32 - 1
        });
        let flow = &mut self.flows[slot as usize];
        let work = work.max(1e-9);
        let slowest = links.iter().map(|&(_, weight)| f64::from(weight)).fold(least_us / work, f64::max);
        flow.tag = tag;
        flow.top = 1.0 / slowest.max(1e-30);
        flow.rate = 0.0;
        flow.started = self.now;
        flow.left = work;
        flow.since = self.now;
        flow.links.clear();
        flow.links.extend_from_slice(links);
        let life = flow.life;
        let top = flow.top;
        for &(link, weight) in links {
            let link = &mut self.links[link as usize];
            if link.flows.len() > 2 * link.live as usize + 4 {
                link.flows.retain(|&(slot, life, _)| self.flows[slot as usize].life == life);
            }
            link.flows.push((slot, life, weight));
            link.live += 1;
            link.demand += top * f64::from(weight);
        }
        self.fresh.push(slot);
    }

    /// Moves on to the next flows that end, and adds their tags and starting times. Adds none if none is left.
    pub fn advance(&mut self, ended: &mut Vec<(T, f64)>) {
        self.share();
        let mut horizon = None;
        while let Some(&Reverse((time, slot, version))) = self.due.peek() {
            let time = f64::from_bits(time);
            let flow = &mut self.flows[slot as usize];
            if flow.version == version {
                if time > *horizon.get_or_insert(time + self.slack * (time - flow.started)) {
                    break;
                }
                self.now = self.now.max(time);
                flow.life += 1;
                for &(number, weight) in &flow.links {
                    let link = &mut self.links[number as usize];
                    self.relieved.extend((link.demand > FULL).then_some(number));
                    link.live -= 1;
                    link.demand = if link.live == 0 { 0.0 } else { link.demand - flow.top * f64::from(weight) };
                }
                ended.push((flow.tag, flow.started));
                self.free.push(slot);
            }
            self.due.pop();
        }
    }

    fn share(&mut self) {
        // A link that is no longer tight connects nothing, so several may lead to the same flows. They share one pass.
        while let Some(link) = self.relieved.pop() {
            self.visit(link);
        }
        self.pass(0);
        while let Some(slot) = self.fresh.pop() {
            if self.flows[slot as usize].rate == 0.0 {
                let first = self.visited.len();
                self.open(slot);
                self.pass(first);
            }
        }
        self.visited.drain(..).for_each(|link| self.links[link as usize].is_visited = false);
        if self.due.len() > 2 * self.flows.len() + 64 {
            self.due.retain(|&Reverse((_, slot, version))| self.flows[slot as usize].version == version);
        }
    }

    fn visit(&mut self, link: u32) {
        if !std::mem::replace(&mut self.links[link as usize].is_visited, true) {
            self.visited.push(link);
        }
    }

    fn open(&mut self, slot: u32) {
        if !std::mem::replace(&mut self.flows[slot as usize].is_open, true) {
            self.members.push(slot);
            for at in 0..self.flows[slot as usize].links.len() {
                let link = self.flows[slot as usize].links[at].0;
                if self.links[link as usize].demand > FULL {
                    self.visit(link);
                }
            }
        }
    }

    /// Gathers all that is connected to the links visited from `first` on, and raises its rates together. A flow stops
    /// rising at its top rate, or when one of its links is full.
    fn pass(&mut self, first: usize) {
        const FLOW: u32 = 0;
        const LINK: u32 = 1;
        let mut next = first;
        while let Some(&number) = self.visited.get(next) {
            let mut flows = std::mem::take(&mut self.links[number as usize].flows);
            flows.retain(|&(slot, life, _)| self.flows[slot as usize].life == life);
            flows.iter().for_each(|&(slot, ..)| self.open(slot));
            let link = &mut self.links[number as usize];
            link.spare = 1.0;
            link.weight = flows.iter().map(|&(.., weight)| f64::from(weight)).sum();
            link.flows = flows;
            self.limits.extend((link.demand > FULL).then(|| Reverse(((1.0 / link.weight).to_bits(), LINK, number))));
            next += 1;
        }
        let mut members = std::mem::take(&mut self.members);
        members.sort_unstable_by_key(|&slot| Reverse(self.flows[slot as usize].top.to_bits()));
        while let Some(&slowest) = members.last() {
            let flow = &self.flows[slowest as usize];
            let is_open = flow.is_open;
            let top = flow.top;
            match self.limits.peek().filter(|limit| is_open && limit.0 < (top.to_bits(), FLOW, 0)) {
                None => {
                    self.fix(slowest, top);
                    members.pop();
                }
                Some(&Reverse((listed, _, number))) => {
                    self.limits.pop();
                    let link = &self.links[number as usize];
                    let listed = f64::from_bits(listed);
                    let level = link.spare / link.weight;
                    if link.weight * top < 1e-9 {
                        continue;
                    } else if level > listed * FULL {
                        self.limits.push(Reverse((level.to_bits(), LINK, number)));
                    } else {
                        (0..link.flows.len()).for_each(|at| self.fix(self.links[number as usize].flows[at].0, listed));
                    }
                }
            }
        }
        self.members = members;
        self.limits.clear();
    }

    fn fix(&mut self, slot: u32, rate: f64) {
        let flow = &mut self.flows[slot as usize];
        if !std::mem::replace(&mut flow.is_open, false) {
            return;
        }
        for &(link, weight) in &flow.links {
            let link = &mut self.links[link as usize];
            link.spare -= rate * f64::from(weight);
            link.weight -= f64::from(weight);
        }
        if (rate - flow.rate).abs() > 1e-9 * rate {
            flow.left = (flow.left - flow.rate * (self.now - flow.since)).max(0.0);
            flow.rate = rate;
            flow.since = self.now;
            flow.version = flow.version.wrapping_add(1);
            self.due.push(Reverse(((self.now + flow.left / rate).to_bits(), slot, flow.version)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Sharing;

    /// When each flow ends, by working all rates out afresh at each end.
    fn plainly(flows: &[(f64, Vec<(u32, f32)>)], links: u32) -> Vec<f64> {
        let mut left = Vec::from_iter(flows.iter().map(|it| it.0));
        let mut ends = vec![0.0; flows.len()];
        let mut now = 0.0;
        let weight = |flow: usize, link| flows[flow].1.iter().find(|it| it.0 == link).map_or(0.0, |it| f64::from(it.1));
        while left.iter().any(|&left| left > 1e-9) {
            let live = Vec::from_iter((0..flows.len()).filter(|&flow| left[flow] > 1e-9));
            let mut rates = vec![0.0; flows.len()];
            let mut open = live.clone();
            while !open.is_empty() {
                let level = |link| {
                    let taken: f64 = live.iter().map(|&flow| rates[flow] * weight(flow, link)).sum();
                    (
                        (1.0 - taken).max(1e-12) / open.iter().map(|&flow| weight(flow, link)).fold(0.0, |a, b| a + b),
                        link,
                    )
                };
                let (rate, link) = (0..links).map(level).min_by(|one, other| one.0.total_cmp(&other.0)).unwrap();
                open.extract_if(.., |flow| weight(*flow, link) > 0.0).for_each(|flow| rates[flow] = rate);
            }
            let step = live.iter().map(|&flow| left[flow] / rates[flow]).fold(f64::INFINITY, f64::min);
            now += step;
            live.iter().for_each(|&flow| (left[flow], ends[flow]) = (left[flow] - step * rates[flow], now));
        }
        ends
    }

    #[test]
    fn rates_are_max_min_fair() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let links = random.u32(1..12);
            let flow = |_| {
                let count = random.usize(1..4);
                let work = 1.0 + 9.0 * random.f64();
                let used = random.choose_multiple(0..links, count);
                (work, used.into_iter().map(|link| (link, 0.1 + random.f32())).collect())
            };
            let flows: Vec<(f64, Vec<_>)> = (0..14).map(flow).collect();
            let mut sharing = Sharing::new(links as usize, 0.0);
            let expected = plainly(&flows, links);
            let mut ended = Vec::new();
            flows.iter().enumerate().for_each(|(tag, (work, links))| sharing.start(tag, *work, 0.0, links));
            let mut seen = 0;
            while seen < flows.len() {
                sharing.advance(&mut ended);
                assert!(ended.len() > seen);
                ended[seen..].iter().for_each(|&(tag, _)| assert!((sharing.now / expected[tag] - 1.0).abs() < 1e-4));
                seen = ended.len();
            }
        }
    }
}
