//! The traffic with one peer: control messages on one link, and accepted messages on another.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;
use tutti_plan::segments::Piece;

use tutti_plan::{Collective, Rank};
use tutti_reduce::DataType;
use tutti_settings::CopyChoice;
use tutti_sys::error::{Error, ErrorKind, Result};
use tutti_transport::message::Header;
use tutti_transport::shm::link::CELLS;

use super::control::{self, ControlWord, Kind};
use super::credit::Credit;
use super::queues::UnexpectedMessages;
use super::{Contents, Envelope};
use crate::call::{Outgoing, Status};
use crate::completion::{Completion, Progress};
use crate::health::awaited::Awaited;
use crate::links::{LinkId, Links, append, is_inter_node};
use crate::policy::Policy;
use crate::transfer::Transfer;
use crate::transfer::context::{BoundOperand, CallContext, CopyMethod, Place};
use crate::transfer::trials::Trial;

/// A received control message: an eager message or an offer, or `None` for an accept, decline or refund.
pub type ControlMessage = Option<(Envelope, Contents<*const u8>)>;

/// An accepted message on its way.
struct Stream {
    transfer: Transfer,
    context: CallContext,
    status: Status,
    done: Completion,
    /// The trial that is timing it.
    trial: Option<usize>,
}

/// All that is under way with one peer.
#[derive(Default)]
pub struct PeerState {
    pub peer: Rank,
    /// Absent for the rank itself.
    pub control_link: Option<LinkId>,
    /// The channel of accepted messages, and its link once there has been one.
    bulk_channel: usize,
    pub bulk: Option<LinkId>,
    /// The length of the control message that was last read.
    control_message_bytes: usize,
    /// The send whose control message the kernel has yet to take whole.
    flushing: Option<(u32, Completion)>,
    pub unexpected: UnexpectedMessages,
    unsent: VecDeque<(Outgoing, Completion)>,
    offered: BTreeMap<u64, (Outgoing, Completion)>,
    offers_made: u64,
    /// Answers to the peer's offers: each one's control word, and the offer's number.
    unsent_answers: VecDeque<(u64, u64)>,
    /// Find the fastest way to copy the peer's long messages, one for each size class.
    trials: Vec<Trial>,
    /// Both ends list these in the order accepted.
    sending: VecDeque<Stream>,
    receiving: VecDeque<Stream>,
    pub credit: Credit,
    /// Since when the peer has been known to be lost, without anything coming from it.
    pub missed_since: Option<Instant>,
    /// Why nothing more can be exchanged with the peer.
    pub loss: Option<Error>,
}

impl PeerState {
    pub fn new(peer: Rank, control_link: Option<LinkId>, bulk_channel: usize, credit: usize) -> Self {
        Self { peer, control_link, bulk_channel, credit: Credit::new(credit), ..Self::default() }
    }

    pub fn is_idle(&self) -> bool {
        !self.needs_control_link() && !self.has_streams()
    }

    pub fn has_streams(&self) -> bool {
        !(self.sending.is_empty() && self.receiving.is_empty())
    }

    pub fn needs_control_link(&self) -> bool {
        !(self.unsent.is_empty()
            && self.offered.is_empty()
            && self.unsent_answers.is_empty()
            && self.flushing.is_none())
    }

    /// The sends, and the receives that have been matched.
    pub fn pending(&self) -> impl Iterator<Item = (Awaited, &Completion)> {
        let to = self.peer;
        let from = Some(self.peer);
        let waiting = self.unsent.iter().chain(self.offered.values()).map(|(message, done)| (message.tag, done));
        let flushing = self.flushing.iter().map(|(tag, done)| (*tag, done));
        let sends = waiting.chain(flushing).chain(self.sending.iter().map(|it| (it.status.tag, &it.done)));
        let receives =
            self.receiving.iter().map(move |it| (Awaited::Receive { from, tag: Some(it.status.tag) }, &it.done));
        sends.map(move |(tag, done)| (Awaited::Send { to, tag }, done)).chain(receives)
    }

