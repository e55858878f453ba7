//! The calls of a group, and whether they can share a launch.

use std::ops::Range;

use tutti_runtime::Work;

use crate::links::Side;
use crate::messages::Message;
use crate::planner::Planner;

/// Work for a GPU. Messages have no tags, name their source, and must have the same type and count at both ends.
#[derive(Clone, Debug)]
pub struct Queued {
    /// What to do.
    pub work: Work,
    /// For a pre-multiplied sum: where the kernel reads the factor when it runs, or null for the call's own.
    pub scale_at: *const u8,
}

impl From<Work> for Queued {
    fn from(work: Work) -> Self {
        Self { work, scale_at: std::ptr::null() }
    }
}

/// A group whose arguments have been checked.
pub struct Group<'a> {
    /// Only the collectives in it are used. Its sends and receives are in `messages`.
    pub work: &'a [Queued],
    pub messages: Vec<Message>,
    /// The sends of the rank to itself, with their receives.
    pub own: Vec<(Message, Message)>,
}

impl<'a> Group<'a> {
    /// Whether one of its calls writes memory that another uses.
    pub fn has_aliasing(&self, planner: &Planner) -> bool {
        if self.work.len() < 2 || self.work.len() == self.messages.len() {
            return false;
        }
        let span = |start: *const u8, bytes| start.addr()..start.addr() + bytes;
        // Each address range, and whether it is written.
        let mut uses: Vec<(Range<usize>, bool)> =
            self.messages.iter().map(|it| (span(it.data, it.bytes()), it.side == Side::Receiving)).collect();
        for queued in self.work {
            let Work::Collective(call) = &queued.work else { continue };
            let [input, output] = planner.buffers(call).map(|it| it.map_or(0..0, |it| it.addresses()));
            // The input and output of an in-place call count as one range, so that they do not conflict with each
            // other.
            if input.start < output.end && output.start < input.end {
                uses.push((input.start.min(output.start)..input.end.max(output.end), true));
            } else {
                uses.extend([(input, false), (output, true)]);
            }
            uses.extend((!queued.scale_at.is_null()).then(|| (span(queued.scale_at, call.data_type.size()), false)));
        }
        uses.retain(|it| !it.0.is_empty());
        uses.sort_unstable_by_key(|it| it.0.start);
        let mut used = 0;
        let mut written = 0;
        uses.into_iter().any(|(range, writes)| {
            let collides = range.start < if writes { used } else { written };
            used = used.max(range.end);
            written = if writes { written.max(range.end) } else { written };
            collides
        })
    }

    /// Each collective alone, and then the messages.
    pub fn split(self) -> impl Iterator<Item = Self> {
        let collectives = self.work.chunks(1).filter(|it| matches!(it[0].work, Work::Collective(_)));
        let messages = Some(Self { work: &[], ..self }).filter(|it| !it.messages.is_empty());
        collectives.map(|work| Self { work, messages: Vec::new(), own: Vec::new() }).chain(messages)
    }
}
