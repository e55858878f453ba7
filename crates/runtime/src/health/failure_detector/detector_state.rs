//! What a rank knows of those on other hosts, and what it says in return. It has no socket.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tutti_transport::rank_map::WorldRank;

use tutti_sys::clock::now;
use tutti_transport::rank_map::RankMap;
use tutti_transport::shm::member::Member;

use super::message::{DeathNotice, Message, RevokeNotice, StatusReport};
use super::wires::PeerEvent;
use crate::health::snapshot::{ExitReason, StatusSnapshot};

/// How many communicators a rank still answers for after it has left them.
const REMEMBERED: usize = 64;
/// The least time between two questions to one rank, if it has answered and if it has not.
const ASKING_PAUSES: [Duration; 2] = [Duration::from_millis(25), Duration::from_millis(500)];

/// The dealings with one rank about one communicator.
#[derive(Clone, Default)]
pub struct Contact {
    /// Its latest status report: when that was taken and when it came, and what it said.
    latest: Option<(u64, Instant, StatusSnapshot)>,
    /// When the last question that it answered was put, by [`now`].
    pub answered: u64,
    /// The same for the last question of all, and how long ago that was.
    asked: Option<(u64, Instant)>,
    /// Since when it has owed an answer.
    pub owing: Option<Instant>,
}

impl Contact {
    /// How long ago it last spoke.
    pub fn quiet(&self) -> Option<Duration> {
        self.latest.as_ref().map(|(_, came, _)| came.elapsed())
    }
}

/// A communicator of which this rank is a member.
struct CommunicatorHealth {
    own: Member,
    /// It is empty until a split is complete.
    rank_map: RankMap,
    revoke_notice: Option<RevokeNotice>,
    contacts: HashMap<WorldRank, Contact>,
}

pub struct DetectorState {
    world_rank: WorldRank,
    job: RankMap,
    communicators: HashMap<u64, CommunicatorHealth>,
    /// This rank's last word in the communicators that it has left.
    left: VecDeque<(u64, RankMap, StatusSnapshot)>,
    exit_reasons: HashMap<WorldRank, ExitReason>,
    /// In the order heard.
    death_notices: Vec<DeathNotice>,
    /// Ranks that a shrink has left out. That they cannot hear others says nothing against those.
    pub excluded: HashSet<WorldRank>,
    /// What is to be sent, and to whom.
    pub outbox: Vec<(WorldRank, Message)>,
}

impl DetectorState {
    pub fn new(world_rank: WorldRank, size: u32) -> Self {
        let (communicators, left, exit_reasons, death_notices, excluded, outbox) = Default::default();
        Self {
            world_rank,
            job: RankMap { size, world_ranks: Arc::default() },
            communicators,
            left,
            exit_reasons,
            death_notices,
            excluded,
            outbox,
        }
    }

    pub fn enter(&mut self, context_id: u64, own: Member) {
        self.communicators.insert(
            context_id,
            CommunicatorHealth { own, rank_map: RankMap::default(), revoke_notice: None, contacts: HashMap::new() },
        );
    }

    pub fn set_members(&mut self, context_id: u64, rank_map: RankMap) {
        self.communicators.entry(context_id).and_modify(|communicator| communicator.rank_map = rank_map);
    }

    /// The status block must still be this rank's.
    pub fn leave(&mut self, context_id: u64) {
        let Some(communicator) = self.communicators.remove(&context_id) else { return };
        if self.left.len() == REMEMBERED {
            self.left.pop_front();
        }
        self.left.push_back((
            context_id,
            communicator.rank_map,
            StatusSnapshot::of(&communicator.own).ending_in(ExitReason::Left),
        ));
    }

    /// Whether this rank is in no communicator.
    pub fn is_retired(&self) -> bool {
        self.communicators.is_empty()
    }

    pub fn is_absent(&self, world_rank: WorldRank) -> bool {
        self.exit_reasons.contains_key(&world_rank)
    }

    fn rank_map(&self, context_id: u64) -> RankMap {
        let former = || self.former(context_id).map(|(_, rank_map, _)| rank_map);
        self.communicators
            .get(&context_id)
            .map(|communicator| &communicator.rank_map)
            .or_else(former)
            .cloned()
            .unwrap_or_default()
    }

    fn former(&self, context_id: u64) -> Option<&(u64, RankMap, StatusSnapshot)> {
        self.left.iter().find(|(left, ..)| *left == context_id)
    }

    pub fn status_report(&self, context_id: u64) -> StatusReport {
        let taken = now();
        let last_word = || self.former(context_id).map(|(.., it)| it.clone());
        let snapshot = self
            .communicators
            .get(&context_id)
            .map(|communicator| StatusSnapshot::of(&communicator.own))
            .or_else(last_word);
        StatusReport { context_id, taken, snapshot: snapshot.map(Box::new) }
    }

