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
        let (copy, collected) = (ticket.clone(), store.add(COLLECTED, 0)?);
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
