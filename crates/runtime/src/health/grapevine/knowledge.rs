//! What a rank knows of those on other hosts, and what it says in return. It has no socket.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tutti_plan::Rank;
use tutti_sys::clock::now;
use tutti_transport::rank_map::Seating;
use tutti_transport::shm::member::Member;

use super::message::{Alarm, Bulletin, Message, Rumor};
use super::wires::Happening;
use crate::health::sketch::{Absence, Sketch};

/// How many communicators a rank still answers for after it has left them.
const REMEMBERED: usize = 64;
/// The least time between two questions to one rank, if it has answered and if it has not.
const ASKING_PAUSES: [Duration; 2] = [Duration::from_millis(25), Duration::from_millis(500)];

/// The dealings with one rank about one communicator.
#[derive(Clone, Default)]
pub struct Contact {
    /// Its latest bulletin: when that was taken and when it came, and what it said.
    latest: Option<(u64, Instant, Sketch)>,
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
struct Circle {
    own: Member,
    /// Nobody is seated until a split is complete.
    seating: Seating,
    alarm: Option<Alarm>,
    contacts: HashMap<Rank, Contact>,
}

pub struct Knowledge {
    place: Rank,
    job: Seating,
    circles: HashMap<u64, Circle>,
    /// This rank's last word in the communicators that it has left.
    left: VecDeque<(u64, Seating, Sketch)>,
    absences: HashMap<Rank, Absence>,
    /// In the order heard.
    rumors: Vec<Rumor>,
    /// Ranks that a shrink has left out. That they cannot hear others says nothing against those.
    pub outcasts: HashSet<Rank>,
    /// What is to be sent, and to whom.
    pub outbox: Vec<(Rank, Message)>,
}

impl Knowledge {
    pub fn new(place: Rank, size: u32) -> Self {
        let (circles, left, absences, rumors, outcasts, outbox) = Default::default();
        Self { place, job: Seating { size, places: Arc::default() }, circles, left, absences, rumors, outcasts, outbox }
    }

    pub fn enter(&mut self, tag: u64, own: Member) {
        self.circles.insert(tag, Circle { own, seating: Seating::default(), alarm: None, contacts: HashMap::new() });
    }

    pub fn seat(&mut self, tag: u64, seating: Seating) {
        self.circles.entry(tag).and_modify(|circle| circle.seating = seating);
    }

    /// The board must still be this rank's.
    pub fn leave(&mut self, tag: u64) {
        let Some(circle) = self.circles.remove(&tag) else { return };
        if self.left.len() == REMEMBERED {
            self.left.pop_front();
        }
        self.left.push_back((tag, circle.seating, Sketch::of(&circle.own).ending_in(Absence::Left)));
    }

    /// Whether this rank is in no communicator.
    pub fn is_retired(&self) -> bool {
        self.circles.is_empty()
    }

    pub fn is_absent(&self, place: Rank) -> bool {
        self.absences.contains_key(&place)
    }

    fn seating(&self, tag: u64) -> Seating {
        let former = || self.former(tag).map(|(_, seating, _)| seating);
        self.circles.get(&tag).map(|circle| &circle.seating).or_else(former).cloned().unwrap_or_default()
    }

    fn former(&self, tag: u64) -> Option<&(u64, Seating, Sketch)> {
        self.left.iter().find(|(left, ..)| *left == tag)
    }

    pub fn bulletin(&self, tag: u64) -> Bulletin {
        let (taken, last_word) = (now(), || self.former(tag).map(|(.., it)| it.clone()));
        let sketch = self.circles.get(&tag).map(|circle| Sketch::of(&circle.own)).or_else(last_word);
        Bulletin { tag, taken, sketch: sketch.map(Box::new) }
    }

    /// Asks the rank at `place` for a bulletin, unless it has been asked lately, and since `changed`.
    pub fn ask(&mut self, tag: u64, place: Rank, changed: u64) {
        let Some(contact) = self.contact_mut(tag, place).cloned() else { return };
        let pause = ASKING_PAUSES[usize::from(contact.owing.is_some())];
        if self.is_absent(place) || contact.asked.is_some_and(|(put, at)| put >= changed && at.elapsed() < pause) {
            return;
        }
        let bulletin = self.bulletin(tag);
        let Some(contact) = self.contact_mut(tag, place) else { return };
        contact.asked = Some((bulletin.taken, Instant::now()));
        contact.owing.get_or_insert_with(Instant::now);
        self.outbox.push((place, Message::Ask(bulletin)));
    }

    pub fn contact(&self, tag: u64, place: Rank) -> Contact {
        self.circles.get(&tag).and_then(|circle| circle.contacts.get(&place)).cloned().unwrap_or_default()
    }

    fn contact_mut(&mut self, tag: u64, place: Rank) -> Option<&mut Contact> {
        Some(self.circles.get_mut(&tag)?.contacts.entry(place).or_default())
    }

    /// All that is known of the rank at `place`, as of now.
    pub fn sketch(&self, tag: u64, place: Rank) -> Option<Sketch> {
        let circle = self.circles.get(&tag)?;
        let latest = circle.contacts.get(&place).and_then(|contact| contact.latest.as_ref());
        let mut sketch = latest.map(|(_, came, sketch)| sketch.clone().after(came.elapsed()));
        if let Some(alarm) = circle.alarm.as_ref().filter(|alarm| alarm.place == place)
            && sketch.as_ref().is_none_or(|sketch| sketch.cause.is_none())
        {
            sketch = Some((*alarm.sketch).clone());
        }
        let is_void = |rumor: &Rumor| {
            (rumor.place, rumor.absence) == (place, Absence::Silent) && self.outcasts.contains(&rumor.witness)
        };
        match self.absences.get(&place).filter(|_| !self.rumors.iter().any(is_void)) {
            Some(&absence) if sketch.as_ref().is_none_or(|it| it.absence.is_none_or(|it| it == Absence::Vanished)) => {
                Some(sketch.unwrap_or_default().overtaken_by(absence))
            }
            _ => sketch,
        }
    }

