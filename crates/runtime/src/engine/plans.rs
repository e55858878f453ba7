//! Turns a call into a plan, and caches plans by signature. [`Plans::find`] is the entry point.

use crate::transfer::trials::Trial;
use std::sync::Arc;

use tutti_plan::{Collective, Form, Strategy, WireFormat};
use tutti_settings::CopyChoice;
use tutti_sys::error::{Error, Result};
use tutti_transport::shm::arena::SLOT_BYTES;
use tutti_transport::shm::link::CELLS;

use super::fast_path::FastPath;
use super::posted::Posted;
use super::program::Program;
use crate::call::Call;
use crate::check::{CheckedCall, Footprint};
use crate::compression::Codecs;
use crate::explain::Explanation;
use crate::links::{Links, append};
use crate::policy::Policy;
use crate::signature::Signature;
use crate::transfer::context::{BoundOperand, CallContext, Format};
use tutti_plan::Choice;
use tutti_plan::segments::{Blocks, Segmentation, Sizes};

const MAX_PLANS: usize = 32;
const MAX_PROGRAMS: usize = 64;
/// The most that a sender can leave in slots, and so send before its receiver has entered the call.
const BUFFERED_BYTES: usize = CELLS / 2 * SLOT_BYTES;

/// All that can be worked out about a call before its pointers are known.
pub struct Plan {
    /// What the rank publishes in its status block, for peers to compare with their calls.
    pub signature: Signature,
    pub fingerprint: u64,
    pub footprint: Footprint,
    pub context: CallContext,
    blocks: Option<Arc<Blocks>>,
    has_private_counts: bool,
    /// Present if the call runs through the board, and not over links.
    pub posted: Option<Posted>,
    pub fast_path: Option<FastPath>,
    /// Whether a fast path has been looked for.
    is_compiled: bool,
    pub segmentation: Segmentation,
    pub program: usize,
    pub trial: Option<usize>,
    /// A direct read makes the sender wait for its receiver. Whether a call waits must not depend on which method the
    /// trial is testing, so that method is tried only where each rank waits for all the others under every method.
    pub may_try_direct: bool,
    /// The call does not end before all ranks have begun it, although its data would let it.
    pub waits_for_all: bool,
}

impl Plan {
    #[inline]
    fn has_blocks_of(&self, call: &Call) -> bool {
        self.blocks == call.blocks && self.has_private_counts == call.has_private_counts
    }
}

/// A communicator's plans, and the programs and trials that they index.
#[derive(Default)]
pub struct Plans {
    /// The signature of each plan. Calls with a count for each rank share one, so only the latest has a plan.
    keys: Vec<Signature>,
    pub plans: Vec<Plan>,
    pub programs: Vec<Program>,
    pub trials: Vec<Trial>,
    evicted: usize,
    /// By a signature's hash, where among the keys it was last found.
    hints: [u8; MAX_PLANS],
}

impl Plans {
    /// The index of the plan for `call`, which is good until the next look-up.
    #[inline(always)]
    pub fn find(&mut self, call: &Call, policy: &Policy, links: &mut Links) -> Result<usize> {
        let wanted = Signature::of(call);
        let hint = (wanted.hash() >> (u64::BITS - MAX_PLANS.ilog2())) as usize;
        let at = usize::from(self.hints[hint]);
        if self.keys.get(at) == Some(&wanted) && call.blocks.is_none() && self.plans[at].blocks.is_none() {
            return Ok(at);
        }
        let at = match self.keys.iter().position(|&key| key == wanted) {
            Some(found) if self.plans[found].has_blocks_of(call) => self.reuse(found),
            _ => self.make(call, policy, links)?,
        };
        self.hints[hint] = at as u8;
        Ok(at)
    }

    /// Counts may differ in every call, so a plan with counts gets its fast path only when it is used again.
    #[inline]
    fn reuse(&mut self, at: usize) -> usize {
        let plan = &mut self.plans[at];
        if !std::mem::replace(&mut plan.is_compiled, true) {
            plan.fast_path = FastPath::compile(&self.programs[plan.program], &plan.segmentation, &plan.context);
        }
        at
    }

