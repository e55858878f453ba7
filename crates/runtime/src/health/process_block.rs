//! What a process publishes about itself, whatever its communicators, and how others ask it for more.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tutti_transport::shm::arena::{Arena, Record};
use tutti_transport::shm::mailbox::Mailbox;
use tutti_transport::shm::notifier::Notifier;

use super::ledger::Ledger;

/// The first ledger is that of a process with one rank. Ranks that are threads share the others out.
pub const LEDGERS: usize = 64;

/// Stacks that are older than this are not shown.
const STACKS_EXPIRY: Duration = Duration::from_secs(2);

/// What the process's inspector thread can be asked for. These are bits.
#[derive(Clone, Copy)]
pub enum Request {
    /// To publish the stacks of the program's threads.
    Stacks = 1,
    /// To write those to the log too.
    LoggedStacks = 2,
    /// To publish a report on the ranks on all hosts.
    Survey = 4,
    SurveyWithStacks = 8,
}

#[repr(C, align(128))]
pub struct ProcessBlock {
    /// The inspector sleeps here.
    pub notifier: Notifier,
    /// The requests that it has not taken up yet.
    pub requests: AtomicU32,
    /// How many surveys have been asked for. A survey says how many of them it answers.
    pub surveys_asked: AtomicU32,
    pub identity: Mailbox,
    pub stacks: Mailbox,
    pub survey: Mailbox,
    pub ledgers: [Ledger; LEDGERS],
}

// SAFETY: atomic integers only.
unsafe impl Record for ProcessBlock {}

/// Which process it is, as an operator would say.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Identity {
    /// The host's name, and its `host_id` if it has one.
    pub host: String,
    /// The process id there.
    pub pid: u32,
    /// The program's name, which may hold any character.
    pub program: String,
    /// Whether it can give its stacks.
    pub has_stacks: bool,
}

/// Where a program's threads are. It holds no values of variables.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stacks {
    /// A few lines about the main thread, the innermost frame first.
    pub summary: Vec<String>,
    /// All frames of all threads.
    pub text: String,
}

impl ProcessBlock {
    pub fn of(arena: &Arena) -> &Self {
        arena.process_block()
    }

    /// The arena must be writable.
    pub fn request(&self, request: Request) {
        if self.requests.fetch_or(request as u32, Ordering::AcqRel) & request as u32 == 0 {
            self.notifier.notify();
        }
    }

    /// The stacks that were published a moment ago, if any were. It lies in `arena`.
    pub fn fresh_stacks(&self, arena: &Arena) -> Option<Stacks> {
        self.stacks.age().filter(|&age| age < STACKS_EXPIRY).and_then(|_| self.stacks.read(arena))
    }
}
