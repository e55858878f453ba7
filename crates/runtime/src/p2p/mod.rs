//! Send and receive: matching by sender and tag.
//!
//! A small message goes at once, and waits at the receiver in space that the sender's credit bounds. If the link is
//! full, the sender keeps a copy, which the same credit bounds. Any other message is only offered; the receiver accepts
//! it once it is matched, and it then moves like a step of a collective. Control messages from one sender arrive in
//! order and are matched in order, so messages with the same sender and tag never overtake.
//!
//! These are MPI's eager and rendezvous protocols. An *offer* is a request to send, and an *accept* is a clear to send.

mod contexts;
mod control;
mod credit;
mod immediate;
mod loss;
mod peer_state;
mod queues;

use std::collections::BTreeMap;
use std::time::Instant;

pub use contexts::MatchingContexts;
use peer_state::PeerState;
use queues::PostedReceives;
use tutti_plan::Rank;
use tutti_reduce::DataType;
use tutti_sys::error::{Error, ErrorKind, Result};

use crate::call::{Incoming, Meaning, Outgoing, Status};
use crate::completion::Completion;
use crate::health::awaited::Awaited;
use crate::links::{LinkId, Links};
use crate::policy::Policy;

/// The most that all senders together may have waiting at one receiver.
const CREDIT_BYTES: usize = 2 << 20;

/// What a receive is matched against.
#[derive(Clone, Copy)]
struct Envelope {
    from: Rank,
    tag: u32,
    data_type: DataType,
    meaning: Meaning,
    count: usize,
}

impl Envelope {
    fn bytes(&self) -> usize {
        self.count * self.data_type.size()
    }

    fn status(&self) -> Status {
        Status { source: self.from as usize, tag: self.tag, count: self.count }
    }
}

/// A message's data, or the number under which its sender offers it.
enum Contents<Bytes> {
    Eager(Bytes),
    Rendezvous(u64),
}

/// A message that came before its receive.
struct UnexpectedMessage {
    envelope: Envelope,
    contents: Contents<Box<[u8]>>,
}

/// One rank's sends and receives in one communicator.
#[derive(Default)]
pub struct MatchingContext {
    /// The channel of its control messages.
    channel: usize,
    /// The ranks with which it has exchanged or posted any message.
    peers: Vec<PeerState>,
    places: BTreeMap<Rank, usize>,
    posted: PostedReceives,
    arrivals: u64,
    /// Since when a rank has been known to be lost while nothing came, for the receives from any rank.
    missed_since: Option<Instant>,
    /// Why a message failed first.
    pub first_loss: Option<Error>,
    /// The copies of sends can time out, because the process is exiting.
    are_copies_timed: bool,
    /// No more receives will be posted.
    is_closed: bool,
}

impl MatchingContext {
    fn new(channel: usize) -> Self {
        Self { channel, ..Self::default() }
    }

    /// The index of `peer` in `peers`. The first call for a peer adds it and opens its control link.
    fn place(&mut self, peer: Rank, policy: &Policy, links: &mut Links) -> Result<usize> {
        if let Some(&known) = self.places.get(&peer) {
            return Ok(known);
        }
        let control_link = (peer != policy.rank_info.rank).then(|| links.with(peer, self.channel)).transpose()?;
        self.places.insert(peer, self.peers.len());
        self.peers.push(PeerState::new(
            peer,
            control_link,
            self.channel + 1,
            CREDIT_BYTES / (policy.rank_info.ranks as usize).max(8),
        ));
        Ok(self.peers.len() - 1)
    }

    fn unneeded_links(&self) -> impl Iterator<Item = LinkId> {
        let is_awaited = |peer: Rank| self.posted.has_source(Some(peer as usize));
        self.peers
            .iter()
            .filter(move |it| !(it.needs_control_link() || is_awaited(it.peer)))
            .filter_map(|it| it.control_link)
    }

    /// All its links.
    fn links(&self) -> impl Iterator<Item = LinkId> {
        self.peers.iter().flat_map(|it| [it.control_link, it.bulk]).flatten()
    }

    pub fn is_idle(&self) -> bool {
        self.posted.is_empty() && self.peers.iter().all(PeerState::is_idle)
    }

    /// Whether any send is complete for its caller, but still with this rank.
    pub fn has_copies(&self) -> bool {
        self.peers.iter().any(|peer| peer.credit.has_copies())
    }