    #[inline(never)]
    fn make(&mut self, call: &Call, policy: &Policy, links: &mut Links) -> Result<usize> {
        let checked = policy.rank_info.checked(call)?;
        let Choice { strategy, segment } = policy.choose(call, &checked);
        let format =
            checked.kernel.map_or(Format::moving(checked.element_size), |it| Format::reducing(it, call.operation));
        let is_posted = segment.is_none() && uses_board(&strategy, call, &checked, &format, policy);
        let wire = policy.wire_format(call, &checked);
        let program = self.program((strategy, wire), is_posted, policy, &checked, links)?;
        let collective = call.collective;
        let ranks = policy.rank_info.ranks;

        let (signature, fingerprint) = Signature::with_fingerprint(call);
        let mut bytes = checked.elements * checked.element_size;
        if let Some(blocks) = call.blocks.as_ref().filter(|_| call.has_pairwise_counts()) {
            bytes = blocks.of_input().iter().map(|block| block.len() * checked.element_size).max().unwrap_or(0);
        }

        // An alltoallv without envelopes waits for every rank, whichever way it copies.
        let is_flat_alltoallv = collective == Collective::Alltoallv && policy.selection.envelope_bytes().is_none();
        let is_timed = !is_posted && (is_flat_alltoallv || !call.has_pairwise_counts());
        let tried =
            is_timed && policy.settings.copy == CopyChoice::Auto && policy.selection.placement.most_on_a_host() > 1;
        let trial = Trial::class_of(bytes).filter(|_| tried).map(|class| {
            let known = self.trials.iter().position(|trial| (trial.collective, trial.class) == (collective, class));
            known.unwrap_or_else(|| {
                let mut trial = Trial::new(collective, class);
                trial.is_crowded = policy.selection.placement.most_on_a_host() > policy.selection.placement.cpus();
                trial.hold(policy.imposed.is_some());
                append(&mut self.trials, trial)
            })
        });
        let block_bytes = if collective.has_blocks() { bytes / ranks as usize } else { bytes };
        let is_on_one_host = policy.selection.placement.most_on_a_host() == ranks;
        let waits_for_all =
            trial.is_some() && !is_flat_alltoallv && !needs_all(call) && is_on_one_host && block_bytes > BUFFERED_BYTES;
        let may_try_direct = waits_for_all || is_flat_alltoallv || needs_all(call);

        let mut context = CallContext { format, ..policy.context(checked.element_size, bytes) };
        context.skips_empty = collective == Collective::Alltoallv && !is_flat_alltoallv;
        context.codecs = Codecs::new(wire, call.data_type, policy.rank_info.isa);
        context.factors.divisor = checked.task.divisor();
        let sizes = Sizes {
            elements: checked.elements,
            blocks: call.blocks.clone(),
            element_bytes: checked.element_size,
            wide_bytes: context.format.widest(),
            segment_bytes: segment,
            spans_hosts: !is_on_one_host,
        };
        let segmentation = Segmentation::new(&self.programs[program].dimensions, sizes);
        policy.log_choice(call, &checked, signature, &self.programs[program].strategy, segmentation.segments);
        context.scratch_stride = segmentation.scratch_stride;
        let lowered = &self.programs[program];
        let posted = is_posted.then(|| Posted::compile(lowered, &segmentation, &checked, call.blocks.as_deref()));
        let is_compiled = is_posted || call.blocks.is_none();
        let fast_path =
            (is_compiled && !is_posted).then(|| FastPath::compile(lowered, &segmentation, &context)).flatten();
        let plan = Plan {
            signature,
            fingerprint,
            footprint: checked.footprint,
            context,
            blocks: call.blocks.clone(),
            has_private_counts: call.has_private_counts,
            posted,
            fast_path,
            is_compiled,
            segmentation,
            program,
            trial,
            may_try_direct,
            waits_for_all,
        };
        Ok(self.store(Signature::of(call), plan))
    }

