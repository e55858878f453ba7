//! The handle through which front ends use a communicator.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tutti_kernels::{DataType, Isa, Operation};
use tutti_plan::{Collective, Rank};
use tutti_settings::{Level, Settings, WaitChoice};

use crate::bootstrap::{self, Crowding, Joined, MAX_RANKS, Membership, UniqueId};
use crate::call::{Call, Work};
use crate::check::Seat;
use crate::driver::{Core, Handle};
use crate::engine::{Engine, Policy};
use crate::error::{Error, ErrorKind, Result};
use crate::net::network::Reach;
use crate::patience::Pace;

use crate::process::unpoisoned;
use crate::request::{Drive, Request, hand_over};
use crate::roster::Roster;
use crate::split::Split;

/// One rank's handle on a group of ranks. Dropping the last handle and request leaves the group without waiting.
#[derive(Clone)]
pub struct Communicator {
    core: Arc<Handle>,
    seat: Seat,
    crowding: Crowding,
}

impl Communicator {
    /// Joins the `size` ranks, threads or processes, that share `id`. Returns when all have come.
    pub fn join(id: &UniqueId, rank: usize, size: usize, settings: &Settings) -> Result<Self> {
        if !(1..=MAX_RANKS).contains(&size) {
            return Err(Error::argument(format!("size is {size}, but a communicator has 1 to {MAX_RANKS} ranks")));
        }
        if rank >= size {
            return Err(Error::argument(format!("rank is {rank}, but there are {size} ranks")));
        }
        if size == 1 {
            id.discard();
            return Ok(Self::alone(Arc::new(settings.clone())));
        }
        Ok(Self::joined(bootstrap::join(id, rank as Rank, size as u32, settings)?, settings))
    }

    /// Joins the job that the settings or a launcher describe, which is a single rank if they describe none.
    pub fn from_env(settings: &Settings) -> Result<Self> {
        let membership = Membership::find(settings)?;
        match membership.size as usize {
            1 => Ok(Self::alone(Arc::new(settings.clone()))),
            2..=MAX_RANKS => Ok(Self::joined(membership.join(settings)?, settings)),
            size => {
                Err(Error::new(ErrorKind::Setting, format!("the world size is {size}, but may be at most {MAX_RANKS}")))
            }
        }
    }

    fn joined(Joined { roster, crowding, .. }: Joined, settings: &Settings) -> Self {
        let this = Self::new(Arc::new(settings.clone()), Some(roster), crowding);
        let (Seat { rank, isa, .. }, Crowding { cpus, ranks }, wait) = (this.seat, crowding, settings.wait);
        let verb = if this.core.pace == Pace::Spin { "spins" } else { "yields" };
        let choices = format_args!(
            "rank {rank} reduces with {isa} and {verb} while it waits (`wait` is {wait}; {ranks} ranks on {cpus} CPUs)"
        );
        settings.log(Level::Info, choices);
        this
    }

    fn alone(settings: Arc<Settings>) -> Self {
        Self::new(settings, None, Crowding { cpus: 1, ranks: 1 })
    }

    fn new(settings: Arc<Settings>, roster: Option<Roster>, crowding: Crowding) -> Self {
        let hosts = roster.as_ref().map_or(vec![0], Roster::hosts);
        let rank = roster.as_ref().map_or(0, |roster| roster.rank);
        let seat = Seat { rank, ranks: hosts.len() as u32, isa: settings.kernels.unwrap_or_else(Isa::best) };
        let pace = match settings.wait {
            WaitChoice::Auto if crowding.ranks <= crowding.cpus => Pace::Spin,
            WaitChoice::Spin => Pace::Spin,
            _ => Pace::Yield,
        };
        let mut sorted = hosts.clone();
        sorted.sort_unstable();
        let fullest = sorted.chunk_by(PartialEq::eq).map(<[u32]>::len).max().unwrap_or(1);
        let rails = roster.as_ref().and_then(|roster| roster.reach.as_ref()).map_or(1, Reach::rails);
        let policy = Policy::new(seat, settings, crowding.cpus_of(fullest as u32), &hosts, rails as u32);
        Self { seat, crowding, core: Handle::new(Core::new(policy, roster, pace)) }
    }