    /// The places of which anything is known about the communicator: first those of which the worst is.
    pub fn known(&self, tag: u64) -> Vec<Rank> {
        let Some(circle) = self.circles.get(&tag) else { return Vec::new() };
        let lost = circle.alarm.iter().map(|alarm| alarm.place).chain(self.rumors.iter().map(|rumor| rumor.place));
        let mut seen = HashSet::new();
        lost.chain(circle.contacts.keys().copied()).filter(|&place| seen.insert(place)).collect()
    }

    /// Tells the communicator's other ranks that this one has given up, unless they are being told of another.
    pub fn raise(&mut self, tag: u64) {
        if let Some(sketch) = self.bulletin(tag).sketch {
            self.sound(Alarm { tag, place: self.place, sketch });
        }
    }

    /// Says whether this rank could pass it on, had it been news.
    fn sound(&mut self, alarm: Alarm) -> bool {
        let Some(circle) = self.circles.get_mut(&alarm.tag) else { return false };
        let seating = circle.seating.clone();
        if circle.alarm.is_none() {
            circle.alarm = Some(alarm.clone());
            self.spread(&seating, &Message::Alarm(alarm));
        }
        seating.size > 0
    }

    /// Sends to the ranks 1, 2, 4 and so on seats ahead, so that all hear within a logarithmic number of steps and by
    /// as many ways, and to the one behind, in case the next is stopped.
    fn spread(&mut self, seating: &Seating, message: &Message) {
        let Some(own) = seating.rank(self.place) else { return };
        let steps = (0..32).map(|power| 1 << power).take_while(|&step| step < seating.size).chain([seating.size - 1]);
        let targets: HashSet<_> = steps.filter_map(|step| self.present_from(seating, own + step)).collect();
        self.outbox.extend(targets.into_iter().map(|place| (place, message.clone())));
    }

    /// The first rank from that seat on, and before this rank's own, that may still be there.
    fn present_from(&self, seating: &Seating, seat: Rank) -> Option<Rank> {
        let places = (seat..seat + seating.size).map(|seat| seating.place(seat % seating.size));
        places.take_while(|&place| place != self.place).find(|&place| !self.is_absent(place))
    }

    /// Gives news that the rank at `place` will not pass on to the one after it.
    fn redirect(&mut self, place: Rank, message: Message) {
        let seating = match &message {
            Message::Rumor(_) => self.job.clone(),
            Message::Alarm(alarm) => self.seating(alarm.tag),
            _ => return,
        };
        let next = seating.rank(place).and_then(|rank| self.present_from(&seating, rank + 1));
        self.outbox.extend(next.map(|next| (next, message)));
    }

    fn hear(&mut self, rumor: Rumor) {
        let is_news = matches!(self.absences.get(&rumor.place), None | Some(Absence::Vanished));
        // A rank that was cut off has lost everybody, and says so if it comes back.
        let is_credible = self.absences.get(&rumor.witness) != Some(&Absence::Silent)
            && !(rumor.absence == Absence::Silent && self.outcasts.contains(&rumor.witness));
        if is_news && is_credible && rumor.place != self.place && rumor.place < self.job.size {
            self.absences.insert(rumor.place, rumor.absence);
            self.rumors.push(rumor);
            self.spread(&self.job.clone(), &Message::Rumor(rumor));
        }
    }

    fn file(&mut self, place: Rank, Bulletin { tag, taken, sketch }: Bulletin, answers: u64) {
        let Some(contact) = self.contact_mut(tag, place) else { return };
        (contact.answered, contact.owing) = (contact.answered.max(answers), contact.owing.filter(|_| answers == 0));
        // Two connections may deliver out of order.
        if contact.latest.as_ref().is_none_or(|&(known, ..)| known < taken) {
            let earlier = contact.latest.take().map(|(.., sketch)| sketch).unwrap_or_default();
            let sketch = sketch.map_or_else(|| earlier.overtaken_by(Absence::Vanished), |sketch| *sketch);
            contact.latest = Some((taken, Instant::now(), sketch));
        }
    }

    pub fn learn(&mut self, place: Rank, happening: Happening) {
        match happening {
            Happening::Severed(absence) => self.hear(Rumor { place, absence, witness: self.place }),
            Happening::Undelivered { messages, is_vacant } => {
                is_vacant.then(|| self.absences.entry(place).or_insert(Absence::Vanished));
                messages.into_iter().for_each(|message| self.redirect(place, message));
            }
            Happening::Received(Message::Watch) => {}
            Happening::Received(Message::Goodbye) => _ = self.absences.insert(place, Absence::Left),
            Happening::Received(Message::Rumor(rumor)) => self.hear(rumor),
            Happening::Received(Message::Alarm(alarm)) => {
                if !self.sound(alarm.clone()) {
                    self.outbox.push((place, Message::Bounce(alarm)));
                }
            }
            Happening::Received(Message::Bounce(alarm)) => self.redirect(place, Message::Alarm(alarm)),
            Happening::Received(Message::Ask(bulletin)) => {
                self.outbox.push((place, Message::Tell(self.bulletin(bulletin.tag), bulletin.taken)));
                self.file(place, bulletin, 0);
            }
            Happening::Received(Message::Tell(bulletin, answers)) => self.file(place, bulletin, answers),
        }
    }
}