    /// Fails all that is under way, and all that comes later. Messages that have come whole can still be received.
    pub fn lose(&mut self, error: &Error) {
        self.pending().for_each(|(_, done)| done.fail(error));
        let whole = self.unexpected.drain().filter(|(_, message)| matches!(message.contents, Contents::Eager(_)));
        whole.for_each(|(arrival, message)| self.unexpected.insert(arrival, message));
        let peer = self.peer;
        let control_link = self.control_link;
        let bulk = self.bulk;
        let unexpected = std::mem::take(&mut self.unexpected);
        *self = Self { peer, control_link, bulk, unexpected, loss: Some(error.clone()), ..Self::default() };
    }

    /// # Safety
    /// The data must stay valid until `done` has an outcome.
    pub unsafe fn enqueue(&mut self, message: Outgoing, done: Completion, links: &Links) {
        let mut send = (message, done);
        // Behind a send that was copied, this one would have to wait too.
        if self.credit.has_copies() {
            self.credit.refresh(self.control_link, links);
            copy_send(&mut send, &mut self.credit);
        }
        self.unsent.push_back(send);
    }

    /// Completes the small sends that wait for room on the link, as far as the credit goes. Says whether there were
    /// any.
    pub fn copy_waiting_sends(&mut self, links: &mut Links) -> bool {
        // Wait for the connection instead. It completes without a call by the peer, and a copy would be lost if this
        // process ended meanwhile.
        if self.control_link.is_some_and(|link| !links.is_connected(link)) {
            return false;
        }
        self.credit.refresh(self.control_link, links);
        let mut has_copied = false;
        if let Some((_, done)) = self.flushing.as_mut().filter(|(_, done)| done.copy().is_none()) {
            // The link has its own copy.
            self.credit.reserve(0);
            std::mem::replace(done, Progress::of_copy(Box::default())).succeed(Status::default());
            has_copied = true;
        }
        self.unsent.iter_mut().fold(has_copied, |has_copied, send| copy_send(send, &mut self.credit) | has_copied)
    }

    fn end_send(&mut self, done: &Completion, outcome: Result<()>) {
        done.copy().inspect(|copy| self.credit.release(copy.len()));
        match outcome {
            Ok(()) => done.succeed(Status::default()),
            Err(error) => done.fail(&error),
        }
    }

    fn offer(&mut self, message: Outgoing, done: Completion) -> u64 {
        self.offers_made += 1;
        self.offered.insert(self.offers_made, (message, done));
        self.offers_made
    }

    /// What a message to oneself arrives as.
    pub fn post_to_self(&mut self, message: Outgoing, done: &Completion) -> Contents<*const u8> {
        if self.credit.covers(message.bytes()) {
            self.credit.spend(message.bytes());
            Contents::Eager(message.data)
        } else {
            Contents::Rendezvous(self.offer(message, done.clone()))
        }
    }

    /// Takes back an offer that has been answered.
    pub fn withdraw(&mut self, offer: u64) -> Result<(Outgoing, Completion)> {
        self.offered.remove(&offer).ok_or_else(|| self.garbled())
    }

    fn garbled(&self) -> Error {
        Error::blaming(self.peer, ErrorKind::System, format!("a message from rank {} is garbled", self.peer))
    }

    fn bulk_link(&mut self, links: &mut Links) -> Result<LinkId> {
        Ok(*self.bulk.insert(links.with(self.peer, self.bulk_channel)?))
    }

    /// Asks for an offered message, to be written to `room`.
    pub fn accept(
        &mut self,
        offer: u64,
        envelope: Envelope,
        room: *mut u8,
        done: Completion,
        policy: &Policy,
        links: &mut Links,
    ) -> Result<()> {
        let link = self.bulk_link(links)?;
        let source = BoundOperand { place: Place::Link(link), ..BoundOperand::OUTPUT };
        let transfer = Transfer::new([source].into(), [BoundOperand::OUTPUT].into(), [].into(), 0);
        let mut context = CallContext { output: room, fingerprint: offer, ..policy.context(1, envelope.bytes()) };
        let is_tried = policy.settings.copy == CopyChoice::Auto && !is_inter_node(link);
        let mut trial = Trial::class_of(envelope.bytes()).filter(|_| is_tried).map(|class| self.trial_of(class));
        if let Some(at) = trial {
            // A message that waits behind another cannot be timed.
            trial = trial.filter(|_| self.receiving.is_empty());
            (context.method, context.streams_output) =
                if trial.is_some() { self.trials[at].enter() } else { self.trials[at].best };
        }
        self.unsent_answers.push_back((ControlWord::accepting(context.method), offer));
        self.receiving
            .push_back(Stream { trial, ..Stream::start(transfer, context, envelope.bytes(), envelope.status(), done) });
        Ok(())
    }

