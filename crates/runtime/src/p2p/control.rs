//! Control messages, which are short. Each is read whole, on a link of either kind.

use tutti_reduce::DataType;
use tutti_sys::error::Result;
use tutti_transport::copy::copy;
use tutti_transport::message::{Header, LatestCall};
use tutti_transport::net_link::NetLink;
use tutti_transport::shm::arena::SHORT_SLOT_BYTES;
use tutti_transport::shm::link::CELLS;
use tutti_transport::shm::ring::PAYLOAD;

use crate::call::{Meaning, Outgoing};
use crate::links::{LinkId, Links, present};
use crate::transfer::context::CopyMethod;
use crate::transfer::trials::METHODS;

pub const MAX_CONTROL_MESSAGE_BYTES: usize = SHORT_SLOT_BYTES;

/// What a control message is. All but the first hold two words.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A whole message.
    Eager,
    /// A message's number and its count.
    Offer,
    /// The number of an offer that the peer is now to send, and the credit given back in all.
    Accept,
    /// Like `Accept`, for an offer that will never be received.
    Decline,
    /// An unused word, and the credit given back in all.
    Refund,
}

/// What a control message's header says.
pub struct ControlWord {
    pub kind: Kind,
    pub tag: u32,
    pub data_type: DataType,
    pub meaning: Meaning,
}

/// In the packed word, the tag takes the low 32 bits.
const TYPE_SHIFT: u32 = 32;
const KIND_SHIFT: u32 = 37;
const MEANING_SHIFT: u32 = u64::BITS - Meaning::BITS;

impl ControlWord {
    /// The packed word of a control message that needs no tag or type: an accept, a decline or a refund.
    pub fn bare(kind: Kind) -> u64 {
        (kind as u64) << KIND_SHIFT
    }

    /// That of an accept. In place of a tag it has the way in which the sender is to copy.
    pub fn accepting(method: CopyMethod) -> u64 {
        Self::bare(Kind::Accept) | METHODS.iter().position(|&known| known == method).unwrap_or(0) as u64
    }

    pub fn of(kind: Kind, message: &Outgoing) -> u64 {
        let types = (message.data_type as u64) << TYPE_SHIFT | u64::from(message.meaning.0) << MEANING_SHIFT;
        Self::bare(kind) | u64::from(message.tag) | types
    }

    pub fn unpack(word: u64) -> Option<Self> {
        let kinds = [Kind::Eager, Kind::Offer, Kind::Accept, Kind::Decline, Kind::Refund];
        Some(Self {
            kind: *kinds.get((word >> KIND_SHIFT) as usize % 8)?,
            tag: word as u32,
            data_type: DataType::ALL.into_iter().find(|&known| known as u64 == (word >> TYPE_SHIFT) % 32)?,
            meaning: Meaning((word >> MEANING_SHIFT) as u32),
        })
    }
}

/// The way to copy that an accept has as its `tag`.
pub fn accepted_method(tag: u32) -> CopyMethod {
    METHODS[tag as usize % METHODS.len()]
}

/// A copy of a message.
///
/// # Safety
/// `data` must be valid for `bytes`. It may be null if there are none.
pub unsafe fn boxed(data: *const u8, bytes: usize) -> Box<[u8]> {
    // SAFETY: passed on from the caller.
    if bytes == 0 { Box::default() } else { unsafe { std::slice::from_raw_parts(data, bytes) }.into() }
}

/// The oldest control message's header and bytes. It stays on the link until it is consumed.
pub fn read(link: LinkId, links: &mut Links) -> Result<Option<(Header, *const u8)>> {
    let header = match links.intra_node.get_mut(link) {
        Some(link) => link
            .front(&present(&links.group).shm)?
            .map(|control_message| Header { fingerprint: control_message.fingerprint, bytes: control_message.bytes }),
        None => links.across(link, |link| match link.header()? {
            Some(header) if header.bytes > MAX_CONTROL_MESSAGE_BYTES => {
                Err(std::io::Error::other("it sent a control message that is too long"))
            }
            Some(header) => Ok(link.stage(true)?.then_some(header)),
            None => Ok(None),
        }),
    };
    Ok(header.map(|header| (header, links.data(link))))
}

/// Sends a control message on a link that has room. Returns false if it needs a slot and none is idle.
///
/// # Safety
/// `data` must be valid for the header's bytes.
pub unsafe fn write(link: LinkId, header: Header, data: *const u8, links: &mut Links) -> bool {
    let Header { fingerprint, bytes } = header;
    let Some(intra_node) = links.intra_node.get_mut(link) else {
        // SAFETY: passed on from the caller.
        return links.across(link, |link| unsafe { write_inter_node(link, header, data) }.map(|()| true));
    };
    if bytes <= PAYLOAD {
        // SAFETY: as above.
        unsafe { copy(data, intra_node.permit().payload(), bytes) };
        intra_node.permit().send_inline(bytes, fingerprint);
        return true;
    }
    let Some(slot) = intra_node.claim(&present(&links.group).shm, 1, CELLS, Some(0)) else { return false };
    // SAFETY: as above.
    unsafe { copy(data, slot.data, bytes) };
    intra_node.permit().send_slot(slot, 1, bytes, fingerprint);
    true
}

/// # Safety
/// As for [`write()`].
unsafe fn write_inter_node(link: &mut NetLink, header: Header, data: *const u8) -> std::io::Result<()> {
    link.begin(header, LatestCall::NONE);
    // SAFETY: the caller vouches for the data, and the room is as long.
    unsafe {
        copy(data, link.room(header.bytes), header.bytes);
        link.commit(header.bytes)
    }
}

/// Like [`write_words`] on an inter-node link, which stays readable if that fails.
pub fn write_inter_node_words(link: LinkId, fingerprint: u64, words: [u64; 2], links: &mut Links) {
    let bytes = words.map(u64::to_le_bytes);
    // SAFETY: the words are these bytes.
    let _ = unsafe {
        write_inter_node(
            links.inter_node(link),
            Header { fingerprint, bytes: size_of_val(&bytes) },
            bytes.as_ptr().cast(),
        )
    };
}

/// Sends a control message of two words on a link that has room.
pub fn write_words(link: LinkId, fingerprint: u64, words: [u64; 2], links: &mut Links) {
    let bytes = words.map(u64::to_le_bytes);
    // SAFETY: the words are these bytes, which fit a cell.
    unsafe { write(link, Header { fingerprint, bytes: size_of_val(&bytes) }, bytes.as_ptr().cast(), links) };
}
