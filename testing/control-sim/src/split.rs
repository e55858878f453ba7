//! Subgroups that are made while faults happen. Each rank has entered its own before any knows the members.

use std::time::Duration;

use tutti_sys::rank::{RankMap, WorldRank};

use crate::scenario::{Class, up_to};
use crate::world::{Task, World};

/// The context id of the subgroup of `rank`.
fn subgroup(rank: u32) -> u64 {
    u64::MAX - u64::from(rank % 2)
}

impl World<'_> {
    pub fn begin_split(&mut self, length: Duration) {
        for rank in 0..self.processes.len() as u32 {
            self.processes[rank as usize].node.enter(subgroup(rank), 0);
            let delay = up_to(&mut self.random, length);
            self.schedule(delay, Task::EndSplit(rank));
        }
    }

    pub fn end_split(&mut self, rank: u32) {
        if self.processes[rank as usize].is_stopped() {
            return self.schedule(Duration::from_secs(1), Task::EndSplit(rank));
        }
        let world_ranks = Vec::from_iter((rank % 2..self.processes.len() as u32).step_by(2).map(WorldRank));
        let members = RankMap { size: world_ranks.len() as u32, world_ranks: world_ranks.into() };
        let clock = self.clock(rank);
        self.processes[rank as usize].node.set_members(subgroup(rank), rank / 2, members, clock);
        self.run_process(rank);
    }

    pub fn fail_subgroup(&mut self, rank: u32) {
        self.processes[rank as usize].node.revoke(subgroup(rank), Vec::new());
        self.run_process(rank);
    }

    /// On a working network, either all living members of a subgroup know that it has been given up, or none does.
    pub fn check_subgroups(&mut self, living: &[u32]) {
        let knows = |rank: u32| self.processes[rank as usize].node.revocation(subgroup(rank)).is_some();
        let is_given_up = [0, 1].map(|parity| living.iter().any(|&rank| rank % 2 == parity && knows(rank)));
        let is_left_out = |&&rank: &&u32| is_given_up[rank as usize % 2] && !knows(rank);
        if let Some(rank) = living.iter().find(is_left_out).filter(|_| self.scenario.class == Class::Kills) {
            self.violate(format!("rank {rank} has not heard that its subgroup has been given up"));
        }
    }
}