    fn trial_of(&mut self, class: u32) -> usize {
        let known = self.trials.iter().position(|trial| trial.class == class);
        known.unwrap_or_else(|| append(&mut self.trials, Trial::new(Collective::Broadcast, class)))
    }

    /// Turns down the offers that have come, for a rank that posts no more receives. Otherwise two ranks that leave
    /// could each wait for the other to receive.
    pub fn decline_offers(&mut self) {
        for (_, message) in self.unexpected.drain() {
            match (message.contents, self.control_link) {
                (Contents::Rendezvous(offer), Some(_)) => {
                    self.unsent_answers.push_back((ControlWord::bare(Kind::Decline), offer))
                }
                (Contents::Rendezvous(offer), None) => _ = self.heed_decline(offer),
                (Contents::Eager(_), _) => {}
            }
        }
    }

    fn heed_decline(&mut self, offer: u64) -> Result<()> {
        let peer = self.peer;
        let (message, done) = self.withdraw(offer)?;
        let text =
            format!("rank {peer} has left the communicator without receiving a message with tag {}", message.tag);
        self.end_send(&done, Err(Error::blaming(peer, ErrorKind::PeerLost, text)));
        Ok(())
    }

    fn start_sending(&mut self, offer: u64, method: CopyMethod, policy: &Policy, links: &mut Links) -> Result<()> {
        let (message, done) = self.withdraw(offer)?;
        let transfer = Transfer::new([BoundOperand::INPUT].into(), [].into(), [self.bulk_link(links)?].into(), 0);
        let context =
            CallContext { input: message.data, fingerprint: offer, method, ..policy.context(1, message.bytes()) };
        let status = Status { tag: message.tag, ..Status::default() };
        self.sending.push_back(Stream::start(transfer, context, message.bytes(), status, done));
        Ok(())
    }

    /// The oldest control message from the peer. It stays on the link until it is discarded.
    pub fn read_control_message(&mut self, policy: &Policy, links: &mut Links) -> Result<Option<ControlMessage>> {
        let Some(link) = self.control_link else { return Ok(None) };
        let Some((Header { fingerprint, bytes }, data)) = control::read(link, links)? else {
            return Ok(None);
        };
        self.control_message_bytes = bytes;
        let ControlWord { kind, tag, data_type, meaning } =
            ControlWord::unpack(fingerprint).ok_or_else(|| self.garbled())?;
        let envelope = |count| Envelope { from: self.peer, tag, data_type, meaning, count };
        if kind == Kind::Eager {
            return Ok(Some(Some((envelope(bytes / DataType::size(data_type)), Contents::Eager(data)))));
        }
        if bytes != 16 {
            return Err(self.garbled());
        }
        // SAFETY: the control message has these bytes.
        let [offer, word] = unsafe { data.cast::<[[u8; 8]; 2]>().read() }.map(u64::from_le_bytes);
        match kind {
            Kind::Offer => return Ok(Some(Some((envelope(word as usize), Contents::Rendezvous(offer))))),
            Kind::Accept => self.start_sending(offer, control::accepted_method(tag), policy, links)?,
            Kind::Decline => self.heed_decline(offer)?,
            Kind::Refund | Kind::Eager => {}
        }
        self.credit.learn(word as u32);
        Ok(Some(None))
    }

    pub fn discard_control_message(&self, links: &mut Links) {
        self.control_link.inspect(|&link| links.consume(link, self.control_message_bytes));
    }

