//! Work in the background, and the arrays that must outlive it.

use std::collections::VecDeque;
use std::sync::Arc;

use pyo3::prelude::*;
use tutti_core::{Requests, Status};

use crate::call::Call;

/// The source, tag and count of a message that was received.
pub type Received = Option<(usize, u32, usize)>;

/// What `status` tells the program about `call`.
pub fn received(call: &Py<Call>, status: &Status) -> Received {
    call.get().copies.received_lanes.map(|lanes| (status.source, status.tag, status.count / lanes))
}

/// The same for the last of `calls`.
pub fn last_received(calls: &[Py<Call>], statuses: &[Status]) -> Received {
    received(calls.last()?, statuses.last()?)
}

/// Calls that were started together.
pub struct Flight {
    pub requests: Requests,
    pub calls: Vec<Py<Call>>,
}

impl Flight {
    pub fn has_ended(&self) -> bool {
        self.requests.has_ended()
    }
}

/// A communicator's flights, which it keeps whether or not the program keeps their requests.
#[derive(Default)]
pub struct Flights {
    pub kept: VecDeque<Arc<Flight>>,
    /// How many were left by the last full sweep.
    survivors: usize,
}

impl Flights {
    /// Removes flights that have ended, in constant time for each on average. The caller drops them, outside the lock.
    pub fn sweep(&mut self) -> VecDeque<Arc<Flight>> {
        const FEW: usize = 16;
        if self.kept.len() > FEW && self.kept.len() < 2 * self.survivors {
            let ended = self.kept.iter().take_while(|flight| flight.has_ended()).count();
            return self.kept.drain(..ended).collect();
        }
        let mut ended = VecDeque::new();
        self.kept.retain(|flight| {
            let has_ended = flight.has_ended();
            ended.extend(has_ended.then(|| flight.clone()));
            !has_ended
        });
        self.survivors = self.kept.len();
        ended
    }
}
