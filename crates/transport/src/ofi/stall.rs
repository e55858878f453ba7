//! Tells a connection that has lost a packet from one whose ranks are slow or stopped.
//!
//! Time alone cannot. It takes a sign of a loss, which a query may bring out, and a peer that keeps answering over TCP:
//! a process that does so polls its provider too.

use std::time::Duration;

/// So many answers, each a pause after the last, with no packet between them.
const ANSWERS: u32 = 8;

/// The pause in a job with this `timeout`.
pub fn pause(timeout: Duration) -> Duration {
    (timeout / 32).clamp(Duration::from_millis(250), Duration::from_secs(2))
}

#[derive(Debug, PartialEq, Eq)]
pub enum Advice {
    Wait,
    /// Put a question on the connection.
    Query,
    /// Put one over TCP.
    Ask,
    GiveUp,
}

/// A wait on a connection. Times are nanoseconds of the failure detector's clock.
#[derive(Default)]
pub struct Stall {
    /// The number of the packet that is awaited.
    awaited: Option<u32>,
    answers: u32,
    /// The next answer counts if its question was put at this time or later.
    due: u64,
}

impl Stall {
    /// If there is a sign of a loss, `answered` is when the last question that the peer has answered was put.
    pub fn advise(&mut self, awaited: u32, answered: Option<u64>, now: u64, pause: Duration) -> Advice {
        let afresh = Self { awaited: Some(awaited), answers: 0, due: now + pause.as_nanos() as u64 };
        match answered {
            _ if self.awaited != Some(awaited) => *self = afresh,
            _ if now < self.due => {}
            None => return (*self = afresh, Advice::Query).1,
            Some(answered) if answered < self.due => return Advice::Ask,
            Some(_) => *self = Self { answers: self.answers + 1, ..afresh },
        }
        if self.answers < ANSWERS { Advice::Wait } else { Advice::GiveUp }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at which a connection is given up, if it is, with a look every second.
    fn end(awaited: fn(u64) -> u32, answers: fn(u64) -> bool) -> Option<u64> {
        let mut stall = Stall::default();
        let mut answered = 0;
        (0..1000).find(|&second| {
            let now = second * 1_000_000_000;
            let advice = stall.advise(awaited(second), Some(answered), now, Duration::from_secs(1));
            if advice == Advice::Ask && answers(second) {
                answered = now;
            }
            advice == Advice::GiveUp
        })
    }

    #[test]
    fn only_a_peer_that_keeps_answering_while_nothing_comes_is_given_up() {
        assert_eq!(end(|_| 0, |_| true), Some(16));
        assert_eq!(end(|second| second as u32 / 10, |_| true), None);
        assert_eq!(end(|_| 0, |_| false), None);
        assert_eq!(end(|_| 0, |second| second >= 500), Some(515));

        let mut stall = Stall::default();
        let pause = Duration::from_nanos(10);
        let advice = Vec::from_iter((0..=100).map(|now| stall.advise(0, None, now, pause)));
        assert!(advice.iter().filter(|&it| *it != Advice::Wait).eq([&Advice::Query; 10]));
    }
}
