//! Reduction up a tree and broadcast down it. Each is one fused step a rank, so slices stream through all levels.

use super::output_and;
use crate::Form::{Final, Partial, Raw};
use crate::Operand::{Input, Output, Peer};
use crate::cost::{Counts, Load, Work};
use crate::{Operand, Rank, Span, Step};

/// One rank's neighbours in a tree.
pub(crate) struct Node {
    pub parent: Option<Rank>,
    pub children: Vec<Child>,
}

/// A neighbour further from the top.
pub(crate) struct Child {
    pub rank: Rank,
    /// A leaf has nothing to fold, so it sends its input raw.
    pub is_leaf: bool,
}

impl Node {
    /// Folds the rank's input with its children's results, for its parent or, at the top, for its output.
    pub fn reduce(&self, span: Span) -> Step {
        let form = |is_leaf| if is_leaf { Raw } else { Partial };
        let results = self.children.iter().map(|child| Peer(child.rank, form(child.is_leaf)));
        let into = self.parent.map_or(Output, |parent| Peer(parent, form(self.children.is_empty())));
        Step::new(span, [Input].into_iter().chain(results), [into])
    }

    /// Passes what the parent sends, or at the top what `origin` holds, to the children and the output.
    pub fn broadcast(&self, span: Span, origin: Operand) -> Step {
        let source = self.parent.map_or(origin, |parent| Peer(parent, Final));
        Step::new(span, [source], self.downwards().filter(|&destination| destination != source))
    }

    /// The links to the children, and the output.
    pub fn downwards(&self) -> impl Iterator<Item = Operand> {
        output_and(self.children.iter().map(|child| child.rank))
    }
}

/// What the cost of a tree over all ranks depends on.
pub(crate) struct Shape {
    pub leaves: u32,
    /// Links from the top to the deepest leaf.
    pub depth: u32,
    /// The most children that a rank has.
    pub widest: u32,
    /// The children of all ranks strictly between the top and the deepest leaf.
    pub branches: u32,
}

impl Shape {
    /// The busiest rank handles all bytes; each other level adds the time of one slice.
    pub fn reduce(&self, load: Load) -> Counts {
        let bytes = load.bytes;
        let wide = load.wide();
        let slice = load.slice();
        let leaves = f64::from(self.leaves);
        let relays = f64::from(self.depth - 1);
        let fill = Work::send(slice)
            + Work::receive(slice) * f64::from(self.branches)
            + (Work::local(slice) + Work::send(slice)) * relays;
        let rest = Work::fan_out(0.0, wide - slice).delivering(wide - slice);
        let busiest = match self.depth {
            1 => Work::receive(bytes) * f64::from(self.widest) + Work::local(bytes),
            _ => Work::receive(wide) * f64::from(self.widest) + Work::local(wide) + rest,
        };
        let inner = (Work::transfer(wide) + Work::local(wide)) * (load.others() - leaves);
        let total = Work::transfer(bytes) * leaves + inner + Work::local(bytes);
        Counts { hops: f64::from(self.depth), path: fill + busiest, total }
    }

    /// As for [`Self::reduce`], but a rank writes once for all its children.
    pub fn broadcast(&self, load: Load) -> Counts {
        let bytes = load.bytes;
        let slice = load.slice();
        let relays = f64::from(self.depth - 1);
        let keep = |bytes| Work::receive(bytes) + Work::local(bytes);
        let widest = f64::from(self.widest);
        let messages = f64::from(self.widest + self.branches);
        let fill = Work::fan_out(messages, slice * (relays + 1.0)).delivering(messages * slice) + keep(slice) * relays;
        let rest = Work::fan_out(0.0, (bytes - slice) * relays.min(1.0)).delivering(widest * (bytes - slice));
        let busiest = keep(bytes) + rest;
        let sends = Work::fan_out(load.others(), bytes * f64::from(load.ranks - self.leaves));
        let total = sends + keep(bytes) * load.others() + Work::local(bytes);
        Counts { hops: f64::from(self.depth), path: fill + busiest, total }
    }
}
