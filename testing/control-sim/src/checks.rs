//! The promises that a run must keep. That at most one communicator goes on is checked whenever a rank enters one.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use tutti_control::{Exit, Fate};
use tutti_sys::rank::WorldRank;

use crate::memory::Communicator;
use crate::process::Program;
use crate::scenario::Class;
use crate::world::World;

impl World<'_> {
    /// A call to shrink has ended, and must not have taken longer than its limit.
    pub fn check_wait(&mut self, rank: u32) {
        if let Program::Shrinking(since) = self.processes[rank as usize].program
            && self.clock(rank) - since > self.scenario.timeout * 2 + Duration::from_secs(16)
        {
            self.violate(format!("rank {rank} has waited {:?} to shrink", self.clock(rank) - since));
        }
    }

    pub fn check_end(&mut self) {
        let living =
            Vec::from_iter((0..self.processes.len() as u32).filter(|&rank| self.exits[rank as usize].is_none()));
        for &rank in &living {
            if matches!(self.processes[rank as usize].program, Program::Reacting | Program::Shrinking(_)) {
                self.violate(format!("rank {rank} is still shrinking"));
            }
        }
        let proved = self.check_deaths(&living);
        self.check_subgroups(&living);
        match self.scenario.class {
            Class::Kills if proved + living.len() == self.processes.len() && !self.are_outvoted(&living) => {
                self.check_together(&living)
            }
            Class::Partition => {
                let (side, _) = self.cuts[0].clone().expect("the cut never heals");
                let is_inside = |&rank: &u32| side.contains(&self.scenario.hosts[rank as usize]);
                let (inside, outside): (Vec<_>, Vec<_>) = living.iter().copied().partition(is_inside);
                let strength = |side: &Vec<u32>| (side.len(), side.contains(&0));
                self.check_together(&std::cmp::max_by_key(inside, outside, strength));
            }
            _ => {}
        }
    }

    /// Whether the `living` are no quorum, since as many ranks have died after voting. If those voted for another
    /// decision, nobody can tell whether it held.
    fn are_outvoted(&self, living: &[u32]) -> bool {
        let Some(&first) = living.first() else { return false };
        let Communicator { rank_map, blocks, .. } = &*self.processes[first as usize].communicator;
        let is_dead = |&rank: &u32| self.exits[rank_map.world_rank(rank).index()].is_some();
        (0..rank_map.size).filter(is_dead).filter(|&rank| blocks[rank as usize].has_voted()).count() >= living.len()
    }

    /// Nobody is wrong about a death, and one that anybody can prove is known to all. Returns how many those are.
    fn check_deaths(&mut self, living: &[u32]) -> usize {
        let mut known = Vec::new();
        for (rank, process) in self.processes.iter().enumerate() {
            let is_dead =
                |&other: &WorldRank| process.node.fate(0, other, Duration::ZERO) == Some(Fate::Gone(Exit::Died));
            let deaths = BTreeSet::from_iter(process.node.losses(0, Duration::ZERO).filter(is_dead));
            known.push((rank as u32, deaths));
        }
        for (rank, deaths) in &known {
            if let Some(other) = deaths.iter().find(|other| self.exits[other.index()] != Some(Exit::Died)) {
                self.violate(format!(
                    "rank {rank} takes rank {other} for dead, which is {:?}",
                    self.exits[other.index()]
                ));
            }
        }
        known.retain(|(rank, _)| living.binary_search(rank).is_ok());
        let proved = BTreeSet::from_iter(known.iter().flat_map(|(_, deaths)| deaths.iter().copied()));
        if let Some((rank, deaths)) = known.iter().find(|(_, deaths)| *deaths != proved) {
            self.violate(format!("rank {rank} has not heard of {:?}", proved.difference(deaths)));
        }
        proved.len()
    }

    /// These ranks, and no others, are at work in one communicator.
    fn check_together(&mut self, ranks: &[u32]) {
        let Some(&first) = ranks.first() else { return };
        let communicator = self.processes[first as usize].communicator.clone();
        for &rank in ranks {
            let process = &self.processes[rank as usize];
            let is_in =
                Rc::ptr_eq(&process.communicator, &communicator) && communicator.rank_map.size as usize == ranks.len();
            if !(is_in && process.program == Program::Working) {
                let state = (process.program, process.communicator.epoch, process.failures.clone());
                return self
                    .violate(format!("a quorum could talk, but rank {rank} has not gone on with it: {state:?}"));
            }
        }
    }
}
