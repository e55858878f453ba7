//! Who is in a communicator, and how this rank reaches each of them. It is built whole, and never changes.

use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Mutex};
use tutti_sys::rank::WorldRank;

use tutti_plan::Rank;
use tutti_settings::Settings;
use tutti_sys::clock::now;
use tutti_sys::error::{Error, Result};
use tutti_sys::mapping::Pinned;
use tutti_transport::context::ProcessContext;
use tutti_transport::shm::directory::Directory;
use tutti_transport::shm::member::Member;

use crate::health::call_kind::CallKind;
use crate::health::ledger::Ledger;
use crate::health::process_block::LEDGERS;
use crate::health::snapshot::StatusSnapshot;
use crate::health::status_block::{DelaysByKind, HasStatusBlock, StatusBlock, publish_failure};
use crate::locality::Localities;
use crate::remote::RemoteMembers;
use crate::scratch::ScratchPool;

/// A rank's place in its job as an operator sees it. It also passes to communicators that join [beside] another.
///
/// [beside]: crate::Communicator::join_beside
#[derive(Clone, Copy, Default)]
pub struct Lineage {
    /// The context id of the first communicator.
    pub job: u64,
    /// The rank's number there.
    pub rank: u32,
    /// Which of its process's ledgers it has.
    ledger: u32,
}

/// What a communicator keeps from the one that it was made from.
#[derive(Clone)]
pub struct Origin {
    pub process_context: Arc<ProcessContext>,
    /// The context id of the communicator that opened the listeners, or that would have.
    pub job_id: u64,
    /// This rank's number there.
    pub world_rank: WorldRank,
    pub lineage: Lineage,
    /// How many shrinks lie between that communicator and this one.
    pub epoch: u32,
    /// Why the members on this host may not read each other through the kernel, unless they may.
    pub single_copy_obstacle: Option<Arc<str>>,
}

/// One rank's view of a communicator of several. Dropping it leaves the communicator.
pub struct Group {
    pub rank: Rank,
    pub size: u32,
    /// The members on other hosts, if there are any. It is dropped before `shm`.
    pub remote: Option<Box<RemoteMembers>>,
    /// The members on this host.
    pub shm: Directory,
    pub origin: Origin,
    /// Where within its host each rank was bound when the job started.
    pub localities: Localities,
    /// Which of the rank's sets of listeners and scratch memory the communicator uses.
    pub endpoint: usize,
    pub scratch: Arc<ScratchPool>,
    /// How many times the communicator has been split. It is held through a split, so that two do not interleave.
    pub splits: Mutex<u64>,
    status_block: Pinned<StatusBlock>,
}

impl Group {
    /// `shm` and `remote` must have their members.
    pub fn new(
        origin: Origin,
        shm: Directory,
        remote: Option<Box<RemoteMembers>>,
        localities: Localities,
        endpoint: usize,
    ) -> Self {
        let mut this = Self {
            rank: shm.own().rank,
            size: remote.as_ref().map_or(shm.members.len() as u32, |remote| remote.peers.rank_map.size),
            // SAFETY: the directory keeps its arena mapped.
            status_block: unsafe { Pinned::new(shm.own().status_block()) },
            remote,
            shm,
            origin,
            localities,
            endpoint,
            scratch: ScratchPool::of_endpoint(endpoint),
            splits: Mutex::new(0),
        };
        this.publish_identity();
        this
    }

    /// Writes on the status block whose it is.
    fn publish_identity(&mut self) {
        let context_id = self.shm.context_id;
        self.status_block.rank.store(self.rank, Ordering::Relaxed);
        self.status_block.context_id.store(context_id, Ordering::Relaxed);
        let mut lineage = self.origin.lineage;
        if context_id == self.origin.job_id {
            // Of two threads that do this at once, one sees the other.
            fence(Ordering::SeqCst);
            let arena = &self.shm.memory.own.arena;
            let is_sibling = |block: &&StatusBlock| block.context_id.load(Ordering::Relaxed) == context_id;
            let has_several = arena.status_blocks().filter(is_sibling).count() > 1;
            if has_several {
                arena.header().has_several.store(1, Ordering::Relaxed);
            }
            let ledger = if has_several { 1 + self.rank % (LEDGERS as u32 - 1) } else { 0 };
            lineage = Lineage { job: context_id, rank: self.rank, ledger };
        }
        self.set_lineage(lineage);
        self.ledger().open(now());
        self.status_block.size.store(self.size, Ordering::Release);
    }

