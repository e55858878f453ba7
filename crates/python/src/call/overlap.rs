//! Refuses messages that share memory with calls that are made together with them.
//!
//! The collectives of a group run in order, so one may read what another writes. A message runs beside all other calls.

use std::ops::Range;

use tutti_core::Work;

use super::Call;

/// Memory that one call reads or writes.
struct Access {
    bytes: Range<usize>,
    /// The call's place in the group.
    call: usize,
    is_message: bool,
    is_write: bool,
}

impl Access {
    fn races_with(&self, other: &Self) -> bool {
        self.call != other.call && (self.is_message || other.is_message) && (self.is_write || other.is_write)
    }
}

/// The places of two calls whose results would depend on timing, if there are such.
pub fn find_race<'a>(calls: impl Iterator<Item = &'a Call>) -> Option<(usize, usize)> {
    let mut accesses = Vec::new();
    for (place, call) in calls.enumerate() {
        let is_message = !matches!(call.work, Work::Collective(_));
        let first_is_written = matches!(call.work, Work::Receive(_));
        for (array, is_write) in call.arrays.iter().chain([&call.residual]).zip([first_is_written, true, true]) {
            let ranges = array.iter().flat_map(|array| array.occupied_bytes()).filter(|bytes| !bytes.is_empty());
            accesses.extend(ranges.map(|bytes| Access { bytes, call: place, is_message, is_write }));
        }
    }
    accesses.sort_unstable_by_key(|access| access.bytes.start);
    // For each of the four kinds of access, the one so far that ends last.
    let mut furthest = [None::<&Access>; 4];
    for access in &accesses {
        let mut overlapping = furthest.iter().flatten().filter(|earlier| earlier.bytes.end > access.bytes.start);
        if let Some(earlier) = overlapping.find(|earlier| earlier.races_with(access)) {
            return Some((earlier.call.min(access.call), earlier.call.max(access.call)));
        }
        let slot = &mut furthest[2 * usize::from(access.is_message) + usize::from(access.is_write)];
        if slot.is_none_or(|earlier| earlier.bytes.end < access.bytes.end) {
            *slot = Some(access);
        }
    }
    None
}