    /// Sends the control messages that fit, and moves the oldest stream each way. Says whether anything happened.
    /// `has_read` says that this poll has read a control message, so the next one may bring credit.
    pub fn advance(&mut self, has_read: bool, links: &mut Links) -> Result<bool> {
        let mut moved = false;
        if let Some(link) = self.control_link {
            moved = self.write_control_messages(link, has_read, links);
            self.credit.report(link, links);
        }
        for stream in [self.sending.front_mut(), self.receiving.front_mut()].into_iter().flatten() {
            // SAFETY: the buffer was promised to `MatchingContext::send` or `MatchingContext::receive`.
            moved |= unsafe { stream.transfer.advance(usize::MAX, &stream.context, links) }?;
        }
        if let Some(stream) = self.sending.pop_front_if(|stream| stream.transfer.is_done()) {
            self.end_send(&stream.done, Ok(()));
        }
        if let Some(stream) = self.receiving.pop_front_if(|stream| stream.transfer.is_done()) {
            if let Some(trial) = stream.trial.map(|at| &mut self.trials[at])
                && let Some(readings) = trial.exit()
            {
                trial.conclude(&readings);
            }
            stream.done.succeed(stream.status);
        }
        Ok(moved)
    }

    fn write_control_messages(&mut self, link: LinkId, may_get_credit: bool, links: &mut Links) -> bool {
        let mut moved = false;
        while (self.needs_control_link() || !self.receiving.is_empty()) && links.has_room(link, CELLS) {
            if let Some((_, done)) = self.flushing.take() {
                self.end_send(&done, Ok(()));
            } else if let Some((word, offer)) = self.unsent_answers.pop_front() {
                control::write_words(link, word, [offer, self.credit.refunded().into()], links);
            } else if let Some(bytes) = self.unsent.front().map(|(message, _)| message.bytes()) {
                if !self.credit.covers(bytes) {
                    self.credit.refresh(self.control_link, links);
                }
                let is_covered = self.credit.covers(bytes);
                if !is_covered && may_get_credit && bytes <= control::MAX_CONTROL_MESSAGE_BYTES {
                    break;
                }
                self.write_first_send(is_covered, link, links);
            } else {
                break;
            }
            moved = true;
        }
        moved
    }

    /// Sends the oldest unsent message in a control message if it `is_covered` by the credit, and otherwise offers it.
    fn write_first_send(&mut self, is_covered: bool, link: LinkId, links: &mut Links) {
        let Some(mut send) = self.unsent.pop_front() else { return };
        let message = send.0;
        let header = Header { fingerprint: ControlWord::of(Kind::Eager, &message), bytes: message.bytes() };
        // SAFETY: the data was promised to `MatchingContext::send`.
        if is_covered && unsafe { control::write(link, header, message.data, links) } {
            self.credit.spend(header.bytes);
            if is_inter_node(link) {
                self.flushing = Some((message.tag, send.1));
            } else {
                self.end_send(&send.1, Ok(()));
            }
            return;
        }
        // A small message that finds no idle slot is offered, but its caller need not wait.
        copy_send(&mut send, &mut self.credit);
        let words = [self.offer(send.0, send.1), message.count as u64];
        control::write_words(link, ControlWord::of(Kind::Offer, &message), words, links);
    }
}

/// If the credit allows, copies a send's data, completes the caller's request, and sends from the copy instead. Returns
/// whether it did.
fn copy_send((message, done): &mut (Outgoing, Completion), credit: &mut Credit) -> bool {
    if done.copy().is_some() || !credit.covers_copy(message.bytes()) {
        return false;
    }
    credit.reserve(message.bytes());
    // SAFETY: the data was promised to `MatchingContext::send`.
    let copy = Progress::of_copy(unsafe { control::boxed(message.data, message.bytes()) });
    message.data = copy.copy().unwrap_or_default().as_ptr();
    std::mem::replace(done, copy).succeed(Status::default());
    true
}

impl Stream {
    fn start(mut transfer: Transfer, context: CallContext, bytes: usize, status: Status, done: Completion) -> Self {
        transfer.pieces.push(Piece { len: bytes, ..Piece::default() });
        transfer.start(&context, true);
        Self { transfer, context, status, done, trial: None }
    }
}
