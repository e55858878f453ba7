//! Makes a group out of some of another's ranks. It shares the parent's processes, listeners and address table.
//!
//! Each rank [begins](Split::begin), all exchange their [`SplitInfo`]s, and each then [finishes](Split::finish_by_color).

use bytemuck::{Pod, Zeroable};
use tutti_plan::Rank;
use tutti_sys::error::{Error, Result};
use tutti_sys::hash::digest;
use tutti_sys::rank::RankMap;
use tutti_transport::shm::directory::Directory;
use tutti_transport::shm::member::Member;

use crate::group::{Group, Origin};
use crate::health::status_block::publish_failure;
use crate::remote::RemoteMembers;

/// The colours that no caller can give: of a rank that wants no communicator, and of the survivors of a shrink.
pub const COLORLESS: u64 = u64::MAX;
pub const SURVIVING: u64 = u64::MAX - 1;

/// What every rank tells every other.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SplitInfo {
    pub color: u64,
    pub key: i64,
    /// The offset and the id of its new status block.
    pub status_block: u32,
    pub id: u32,
}

/// A rank's part in a split.
pub struct Split {
    /// It is dropped before `shm`.
    remote: Option<Box<RemoteMembers>>,
    shm: Directory,
    context_id: u64,
    epoch: u32,
    endpoint: usize,
    pub info: SplitInfo,
}

impl Split {
    /// Makes all that peers may look for as soon as they have the infos.
    pub fn begin(parent: &Group, turn: u64, color: u64, key: i64, endpoints: usize, epoch: u32) -> Result<Self> {
        let context_id = digest([parent.shm.context_id, turn, color].map(u64::to_le_bytes).as_flattened());
        let shm = Directory::reserve(parent.shm.memory.clone())?;
        // Successive splits take successive endpoints, so that each thread can have a communicator on its own.
        let endpoint = (parent.endpoint + turn as usize) % endpoints;
        let remote = parent
            .remote
            .as_ref()
            .map(|it| RemoteMembers::accept(it.job.clone(), context_id, epoch, endpoint, shm.own().clone()));
        let info = SplitInfo { color, key, status_block: shm.own().status_block, id: shm.own().id };
        Ok(Self { remote, shm, context_id, epoch, endpoint, info })
    }

    /// Ends a split whose infos have not come to this rank, though they may have to others.
    pub fn abandon(self, error: &Error) {
        publish_failure(&self.shm, error);
        if let Some(remote) = self.remote {
            remote.revoke();
        }
        self.shm.abandon();
    }

    /// The group of the ranks with this rank's colour, unless it is alone.
    pub fn finish_by_color(self, parent: &Group, infos: &[SplitInfo]) -> Option<Group> {
        let mut chosen: Vec<Rank> =
            (0..parent.size).filter(|&old| infos[old as usize].color == self.info.color).collect();
        chosen.sort_by_key(|&old| infos[old as usize].key);
        self.finish(parent, &chosen, |old| [infos[old as usize].status_block, infos[old as usize].id])
    }

    /// The group of the `chosen` ranks in that order, unless this rank is alone. `status_block` gives the offset and
    /// the id of the new status block of a rank on this host.
    pub fn finish(self, parent: &Group, chosen: &[Rank], status_block: impl Fn(Rank) -> [u32; 2]) -> Option<Group> {
        if chosen.len() == 1 {
            return None;
        }
        let rank = chosen.iter().position(|&old| old == parent.rank)? as Rank;
        let member = |(rank, &old): (Rank, &Rank)| {
            let process = parent.member(old)?.process.clone();
            let [status_block, id] = status_block(old);
            Some(Member { rank, process, status_block, id })
        };
        let mut members: Vec<_> = (0..).zip(chosen).filter_map(member).collect();
        members.shrink_to_fit();

        let localities = parent.localities.among(chosen);
        let shm = self.shm.with_members(self.context_id, rank, members, |reader| localities.numa_placement(reader));
        let remote = self.remote.filter(|_| shm.members.len() < chosen.len()).map(|remote| {
            let world_ranks = chosen.iter().map(|&old| parent.remote().peers.world_rank(old)).collect();
            remote.with_members(&shm, RankMap { size: chosen.len() as u32, world_ranks })
        });
        let origin = Origin { epoch: self.epoch, ..parent.origin.clone() };
        Some(Group::new(origin, shm, remote, localities, self.endpoint))
    }
}
