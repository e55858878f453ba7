//! Finds the ranks that hold up a wait, by following who waits for whom to those that wait for nobody.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use tutti_plan::Rank;
use tutti_sys::error::{Error, ErrorKind, list};
use tutti_sys::text::plain;

use super::locate;
use super::wait::Wait;
use crate::group::Group;
use crate::health::awaited::Awaited;
use crate::health::call_log::Side;
use crate::health::snapshot::{CallLogSnapshot, StatusSnapshot};

/// How many ranks on other hosts a rank asks. Those that it waits for, directly or not, come first.
const MOST_ASKED: usize = 64;

/// What the ranks that a wait may depend on are doing.
pub struct WaitGraph<'a> {
    group: &'a Group,
    wait: &'a Wait,
    /// A rank that has given no sign of waiting for this long is not.
    fresh: Duration,
    /// Those that have not done their part, and those that they wait for. A rank that does not answer has no snapshot.
    suspects: BTreeMap<Rank, Option<StatusSnapshot>>,
    /// Some ranks were not asked, or have had no time to answer.
    has_gaps: bool,
}

impl<'a> WaitGraph<'a> {
    pub fn take(group: &'a Group, wait: &'a Wait, fresh: Duration) -> Self {
        let mut this = Self { group, wait, fresh, suspects: BTreeMap::new(), has_gaps: false };
        let mut seen = BTreeSet::from([group.rank]);
        let mut asked = 0;
        let is_open = wait.collective.is_some() || wait.awaited.iter().any(|it| it.peer().is_none());
        let mut awaited: VecDeque<_> = wait.peers().collect();
        let mut others = (0..group.size).filter(|_| is_open);
        while let Some((rank, is_awaited)) =
            awaited.pop_front().map(|it| (it, true)).or_else(|| Some((others.next()?, false)))
        {
            if rank >= group.size || !seen.insert(rank) {
                continue;
            }
            let snapshot = match group.member(rank) {
                Some(member) => Some(Some(StatusSnapshot::of(member))),
                None if asked < MOST_ASKED => {
                    asked += 1;
                    this.ask(rank)
                }
                None => None,
            };
            this.has_gaps |= snapshot.is_none();
            let Some(snapshot) = snapshot else { continue };
            if snapshot.as_ref().is_some_and(|it| !is_awaited && (it.exit_reason.is_some() || this.has_finished(it))) {
                continue;
            }
            awaited.extend(
                snapshot.iter().flat_map(|it| this.waiting(it)).flat_map(|it| &it.awaited).filter_map(|it| it.peer()),
            );
            this.suspects.insert(rank, snapshot);
        }
        this
    }

    /// What a rank on another host says, or that it does not answer; nothing if it is too early to tell.
    fn ask(&self, rank: Rank) -> Option<Option<StatusSnapshot>> {
        self.group.remote().ask(rank);
        match self.group.remote().heard(rank) {
            (_, Some(snapshot)) if snapshot.exit_reason.is_some() => Some(Some(snapshot)),
            (contact, snapshot) if contact.quiet().is_some_and(|quiet| quiet < self.fresh / 2) => Some(snapshot),
            (contact, _) => contact.owing.is_some_and(|since| since.elapsed() >= self.fresh / 2).then_some(None),
        }
    }

    /// Whether it has found a rank that waits for nobody, or has heard from all.
    pub fn is_conclusive(&self) -> bool {
        !self.has_gaps
            || self.suspects.values().any(|it| it.as_ref().is_none_or(|it| self.waiting(it).next().is_none()))
    }

    fn has_finished(&self, snapshot: &StatusSnapshot) -> bool {
        self.wait.collective.is_some_and(|sequence| snapshot.log(self.wait.side).finished >= sequence)
    }

    fn has_arrived(&self, snapshot: &StatusSnapshot) -> bool {
        self.wait.collective.is_some_and(|sequence| snapshot.log(self.wait.side).begun >= sequence)
    }