    /// Makes the communicator a part of that job.
    pub fn set_lineage(&mut self, lineage: Lineage) {
        self.origin.lineage = lineage;
        self.status_block.job.store(lineage.job, Ordering::Relaxed);
        self.status_block.job_rank.store(lineage.rank, Ordering::Relaxed);
        self.status_block.ledger.store(lineage.ledger, Ordering::Relaxed);
    }

    /// What the program calls the communicator.
    pub fn name(&self) -> Option<String> {
        self.status_block.name(&self.shm.memory.own.arena)
    }

    pub fn set_name(&self, name: &str) -> Result<()> {
        if self.name().as_deref() == Some(name) { Ok(()) } else { self.shm.publish(&self.status_block.name, &name) }
    }

    /// Its name, or else one that is the same on all ranks.
    pub fn label(&self) -> String {
        let is_first = self.shm.context_id == self.origin.lineage.job;
        self.name()
            .unwrap_or_else(|| if is_first { "world".into() } else { format!("{:08x}", self.shm.context_id >> 32) })
    }

    /// This rank's.
    pub fn ledger(&self) -> &Ledger {
        self.status_block.ledger(&self.shm.memory.own.arena)
    }

    /// Has the other ranks say in which kinds of call this one keeps them waiting.
    pub fn count_delays_by_kind(&self) -> Result<()> {
        self.shm.add_record::<DelaysByKind>(&self.status_block.delays_by_kind)
    }

    /// The nanoseconds for which it has since kept them waiting in that `kind`.
    pub fn delay_of_kind(&self, kind: CallKind) -> u64 {
        let delays = self.status_block.delays_by_kind(&self.shm.memory.own.arena);
        delays.map_or(0, |delays| delays.0[kind.index()].load(Ordering::Relaxed))
    }

    /// This rank's status block.
    #[inline(always)]
    pub fn status_block(&self) -> &StatusBlock {
        &self.status_block
    }

    /// The member `rank`, if it is on this host.
    pub fn member(&self, rank: Rank) -> Option<&Member> {
        self.shm.member(rank)
    }

    /// The member `rank`, whose buffer this rank is reading.
    pub fn lender(&self, rank: Rank) -> &Member {
        self.member(rank).expect("only ranks on this host lend their buffers")
    }

    /// What has been heard of members on other hosts, those with bad news first.
    pub fn inter_node_snapshots(&self) -> impl Iterator<Item = (Rank, StatusSnapshot)> {
        self.remote.iter().flat_map(|remote| remote.all_heard()).filter(|&(rank, _)| self.member(rank).is_none())
    }

    /// The way to other hosts, for a communicator that is known to span them.
    #[inline]
    pub fn remote(&self) -> &RemoteMembers {
        self.remote.as_ref().expect("a rank that is not on this host is on another")
    }

    /// A label for each rank; ranks with equal labels share memory.
    pub fn hosts(&self) -> Vec<u32> {
        (0..self.size).map(|rank| self.remote.as_ref().map_or(0, |remote| remote.peers.host(rank))).collect()
    }

    /// The labels of [`Self::hosts`], and then those of the levels within hosts.
    pub fn levels(&self, settings: &Settings) -> Vec<Vec<u32>> {
        self.localities.levels(self.hosts(), settings.levels)
    }

    /// Tells the others that this rank has given up, and why.
    pub fn announce(&self, error: &Error) {
        publish_failure(&self.shm, error);
        if let Some(remote) = &self.remote {
            remote.revoke();
        }
    }

    /// Tells the others that this rank is done with the communicator.
    pub fn leave(&self) {
        if !self.shm.own().is_out() {
            self.status_block.bequeath_delay(&self.shm.memory.own.arena);
        }
        if let Some(remote) = &self.remote {
            remote.leave();
        }
        self.shm.leave();
    }
}
