//! How far a [direct](super::direct) copy has come.

use std::collections::VecDeque;

use tutti_ofi::Region;

/// The sender's or the receiver's state for one offered range of bytes.
pub struct Passage {
    /// The start of the sender's buffer.
    pub data: *const u8,
    /// The sender's registrations of it, one on each rail.
    pub regions: Vec<Region>,
    pub len: usize,
    pub granted: usize,
    /// The tokens and lengths of the pieces that have not been confirmed, in order.
    pub pieces: VecDeque<(u64, usize)>,
    /// The bytes that this end has confirmed. `theirs` is the same for the other end. `counted` is what the engine has
    /// been told of.
    pub ours: usize,
    pub theirs: usize,
    counted: usize,
    pub is_declined: bool,
}

impl Passage {
    pub fn new(data: *const u8, len: usize) -> Self {
        Self {
            data,
            regions: Vec::new(),
            len,
            granted: 0,
            pieces: VecDeque::new(),
            ours: 0,
            theirs: 0,
            counted: 0,
            is_declined: false,
        }
    }

    /// The bytes that both ends have confirmed since this was last asked.
    pub fn count(&mut self) -> usize {
        let confirmed = self.ours.min(self.theirs);
        confirmed - std::mem::replace(&mut self.counted, confirmed)
    }

    /// The bytes that have been granted and not counted.
    pub fn under_way(&self) -> usize {
        self.granted - self.counted
    }

    pub fn ungranted(&self) -> usize {
        self.len - self.granted
    }

    pub fn is_over(&self) -> bool {
        self.under_way() == 0 && (self.is_declined || self.ungranted() == 0)
    }
}
