//! What a rank does now and then while it waits.

use std::time::{Duration, Instant};

use tutti_plan::Rank;
use tutti_settings::Level;
use tutti_sys::clock::Stopwatch;
use tutti_sys::error::Error;

use super::loss::Losses;
use super::mismatch::differing_call;
use super::timeout::{WaitGraph, unattended};
use super::wait::Wait;
use crate::group::Group;
use crate::health::status_block::HasStatusBlock;
use crate::waiting::Timeout;

/// The least time between two looks at other ranks' calls, for programs that do nothing but test.
const REST: Duration = Duration::from_millis(20);

/// How long a rank waits before it asks ranks on other hosts what they have called, and how many at a time.
const ASKING_FROM: Duration = Duration::from_millis(100);
const ASKED_AT_ONCE: usize = 3;

/// Whether a lower rank on this host is waiting in the same collective. This one then need not ask other hosts.
fn has_lower_neighbour_waiting(group: &Group, wait: &Wait) -> bool {
    let lower = group.shm.members.iter().take_while(|member| member.rank < group.rank);
    lower.map(|member| member.status_block().call_log(wait.side)).any(|call_log| {
        Some(call_log.begun()) == wait.collective
            && call_log.looked.age().is_some_and(|age| age < Stopwatch::LONGEST_GAP)
    })
}

/// One stretch of time in which nothing moves.
pub struct Watchdog {
    pub since: Instant,
    /// When it last ran, and when it last looked at other ranks' calls.
    ran: Instant,
    looked: Option<Instant>,
    /// How long the wait must have lasted for the next questions, and how many have been put.
    asking: Duration,
    asked: usize,
    /// When the wait graph for the timeout began.
    graph_begun: Option<Instant>,
    /// The last time at which the call is known to have moved, on any rank.
    moved: Instant,
    /// How many warnings it has had.
    warnings: u32,
    /// The timeout that is running.
    timeout: Option<Duration>,
}

impl Watchdog {
    pub fn new(since: Instant) -> Self {
        Self {
            since,
            ran: Instant::now(),
            looked: None,
            asking: ASKING_FROM,
            asked: 0,
            graph_begun: None,
            moved: since,
            warnings: 0,
            timeout: None,
        }
    }

    /// Publishes the wait, and says why it must end, if it must.
    pub fn look(&mut self, group: Option<&Group>, rank: Rank, wait: &Wait, timeout: &Timeout) -> Option<Error> {
        let now = Instant::now();
        // Time during which the process was stopped is not waiting.
        let stopped = (now - std::mem::replace(&mut self.ran, now)).saturating_sub(Stopwatch::LONGEST_GAP);
        if !stopped.is_zero() {
            self.moved = now.min(self.moved + stopped);
            self.graph_begun = None;
        }
        // A shorter timeout belongs to a wait that has only now begun.
        if self.timeout.replace(wait.timeout).is_some_and(|before| wait.timeout < before) {
            self.moved = now;
        }
        let Some(group) = group else {
            let has_expired = wait.is_timed() && now - self.moved >= wait.timeout;
            return has_expired.then(|| unattended(rank, wait, timeout.expire(wait.timeout)));
        };
        let loss = Losses::known(group).ending_wait(wait, now - self.since);
        let is_resting = self.looked.is_some_and(|looked| now - looked < REST) && wait.link_error.is_none();
        if !wait.is_timed() || (loss.is_none() && is_resting) {
            return loss;
        }
        if self.looked.replace(now).is_none() {
            group.status_block().call_log(wait.side).stalled.mark_past(now - self.since);
        }
        group.status_block().call_log(wait.side).wait_for(&wait.awaited);
        group.shm.memory.own.arena.header().waited.mark();
        self.ask(group, wait, now - self.since);
        // A rank whose call differs may well have left since, but that is the lesser news.
        differing_call(group, wait.side).or(loss).or_else(|| self.time(group, wait, now, timeout))
    }

    /// Ranks whose calls differ may run different algorithms and never trade a message. Some rank then waits for one
    /// that has another call, so it is enough that each asks those that it waits for.
    fn ask(&mut self, group: &Group, wait: &Wait, waited: Duration) {
        let Some(remote) = group.remote.as_ref().filter(|_| waited >= self.asking) else { return };
        let inter_node: Vec<_> =
            wait.peers().filter(|&peer| peer < group.size && group.member(peer).is_none()).collect();
        inter_node
            .iter()
            .cycle()
            .skip(self.asked % inter_node.len().max(1))
            .take(ASKED_AT_ONCE)
            .for_each(|&peer| remote.ask(peer));
        self.asked += ASKED_AT_ONCE;
        self.asking = waited + (waited / 2).min(Duration::from_secs(5));
    }

    fn time(&mut self, group: &Group, wait: &Wait, now: Instant, timeout: &Timeout) -> Option<Error> {
        let Some(waited) = timeout.next_warning(wait.timeout, self.warnings) else {
            let wait_graph = self.wait_graph_after(wait.timeout, group, wait, now)?;
            return Some(wait_graph.verdict(timeout.expire(wait.timeout)));
        };
        // A long wait may be the program's intent, so of the ranks in one collective only the lowest warns.
        if now - self.moved >= waited / 2 && has_lower_neighbour_waiting(group, wait) {
            self.warnings += u32::from(now - self.moved >= waited);
            return None;
        }
        let wait_graph = self.wait_graph_after(waited, group, wait, now)?;
        self.warnings += 1;
        if !wait_graph.has_lower_waiter() {
            Level::Warn.write(format_args!("{}", wait_graph.warning(waited)));
        }
        None
    }

    /// What the other ranks are doing, once nothing has moved for `timeout`.
    fn wait_graph_after<'a>(
        &mut self,
        timeout: Duration,
        group: &'a Group,
        wait: &'a Wait,
        now: Instant,
    ) -> Option<WaitGraph<'a>> {
        // The wait graph starts early, so that answers from other hosts are in when time is up.
        let lead = (timeout / 2).min(Duration::from_secs(5));
        if now - self.moved < timeout - lead {
            self.graph_begun = None;
            return None;
        }
        let wait_graph = WaitGraph::take(group, wait, lead.max(Duration::from_millis(300)));
        wait_graph.ask_whereabouts();
        // Ranks that wait for this one may have asked too late to notice the outage themselves.
        if let Some(age) = wait_graph.last_return() {
            group.status_block().call_log(wait.side).peer_returned.mark_past(age);
        }
        if let Some(moved) = wait_graph.last_move().and_then(|age| now.checked_sub(age)) {
            self.moved = self.moved.max(moved);
        }
        // After the whole job was suspended, the others need a moment too.
        let is_complete = now - *self.graph_begun.get_or_insert(now) >= lead / 2;
        // If the chain of waits breaks off, a rank nearer to the culprit may still do better.
        let limit = if wait_graph.is_conclusive() { timeout } else { timeout.saturating_add(lead) };
        (is_complete && now - self.moved >= limit).then_some(wait_graph)
    }
}
