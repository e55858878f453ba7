//! What a rank is waiting for.

use std::time::Duration;

use tutti_plan::Rank;
use tutti_sys::clock::now;
use tutti_sys::error::Error;

use crate::health::awaited::Awaited;
use crate::health::call_log::Side;

/// All that one call log of a rank waits for.
pub struct Wait {
    pub side: Side,
    /// The number of the collective that it is in.
    pub collective: Option<u64>,
    pub awaited: Vec<Awaited>,
    /// The shortest timeout among that work.
    pub timeout: Duration,
    /// The ranks with which it has proxied messages under way. Those have no timeout.
    pub proxied: Vec<Rank>,
    pub link_error: Option<LinkError>,
}

/// A link to another host that has ended, or has brought a wrong message. The peer may not be the one at fault.
#[derive(Clone)]
pub struct LinkError {
    pub peer: Rank,
    /// What to say if nothing better is learned.
    pub error: Error,
    /// When the link was first missed, by [`now`].
    pub since: Option<u64>,
}

impl LinkError {
    #[cold]
    pub fn new(peer: Rank, error: Error) -> Self {
        Self { peer, error, since: None }
    }

    /// A copy, for a wait that needs the link.
    pub fn felt(&mut self) -> Self {
        self.since.get_or_insert_with(now);
        self.clone()
    }
}

impl Wait {
    pub fn peers(&self) -> impl Iterator<Item = Rank> {
        self.awaited.iter().filter_map(|it| it.peer())
    }

    /// Whether it has anything that can time out.
    pub fn is_timed(&self) -> bool {
        self.collective.is_some() || !self.awaited.is_empty()
    }
}
