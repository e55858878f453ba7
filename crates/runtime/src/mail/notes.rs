//! Notes: short messages, each read whole, on a link of either kind.

use crate::copy::copy;
use crate::engine::links::{LinkId, Links, present};
use crate::error::Result;
use crate::net::link::Header;
use crate::shm::arena::SHORT_SLOT_BYTES;
use crate::shm::link::CELLS;
use crate::shm::ring::PAYLOAD;

pub const MAX_NOTE_BYTES: usize = SHORT_SLOT_BYTES;

/// The oldest note's header and bytes. It stays on the link until it is consumed.
pub fn read(link: LinkId, links: &mut Links) -> Result<Option<(Header, *const u8)>> {
    let header = match links.near.get_mut(link) {
        Some(link) => link.front(present(&links.roster))?.map(|note| Header { stamp: note.stamp, bytes: note.bytes }),
        None => links.across(link, |link| match link.header()? {
            Some(header) if header.bytes > MAX_NOTE_BYTES => {
                Err(std::io::Error::other("it sent a note that is too long"))
            }
            Some(header) => Ok(link.stage(true)?.then_some(header)),
            None => Ok(None),
        }),
    };
    Ok(header.map(|header| (header, links.data(link))))
}

/// Sends a note on a link that has room. Returns false if it needs a slot and none is idle.
///
/// # Safety
/// `data` must be valid for the header's bytes.
pub unsafe fn write(link: LinkId, header: Header, data: *const u8, links: &mut Links) -> bool {
    let Header { stamp, bytes } = header;
    let Some(near) = links.near.get_mut(link) else {
        return links.across(link, |link| {
            link.begin(header, None);
            // SAFETY: the caller vouches for the data, and the room is as long.
            unsafe {
                copy(data, link.room(bytes), bytes);
                link.commit(bytes).map(|()| true)
            }
        });
    };
    if bytes <= PAYLOAD {
        // SAFETY: as above.
        unsafe { copy(data, near.payload(), bytes) };
        near.send_inline(bytes, stamp);
        return true;
    }
    let Some(slot) = near.claim(present(&links.roster), 1, CELLS, Some(0)) else { return false };
    // SAFETY: as above.
    unsafe { copy(data, slot.data, bytes) };
    near.send_slot(slot, 1, bytes, stamp);
    true
}

/// Sends a note of two words on a link that has room.
pub fn write_words(link: LinkId, stamp: u64, words: [u64; 2], links: &mut Links) {
    let bytes = words.map(u64::to_le_bytes);
    // SAFETY: the words are these bytes, which fit a cell.
    unsafe { write(link, Header { stamp, bytes: size_of_val(&bytes) }, bytes.as_ptr().cast(), links) };
}
