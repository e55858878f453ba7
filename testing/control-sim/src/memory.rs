//! The communicators of a simulated job, and the memory that their members share on each host.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tutti_control::{Ballot, Communicators, Decision, Exit, Franchise, Hosts, Neighbour, SharedMemory};
use tutti_sys::rank::{Rank, RankMap};

/// One member's part of the shared memory.
#[derive(Default)]
pub struct StatusBlock {
    pub ballot: RefCell<Ballot>,
    franchise: Cell<u32>,
    life: Cell<Duration>,
    pub has_left: Cell<bool>,
}

impl StatusBlock {
    pub fn has_voted(&self) -> bool {
        ![Franchise(0), Franchise::BARRED].contains(&Franchise(self.franchise.get()))
    }
}

pub struct Communicator {
    pub context_id: u64,
    pub epoch: u32,
    pub rank_map: RankMap,
    hosts: Arc<Hosts>,
    pub blocks: Vec<StatusBlock>,
    /// The decision of its shrink, and the communicator that has come of it.
    pub child: RefCell<Option<(Decision, Rc<Communicator>)>>,
}

impl Communicator {
    /// `hosts` has the host of each rank of the job.
    pub fn new(epoch: u32, rank_map: RankMap, hosts: &[u32]) -> Rc<Self> {
        let labels = (0..rank_map.size).map(|rank| hosts[rank_map.world_rank(rank).index()]);
        Rc::new(Self {
            context_id: epoch.into(),
            epoch,
            hosts: Arc::new(Hosts::new(labels)),
            blocks: (0..rank_map.size).map(|_| StatusBlock::default()).collect(),
            rank_map,
            child: RefCell::new(None),
        })
    }
}

/// What one rank sees of its communicator at one moment.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub communicator: &'a Communicator,
    pub rank: Rank,
    /// How each rank of the job has ended.
    pub exits: &'a [Option<Exit>],
    pub now: Duration,
}

impl SharedMemory for View<'_> {
    fn neighbours(&self) -> Vec<Neighbour> {
        let Communicator { hosts, blocks, rank_map, .. } = self.communicator;
        let host = hosts.host_of(self.rank);
        let neighbour = |&rank: &Rank| {
            let block = &blocks[rank as usize];
            Neighbour {
                rank,
                exit: if block.has_left.get() {
                    Some(Exit::Left)
                } else {
                    self.exits[rank_map.world_rank(rank).index()]
                },
                franchise: Franchise(block.franchise.get()),
                ballot: block.ballot.borrow().clone(),
                quiet: self.now - block.life.get(),
            }
        };
        hosts.ranks(host..host + 1).iter().map(neighbour).collect()
    }

    fn update(&self, rank: Rank, change: impl Fn(Franchise) -> Option<Franchise>) -> bool {
        let word = &self.communicator.blocks[rank as usize].franchise;
        change(Franchise(word.get())).map(|changed| word.set(changed.0)).is_some()
    }

    fn show_life(&self) {
        self.communicator.blocks[self.rank as usize].life.set(self.now);
    }
}

impl Communicators for View<'_> {
    fn memory(&self, context_id: u64) -> impl SharedMemory {
        assert_eq!(context_id, self.communicator.context_id);
        *self
    }

    fn hosts(&self, _: u64) -> Arc<Hosts> {
        self.communicator.hosts.clone()
    }
}