    /// Asks the rank at `world_rank` for a status report, unless it has been asked lately, and since `changed`.
    pub fn ask(&mut self, context_id: u64, world_rank: WorldRank, changed: u64) {
        let Some(contact) = self.contact_mut(context_id, world_rank).cloned() else { return };
        let pause = ASKING_PAUSES[usize::from(contact.owing.is_some())];
        if self.is_absent(world_rank) || contact.asked.is_some_and(|(put, at)| put >= changed && at.elapsed() < pause) {
            return;
        }
        let status_report = self.status_report(context_id);
        let Some(contact) = self.contact_mut(context_id, world_rank) else { return };
        contact.asked = Some((status_report.taken, Instant::now()));
        contact.owing.get_or_insert_with(Instant::now);
        self.outbox.push((world_rank, Message::Ask(status_report)));
    }

    pub fn contact(&self, context_id: u64, world_rank: WorldRank) -> Contact {
        self.communicators
            .get(&context_id)
            .and_then(|communicator| communicator.contacts.get(&world_rank))
            .cloned()
            .unwrap_or_default()
    }

    fn contact_mut(&mut self, context_id: u64, world_rank: WorldRank) -> Option<&mut Contact> {
        Some(self.communicators.get_mut(&context_id)?.contacts.entry(world_rank).or_default())
    }

    /// All that is known of the rank at `world_rank`, as of now.
    pub fn snapshot(&self, context_id: u64, world_rank: WorldRank) -> Option<StatusSnapshot> {
        let communicator = self.communicators.get(&context_id)?;
        let latest = communicator.contacts.get(&world_rank).and_then(|contact| contact.latest.as_ref());
        let mut snapshot = latest.map(|(_, came, snapshot)| snapshot.clone().after(came.elapsed()));
        if let Some(revoke_notice) =
            communicator.revoke_notice.as_ref().filter(|revoke_notice| revoke_notice.world_rank == world_rank)
            && snapshot.as_ref().is_none_or(|snapshot| snapshot.cause.is_none())
        {
            snapshot = Some((*revoke_notice.snapshot).clone());
        }
        let is_void = |death_notice: &DeathNotice| {
            (death_notice.world_rank, death_notice.exit_reason) == (world_rank, ExitReason::Silent)
                && self.excluded.contains(&death_notice.witness)
        };
        match self.exit_reasons.get(&world_rank).filter(|_| !self.death_notices.iter().any(is_void)) {
            Some(&exit_reason)
                if snapshot.as_ref().is_none_or(|it| it.exit_reason.is_none_or(|it| it == ExitReason::Vanished)) =>
            {
                Some(snapshot.unwrap_or_default().overtaken_by(exit_reason))
            }
            _ => snapshot,
        }
    }

    /// The world ranks of which anything is known about the communicator: first those of which the worst is.
    pub fn known(&self, context_id: u64) -> Vec<WorldRank> {
        let Some(communicator) = self.communicators.get(&context_id) else { return Vec::new() };
        let lost = communicator
            .revoke_notice
            .iter()
            .map(|revoke_notice| revoke_notice.world_rank)
            .chain(self.death_notices.iter().map(|death_notice| death_notice.world_rank));
        let mut seen = HashSet::new();
        lost.chain(communicator.contacts.keys().copied()).filter(|&world_rank| seen.insert(world_rank)).collect()
    }

    /// Tells the communicator's other ranks that this one has given up, unless they are being told of another.
    pub fn raise(&mut self, context_id: u64) {
        if let Some(snapshot) = self.status_report(context_id).snapshot {
            self.sound(RevokeNotice { context_id, world_rank: self.world_rank, snapshot });
        }
    }

    /// Says whether this rank could pass it on, had it been news.
    fn sound(&mut self, revoke_notice: RevokeNotice) -> bool {
        let Some(communicator) = self.communicators.get_mut(&revoke_notice.context_id) else { return false };
        let rank_map = communicator.rank_map.clone();
        if communicator.revoke_notice.is_none() {
            communicator.revoke_notice = Some(revoke_notice.clone());
            self.spread(&rank_map, &Message::RevokeNotice(revoke_notice));
        }
        rank_map.size > 0
    }

