//! Finds the ranks that hold up a wait, by following who waits for whom to those that wait for nobody.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use tutti_plan::Rank;
use tutti_sys::error::{Error, ErrorKind, list};

use super::wait::Wait;
use crate::health::awaited::Awaited;
use crate::health::sketch::{Sketch, Trail};
use crate::health::track::Side;
use crate::roster::Roster;

/// How many ranks on other hosts a rank asks. Those that it waits for, directly or not, come first.
const MOST_ASKED: usize = 64;

/// What the ranks that a wait may depend on are doing.
pub struct Survey<'a> {
    roster: &'a Roster,
    wait: &'a Wait,
    /// A rank that has given no sign of waiting for this long is not.
    fresh: Duration,
    /// Those that have not done their part, and those that they wait for. A rank that does not answer has no sketch.
    suspects: BTreeMap<Rank, Option<Sketch>>,
    /// Some ranks were not asked, or have had no time to answer.
    has_gaps: bool,
}

impl<'a> Survey<'a> {
    pub fn take(roster: &'a Roster, wait: &'a Wait, fresh: Duration) -> Self {
        let mut this = Self { roster, wait, fresh, suspects: BTreeMap::new(), has_gaps: false };
        let (mut seen, mut asked) = (BTreeSet::from([roster.rank]), 0);
        let is_open = wait.collective.is_some() || wait.awaited.iter().any(|it| it.peer().is_none());
        let mut awaited: VecDeque<_> = wait.peers().collect();
        let mut others = (0..roster.size).filter(|_| is_open);
        while let Some((rank, is_awaited)) =
            awaited.pop_front().map(|it| (it, true)).or_else(|| Some((others.next()?, false)))
        {
            if rank >= roster.size || !seen.insert(rank) {
                continue;
            }
            let sketch = match roster.member(rank) {
                Some(member) => Some(Some(Sketch::of(member))),
                None => (asked < MOST_ASKED).then(|| (asked += 1, this.ask(rank)).1).flatten(),
            };
            this.has_gaps |= sketch.is_none();
            let Some(sketch) = sketch else { continue };
            if sketch.as_ref().is_some_and(|it| !is_awaited && (it.absence.is_some() || this.has_finished(it))) {
                continue;
            }
            awaited.extend(
                sketch.iter().flat_map(|it| this.waiting(it)).flat_map(|it| &it.awaited).filter_map(|it| it.peer()),
            );
            this.suspects.insert(rank, sketch);
        }
        this
    }

    /// What a rank on another host says, or that it does not answer; nothing if it is too early to tell.
    fn ask(&self, rank: Rank) -> Option<Option<Sketch>> {
        self.roster.reach().ask(rank, 0);
        match self.roster.reach().heard(rank) {
            (_, Some(sketch)) if sketch.absence.is_some() => Some(Some(sketch)),
            (contact, sketch) if contact.quiet().is_some_and(|quiet| quiet < self.fresh / 2) => Some(sketch),
            (contact, _) => contact.owing.is_some_and(|since| since.elapsed() >= self.fresh / 2).then_some(None),
        }
    }

    /// Whether it has found a rank that waits for nobody, or has heard from all.
    pub fn is_conclusive(&self) -> bool {
        !self.has_gaps
            || self.suspects.values().any(|it| it.as_ref().is_none_or(|it| self.waiting(it).next().is_none()))
    }

    fn has_finished(&self, sketch: &Sketch) -> bool {
        self.wait.collective.is_some_and(|sequence| sketch.trail(self.wait.side).finished >= sequence)
    }

    fn has_arrived(&self, sketch: &Sketch) -> bool {
        self.wait.collective.is_some_and(|sequence| sketch.trail(self.wait.side).begun >= sequence)
    }

