//! The handle through which front ends use a communicator.

mod calls;
mod insight;

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tutti_control::Wish;
use tutti_plan::{Choice, Collective, CostModel, Placement, Query, Rank};
use tutti_reduce::{DataType, Isa, Operation};
use tutti_settings::{Level, Settings, WaitChoice};
use tutti_sys::error::{Error, ErrorKind, Result};
use tutti_sys::thread::unpoisoned;
use tutti_transport::shm::heap::View;
use tutti_transport::shm::lease::LeaseWatch;

use crate::bootstrap::{self, Joined, MAX_RANKS, Membership, Oversubscription, UniqueId, check_encryption};
use crate::call::{Call, Work};
use crate::check::RankInfo;
use crate::device_call_log::DeviceCallLog;
use crate::explain::{self, Explanation};
use crate::export;
use crate::group::Group;
use crate::health::call_log::Side;
use crate::policy::Policy;
use crate::progress::handle::{Handle, Observers};
use crate::progress::state::CommunicatorState;
use crate::selection::Selection;
use crate::shrink::Shrink;
use crate::split::{COLORLESS, Split};
use crate::tables::Tuning;
use crate::trace::{self, Trace};
use crate::waiting::WaitPolicy;

/// One rank's handle on a group of ranks. Dropping the last handle and request [closes](Self::close_within) it,
/// and leaves.
#[derive(Clone)]
pub struct Communicator {
    state: Arc<Handle>,
    rank_info: RankInfo,
    oversubscription: Oversubscription,
    settings: Arc<Settings>,
    selection: Arc<Selection>,
}

fn check_place(rank: usize, size: usize) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(Error::argument(format!("size is {size}, but a communicator has 1 to {MAX_RANKS} ranks")));
    }
    if rank >= size {
        return Err(Error::argument(format!("rank is {rank}, but there are {size} ranks")));
    }
    Ok(())
}

/// Names `rank` in an error of its own system, which arose before it could tell the others.
fn own_fault(rank: usize) -> impl Fn(Error) -> Error {
    move |error| match (error.kind(), error.rank()) {
        (ErrorKind::System, None) => Error::blaming(rank, ErrorKind::System, format!("rank {rank}: {error}")),
        _ => error,
    }
}

impl Communicator {
    /// Joins the `size` ranks, threads or processes, that share `id`. Returns when all have come.
    pub fn join(id: &UniqueId, rank: usize, size: usize, settings: &Settings) -> Result<Self> {
        Self::join_beside(None, id, rank, size, settings)
    }

    /// The same for ranks that may belong to one running job. If each gives a `relative` from that job, the new
    /// communicator shares its listeners, address table and failure detector, as one made by a split does. It is also
    /// shown as a part of that job.
    pub fn join_beside(
        relative: Option<&Self>,
        id: &UniqueId,
        rank: usize,
        size: usize,
        settings: &Settings,
    ) -> Result<Self> {
        check_place(rank, size)?;
        check_encryption(settings)?;
        let relative = relative.filter(|it| it.state.is_ours());
        let lineage = relative.and_then(|it| Some(it.state.group.as_ref()?.origin.lineage));
        if size == 1 {
            id.discard();
            let mut settings = settings.clone();
            // It would take the file of the job's rank 0.
            settings.metrics.take_if(|_| lineage.is_some());
            return Self::alone(&settings);
        }
        // A failure detector keeps the timeout that its job started with, which must not cut a longer one short.
        let fits = |it: &&Self| it.settings.silence_limit() >= settings.silence_limit();
        let relative = relative.filter(fits).and_then(|it| it.state.group.as_deref());
        let mut joined = bootstrap::join(id, rank as Rank, size as u32, settings, relative).map_err(own_fault(rank))?;
        lineage.into_iter().for_each(|lineage| joined.group.set_lineage(lineage));
        Self::joined(joined, settings)
    }

