//! Passes the failure detector the connections that other ranks have made to it.

use crate::rank_map::WorldRank;
use std::sync::Mutex;

use socket2::Socket;
use tutti_sys::error::Result;
use tutti_sys::poll::Event;
use tutti_sys::thread::unpoisoned;

/// Wakes the detector's thread, and holds the connections that others have made to it. Those may come before the thread
/// does.
pub struct DetectorQueue {
    pub event: Event,
    callers: Mutex<Vec<(WorldRank, Socket)>>,
}

impl DetectorQueue {
    pub fn new() -> Result<Self> {
        let event = Event::new()?;
        Ok(Self { event, callers: Mutex::default() })
    }

    pub fn notify(&self) {
        self.event.set();
    }

    pub fn admit(&self, peer: WorldRank, socket: Socket) {
        unpoisoned(self.callers.lock()).push((peer, socket));
        self.notify();
    }

    pub fn answer(&self) -> Vec<(WorldRank, Socket)> {
        self.event.clear();
        std::mem::take(&mut *unpoisoned(self.callers.lock()))
    }
}