    /// The tracks on which a rank is waiting.
    fn waiting<'s>(&self, sketch: &'s Sketch) -> impl Iterator<Item = &'s Trail> + use<'s> {
        let fresh = self.fresh;
        [Side::Host, Side::Device].into_iter().map(|side| sketch.trail(side)).filter(move |it| it.is_waiting(fresh))
    }

    /// How long ago a collective that this wait depends on last moved on another rank.
    pub fn last_move(&self) -> Option<Duration> {
        let trails = self.suspects.values().flatten().map(|sketch| sketch.trail(self.wait.side));
        trails.filter(|trail| trail.begun > trail.finished).filter_map(|trail| trail.moved).min()
    }

    /// Whether the rank is held up in some other communicator.
    fn waits_elsewhere(&self, sketch: &Sketch) -> bool {
        sketch.waited.is_some_and(|age| age < self.fresh)
    }

    /// The ranks to blame. Each group comes in only if those before it are empty.
    fn culprits(&self) -> Vec<Rank> {
        let group = |sketch: &Option<Sketch>| match sketch {
            None => 0,
            Some(it) if self.waiting(it).next().is_some() => 3 + u8::from(self.has_arrived(it)),
            Some(it) if self.has_finished(it) => 2,
            Some(it) => u8::from(self.waits_elsewhere(it)),
        };
        let first = self.suspects.values().map(group).min();
        let mut culprits: Vec<_> = self.suspects.iter().filter(|(_, it)| Some(group(it)) == first).collect();
        // Whoever has been quiet for longest leads, in case a busy host has made others look stopped.
        let quiet = |sketch: &Option<Sketch>| sketch.as_ref().and_then(|it| it.trail(self.wait.side).looked);
        culprits.sort_by_key(|(_, sketch)| std::cmp::Reverse(quiet(sketch).unwrap_or(Duration::MAX)));
        culprits.into_iter().map(|(&rank, _)| rank).collect()
    }

    fn describe(&self, rank: Rank) -> String {
        let Some(sketch) = &self.suspects[&rank] else {
            return format!("rank {rank} (at {}, which does not answer)", self.roster.reach().peers.address(rank, 0));
        };
        if let Some(absence) = sketch.absence {
            return format!("rank {rank} (which {absence})");
        }
        let trail = sketch.trail(self.wait.side);
        let doing = match self.waiting(sketch).next() {
            Some(_) if !trail.is_waiting(self.fresh) => match self.wait.side {
                Side::Host => "; it waits in a call on GPU memory, but this one is on host memory".into(),
                Side::Device => "; it waits in a call on host memory, but this one is on GPU memory".into(),
            },
            Some(waiting) => format!("; it waits for {}", list(waiting.awaited.iter().map(Awaited::to_string))),
            None if trail.looked.is_some() && trail.begun > trail.finished => "; it has stopped in that call".into(),
            None if self.waits_elsewhere(sketch) => "; its process waits in another communicator".into(),
            None => String::new(),
        };
        format!("rank {rank} (its last collective: {}{doing})", trail.last_call())
    }

    /// The error for a wait in which nothing has moved for `timeout`.
    pub fn verdict(&self, timeout: Duration) -> Error {
        let Some((first, awaited)) = self.awaited() else { return unattended(self.roster.rank, self.wait, timeout) };
        Error::blaming(first, ErrorKind::Timeout, format!("timed out after {timeout:?} waiting for {awaited}"))
    }

    /// The warning for a wait that has no timeout.
    pub fn warning(&self, waited: Duration) -> String {
        let awaited = self.awaited().map_or_else(|| own_part(self.wait), |(_, awaited)| awaited);
        format!("rank {} has waited {waited:?} for {awaited}; it goes on waiting", self.roster.rank)
    }

    /// The first rank to blame, and the words for all of them and what they are to do.
    fn awaited(&self) -> Option<(Rank, String)> {
        let roster = self.roster;
        let culprits = self.culprits();
        let first = *culprits.first()?;
        let names = list(culprits.iter().map(|&rank| self.describe(rank)));
        let what = match self.wait.collective {
            Some(sequence) => {
                let is_late = |rank: &Rank| self.suspects[rank].as_ref().is_some_and(|it| !self.has_arrived(it));
                let call = roster.board().track(self.wait.side).call(sequence);
                let verb = if culprits.iter().all(is_late) { "reach" } else { "go on with" };
                format!(" to {verb} {}, number {sequence}", call.map_or("a collective".into(), |call| call.to_string()))
            }
            None => {
                let direct =
                    self.wait.awaited.iter().filter(|it| it.peer().is_none_or(|peer| culprits.contains(&peer)));
                match direct.filter(|it| !matches!(it, Awaited::Step { .. })).collect::<BTreeSet<_>>() {
                    direct if direct.is_empty() => ", which holds up a send or receive".into(),
                    direct => format!(": for {}", list(direct.into_iter().map(Awaited::to_string))),
                }
            }
        };
        Some((first, format!("{names}{what}")))
    }
}

fn own_part(wait: &Wait) -> String {
    if wait.awaited.is_empty() { "its own call".into() } else { list(wait.awaited.iter().map(Awaited::to_string)) }
}

/// The error for a wait that no other rank holds up.
pub fn unattended(rank: Rank, wait: &Wait, timeout: Duration) -> Error {
    let awaited = own_part(wait);
    Error::blaming(rank, ErrorKind::Timeout, format!("timed out: rank {rank} waited {timeout:?} for {awaited}"))
}