    /// Joins the `size` ranks that meet at `address`, a `host:port` of rank 0's that comes from `variable`. Without a
    /// secret, only this user's processes on that host can.
    pub fn join_at(address: &str, variable: &str, rank: usize, size: usize, settings: &Settings) -> Result<Self> {
        check_place(rank, size)?;
        check_encryption(settings)?;
        if size == 1 {
            return Self::alone(settings);
        }
        // Without a secret ranks on other hosts never come, so the wait must end even if calls have no timeout.
        let mut starting = settings.clone();
        if settings.secret.is_none() {
            starting.timeout = settings.silence_limit();
        }
        let joined = Membership::given(rank as Rank, size as u32).at_rendezvous(address, variable, variable, &starting);
        Self::joined(joined.map_err(own_fault(rank))?, settings)
    }

    /// Joins the job that the settings or a launcher describe, which is a single rank if they describe none.
    pub fn from_env(settings: &Settings) -> Result<Self> {
        check_encryption(settings)?;
        let membership = Membership::find(settings)?;
        match membership.size as usize {
            1 => Self::alone(settings),
            2..=MAX_RANKS => {
                Self::joined(membership.join(settings).map_err(own_fault(membership.rank as usize))?, settings)
            }
            size => {
                Err(Error::new(ErrorKind::Setting, format!("the world size is {size}, but may be at most {MAX_RANKS}")))
            }
        }
    }

    fn joined(Joined { group, oversubscription, tuning, .. }: Joined, settings: &Settings) -> Result<Self> {
        let this = Self::first(settings, Some(group), oversubscription, tuning)?;
        let RankInfo { rank, isa, .. } = this.rank_info;
        let Oversubscription { cpus, ranks } = oversubscription;
        let wait = settings.wait;
        let verb = if this.state.wait_policy == WaitPolicy::Spin { "spins" } else { "yields" };
        let choices = format_args!(
            "rank {rank} reduces with {isa} and {verb} while it waits (`wait` is {wait}; {ranks} ranks on {cpus} CPUs)"
        );
        settings.log(Level::Info, choices);
        Ok(this)
    }

    fn alone(settings: &Settings) -> Result<Self> {
        Self::first(settings, None, Oversubscription { cpus: 1, ranks: 1 }, Tuning::default())
    }

    /// A communicator that has no parent.
    fn first(
        settings: &Settings,
        group: Option<Group>,
        oversubscription: Oversubscription,
        tuning: Tuning,
    ) -> Result<Self> {
        let mut settings = settings.clone();
        trace::prepare(&mut settings)?;
        export::prepare(&mut settings)?;
        let settings = Arc::new(settings);
        let selection = Arc::new(Self::selection_for(&settings, group.as_ref(), oversubscription, tuning));
        Self::new(settings, group, oversubscription, selection, true)
    }

    fn selection_for(
        settings: &Arc<Settings>,
        group: Option<&Group>,
        oversubscription: Oversubscription,
        tuning: Tuning,
    ) -> Selection {
        let levels = group.map_or(vec![vec![0]], |group| group.levels(settings));
        let mut hosts = levels[0].clone();
        let levels = Vec::from_iter(levels.iter().map(Vec::as_slice));
        hosts.sort_unstable();
        let fullest = hosts.chunk_by(PartialEq::eq).map(<[u32]>::len).max().unwrap_or(1);
        let rails = group.and_then(|group| group.remote.as_ref()).map_or(1, |remote| remote.peers.rails());
        let placement = Placement::new(&levels, oversubscription.cpus_of(fullest as u32), rails as u32);
        let placement = placement.expect("levels with a label for each rank are a layout");
        Selection::new(placement, explain::network(group), settings.clone(), tuning)
    }

