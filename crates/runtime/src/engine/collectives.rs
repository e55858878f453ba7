//! Runs a communicator's collectives, one at a time.
//!
//! The engine calls [`Collectives::begin`], and then [`Collectives::advance`] until one of them returns
//! [`Pass::Finished`]. After a failure it calls [`Collectives::stop`].

use std::ptr::NonNull;
use std::sync::Arc;

use tutti_plan::{Collective, Rank};
use tutti_sys::error::Result;
use tutti_sys::hash::mix;

use super::envelopes::Envelopes;
use super::plans::Plans;
use super::program::Pass;
use super::verdicts::Verdicts;
use crate::call::Call;
use crate::diagnose;
use crate::group::Group;
use crate::health::call_kind::WaitingCall;
use crate::health::call_log::Side;
use crate::health::status_block::HasStatusBlock;
use crate::links::{Links, present};
use crate::policy::Policy;
use crate::scratch::Scratch;
use crate::signature::Signature;
use crate::stall::Blockers;
use crate::transfer::Transfer;
use crate::transfer::context::CopyMethod;

/// The collective under way, and what is kept from earlier ones.
pub struct Collectives {
    pub policy: Policy,
    pub plans: Plans,
    /// The number of the latest collective.
    pub sequence: u64,
    /// A hash of all calls so far. Messages carry it, so a rank that receives from another learns of any call on which
    /// they differed, even one in which both only sent.
    history: u64,
    /// The plan that is running.
    running: Option<usize>,
    /// It has moved all its data, and waits only for other ranks to begin.
    has_moved_all: bool,
    verdicts: Verdicts,
    scratch: Scratch,
    /// Present while an alltoallv exchanges them.
    envelopes: Option<Box<Envelopes>>,
}

/// Whether no rank can end the collective before all have begun it.
fn needs_every_rank(collective: Collective) -> bool {
    use Collective::{Allgather, Allreduce, Alltoall, Barrier, ReduceScatter};
    matches!(collective, Allreduce | Allgather | ReduceScatter | Alltoall | Barrier)
}