    /// Completes the small sends that wait for room on a link. Says whether there were any.
    pub fn copy_waiting_sends(&mut self, links: &mut Links) -> bool {
        self.peers.iter_mut().fold(false, |has_copied, peer| peer.copy_waiting_sends(links) | has_copied)
    }

    /// The sends and receives that are not complete.
    fn pending(&self) -> impl Iterator<Item = (Awaited, &Completion)> {
        let awaited = |room: &Incoming| Awaited::Receive { from: room.from.map(|it| it as Rank), tag: room.tag };
        let posted = self.posted.iter().map(move |(room, done)| (awaited(room), done));
        posted.chain(self.peers.iter().flat_map(PeerState::pending))
    }

    /// Those of them whose timeout is running.
    pub fn timed(&self) -> impl Iterator<Item = (Awaited, &Completion)> {
        let is_due = |done: &Completion| self.is_closed || (self.are_copies_timed && done.copy().is_some());
        self.pending().filter(move |(_, done)| done.is_awaited() || is_due(done))
    }

    /// Those among the first `count` of them for which a thread waits.
    pub fn awaited_among(&self, count: usize) -> impl Iterator<Item = Awaited> {
        self.pending().take(count).filter(|(_, done)| done.is_awaited()).map(|(message, _)| message)
    }

    pub fn time_copies(&mut self) {
        self.are_copies_timed = true;
    }

    /// Ends the receives that nothing has matched with `error`, and turns down all offers from now on.
    pub fn close(&mut self, error: &Error) {
        self.is_closed = true;
        self.posted.extract(|_| true).for_each(|done| done.fail(error));
        self.peers.iter_mut().for_each(PeerState::decline_offers);
    }

    /// # Safety
    /// The data must stay valid until the send is complete or this is dropped.
    pub unsafe fn send(
        &mut self,
        message: Outgoing,
        done: Completion,
        policy: &Policy,
        links: &mut Links,
    ) -> Result<()> {
        let rank = policy.rank_info.rank;
        let to = self.place(message.to as Rank, policy, links)?;
        if let Some(loss) = &self.peers[to].loss {
            done.fail(loss);
            return Ok(());
        }
        if message.to != rank as usize {
            // SAFETY: passed on from the caller.
            unsafe { self.peers[to].enqueue(message, done, links) };
            return Ok(());
        }
        let Outgoing { tag, data_type, meaning, count, .. } = message;
        let envelope = Envelope { from: rank, tag, data_type, meaning, count };
        let contents = self.peers[to].post_to_self(message, &done);
        let is_eager = matches!(contents, Contents::Eager(_));
        // SAFETY: passed on from the caller.
        unsafe { self.arrive(envelope, contents, policy, links) }?;
        if is_eager {
            done.succeed(Status::default());
        }
        Ok(())
    }

    /// # Safety
    /// The room must stay valid until the receive is complete or this is dropped.
    pub unsafe fn receive(
        &mut self,
        room: Incoming,
        done: Completion,
        policy: &Policy,
        links: &mut Links,
    ) -> Result<()> {
        let from = room.from.map(|from| self.place(from as Rank, policy, links)).transpose()?;
        let senders = from.map_or(0..self.peers.len(), |from| from..from + 1);
        let oldest = senders.filter_map(|from| Some((self.peers[from].unexpected.oldest(room.tag)?, from))).min();
        let Some(message) = oldest.and_then(|(arrival, from)| self.peers[from].unexpected.remove(arrival)) else {
            match from.and_then(|from| self.peers[from].loss.as_ref()) {
                Some(loss) => done.fail(loss),
                None => self.posted.push(room, done),
            }
            return Ok(());
        };
        let contents = match &message.contents {
            Contents::Eager(bytes) => Contents::Eager(bytes.as_ptr()),
            Contents::Rendezvous(offer) => Contents::Rendezvous(*offer),
        };
        // SAFETY: passed on from the caller; the unexpected message holds the envelope's bytes.
        unsafe { self.deliver(message.envelope, contents, (room, done), policy, links) }
    }