    fn new(
        settings: Arc<Settings>,
        group: Option<Group>,
        oversubscription: Oversubscription,
        selection: Arc<Selection>,
        is_first: bool,
    ) -> Result<Self> {
        let group = group.map(Arc::new);
        let observers = Observers::start(&settings, group.as_ref(), is_first);
        // The other ranks have their communicators, and must hear why this one has none.
        let observers = observers.inspect_err(|error| group.iter().for_each(|group| group.announce(error)))?;
        let rank = group.as_ref().map_or(0, |group| group.rank);
        let rank_info = RankInfo {
            rank,
            ranks: selection.placement.ranks(),
            isa: settings.kernels.unwrap_or_else(Isa::best),
            is_reproducible: settings.reproducible,
        };
        let wait_policy = match settings.wait {
            WaitChoice::Auto if oversubscription.ranks <= oversubscription.cpus => WaitPolicy::Spin,
            WaitChoice::Spin => WaitPolicy::Spin,
            _ => WaitPolicy::Yield,
        };
        let policy = Policy::new(rank_info, settings.clone(), selection.clone());
        let trace = Trace::new(&settings, group.as_deref(), Side::Host);
        Ok(Self {
            rank_info,
            oversubscription,
            settings,
            selection,
            state: Handle::new(CommunicatorState::new(policy, group, wait_policy, trace), observers),
        })
    }

    /// This rank's place, from zero.
    pub fn rank(&self) -> usize {
        self.rank_info.rank as usize
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.rank_info.ranks as usize
    }

    /// Whether any rank is reached over the network.
    pub fn spans_hosts(&self) -> bool {
        self.state.group.as_ref().is_some_and(|group| group.remote.is_some())
    }

    /// A number for each rank; ranks with equal numbers share memory.
    pub fn hosts(&self) -> Vec<u32> {
        self.state.group.as_deref().map_or(vec![0], Group::hosts)
    }

    /// Why ranks on one host do not read each other's buffers through the kernel, unless they do.
    pub fn single_copy_obstacle(&self) -> Option<&str> {
        self.state.group.as_ref()?.origin.single_copy_obstacle.as_deref()
    }

    /// What the communicator was made with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// How long a call may go without progress.
    pub fn timeout(&self) -> Duration {
        self.state.timeout.get()
    }