impl Collectives {
    pub fn new(policy: Policy, tag: u64) -> Self {
        Self {
            policy,
            plans: Plans::default(),
            sequence: 0,
            history: tag,
            running: None,
            has_moved_all: false,
            verdicts: Verdicts::default(),
            scratch: Scratch::default(),
            envelopes: None,
        }
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// Starts `call`, and takes it as far as it goes while waiting no more than `spins` for any peer.
    /// An `InvalidArgument` error means that nothing has changed.
    ///
    /// # Safety
    /// The call's buffers must stay valid until it has finished or the engine has stopped.
    #[inline(always)]
    pub unsafe fn begin(&mut self, call: &Call, links: &mut Links, spins: u32) -> Result<Pass> {
        if call.collective == Collective::Alltoallv
            && let Some(envelope_bytes) = self.policy.selection.envelope_bytes()
        {
            // SAFETY: passed on from the caller.
            return unsafe { self.begin_with_envelopes(call, envelope_bytes, links) };
        }
        let at = self.bind(call, links)?;
        let plan = &mut self.plans.plans[at];
        self.sequence += 1;
        self.history = mix(self.history, plan.fingerprint);
        plan.context.fingerprint = self.history;
        if let Links { group: Some(group), board, sources, .. } = links {
            let call_log = group.status_block().call_log(Side::Host);
            call_log.begin(self.sequence, plan.signature);
            if let (Some(posted), Some(board)) = (&plan.posted, board) {
                // SAFETY: passed on from the caller.
                let has_finished = unsafe {
                    posted.post(&plan.context, board);
                    posted.finish(&plan.context, board, &group.shm, sources, spins)
                };
                if has_finished {
                    call_log.finish(self.sequence);
                    return Ok(Pass::Finished);
                }
                self.running = Some(at);
                return Ok(Pass::Moved);
            }
            if plan.waits_for_all {
                group.shm.wake_all();
            }
            if self.verdicts.are_awaited() {
                self.verdicts.collect(&mut self.plans.trials, &self.policy, group);
            }
        }
        if let Some(trial) = plan.trial {
            (plan.context.method, plan.context.streams_output) = self.plans.trials[trial].enter();
            // A fold cannot read another process's private memory, and this keeps such a call on the fast path.
            let is_private = |group: &Arc<Group>| !(group.shm.one_process || group.shm.memory.heap.is_used());
            let is_unreadable = || plan.context.format.kernel.is_some() && links.group.as_ref().is_some_and(is_private);
            if plan.context.method == CopyMethod::Direct && (!plan.may_try_direct || is_unreadable()) {
                plan.context.method = CopyMethod::Cached;
            }
        }
        let program = &mut self.plans.programs[plan.program];
        let fast_path = plan.fast_path.as_ref().filter(|_| plan.context.method != CopyMethod::Returned);
        if let Some(fast_path) = fast_path {
            // SAFETY: passed on from the caller.
            match unsafe { fast_path.run(&plan.context, links, spins) } {
                Some(next) => program.resume(next, &plan.context, &plan.segmentation),
                None => return self.end(at, links),
            }
        } else {
            self.launch(at, links);
        }
        self.running = Some(at);
        Ok(Pass::Moved)
    }

    /// # Safety
    /// As for [`Self::begin`].
    #[inline(never)]
    unsafe fn begin_with_envelopes(&mut self, call: &Call, envelope_bytes: usize, links: &mut Links) -> Result<Pass> {
        self.policy.rank_info.checked(call)?.footprint.admit(call)?;
        let (signature, fingerprint) = Signature::with_fingerprint(call);
        self.sequence += 1;
        self.history = mix(self.history, fingerprint);
        present(&links.group).status_block().call_log(Side::Host).begin(self.sequence, signature);
        let blocks = call.blocks.clone().expect("a checked alltoallv has blocks");
        // SAFETY: passed on from the caller.
        let exchange =
            self.envelopes.insert(Box::new(unsafe { Envelopes::pack(call, blocks, envelope_bytes) })).exchange();
        self.begin_part(&exchange, links)
    }

    /// Starts one of the calls that make up the running collective.
    fn begin_part(&mut self, call: &Call, links: &mut Links) -> Result<Pass> {
        let at = self.bind(call, links)?;
        self.plans.plans[at].context.fingerprint = self.history;
        self.launch(at, links);
        self.running = Some(at);
        Ok(Pass::Moved)
    }

    /// Finds the call's plan and points it at the call's buffers.
    #[inline(always)]
    fn bind(&mut self, call: &Call, links: &mut Links) -> Result<usize> {
        let at = self.plans.find(call, &self.policy, links)?;
        let plan = &mut self.plans.plans[at];
        plan.context.is_in_place = plan.footprint.admit(call)?;
        plan.context.input = call.input;
        plan.context.output = call.output;
        plan.context.factors.scale = call.scale;
        plan.context.residual = NonNull::new(call.residual);
        Ok(at)
    }

    fn launch(&mut self, at: usize, links: &Links) {
        let plan = &mut self.plans.plans[at];
        let program = &mut self.plans.programs[plan.program];
        if program.dimensions.scratch_buffers() > 0 {
            let pool = links.group.as_ref().map(|group| &*group.scratch);
            plan.context.scratch =
                self.scratch.reserve(program.dimensions.scratch_buffers() * plan.context.scratch_stride, pool);
        }
        program.rewind(&plan.segmentation);
    }

    /// Moves the running collective on.
    ///
    /// # Safety
    /// As promised to `begin`.
    pub unsafe fn advance(&mut self, links: &mut Links) -> Result<Pass> {
        let Some(at) = self.running else { return Ok(Pass::Finished) };
        let plan = &self.plans.plans[at];
        if let (Some(posted), Links { group: Some(group), board: Some(board), sources, .. }) =
            (&plan.posted, &mut *links)
        {
            // SAFETY: passed on from the caller.
            if !unsafe { posted.finish(&plan.context, board, &group.shm, sources, 0) } {
                return board
                    .dissenter()
                    .map_or(Ok(Pass::Stalled), |peer| Err(diagnose::stray_message(group, peer, None, None)));
            }
        } else if !self.has_moved_all {
            // SAFETY: passed on from the caller; scratch is held until the plan ends.
            let pass = unsafe { self.plans.programs[plan.program].advance(&plan.context, &plan.segmentation, links) }?;
            if pass != Pass::Finished {
                return Ok(pass);
            }
            self.scratch.release(links.group.as_ref().map(|group| &*group.scratch));
            // SAFETY: passed on from the caller.
            let rest = self.envelopes.take().map(|envelopes| unsafe { envelopes.unpack(self.policy.rank_info.rank) });
            if let Some(rest) = rest.transpose()?.flatten() {
                return self.begin_part(&rest, links);
            }
        }
        if self.plans.plans[at].waits_for_all && self.latecomers(links).next().is_some() {
            let had_moved_all = std::mem::replace(&mut self.has_moved_all, true);
            return Ok(if had_moved_all { Pass::Stalled } else { Pass::Moved });
        }
        self.running = None;
        self.has_moved_all = false;
        self.end(at, links)
    }

    /// The ranks on this host that have not begun the running collective.
    fn latecomers(&self, links: &Links) -> impl Iterator<Item = Rank> {
        let members = links.group.iter().flat_map(|group| &group.shm.members);
        members.filter(|it| it.status_block().call_log(Side::Host).begun() < self.sequence).map(|it| it.rank)
    }

    #[inline(always)]
    fn end(&mut self, at: usize, links: &mut Links) -> Result<Pass> {
        let Some(group) = &links.group else { return Ok(Pass::Finished) };
        if let Some(trial) = self.plans.plans[at].trial
            && let Some(readings) = self.plans.trials[trial].exit()
        {
            match &mut self.plans.trials[trial] {
                // Ranks may be in different size classes, so each goes by its own readings.
                own if own.collective == Collective::Alltoallv => _ = own.conclude(&readings),
                _ => self.verdicts.publish(trial, readings, group)?,
            }
        }
        group.status_block().call_log(Side::Host).finish(self.sequence);
        Ok(Pass::Finished)
    }

    /// The peers that the running collective is waiting for.
    pub fn awaited(&self, links: &Links) -> Vec<Rank> {
        if self.has_moved_all {
            return self.latecomers(links).collect();
        }
        if let Some(board) =
            links.board.as_ref().filter(|_| self.running.is_some_and(|at| self.plans.plans[at].posted.is_some()))
        {
            return board.missing().collect();
        }
        let program = self.running.map(|at| &self.plans.programs[self.plans.plans[at].program]);
        program
            .into_iter()
            .flat_map(|program| program.open_transfers())
            .flat_map(Transfer::links)
            .map(|link| links.peer(link))
            .collect()
    }

    /// The ranks that hold up the running collective, if there is one.
    pub fn blockers(&self, links: &mut Links) -> Option<Blockers> {
        let plan = &self.plans.plans[self.running?];
        let collective = if self.envelopes.is_some() { Collective::Alltoallv } else { plan.signature.collective()? };
        let call = WaitingCall { kind: collective.into(), sequence: Some(self.sequence) };
        if let Some(board) = links.board.as_ref().filter(|_| plan.posted.is_some()) {
            return Some(board.missing().map(|rank| (rank, call)).collect());
        }
        let mut blockers = Blockers::new();
        // Otherwise a late rank would go unnoticed for as long as the rank that reads its data is late too.
        if plan.waits_for_all || needs_every_rank(collective) {
            blockers.extend(self.latecomers(links).map(|rank| (rank, call)));
        }
        for transfer in self.plans.programs[plan.program].open_transfers() {
            transfer.blockers(plan.context.depth, links, |rank| blockers.push((rank, call)));
        }
        Some(blockers)
    }

    /// Forgets the running collective and its buffers.
    pub fn stop(&mut self) {
        self.running = None;
        self.has_moved_all = false;
        self.scratch = Scratch::default();
        self.envelopes = None;
    }
}
