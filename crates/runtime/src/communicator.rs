//! The handle through which front ends use a communicator.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tutti_kernels::{DataType, Isa, Operation};
use tutti_plan::{Collective, Rank};
use tutti_settings::{Level, Settings, WaitChoice};

use crate::bootstrap::{self, MAX_RANKS, UniqueId};
use crate::call::{Call, Work};
use crate::check::Seat;
use crate::driver::Core;
use crate::engine::{Engine, Policy};
use crate::error::{Error, ErrorKind, Result};
use crate::patience::Pace;
use crate::process::random;
use crate::request::{Drive, Request, hand_over};
use crate::roster::{Member, Roster};

/// One rank's handle on a group of ranks. Dropping the last handle and request leaves the group without waiting.
#[derive(Clone)]
pub struct Communicator {
    core: Arc<Core>,
    seat: Seat,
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
        let seat = Seat { rank: rank as Rank, ranks: size as u32, isa: settings.kernels.unwrap_or_else(Isa::best) };
        let joined = (size > 1).then(|| bootstrap::join(id, seat.rank, seat.ranks, settings)).transpose()?;
        let (roster, cpus) = joined.map_or((None, 1), |(roster, cpus)| (Some(roster), cpus));
        let (pace, verb) = match settings.wait {
            WaitChoice::Auto if seat.ranks <= cpus => (Pace::Spin, "spins"),
            WaitChoice::Spin => (Pace::Spin, "spins"),
            _ => (Pace::Yield, "yields"),
        };
        let (isa, wait) = (seat.isa, settings.wait);
        let choices = format_args!(
            "rank {rank} reduces with {isa} and {verb} while it waits (`wait` is {wait}; {size} ranks on {cpus} CPUs)"
        );
        settings.log(Level::Info, choices);
        Ok(Self::new(Policy::new(seat, Arc::new(settings.clone()), cpus, &vec![0; size], 1), roster, pace))
    }

    /// Joins the job that the settings describe, which is a single rank if they describe none.
    pub fn from_env(settings: &Settings) -> Result<Self> {
        let refuse = |message: &str| Err(Error::new(ErrorKind::Setting, message));
        let (rank, size) = match (settings.rank, settings.world_size) {
            (Some(rank), Some(size)) if rank >= size => {
                return refuse(&format!("TUTTI_RANK is {rank}, but TUTTI_WORLD_SIZE is {size}"));
            }
            (Some(rank), Some(size)) => (rank, size),
            (None, None | Some(1)) => (0, 1),
            (None, Some(_)) => return refuse("TUTTI_WORLD_SIZE is set, but TUTTI_RANK is not"),
            (Some(_), None) => return refuse("TUTTI_RANK is set, but TUTTI_WORLD_SIZE is not"),
        };
        let (secret, name) = (settings.secret.as_ref(), settings.rendezvous.as_deref());
        if size > 1 && secret.is_none() && name.is_none() {
            return refuse(
                "the ranks of a job find each other by TUTTI_SECRET: set it, or start them with `tutti run`",
            );
        }
        let id = UniqueId::of_job(secret.map_or(&[], |secret| secret.bytes()), name.unwrap_or(""));
        Self::join(&id, rank as usize, size as usize, settings)
    }

    fn new(policy: Policy, roster: Option<Roster>, pace: Pace) -> Self {
        Self { seat: policy.seat, core: Arc::new(Core::new(policy, roster, pace)) }
    }

    /// This rank's place, from zero.
    pub fn rank(&self) -> usize {
        self.seat.rank as usize
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.seat.ranks as usize
    }

    /// Makes a communicator of the ranks that give the same `color`, ordered by `key` and then by rank.
    /// All ranks must call it; those without a colour get nothing.
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        let (settings, cpus) =
            self.core.lock().map(|engine| (engine.policy().settings.clone(), engine.policy().cpus))?;
        let child = |rank: usize, ranks: usize, roster| {
            let seat = Seat { rank: rank as Rank, ranks: ranks as u32, ..self.seat };
            // The other colours are taken to be at work too.
            let cpus = (cpus * seat.ranks).div_ceil(self.seat.ranks);
            Self::new(Policy::new(seat, settings, cpus, &vec![0; ranks], 1), roster, self.core.pace)
        };
        let Some(parent) = &self.core.roster else { return Ok(color.map(|_| child(0, 1, None))) };

        // A rank that cannot go on must fail the parent, or the others would wait for it.
        let prepared = Roster::new(parent.hub.clone()).and_then(|roster| Ok((roster, u64::from_ne_bytes(random()?))));
        let (mut roster, nonce) = prepared.inspect_err(|error| _ = self.core.step(|_| Err(error.clone())))?;
        let color = color.map_or(u64::MAX, u64::from);
        let own = [color, key as u64, roster.own().board.into(), roster.own().id.into(), nonce];
        let mut cards = vec![own; self.size()];
        let (collective, data_type, operation) = (Collective::Allgather, DataType::U64, Operation::Sum);
        let (input, output) = (own.as_ptr().cast(), cards.as_mut_ptr().cast());
        let call =
            Call { collective, data_type, operation, scale: 0, root: 0, count: own.len(), input, output, blocks: None };
        // SAFETY: both buffers have the call's size and outlive it.
        unsafe { self.run(&call) }?;
        if color == u64::MAX {
            return Ok(None);
        }

        let mut chosen: Vec<_> = (0..self.size()).filter(|&rank| cards[rank][0] == color).collect();
        chosen.sort_by_key(|&rank| cards[rank][1] as i64);
        if chosen.len() == 1 {
            return Ok(Some(child(0, 1, None)));
        }
        let rank = chosen.iter().take_while(|&&rank| rank != self.rank()).count();
        let member = |&rank: &usize| {
            let [_, _, board, id, _] = cards[rank];
            Member { process: parent.members[rank].process.clone(), board: board as u32, id: id as u32 }
        };
        roster.seat(rank as Rank, chosen.iter().map(member).collect(), cards[chosen[0]][4]);
        roster.single_copy = parent.single_copy;
        Ok(Some(child(rank, chosen.len(), Some(roster))))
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
        if drive == Drive::Background {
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
