//! Tells a connection that has lost a packet from one whose ranks are slow or stopped.
//!
//! A timeout alone cannot tell them apart. A connection is given up only if both of these hold:
//!
//! - There is a sign of a lost packet, which a query may reveal.
//! - The peer keeps answering the failure detector over TCP. A process that does so also polls its provider.

use std::time::Duration;

/// A connection is given up after this many answers over TCP, each a pause after the last, with no packet between them.
const ANSWERS: u32 = 8;

/// The pause in a job with this `timeout`.
pub fn pause(timeout: Duration) -> Duration {
    (timeout / 32).clamp(Duration::from_millis(250), Duration::from_secs(2))
}

#[derive(Debug, PartialEq, Eq)]
pub enum Advice {
    Wait,
    /// Send a `Query` packet on the connection.
    Query,
    /// Have the failure detector ask the peer over TCP.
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
    /// Decides what to do next. `answered` is `None` unless there is a sign of a loss. Otherwise it is the send time of
    /// the last TCP question that the peer has answered.
    pub fn advise(&mut self, awaited: u32, answered: Option<u64>, now: u64, pause: Duration) -> Advice {
        let afresh = Self { awaited: Some(awaited), answers: 0, due: now + pause.as_nanos() as u64 };
        match answered {
            _ if self.awaited != Some(awaited) => *self = afresh,
            _ if now < self.due => {}
            None => {
                *self = afresh;
                return Advice::Query;
            }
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
