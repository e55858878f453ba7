//! What travels between workers: a head of one cache line, and perhaps a body.

use tutti_sys::rank::WorldRank;

use super::pool::{HEAD_BYTES, Slot};

/// Names a connection at one of its ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// The communicator.
    pub context_id: u64,
    /// The other end's rank in the job.
    pub world_rank: WorldRank,
    pub channel: u8,
}

impl Key {
    /// The range of all keys of one communicator.
    pub fn all(context_id: u64) -> std::ops::RangeInclusive<Self> {
        Self { context_id, world_rank: WorldRank(0), channel: 0 }..=Self {
            context_id,
            world_rank: WorldRank(u32::MAX),
            channel: u8::MAX,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The start of a message, whose header is the words.
    Begin,
    /// More of its bytes.
    More,
    /// Request to send: the message's next bytes wait in the sender's buffer. Word 0 is their length.
    Offer,
    /// Clear to send one piece of an offer. The words are its length, tag and rail. The body is the receiver's address.
    Grant,
    /// Asks the sender to send the rest of its offer in packets.
    Decline,
    /// From the sender: word 0 more granted bytes were sent while its buffer was still valid.
    Seal,
    /// From the receiver: word 0 more granted bytes have arrived.
    Landed,
    /// Nothing but the head's credit.
    Credit,
    /// Opens a connection, from the rank that the word gives.
    Hello,
    /// The sender is about to leave or exit.
    Parting,
    /// The sender wants to know whether a packet has been lost.
    Query,
    /// The reply to `Hello`, `Parting` or `Query`. It confirms that all packets before that one have arrived.
    Answer,
    /// A query has come, but not everything before it.
    Gap,
    /// The last of a connection.
    End,
    /// The communicator is not at this worker, or no longer. It alone has no number.
    Gone,
}

impl Kind {
    #[rustfmt::skip]
    const ALL: [Self; 15] = [
        Self::Begin, Self::More, Self::Offer, Self::Grant, Self::Decline, Self::Seal, Self::Landed, Self::Credit,
        Self::Hello, Self::Parting, Self::Query, Self::Answer, Self::Gap, Self::End, Self::Gone,
    ];

    pub fn is_question(self) -> bool {
        matches!(self, Self::Hello | Self::Parting | Self::Query)
    }

    /// Whether it is part of a message, and so waits for the engine and costs credit.
    pub fn is_data(self) -> bool {
        matches!(self, Self::Begin | Self::More | Self::Offer)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    /// As the receiver knows the connection.
    pub key: Key,
    pub kind: Kind,
    /// The packet's sequence number on its connection. Rails and providers keep no order.
    pub number: u32,
    /// The running total of what the sender has read.
    pub credit: u32,
    pub words: [u64; 5],
}

impl Head {
    pub fn encode(&self) -> [u8; HEAD_BYTES] {
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let Key { context_id, world_rank, channel } = self.key;
        let [a, b, c, d, e] = self.words;
        let sort = u32::from(channel) | (self.kind as u32) << 8;
        let words =
            [context_id, pair(world_rank.0, sort), pair(self.number, self.credit), a, b, c, d, e].map(u64::to_le_bytes);
        std::array::from_fn(|at| words[at / 8][at % 8])
    }

    pub fn decode(bytes: &[u8; HEAD_BYTES]) -> Option<Self> {
        let [context_id, origin, counts, words @ ..]: [u64; 8] =
            std::array::from_fn(|at| u64::from_le_bytes(bytes.as_chunks().0[at]));
        let key = Key { context_id, world_rank: WorldRank(origin as u32), channel: (origin >> 32) as u8 };
        let kind = *Kind::ALL.get((origin >> 40) as usize)?;
        Some(Self { key, kind, number: counts as u32, credit: (counts >> 32) as u32, words })
    }
}

/// The bytes after a head.
pub enum Body {
    /// Where the provider put them.
    Slot(Slot, usize),
    Heap(Box<[u8]>),
}

impl Body {
    pub fn bytes(&self) -> &[u8] {
        match self {
            // SAFETY: the provider has written these, and the slot is this body's until it is given back.
            Self::Slot(slot, len) => unsafe { std::slice::from_raw_parts(slot.body(), *len) },
            Self::Heap(bytes) => bytes,
        }
    }
}

/// A packet that has been received.
pub struct Packet {
    pub head: Head,
    pub body: Body,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heads_come_back_as_they_went_and_unknown_kinds_do_not() {
        let key = Key { context_id: u64::MAX - 1, world_rank: WorldRank(u32::MAX - 2), channel: 253 };
        for kind in Kind::ALL {
            let head = Head { key, kind, number: u32::MAX - 3, credit: u32::MAX - 4, words: [1, 2, 3, 4, u64::MAX] };
            assert_eq!(Head::decode(&head.encode()), Some(head));
        }
        assert_eq!(Head::decode(&[0xff; HEAD_BYTES]), None);
    }
}
