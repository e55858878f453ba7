//! The ballots of a communicator's members on this host, through which they [agree](tutti_control::Agreement) on a shrink.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tutti_control::{Ballot, Exit, Franchise, Neighbour, SharedMemory};
use tutti_plan::Rank;
use tutti_sys::error::Result;
use tutti_transport::shm::directory::Directory;
use tutti_transport::shm::member::Member;
use tutti_transport::shm::notifier::wake_where;
use tutti_transport::shm::publisher::Publisher;

use super::snapshot::ExitReason;
use super::status_block::HasStatusBlock;

/// One rank's access to them. It must be dropped before the directory.
pub struct BallotBox {
    own: Member,
    publisher: Publisher,
}

impl BallotBox {
    pub fn new(directory: &Directory) -> Self {
        Self { own: directory.own().clone(), publisher: Publisher::new(directory) }
    }

    /// The members on this host.
    pub fn members(&self) -> &[Member] {
        &self.publisher.members
    }

    /// Shows this rank's ballot to the others, and wakes them.
    pub fn publish(&mut self, ballot: &Ballot) -> Result<()> {
        self.publisher.publish(&self.own.status_block().ballot, ballot)?;
        wake_where(self.publisher.members.iter().filter(|member| member.rank != self.own.rank).map(Member::sleeper));
        Ok(())
    }
}

impl SharedMemory for &BallotBox {
    fn neighbours(&self) -> Vec<Neighbour> {
        let neighbour = |member: &Member| {
            let exit = ExitReason::of(member).map(|it| if it == ExitReason::Died { Exit::Died } else { Exit::Left });
            let block = member.status_block();
            Neighbour {
                rank: member.rank,
                exit,
                franchise: Franchise(block.franchise.load(Ordering::SeqCst)),
                ballot: block.ballot(&member.process.arena),
                quiet: block.shrinking.age().unwrap_or(Duration::MAX),
            }
        };
        self.publisher.members.iter().map(neighbour).collect()
    }

    fn update(&self, rank: Rank, change: impl Fn(Franchise) -> Option<Franchise>) -> bool {
        let members = &self.publisher.members;
        let Ok(at) = members.binary_search_by_key(&rank, |member| member.rank) else { return false };
        let change = |word| change(Franchise(word)).map(|franchise| franchise.0);
        members[at].status_block().franchise.fetch_update(Ordering::SeqCst, Ordering::SeqCst, change).is_ok()
    }

    fn show_life(&self) {
        self.own.status_block().shrinking.mark();
    }
}
