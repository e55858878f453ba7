//! Fits any number of ranks to a hypercube.
//!
//! The hypercube has the largest power of two of *corners* that the ranks can fill. Each of the first corners takes
//! two neighbouring places: a *host*, which plays the corner, and its *guest*, which hands over its input and waits
//! for its result. Pairing neighbours keeps the blocks of any run of corners contiguous.

use std::ops::Range;

use super::{RUNNING, doublings, output_and};
use crate::Form::{Final, Partial, Raw};
use crate::Operand::{Input, Output, Peer};
use crate::{Lane, Operand, Rank, Round, Span, Step, Task};

/// The number of corners, and how many of them have a guest.
pub(crate) fn corners_and_guests(ranks: u32) -> (u32, u32) {
    let corners = 1 << ranks.ilog2();
    (corners, ranks - corners)
}

/// One rank's view of the hypercube. The root is the host of corner zero.
pub(crate) struct Pairing {
    task: Task,
    pub corners: u32,
    guests: u32,
    /// The corner that this rank plays or is the guest of.
    pub corner: u32,
}

impl Pairing {
    pub fn new(task: &Task) -> Self {
        let (corners, guests) = corners_and_guests(task.ranks);
        let place = task.place();
        Self { task: *task, corners, guests, corner: if place < 2 * guests { place / 2 } else { place - guests } }
    }

    fn first_place(&self, corner: u32) -> u32 {
        corner + corner.min(self.guests)
    }

    /// The rank that plays `corner`.
    pub fn player(&self, corner: u32) -> Rank {
        self.task.rank_at(self.first_place(corner))
    }

    /// This rank's host, if it is a guest.
    pub fn host(&self) -> Option<Rank> {
        Some(self.player(self.corner)).filter(|&host| host != self.task.rank)
    }

    /// The guest of this rank's corner.
    pub fn guest(&self) -> Option<Rank> {
        (self.corner < self.guests).then(|| self.task.rank_at(2 * self.corner + 1))
    }

    /// How many chunks a buffer is cut into: the ranks' blocks, or else an equal share for each corner.
    pub fn chunks(&self) -> u32 {
        if self.task.collective.has_blocks() { self.task.ranks } else { self.corners }
    }

    /// The chunks that belong to the aligned group of `size` corners around `corner`.
    pub fn group(&self, corner: u32, size: u32) -> Span {
        let first = corner & !(size - 1);
        let Range { start, end } = if self.task.collective.has_blocks() {
            self.first_place(first)..self.first_place(first + size)
        } else {
            first..first + size
        };
        Span::range(start, end - start)
    }

    /// The round in which a guest sends `span` of its input and its host folds it in; none for an unpaired rank.
    pub fn fold_guest(&self, span: Span) -> Option<Round> {
        let guest = self.guest()?;
        Some(Round::new([match self.host() {
            Some(host) => Step::copy(span, Input, Peer(host, Raw)),
            None => Step::new(span, [Input, Peer(guest, Raw)], [RUNNING]),
        }]))
    }

    /// Where this rank holds its contribution to a reduction's exchange with `other`, and the link on which the
    /// other's comes. In the `first` exchange, a corner without a guest has only its raw input.
    pub fn contributions(&self, other: u32, first: bool) -> (Operand, Operand) {
        let raw = |corner| first && corner >= self.guests;
        let held = if raw(self.corner) { Input } else { RUNNING };
        (held, Peer(self.player(other), if raw(other) { Raw } else { Partial }))
    }

    /// Rounds that double what each corner has in its output until it has everything. Unless `seeded`, the corner's
    /// own chunk is still in the input.
    pub fn allgather(&self, seeded: bool) -> Lane {
        let round = |size| {
            let other = self.corner ^ size;
            let mine = self.group(self.corner, size);
            let peer = self.player(other);
            let send = match size {
                1 if !seeded => Step::new(mine, [Input], output_and([peer])),
                _ => Step::copy(mine, Output, Peer(peer, Final)),
            };
            Round::new([send, Step::copy(self.group(other, size), Peer(peer, Final), Output)])
        };
        doublings(self.corners).map(round).collect()
    }

    /// The round in which a host passes `span` of its output to its guest's; none for an unpaired rank.
    pub fn serve_guest(&self, span: Span) -> Option<Round> {
        let guest = self.guest()?;
        Some(Round::new([match self.host() {
            Some(host) => Step::copy(span, Peer(host, Final), Output),
            None => Step::copy(span, Output, Peer(guest, Final)),
        }]))
    }
}