    fn program(
        &mut self,
        (strategy, wire): (Strategy, WireFormat),
        is_posted: bool,
        policy: &Policy,
        checked: &CheckedCall,
        links: &mut Links,
    ) -> Result<usize> {
        let is_same = |it: &Program| {
            (it.dimensions.task, it.dimensions.wire, it.is_posted) == (checked.task, wire, is_posted)
                && it.strategy == strategy
        };
        if let Some(known) = self.programs.iter().position(is_same) {
            return Ok(known);
        }
        if self.programs.len() == MAX_PROGRAMS {
            *self = Self { trials: std::mem::take(&mut self.trials), ..Self::default() };
        }
        let layout = policy.selection.placement.layout(&strategy);
        let unrolled = strategy.unroll(checked.task, layout, wire).map_err(Error::argument)?;
        if is_posted {
            links.open_board()?;
        }
        let mut program = Program::lower(strategy, &unrolled, is_posted, links)?;
        program.dimensions.wire = wire;
        Ok(append(&mut self.programs, program))
    }

    pub fn explain(&mut self, call: &Call, policy: &Policy, links: &mut Links) -> Result<Explanation> {
        let choice = policy.choose(call, &policy.rank_info.checked(call)?);
        let at = self.find(call, policy, links)?;
        let plan = &self.plans[at];
        let moves = self.programs[plan.program].lanes.iter().flat_map(|lane| &lane.moves);
        let peer = |link| if plan.posted.is_some() { link } else { links.peer(link) as usize };
        let mut peers: Vec<_> = moves.flat_map(|it| it.transfer.links()).map(peer).collect();
        peers.sort_unstable();
        peers.dedup();
        let trial_calls = plan.trial.map_or(0, |trial| self.trials[trial].calls());
        Ok(Explanation { choice, segments: plan.segmentation.segments, trial_calls, peers })
    }

    pub fn impose(&mut self, imposed: Option<(Collective, Choice)>, policy: &mut Policy) {
        policy.imposed = imposed.map(Box::new);
        self.keys.clear();
        self.plans.clear();
        self.trials.iter_mut().for_each(|trial| trial.hold(policy.imposed.is_some()));
    }

    fn store(&mut self, key: Signature, plan: Plan) -> usize {
        let at = match self.keys.iter().position(|&known| known == key) {
            Some(replaced) => replaced,
            None if self.keys.len() < MAX_PLANS => {
                append(&mut self.keys, key);
                return append(&mut self.plans, plan);
            }
            None => {
                self.evicted = (self.evicted + 1) % MAX_PLANS;
                self.evicted
            }
        };
        self.keys[at] = key;
        self.plans[at] = plan;
        at
    }
}

/// Whether the call runs through the board. All ranks decide alike.
fn uses_board(strategy: &Strategy, call: &Call, checked: &CheckedCall, format: &Format, policy: &Policy) -> bool {
    let Strategy::Flat(algorithm) = strategy else { return false };
    let ranks = policy.rank_info.ranks;
    let longest_input = match &call.blocks {
        _ if call.collective.uniform() != Collective::Allgather => checked.elements,
        Some(blocks) => blocks.longest(),
        None => call.count,
    };
    // Some operations have a rank convert its input before it sends that.
    let sends_raw = format.is_copy(BoundOperand::INPUT.class, BoundOperand::class_of(Form::Raw));
    let is_on_one_host = ranks > 1 && policy.selection.placement.hosts() == 1;
    is_on_one_host && sends_raw && algorithm.uses_board(call.collective, (longest_input * checked.element_size) as u64)
}

/// Whether every rank's output needs the input of every rank.
fn needs_all(call: &Call) -> bool {
    use Collective::{Allgather, Allreduce, Alltoall, ReduceScatter};
    matches!(call.collective.uniform(), Allreduce | Allgather | ReduceScatter | Alltoall)
        && call.blocks.iter().flat_map(|blocks| blocks.of_input()).all(|block| !block.is_empty())
}
