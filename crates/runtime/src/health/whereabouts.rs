//! Where to find a rank that holds others up.

use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};
use tutti_transport::shm::member::Member;

use super::process_block::{Identity, ProcessBlock, Request};
use super::status_block::HasStatusBlock;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Whereabouts {
    pub identity: Identity,
    /// Its rank in the job's first communicator.
    pub job_rank: u32,
    /// The innermost frames of its main thread, if they are known.
    pub frames: Vec<String>,
}

impl Whereabouts {
    /// What is known of `member` now. Its stacks are asked for, so that a later call has them. If they are `logged`,
    /// the member also writes them to its own log.
    pub fn ask(member: &Member, is_logged: bool) -> Option<Self> {
        let arena = &member.process.arena;
        let process_block = ProcessBlock::of(arena);
        process_block.request(if is_logged { Request::LoggedStacks } else { Request::Stacks });
        Some(Self {
            identity: process_block.identity.read(arena)?,
            job_rank: member.status_block().job_rank.load(Ordering::Relaxed),
            frames: process_block.fresh_stacks(arena).unwrap_or_default().summary,
        })
    }
}
