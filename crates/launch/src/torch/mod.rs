//! Carries the ticket through the store of torchrun's agent.
//!
//! The store outlives restarts of the workers, so a ticket found there may be a dead process's. The restart count
//! cannot tell: each agent keeps its own, and counts only the failures on its host. So no ticket is left lying in the
//! store. A rank draws a number, and rank 0 answers that number under a key that nobody has used before. All workers
//! of one attempt are gone before any of the next start, so the answer comes from the living rank 0.

mod store;

use std::thread;
use std::time::Duration;

use store::Store;

use crate::channel::Channel;
use crate::deadline::{Deadline, spawn};
use crate::error::Result;

/// Counters over all attempts: the numbers drawn, the last one answered, and the answers that were collected.
const DRAWN: &str = "tutti/drawn";
const ANSWERED: &str = "tutti/answered";
const COLLECTED: &str = "tutti/collected";

/// How often rank 0 looks for new numbers.
const PAUSE: Duration = Duration::from_millis(5);

fn answer_key(number: i64) -> String {
    format!("tutti/ticket/{number}")
}

pub fn share(host: &str, port: u16, ticket: Option<Vec<u8>>, size: u32, deadline: Deadline) -> Result<Vec<u8>> {
    let exchange = || {
        let mut store = Store::open(Channel::connect((host.trim_matches(['[', ']']), port), deadline)?)?;
        let Some(ticket) = ticket else { return collect(&mut store, deadline) };
        let copy = ticket.clone();
        let collected = store.add(COLLECTED, 0)?;
        // Should the store fail from here on, the ranks that wait on it say so.
        spawn(move || _ = answer(store, &copy, collected.saturating_add(i64::from(size) - 1), deadline))?;
        Ok(ticket)
    };
    exchange().map_err(|error| error.within(format_args!("the agent's store at MASTER_ADDR {host}, port {port}")))
}

fn collect(store: &mut Store, deadline: Deadline) -> Result<Vec<u8>> {
    let key = answer_key(store.add(DRAWN, 1)?);
    store.wait(&key).map_err(|error| if error.is_timeout() { deadline.without_rank_0() } else { error })?;
    let ticket = store.get(&key)?;
    store.delete(&key)?;
    store.add(COLLECTED, 1)?;
    Ok(ticket)
}

/// Answers numbers until `COLLECTED` reaches `goal`.
fn answer(mut store: Store, ticket: &[u8], goal: i64, deadline: Deadline) -> Result<()> {
    let mut answered = store.add(ANSWERED, 0)?;
    while !deadline.left().is_zero() {
        // Read in this order, a number drawn after the goal was reached is left for the program that follows.
        let drawn = store.add(DRAWN, 0)?;
        if store.add(COLLECTED, 0)? >= goal {
            break;
        }
        while answered < drawn && !deadline.left().is_zero() {
            answered = store.add(ANSWERED, 1)?;
            store.set(&answer_key(answered), ticket)?;
        }
        thread::sleep(PAUSE);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use proptest::prelude::*;

    use super::*;
    use crate::MAX_TICKET;
    use crate::fuzz::damaged;

    /// What the store says to a rank that collects a ticket.
    fn transcript(length: u64, ticket: &[u8]) -> Vec<u8> {
        let one = 1i64.to_ne_bytes();
        [&one[..], &[0], &length.to_ne_bytes(), ticket, &one, &one].concat()
    }

    fn collect_from(replies: &[u8]) -> Result<Vec<u8>> {
        let (channel, _server) = Channel::replaying(replies);
        let deadline = channel.deadline;
        collect(&mut Store::open(channel)?, deadline)
    }

    #[test]
    fn a_length_is_checked_before_it_is_believed() {
        assert_eq!(collect_from(&transcript(3, b"abc")), Ok(b"abc".to_vec()));
        for length in [0, MAX_TICKET as u64 + 1, u64::MAX] {
            let error = collect_from(&transcript(length, b"abc")).unwrap_err().to_string();
            assert!(error.contains(&format!("holds {length} bytes")), "{error}");
        }
    }

    #[test]
    fn a_silent_store_is_named_and_no_rank_is_blamed() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let error = share("127.0.0.1", port, None, 2, Deadline::after(Duration::from_millis(50))).unwrap_err();
        assert!(error.is_timeout() && error.rank().is_none(), "{error}");
        assert!(error.to_string().contains(&format!("MASTER_ADDR 127.0.0.1, port {port}")), "{error}");
    }

    proptest! {
        #![proptest_config(crate::fuzz::config())]

        #[test]
        fn damaged_replies_give_a_bounded_ticket_or_an_error(replies in damaged(transcript(9, b"a ticket."))) {
            match collect_from(&replies) {
                Ok(ticket) => prop_assert!((1..=MAX_TICKET).contains(&ticket.len())),
                Err(error) => prop_assert!(!error.is_timeout()),
            }
        }
    }
}