    /// Gives a message to the first receive that wants it, or keeps it.
    ///
    /// # Safety
    /// `data` must be valid for the message's bytes, and the buffers of the posted receives must be valid.
    unsafe fn arrive(
        &mut self,
        envelope: Envelope,
        contents: Contents<*const u8>,
        policy: &Policy,
        links: &mut Links,
    ) -> Result<()> {
        if let Some(receive) = self.posted.take(&envelope) {
            // SAFETY: the caller vouches for the contents, and `receive` was promised the room.
            return unsafe { self.deliver(envelope, contents, receive, policy, links) };
        }
        let contents = match contents {
            // SAFETY: the caller vouches for the contents.
            Contents::Eager(data) => Contents::Eager(unsafe { control::boxed(data, envelope.bytes()) }),
            Contents::Rendezvous(offer) => Contents::Rendezvous(offer),
        };
        self.arrivals += 1;
        let sender = &mut self.peers[self.places[&envelope.from]];
        sender.unexpected.insert(self.arrivals, UnexpectedMessage { envelope, contents });
        if self.is_closed {
            sender.decline_offers();
        }
        Ok(())
    }

    /// # Safety
    /// `data` must be valid for the message's bytes, and so must the receive's buffer for its count.
    unsafe fn deliver(
        &mut self,
        envelope: Envelope,
        contents: Contents<*const u8>,
        (room, done): (Incoming, Completion),
        policy: &Policy,
        links: &mut Links,
    ) -> Result<()> {
        let Envelope { from, tag, data_type, meaning, count } = envelope;
        let rank = policy.rank_info.rank;
        if !room.fits(data_type, meaning, count) {
            let sent = meaning.describe(data_type);
            let wanted = room.meaning.describe(room.data_type);
            let message = format!(
                "rank {from} sent {count} {sent} with tag {tag}, but rank {rank} is receiving {} {wanted}",
                room.count
            );
            return Err(Error::blaming(from, ErrorKind::Mismatch, message));
        }
        let sender = &mut self.peers[self.places[&from]];
        let (data, sent) = match contents {
            Contents::Eager(data) => (data, None),
            Contents::Rendezvous(offer) if from == rank => {
                sender.withdraw(offer).map(|(it, sent)| (it.data, Some(sent)))?
            }
            Contents::Rendezvous(offer) => return sender.accept(offer, envelope, room.data, done, policy, links),
        };
        if count > 0 {
            // SAFETY: both have these bytes. A rank may send to itself from the receive buffer itself, so they may
            // overlap.
            unsafe { std::ptr::copy(data, room.data, envelope.bytes()) };
        }
        match sent {
            Some(sent) => sent.succeed(Status::default()),
            None if sender.loss.is_none() => sender.credit.refund(envelope.bytes(), sender.control_link, links),
            None => {}
        }
        done.succeed(envelope.status());
        Ok(())
    }

    /// Adds to `peers` each rank that has opened a control link to this one.
    fn meet_strangers(&mut self, policy: &Policy, links: &mut Links) -> Result<()> {
        let Some(group) = links.group.as_deref() else { return Ok(()) };
        let intra_node = group
            .shm
            .neighbours()
            .map(|member| member.rank)
            .filter(|&peer| group.shm.find_ring(peer, self.channel).is_some() && !self.places.contains_key(&peer));
        let strangers: Vec<_> = intra_node
            .chain(group.remote.iter().flat_map(|remote| remote.peers.accepted.callers(self.channel)))
            .filter(|&peer| peer < group.size)
            .collect();
        strangers.into_iter().try_for_each(|peer| self.place(peer, policy, links).map(drop))
    }

    /// Takes what has come and sends what can go. Says whether anything happened.
    fn poll(&mut self, policy: &Policy, links: &mut Links) -> Result<bool> {
        let mut moved = false;
        for peer in 0..self.peers.len() {
            if self.peers[peer].loss.is_some() {
                continue;
            }
            // One control message for each poll, so that a receive that is about to be posted finds its message still
            // on the link.
            let control_message = self.peers[peer].read_control_message(policy, links)?;
            let has_read = control_message.is_some();
            if let Some(Some((envelope, contents))) = control_message {
                // SAFETY: eager bytes stay on the link until the control message is discarded.
                unsafe { self.arrive(envelope, contents, policy, links) }?;
            }
            if has_read {
                self.peers[peer].discard_control_message(links);
            }
            if self.peers[peer].advance(has_read, links)? || has_read {
                (moved, self.peers[peer].missed_since, self.missed_since) = (true, None, None);
            }
        }
        Ok(moved)
    }
}
