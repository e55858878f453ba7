//! How ranks on different hosts learn of each other's faults, whatever their programs are doing.
//!
//! Each rank keeps one connection to its *monitored peer*, a rank on the next host, and takes another monitored peer
//! when that one goes. Either end that sees such a connection close without a goodbye spreads a death notice of the
//! death. A rank that gives up on a communicator spreads a revoke notice among its members, and any rank can ask any
//! other for its status block. A thread of the failure detector's own does the talking, and sleeps while all is well.

mod detector_state;
mod message;
mod wires;

use std::os::fd::AsFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use tutti_transport::rank_map::WorldRank;

pub use detector_state::Contact;
use detector_state::DetectorState;
use message::Message;
use tutti_sys::error::{Context, Result};
use tutti_sys::thread::{spawn, unpoisoned};
use tutti_transport::connect::address::AddressTable;
use tutti_transport::connect::detector_queue::DetectorQueue;
use tutti_transport::shm::process::Process;
pub use wires::Dialer;
use wires::Wires;

/// How long a rank that leaves tries to deliver its news.
const LAST_WORDS: Duration = Duration::from_millis(300);
/// The least time between two tries to get a monitored peer that is there but cannot be had.
const RETRY: Duration = Duration::from_millis(100);

struct State {
    detector_state: DetectorState,
    /// The communicators whose status reports are to go to all connected ranks.
    notices: Vec<u64>,
    /// Whether this rank's death would be noticed, or nobody is left to notice it.
    is_watched: bool,
    /// When the thread must end at the latest, and whether it then says goodbye.
    closing: Option<(Instant, bool)>,
}

struct Shared {
    state: Mutex<State>,
    watched: Condvar,
    detector_queue: Arc<DetectorQueue>,
}

/// One rank's end. Dropping it says goodbye.
pub struct FailureDetector {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl FailureDetector {
    /// News wakes the sleepers of `own`.
    pub fn start(
        dialer: Dialer,
        monitored_peer: WorldRank,
        detector_queue: Arc<DetectorQueue>,
        own: Arc<Process>,
    ) -> Result<Self> {
        let world_rank = dialer.world_rank;
        let table = dialer.table.clone();
        let detector_state = DetectorState::new(world_rank, table.hosts().len() as u32);
        let wires = Wires::new(dialer).to("create an event queue")?;
        let state = State { detector_state, notices: Vec::new(), is_watched: false, closing: None };
        let shared = Arc::new(Shared { state: Mutex::new(state), watched: Condvar::new(), detector_queue });
        let served = shared.clone();
        let monitor = Monitor { world_rank, table, monitored_peer, tried: None };
        let thread = spawn("tutti-detector", move || served.serve(wires, monitor, &own))?;
        Ok(Self { shared, thread: Mutex::new(Some(thread)) })
    }

    /// Waits until another host would notice this rank's death. Says whether that was in time.
    pub fn await_watch(&self, deadline: Instant) -> bool {
        let left = deadline.saturating_duration_since(Instant::now());
        unpoisoned(self.shared.watched.wait_timeout_while(self.shared.lock(), left, |it| !it.is_watched)).0.is_watched
    }

    /// Reads or changes what is known, and has whatever that calls for sent.
    pub fn with<T>(&self, act: impl FnOnce(&mut DetectorState) -> T) -> T {
        let mut state = self.shared.lock();
        let value = act(&mut state.detector_state);
        if !state.detector_state.outbox.is_empty() {
            self.shared.detector_queue.notify();
        }
        value
    }

    /// Sends this rank's status report to the ranks that need no calling. One that is stopped finds it there
    /// when it wakes, even if this rank has gone by then.
    pub fn tell_connected(&self, context_id: u64) {
        self.shared.lock().notices.push(context_id);
        self.shared.detector_queue.notify();
    }

    /// Ends the thread once its news is out. Without a goodbye, the others take this rank for dead.
    pub fn close(&self, says_goodbye: bool) {
        // Held throughout, so that a second caller waits too.
        let mut running = unpoisoned(self.thread.lock());
        let Some(thread) = running.take() else { return };
        self.shared.lock().closing = Some((Instant::now() + LAST_WORDS, says_goodbye));
        self.shared.detector_queue.notify();
        let _ = thread.join();
    }
}

impl Drop for FailureDetector {
    fn drop(&mut self) {
        self.close(true);
    }
}

/// Sees to it that the rank has a monitored peer.
struct Monitor {
    world_rank: WorldRank,
    table: Arc<AddressTable>,
    monitored_peer: WorldRank,
    /// When the monitored peer was last asked to be one.
    tried: Option<Instant>,
}

impl Monitor {
    /// Returns when to be called again at the latest.
    fn keep(&mut self, state: &mut State, wires: &mut Wires) -> Option<Instant> {
        let is_gone = state.detector_state.is_absent(self.monitored_peer);
        if let Some(is_watched) = wires.watch(self.monitored_peer).filter(|_| !is_gone) {
            state.is_watched = is_watched;
            return None;
        }
        if let Some(again) = self.tried.map(|tried| tried + RETRY).filter(|&again| !is_gone && again > Instant::now()) {
            return Some(again);
        }
        let hosts = self.table.hosts();
        let first = self.monitored_peer.0 + u32::from(self.tried.is_some());
        let mut world_ranks = (first..first + hosts.len() as u32).map(|number| WorldRank(number % hosts.len() as u32));
        let is_inter_node = |world_rank: WorldRank| hosts[world_rank.index()] != hosts[self.world_rank.index()];
        let next =
            world_ranks.find(|&world_rank| is_inter_node(world_rank) && !state.detector_state.is_absent(world_rank));
        state.is_watched = next.is_none();
        self.monitored_peer = next?;
        self.tried = Some(Instant::now());
        wires.send(self.monitored_peer, Message::Watch);
        None
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        unpoisoned(self.state.lock())
    }

    fn serve(&self, mut wires: Wires, mut monitor: Monitor, own: &Process) {
        let size = monitor.table.hosts().len() as u32;
        loop {
            let callers = self.detector_queue.answer().into_iter().filter(|&(peer, _)| peer.0 < size);
            callers.for_each(|(peer, socket)| wires.adopt(peer, socket));
            let peer_events = wires.pump();
            let has_news = !peer_events.is_empty();

            let mut state = self.lock();
            let State { detector_state, notices, .. } = &mut *state;
            peer_events.into_iter().for_each(|(world_rank, peer_event)| detector_state.learn(world_rank, peer_event));
            for context_id in notices.drain(..) {
                wires.send_connected(&Message::Tell(detector_state.status_report(context_id), 0));
            }
            let outbox = std::mem::take(&mut detector_state.outbox);
            let closing = state.closing;
            let retry = closing.is_none().then(|| monitor.keep(&mut state, &mut wires)).flatten();
            if state.is_watched {
                self.watched.notify_all();
            }
            drop(state);

            outbox.into_iter().for_each(|(world_rank, message)| wires.send(world_rank, message));
            if has_news {
                own.arena.header().notifier.notify();
            }
            match closing {
                Some((deadline, says_goodbye)) if !wires.holds_news() || deadline <= Instant::now() => {
                    if says_goodbye {
                        wires.send_connected(&Message::Goodbye);
                    }
                    return wires.close();
                }
                _ => wires.sleep(self.detector_queue.event.as_fd(), retry.or(closing.map(|(deadline, _)| deadline))),
            }
        }
    }
}