    /// Sends to the ranks 1, 2, 4 and so on ranks ahead, so that all hear within a logarithmic number of steps and by
    /// as many ways, and to the one behind, in case the next is stopped.
    fn spread(&mut self, rank_map: &RankMap, message: &Message) {
        let Some(own) = rank_map.rank(self.world_rank) else { return };
        let steps = (0..32).map(|power| 1 << power).take_while(|&step| step < rank_map.size).chain([rank_map.size - 1]);
        let targets: HashSet<_> = steps.filter_map(|step| self.present_from(rank_map, own + step)).collect();
        self.outbox.extend(targets.into_iter().map(|world_rank| (world_rank, message.clone())));
    }

    /// The first rank from that one on, and before this rank's own, that may still be there.
    fn present_from(&self, rank_map: &RankMap, first: tutti_plan::Rank) -> Option<WorldRank> {
        let world_ranks = (first..first + rank_map.size).map(|rank| rank_map.world_rank(rank % rank_map.size));
        world_ranks
            .take_while(|&world_rank| world_rank != self.world_rank)
            .find(|&world_rank| !self.is_absent(world_rank))
    }

    /// Gives news that the rank at `world_rank` will not pass on to the one after it.
    fn redirect(&mut self, world_rank: WorldRank, message: Message) {
        let rank_map = match &message {
            Message::DeathNotice(_) => self.job.clone(),
            Message::RevokeNotice(revoke_notice) => self.rank_map(revoke_notice.context_id),
            _ => return,
        };
        let next = rank_map.rank(world_rank).and_then(|rank| self.present_from(&rank_map, rank + 1));
        self.outbox.extend(next.map(|next| (next, message)));
    }

    fn hear(&mut self, death_notice: DeathNotice) {
        let is_news = matches!(self.exit_reasons.get(&death_notice.world_rank), None | Some(ExitReason::Vanished));
        // A rank that was cut off has lost everybody, and says so if it comes back.
        let is_credible = self.exit_reasons.get(&death_notice.witness) != Some(&ExitReason::Silent)
            && !(death_notice.exit_reason == ExitReason::Silent && self.excluded.contains(&death_notice.witness));
        if is_news
            && is_credible
            && death_notice.world_rank != self.world_rank
            && death_notice.world_rank.0 < self.job.size
        {
            self.exit_reasons.insert(death_notice.world_rank, death_notice.exit_reason);
            self.death_notices.push(death_notice);
            self.spread(&self.job.clone(), &Message::DeathNotice(death_notice));
        }
    }

    fn file(
        &mut self,
        world_rank: WorldRank,
        StatusReport { context_id, taken, snapshot }: StatusReport,
        answers: u64,
    ) {
        let Some(contact) = self.contact_mut(context_id, world_rank) else { return };
        contact.answered = contact.answered.max(answers);
        contact.owing = contact.owing.filter(|_| answers == 0);
        // Two connections may deliver out of order.
        if contact.latest.as_ref().is_none_or(|&(known, ..)| known < taken) {
            let earlier = contact.latest.take().map(|(.., snapshot)| snapshot).unwrap_or_default();
            let snapshot = snapshot.map_or_else(|| earlier.overtaken_by(ExitReason::Vanished), |snapshot| *snapshot);
            contact.latest = Some((taken, Instant::now(), snapshot));
        }
    }

    pub fn learn(&mut self, world_rank: WorldRank, peer_event: PeerEvent) {
        match peer_event {
            PeerEvent::Severed(exit_reason) => {
                self.hear(DeathNotice { world_rank, exit_reason, witness: self.world_rank })
            }
            PeerEvent::Undelivered { messages, is_vacant } => {
                if is_vacant {
                    self.exit_reasons.entry(world_rank).or_insert(ExitReason::Vanished);
                }
                messages.into_iter().for_each(|message| self.redirect(world_rank, message));
            }
            PeerEvent::Received(Message::Watch) => {}
            PeerEvent::Received(Message::Goodbye) => _ = self.exit_reasons.insert(world_rank, ExitReason::Left),
            PeerEvent::Received(Message::DeathNotice(death_notice)) => self.hear(death_notice),
            PeerEvent::Received(Message::RevokeNotice(revoke_notice)) => {
                if !self.sound(revoke_notice.clone()) {
                    self.outbox.push((world_rank, Message::Bounce(revoke_notice)));
                }
            }
            PeerEvent::Received(Message::Bounce(revoke_notice)) => {
                self.redirect(world_rank, Message::RevokeNotice(revoke_notice))
            }
            PeerEvent::Received(Message::Ask(status_report)) => {
                self.outbox.push((
                    world_rank,
                    Message::Tell(self.status_report(status_report.context_id), status_report.taken),
                ));
                self.file(world_rank, status_report, 0);
            }
            PeerEvent::Received(Message::Tell(status_report, answers)) => self.file(world_rank, status_report, answers),
        }
    }
}
