//! How ranks on different hosts learn of each other's faults, whatever their programs are doing.
//!
//! Each rank keeps one connection to its *ward*, a rank on the next host, and takes another ward when that one goes.
//! Either end that sees such a connection close without a goodbye spreads a rumor of the death. A rank that gives up
//! on a communicator spreads an alarm among its members, and any rank can ask any other for its board. A thread of
//! the grapevine's own does the talking, and sleeps while all is well.

mod knowledge;
mod message;
mod wires;

use std::os::fd::AsFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub use knowledge::Contact;
use knowledge::Knowledge;
use message::Message;
use tutti_plan::Rank;
use tutti_sys::error::{Context, Result};
use tutti_sys::thread::{spawn, unpoisoned};
use tutti_transport::connect::address::AddressTable;
use tutti_transport::connect::doorbell::Doorbell;
use tutti_transport::shm::process::Process;
pub use wires::Dialer;
use wires::Wires;

/// How long a rank that leaves tries to deliver its news.
const LAST_WORDS: Duration = Duration::from_millis(300);
/// The least time between two tries to get a ward that is there but cannot be had.
const RETRY: Duration = Duration::from_millis(100);

struct State {
    knowledge: Knowledge,
    /// The communicators whose bulletins are to go to all connected ranks.
    notices: Vec<u64>,
    /// Whether this rank's death would be noticed, or nobody is left to notice it.
    is_watched: bool,
    /// When the thread must end at the latest, and whether it then says goodbye.
    closing: Option<(Instant, bool)>,
}

struct Shared {
    state: Mutex<State>,
    watched: Condvar,
    doorbell: Arc<Doorbell>,
}

/// One rank's end. Dropping it says goodbye.
pub struct Grapevine {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Grapevine {
    /// News rings the bell of `own`.
    pub fn start(dialer: Dialer, ward: Rank, doorbell: Arc<Doorbell>, own: Arc<Process>) -> Result<Self> {
        let (place, table) = (dialer.place, dialer.table.clone());
        let knowledge = Knowledge::new(place, table.hosts().len() as u32);
        let wires = Wires::new(dialer).to("create an event queue")?;
        let state = State { knowledge, notices: Vec::new(), is_watched: false, closing: None };
        let shared = Arc::new(Shared { state: Mutex::new(state), watched: Condvar::new(), doorbell });
        let (served, keeper) = (shared.clone(), Keeper { place, table, ward, tried: None });
        let thread = spawn("tutti-grapevine", move || served.serve(wires, keeper, &own))?;
        Ok(Self { shared, thread: Mutex::new(Some(thread)) })
    }

    /// Waits until another host would notice this rank's death. Says whether that was in time.
    pub fn await_watch(&self, deadline: Instant) -> bool {
        let left = deadline.saturating_duration_since(Instant::now());
        unpoisoned(self.shared.watched.wait_timeout_while(self.shared.lock(), left, |it| !it.is_watched)).0.is_watched
    }

    /// Reads or changes what is known, and has whatever that calls for sent.
    pub fn with<T>(&self, act: impl FnOnce(&mut Knowledge) -> T) -> T {
        let mut state = self.shared.lock();
        let value = act(&mut state.knowledge);
        if !state.knowledge.outbox.is_empty() {
            self.shared.doorbell.ring();
        }
        value
    }

    /// Sends this rank's bulletin to the ranks that need no calling. One that is stopped finds it there
    /// when it wakes, even if this rank has gone by then.
    pub fn tell_connected(&self, tag: u64) {
        self.shared.lock().notices.push(tag);
        self.shared.doorbell.ring();
    }

    /// Ends the thread once its news is out. Without a goodbye, the others take this rank for dead.
    pub fn close(&self, says_goodbye: bool) {
        // Held throughout, so that a second caller waits too.
        let mut running = unpoisoned(self.thread.lock());
        let Some(thread) = running.take() else { return };
        self.shared.lock().closing = Some((Instant::now() + LAST_WORDS, says_goodbye));
        self.shared.doorbell.ring();
        let _ = thread.join();
    }
}

impl Drop for Grapevine {
    fn drop(&mut self) {
        self.close(true);
    }
}

/// Sees to it that the rank has a ward.
struct Keeper {
    place: Rank,
    table: Arc<AddressTable>,
    ward: Rank,
    /// When the ward was last asked to be one.
    tried: Option<Instant>,
}

impl Keeper {
    /// Returns when to be called again at the latest.
    fn keep(&mut self, state: &mut State, wires: &mut Wires) -> Option<Instant> {
        let is_gone = state.knowledge.is_absent(self.ward);
        if let Some(is_watched) = wires.watch(self.ward).filter(|_| !is_gone) {
            state.is_watched = is_watched;
            return None;
        }
        if let Some(again) = self.tried.map(|tried| tried + RETRY).filter(|&again| !is_gone && again > Instant::now()) {
            return Some(again);
        }
        let (hosts, first) = (self.table.hosts(), self.ward + u32::from(self.tried.is_some()));
        let mut places = (first..first + hosts.len() as u32).map(|place| place % hosts.len() as u32);
        let is_far = |place: Rank| hosts[place as usize] != hosts[self.place as usize];
        let next = places.find(|&place| is_far(place) && !state.knowledge.is_absent(place));
        state.is_watched = next.is_none();
        (self.ward, self.tried) = (next?, Some(Instant::now()));
        wires.send(self.ward, Message::Watch);
        None
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        unpoisoned(self.state.lock())
    }

    fn serve(&self, mut wires: Wires, mut keeper: Keeper, own: &Process) {
        let size = keeper.table.hosts().len() as u32;
        loop {
            let callers = self.doorbell.answer().into_iter().filter(|&(peer, _)| peer < size);
            callers.for_each(|(peer, socket)| wires.adopt(peer, socket));
            let happenings = wires.pump();
            let has_news = !happenings.is_empty();

            let mut state = self.lock();
            let State { knowledge, notices, .. } = &mut *state;
            happenings.into_iter().for_each(|(place, happening)| knowledge.learn(place, happening));
            for tag in notices.drain(..) {
                wires.send_connected(&Message::Tell(knowledge.bulletin(tag), 0));
            }
            let (outbox, closing) = (std::mem::take(&mut knowledge.outbox), state.closing);
            let retry = closing.is_none().then(|| keeper.keep(&mut state, &mut wires)).flatten();
            if state.is_watched {
                self.watched.notify_all();
            }
            drop(state);

            outbox.into_iter().for_each(|(place, message)| wires.send(place, message));
            if has_news {
                own.arena.header().bell.ring();
            }
            match closing {
                Some((deadline, says_goodbye)) if !wires.holds_news() || deadline <= Instant::now() => {
                    says_goodbye.then(|| wires.send_connected(&Message::Goodbye));
                    return drop(wires.pump());
                }
                _ => wires.sleep(self.doorbell.event.as_fd(), retry.or(closing.map(|(deadline, _)| deadline))),
            }
        }
    }
}