    /// The call logs on which a rank is waiting.
    fn waiting<'s>(&self, snapshot: &'s StatusSnapshot) -> impl Iterator<Item = &'s CallLogSnapshot> + use<'s> {
        let fresh = self.fresh;
        [Side::Host, Side::Device].into_iter().map(|side| snapshot.log(side)).filter(move |it| it.is_waiting(fresh))
    }

    /// How long ago a collective that this wait depends on last moved on another rank. A rank that answers again after
    /// an outage counts too, since TCP may take as long again to resend what was lost.
    pub fn last_move(&self) -> Option<Duration> {
        let logs = self.suspects.values().flatten().map(|snapshot| snapshot.log(self.wait.side));
        let moves = logs.flat_map(|log| [log.moved.filter(|_| log.begun > log.finished), log.peer_returned]);
        moves.chain([self.last_return()]).flatten().min()
    }

    /// How long ago one of the ranks answered this one again after an outage.
    pub fn last_return(&self) -> Option<Duration> {
        let inter_node = self.suspects.keys().filter(|&&rank| self.group.member(rank).is_none());
        inter_node.filter_map(|&rank| Some(self.group.remote().heard(rank).0.returned?.elapsed())).min()
    }

    /// Whether the rank is held up in some other communicator.
    fn waits_elsewhere(&self, snapshot: &StatusSnapshot) -> bool {
        snapshot.waited.is_some_and(|age| age < self.fresh)
    }

    /// The ranks to blame. Each group comes in only if those before it are empty.
    fn culprits(&self) -> Vec<Rank> {
        let group = |snapshot: &Option<StatusSnapshot>| match snapshot {
            None => 0,
            Some(it) if self.waiting(it).next().is_some() => 3 + u8::from(self.has_arrived(it)),
            Some(it) if self.has_finished(it) => 2,
            Some(it) => u8::from(self.waits_elsewhere(it)),
        };
        let first = self.suspects.values().map(group).min();
        let mut culprits: Vec<_> = self.suspects.iter().filter(|(_, it)| Some(group(it)) == first).collect();
        // Whoever has been quiet for longest leads, in case a busy host has made others look stopped.
        let quiet = |snapshot: &Option<StatusSnapshot>| snapshot.as_ref().and_then(|it| it.log(self.wait.side).looked);
        culprits.sort_by_key(|(_, snapshot)| std::cmp::Reverse(quiet(snapshot).unwrap_or(Duration::MAX)));
        culprits.into_iter().map(|(&rank, _)| rank).collect()
    }

    fn describe(&self, rank: Rank) -> String {
        let Some(snapshot) = &self.suspects[&rank] else {
            return format!("rank {rank} (at {}, which does not answer)", self.group.remote().peers.address(rank, 0));
        };
        if let Some(exit_reason) = snapshot.exit_reason {
            return format!("rank {rank} (which {exit_reason})");
        }
        let log = snapshot.log(self.wait.side);
        let doing = match self.waiting(snapshot).next() {
            Some(_) if !log.is_waiting(self.fresh) => match self.wait.side {
                Side::Host => "; it waits in a call on GPU memory, but this one is on host memory".into(),
                Side::Device => "; it waits in a call on host memory, but this one is on GPU memory".into(),
            },
            Some(waiting) => format!("; it waits for {}", list(waiting.awaited.iter().map(Awaited::to_string))),
            None if log.looked.is_some() && log.begun > log.finished => "; it has stopped in that call".into(),
            None if self.waits_elsewhere(snapshot) => "; its process waits in another communicator".into(),
            None => String::new(),
        };
        format!("rank {rank} (its last collective: {}{doing})", log.last_call())
    }

    /// The error for a wait in which nothing has moved for `timeout`.
    pub fn verdict(&self, timeout: Duration) -> Error {
        let Some((first, awaited)) = self.awaited() else { return unattended(self.group.rank, self.wait, timeout) };
        let places = locate::describe(self.group, &self.culprits());
        Error::blaming(first, ErrorKind::Timeout, format!("timed out after {timeout:?} waiting for {awaited}{places}"))
    }

    /// The warning for a long wait.
    pub fn warning(&self, waited: Duration) -> String {
        let awaited = self.awaited().map_or_else(|| own_part(self.wait), |(_, awaited)| awaited);
        let places = locate::describe(self.group, &self.culprits());
        format!("rank {} has waited {waited:?} for {awaited}; it goes on waiting{places}", self.group.rank)
    }

    /// Asks the ranks to blame where they are, so that their answers are in when time is up.
    pub fn ask_whereabouts(&self) {
        locate::ask(self.group, &self.culprits());
    }

    /// Whether a lower rank waits in the same collective, and so will say all that this one could.
    pub fn has_lower_waiter(&self) -> bool {
        let waits_too =
            |snapshot: &StatusSnapshot| self.has_arrived(snapshot) && self.waiting(snapshot).next().is_some();
        self.suspects.range(..self.group.rank).any(|(_, snapshot)| snapshot.as_ref().is_some_and(waits_too))
    }

    /// The first rank to blame, and the words for all of them and what they are to do.
    fn awaited(&self) -> Option<(Rank, String)> {
        let group = self.group;
        let culprits = self.culprits();
        let first = *culprits.first()?;
        let names = list(culprits.iter().map(|&rank| self.describe(rank)));
        let what = match self.wait.collective {
            Some(sequence) => {
                let is_late = |rank: &Rank| self.suspects[rank].as_ref().is_some_and(|it| !self.has_arrived(it));
                let call = group.status_block().call_log(self.wait.side).call(sequence);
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
        let name = group.name().map_or(String::new(), |name| format!(", in the group \"{}\"", plain(&name)));
        Some((first, format!("{names}{what}{name}")))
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
