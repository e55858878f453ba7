//! Passes the failure detector the connections that other ranks have made to it.

use std::sync::Mutex;

use tutti_sys::error::Result;
use tutti_sys::poll::Event;
use tutti_sys::rank::WorldRank;
use tutti_sys::thread::unpoisoned;

use super::connection::Connection;

/// What a connection between two failure detectors is for. Its number stands in place of a channel.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum Role {
    Messages = u32::MAX,
    /// It stays open, so that its end says how the other rank has ended.
    Watch = u32::MAX - 1,
}

impl Role {
    pub(super) fn of_channel(channel: u32) -> Option<Self> {
        [Self::Messages, Self::Watch].into_iter().find(|&role| role as u32 == channel)
    }
}

/// Wakes the detector's thread, and holds the connections that others have made to it. Those may come before the thread
/// does.
pub struct DetectorQueue {
    pub event: Event,
    /// Absent once the thread has ended.
    callers: Mutex<Option<Vec<(WorldRank, Role, Connection)>>>,
}

impl DetectorQueue {
    pub fn new() -> Result<Self> {
        Ok(Self { event: Event::new()?, callers: Mutex::new(Some(Vec::new())) })
    }

    pub fn notify(&self) {
        self.event.set();
    }

    pub(super) fn admit(&self, peer: WorldRank, role: Role, connection: Connection) {
        if let Some(callers) = unpoisoned(self.callers.lock()).as_mut() {
            callers.push((peer, role, connection));
        }
        self.notify();
    }

    /// The connections that have come since the last call.
    pub fn take(&self) -> Vec<(WorldRank, Role, Connection)> {
        self.event.clear();
        unpoisoned(self.callers.lock()).as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Drops those, and all that come later.
    pub fn close(&self) {
        unpoisoned(self.callers.lock()).take();
    }

    pub(super) fn is_closed(&self) -> bool {
        unpoisoned(self.callers.lock()).is_none()
    }
}