    /// Changes that for this rank's calls, those under way too, and for communicators made from this one later.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        if timeout.is_zero() {
            return Err(Error::argument("timeout is 0, but must be more".into()));
        }
        self.state.timeout.set(timeout);
        Ok(())
    }

    /// Sets how long [`Self::begin`] waits for a peer before it returns a request.
    pub fn set_patience(&self, patience: Duration) -> Result<()> {
        self.state.lock().map(|mut engine| engine.patience = patience)
    }

    /// Where other hosts reach `rank`, if the communicator spans hosts.
    pub fn address_of(&self, rank: usize) -> Option<IpAddr> {
        Some(self.state.group.as_ref()?.remote.as_ref()?.peers.address(rank as Rank, 0).ip())
    }

    /// The timeout that has failed the communicator, if one has on this rank. It may be that of one call.
    pub fn expired_timeout(&self) -> Option<Duration> {
        self.state.timeout.expired()
    }

    /// Cancels the open receives, and waits until the sends and collectives that were started have been delivered, have
    /// timed out or have lost their peer. If `limit` passes first it returns false, and may be called again.
    pub fn close_within(&self, limit: Duration) -> bool {
        !self.state.is_ours() || self.state.close(Instant::now().checked_add(limit))
    }

    /// Leaves at once. That is an abort if work is pending.
    pub fn leave(&self) {
        if self.state.is_ours() {
            self.state.leave();
        }
    }

    /// Has the communicator closed if the process exits with success while it is still open.
    ///
    /// # Safety
    /// The buffers of all unfinished work must stay valid while the process's exit handlers run.
    pub unsafe fn close_at_exit(&self) {
        self.state.closes_at_exit.store(true, Ordering::Relaxed);
    }

    /// The call log on which a device engine publishes this rank's calls. One is enough for all its threads.
    pub fn device_call_log(&self) -> DeviceCallLog {
        let trace = || Trace::new(&self.settings, self.state.group.as_deref(), Side::Device);
        if let Some(trace) = self.state.device_trace.get().is_none().then(trace).flatten() {
            self.state.device_trace.get_or_init(|| Box::new(trace.into()));
        }
        DeviceCallLog::new(self.state.clone())
    }

    /// Maps `bytes` of the shared buffer that `peer` has at `place`, if that rank shares memory with this one.
    pub fn view(&self, peer: usize, place: u64, bytes: usize) -> Option<View> {
        let group = self.state.group.as_ref().filter(|_| self.state.is_ours() && peer < self.size())?;
        let process = &group.member(peer as Rank)?.process;
        View::new(process.heap_file().unwrap_or(&group.shm.memory.heap.file), place, bytes)
    }

    /// Watches for the [`Lease`](crate::Lease) with this number that `peer` may hold, if that is another process of
    /// this host.
    pub fn watch_lease(&self, peer: usize, number: u64) -> Option<LeaseWatch> {
        let process = &self.state.group.as_ref()?.member(peer as Rank)?.process;
        (!process.is_local()).then(|| LeaseWatch { process: process.clone(), number })
    }

    /// A communicator of some of this one's ranks; of this rank alone without a group.
    fn child(&self, group: Option<Group>) -> Result<Self> {
        let own =
            Self::selection_for(&self.settings, group.as_ref(), self.oversubscription, self.selection.tuning.clone());
        // A child's network is its parent's, so where its ranks lie alike it chooses alike.
        let selection = if own.placement == self.selection.placement { self.selection.clone() } else { Arc::new(own) };
        let child = Self::new(self.settings.clone(), group, self.oversubscription, selection, false)?;
        child.state.timeout.set(self.timeout());
        Ok(child)
    }

    /// Makes a communicator of the ranks that give the same `color`, ordered by `key` and then by rank.
    /// All ranks must call it; those without a colour get nothing.
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        if let Some(error) = self.state.failure() {
            return Err(error);
        }
        let Some(parent) = &self.state.group else { return color.map(|_| self.child(None)).transpose() };
        let mut turn = unpoisoned(parent.splits.lock());
        *turn += 1;
        // A rank that cannot go on must fail the parent, or the others would wait for it.
        let split = Split::begin(
            parent,
            *turn,
            color.map_or(COLORLESS, u64::from),
            key,
            self.settings.endpoints as usize,
            parent.origin.epoch,
        )
        .map_err(|error| self.fail(error))?;
        let mut infos = vec![split.info; self.size()];
        let words = size_of_val(&split.info) / size_of::<u64>();
        let call = Call::new(Collective::Allgather, DataType::U64, Operation::Sum, words);
        let call = call.between(&raw const split.info, infos.as_mut_ptr());
        // SAFETY: both buffers have the call's size and outlive it.
        if let Err(error) = unsafe { self.run(&call) } {
            split.abandon(&error);
            return Err(error);
        }
        color.map(|_| self.child(split.finish_by_color(parent, &infos))).transpose()
    }

    /// Makes a communicator of all ranks but the `excluded`, in the same order. All those ranks call it with the same
    /// list, and no others. This communicator may have failed, and stays as it is.
    pub fn shrink(&self, excluded: &[usize]) -> Result<Self> {
        if let Some(rank) = excluded.iter().find(|&&rank| rank >= self.size() || rank == self.rank()) {
            let why = if *rank == self.rank() { "the caller".into() } else { format!("not one of {}", self.size()) };
            return Err(Error::argument(format!("shrink: the excluded rank {rank} is {why}")));
        }
        self.gather_survivors(Wish::Without(excluded.iter().map(|&rank| rank as Rank).collect())).map(|(comm, _)| comm)
    }

    /// Gives this communicator up, and makes one of the ranks that do the same, in the same order. Also returns each
    /// one's rank here.
    pub fn recover(&self) -> Result<(Self, Vec<usize>)> {
        self.error().unwrap_or_else(|| self.fail(self.state.abort_error()));
        self.gather_survivors(Wish::Survivors)
    }

    fn gather_survivors(&self, wish: Wish) -> Result<(Self, Vec<usize>)> {
        let state = &self.state;
        let failure = self.state.failure();
        if let Some(forked) = failure.as_ref().filter(|_| !state.is_ours()) {
            return Err(forked.clone());
        }
        let Some(parent) = &state.group else { return Ok((self.child(None)?, vec![0])) };
        let aborts = state.aborts.load(Ordering::Relaxed);
        let laggard = failure.filter(|it| it.kind() == ErrorKind::Timeout).and_then(|it| it.report().rank);
        let shrink = Shrink {
            parent,
            request: tutti_control::Request { wish, timeout: self.timeout(), laggard },
            first_warning: state.timeout.first_warning(self.timeout()),
            endpoints: self.settings.endpoints as usize,
            interruption: &|| (state.aborts.load(Ordering::Relaxed) != aborts).then(|| state.abort_error()),
        };
        // Whoever shrinks has dealt with the failure, whether it is found before or meanwhile.
        self.acknowledge_failure();
        let outcome = shrink.run(unpoisoned(state.shrink_state.lock()).get_or_insert_default());
        self.acknowledge_failure();
        let (group, survivors) = outcome?;
        Ok((self.child(group)?, survivors.into_iter().map(|rank| rank as usize).collect()))
    }

    /// Fails all work, here and on the other ranks, at the program's wish. On return nothing touches any caller's
    /// buffers in host memory.
    pub fn abort(&self) {
        self.state.is_acknowledged.store(true, Ordering::Release);
        self.cancel();
    }

    /// Like [`Self::abort`], when the program has not asked for it. Streams with failed calls therefore stay held.
    pub fn cancel(&self) {
        self.state.abort();
    }

    fn acknowledge_failure(&self) {
        self.state.is_acknowledged.fetch_or(self.error().is_some(), Ordering::Release);
    }

    /// Whether the program has aborted, or has shrunk after a failure.
    pub fn is_failure_acknowledged(&self) -> bool {
        self.state.is_acknowledged.load(Ordering::Acquire)
    }

    /// Like [`Self::abort`], with `error` as the cause unless there is one already. Returns the cause.
    pub fn fail(&self, error: Error) -> Error {
        self.state.interrupt(error)
    }

    /// Why the communicator refuses calls, if it does. If another rank has died or failed, it does from now on.
    pub fn error(&self) -> Option<Error> {
        self.state.examine()
    }

    /// Whether it already refuses calls. Unlike [`error`](Self::error), this does not look at other ranks.
    pub fn has_failed(&self) -> bool {
        self.state.failure().is_some()
    }

    /// Checks the arguments, and starts nothing.
    pub fn check(&self, work: &Work) -> Result<()> {
        self.rank_info.check(work)
    }

    /// The name of the algorithm that `call` would get; for a hierarchy, its shape and each stage's algorithm.
    pub fn algorithm(&self, call: &Call) -> Result<String> {
        let (query, order_matters) = self.query(call)?;
        Ok(self.selection.choose(&query, call.root as Rank, order_matters).0.strategy.to_string())
    }

    /// The cost model's time for `call`, in nanoseconds.
    pub fn estimate(&self, call: &Call) -> Result<f64> {
        let (query, order_matters) = self.query(call)?;
        Ok(self
            .selection
            .placement
            .cost(&self.selection.choose(&query, call.root as Rank, order_matters).0.strategy, &query))
    }

    fn query(&self, call: &Call) -> Result<(Query, bool)> {
        if let Some(error) = self.state.failure() {
            return Err(error);
        }
        Ok(self.rank_info.checked(call)?.query(call))
    }

    /// What decides how calls run.
    pub fn selection(&self) -> &Selection {
        &self.selection
    }

    /// How `call` would run. Its pointers are not looked at. No work may be under way.
    pub fn explain(&self, call: &Call) -> Result<Explanation> {
        self.state.lock()?.explain(call)
    }

    /// The transport by which `peer` is reached, and what else there is to say of the link; nothing for this rank.
    pub fn link(&self, peer: usize) -> Option<(&'static str, String)> {
        let group = self.state.group.as_ref().filter(|_| peer != self.rank() && peer < self.size())?;
        Some(explain::link(group, peer as Rank))
    }

    /// Makes one collective run by a choice for this placement, whatever the settings say, until the next call of this.
    /// Ways to copy are not tried meanwhile, and are tried afresh afterwards. All ranks must do the same, while idle.
    pub fn impose(&self, imposed: Option<(Collective, Choice)>) -> Result<()> {
        self.state.lock()?.impose(imposed)
    }
}