    /// This rank's place, from zero.
    pub fn rank(&self) -> usize {
        self.seat.rank as usize
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.seat.ranks as usize
    }

    /// Whether any rank is reached over the network.
    pub fn spans_hosts(&self) -> bool {
        self.core.roster.as_ref().is_some_and(|roster| roster.reach.is_some())
    }

    /// Makes a communicator of the ranks that give the same `color`, ordered by `key` and then by rank.
    /// All ranks must call it; those without a colour get nothing.
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        let settings = self.core.lock()?.policy().settings.clone();
        let Some(parent) = &self.core.roster else { return Ok(color.map(|_| Self::alone(settings))) };
        let mut turn = unpoisoned(parent.splits.lock());
        *turn += 1;
        // A rank that cannot go on must fail the parent, or the others would wait for it.
        let split = Split::begin(parent, *turn, color, key, settings.endpoints as usize)
            .inspect_err(|error| _ = self.core.step(|_| Err(error.clone())))?;
        let mut cards = vec![split.card; self.size()];
        let (collective, data_type, operation) = (Collective::Allgather, DataType::U64, Operation::Sum);
        let (input, output, count) = (split.card.as_ptr().cast(), cards.as_mut_ptr().cast(), split.card.len());
        // SAFETY: both buffers have the call's size and outlive it.
        unsafe {
            self.run(&Call { collective, data_type, operation, scale: 0, root: 0, count, input, output, blocks: None })
        }?;
        Ok(color.map(|_| Self::new(settings, split.finish(parent, &cards), self.crowding)))
    }

    /// Fails all work, here and on the ranks that need this one. On return nothing touches any caller's buffers.
    pub fn abort(&self) {
        self.core.abort();
    }

    /// Why the communicator refuses calls, if it does.
    pub fn error(&self) -> Option<Error> {
        self.core.failure()
    }

    /// Checks the arguments, and starts nothing.
    pub fn check(&self, work: &Work) -> Result<()> {
        self.seat.check(work)
    }

    /// The name of the algorithm that `call` would get; for a hierarchy, its shape and each stage's algorithm.
    pub fn algorithm(&self, call: &Call) -> Result<String> {
        let outline = self.seat.outline(call)?;
        Ok(self.core.lock()?.policy().strategy(&outline).to_string())
    }

    /// Runs a collective, after those already started.
    ///
    /// # Safety
    /// The buffers that this rank uses must be valid for the call's sizes, and left alone by other threads.
    #[inline]
    pub unsafe fn run(&self, call: &Call) -> Result<()> {
        let mut engine = self.core.lock()?;
        if !engine.is_idle() {
            drop(engine);
            // SAFETY: passed on from the caller; the wait outlasts the work.
            return unsafe { self.run_in_turn(call) };
        }
        // SAFETY: as above.
        let unfinished = unsafe { self.core.run(&mut engine, call) }?;
        drop(engine);
        unfinished.map_or(Ok(()), |completion| Request { core: self.core.clone(), completion }.wait().map(drop))
    }

    #[inline(never)]
    unsafe fn run_in_turn(&self, call: &Call) -> Result<()> {
        // SAFETY: passed on from the caller; the wait outlasts the work.
        unsafe { self.start(Work::Collective(call.clone()), Drive::Caller) }?.wait().map(drop)
    }

    /// Starts work.
    ///
    /// # Safety
    /// As for [`Self::run`], until the request has an outcome or [`Self::abort`] has returned.
    pub unsafe fn start(&self, work: Work, drive: Drive) -> Result<Request> {
        self.check(&work)?;
        let core = &self.core;
        let mut engine = core.lock()?;
        // SAFETY: passed on from the caller.
        let completion = unsafe { engine.submit(work) }.map_err(|error| core.fail(&mut engine, error))?;
        // A message to oneself may have completed the last background work.
        if drive == Drive::Background || engine.is_idle() {
            core.in_background.store(!engine.is_idle(), Ordering::Relaxed);
        }
        drop(engine);
        core.wake_own();
        if drive == Drive::Background {
            // Small work may be done with this one turn. A single rank has no progress thread, and nobody to wait for.
            while core.step(Engine::poll) && core.roster.is_none() {}
            hand_over(core);
        }
        Ok(Request { core: core.clone(), completion })
    }
}
