//! How ranks on different hosts learn of each other's faults and agree on a shrink, whatever their programs are doing.
//!
//! The rules are those of [`tutti_control::Node`]. This module is its driver: a thread that gives it sockets and a
//! clock, and that sleeps while all is well. Besides, any rank can ask any other for its status block,
//! its stacks and the reports of its host, and can say how long it has waited for it.

mod charges;
mod connections;
mod contact;
mod detector_state;
mod message;

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub use connections::Dialer;
use connections::{Connections, Input};
pub use contact::Contact;
pub use detector_state::DetectorState;
use message::{Message, OnWatch};
use tutti_control::Action;
use tutti_sys::error::{Context, Result};
use tutti_sys::thread::{spawn, unpoisoned};
use tutti_transport::connect::detector_queue::{DetectorQueue, Role};
use tutti_transport::shm::process::Process;

/// How long a rank that leaves tries to deliver its news.
const LINGERING: Duration = Duration::from_millis(300);

struct State {
    detector_state: DetectorState,
    /// When the thread must end at the latest, and whether it then says goodbye.
    closing: Option<(Instant, bool)>,
}

struct Shared {
    state: Mutex<State>,
    detector_queue: Arc<DetectorQueue>,
}

/// One rank's end. Dropping it says goodbye.
pub struct FailureDetector {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl FailureDetector {
    /// News wakes the sleepers of `own`.
    pub fn start(dialer: Dialer, detector_queue: Arc<DetectorQueue>, own: Arc<Process>) -> Result<Self> {
        let detector_state = DetectorState::new(dialer.world_rank, dialer.table.hosts().clone(), dialer.timeout);
        let connections = Connections::new(dialer).to("create an event queue")?;
        let shared = Arc::new(Shared { state: Mutex::new(State { detector_state, closing: None }), detector_queue });
        let served = shared.clone();
        let thread = spawn("tutti-detector", move || served.serve(connections, &own))?;
        Ok(Self { shared, thread: Mutex::new(Some(thread)) })
    }

    /// Reads or changes what is known, and has whatever that calls for sent.
    pub fn with<T>(&self, act: impl FnOnce(&mut DetectorState) -> T) -> T {
        let mut state = self.shared.lock();
        let value = act(&mut state.detector_state);
        let has_work = state.detector_state.has_work();
        drop(state);
        if has_work {
            self.wake();
        }
        value
    }

    /// Has the thread look at everything again.
    pub fn wake(&self) {
        self.shared.detector_queue.notify();
    }

    /// Ends the thread once its news is out. Without a goodbye, the others take this rank for dead.
    pub fn close(&self, says_goodbye: bool) {
        // Held throughout, so that a second caller waits too.
        let mut running = unpoisoned(self.thread.lock());
        let Some(thread) = running.take() else { return };
        self.shared.lock().closing = Some((Instant::now() + LINGERING, says_goodbye));
        self.wake();
        let _ = thread.join();
    }
}

impl Drop for FailureDetector {
    fn drop(&mut self) {
        self.close(true);
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        unpoisoned(self.state.lock())
    }

    fn serve(&self, mut connections: Connections, own: &Process) {
        let mut wake = Some(Instant::now());
        loop {
            let inputs = connections.wait(self.detector_queue.event.as_fd(), wake);
            for (peer, role, connection) in self.detector_queue.take() {
                connections.adopt(peer, role, connection);
            }
            let mut has_news = inputs.iter().any(|input| !input.is_charges());

            let mut state = self.lock();
            let State { detector_state, closing } = &mut *state;
            for input in inputs {
                match input {
                    Input::Event(event) => detector_state.handle(event),
                    Input::Message(peer, message) => detector_state.receive(peer, message),
                }
            }
            wake = detector_state.tick().map(|sleep| Instant::now() + sleep);
            has_news |= act(detector_state, &mut connections);
            if let Some((deadline, says_goodbye)) = *closing {
                if (detector_state.has_passed_on_news() && !connections.holds_news()) || deadline <= Instant::now() {
                    for report in detector_state.last_words() {
                        connections.send_on_all_watches(&OnWatch::LastWord(report));
                    }
                    if says_goodbye {
                        detector_state.say_goodbye();
                        act(detector_state, &mut connections);
                    }
                    detector_state.is_closed = true;
                    self.detector_queue.close();
                    return connections.close();
                }
                wake = Some(wake.map_or(deadline, |wake| wake.min(deadline)));
            }
            drop(state);
            if has_news {
                own.arena.header().notifier.notify();
            }
        }
    }
}

/// Does all that `detector_state` asks for. Says whether a shrink has ended.
fn act(detector_state: &mut DetectorState, connections: &mut Connections) -> bool {
    let mut has_finished = false;
    while let Some(action) = detector_state.poll() {
        match action {
            Action::Send(peer, message) => connections.send(peer, Message::Control(message)),
            Action::OpenWatch(peer) => connections.dial(peer, Role::Watch),
            Action::SendOnWatch(id, message) => connections.send_on_watch(id, &OnWatch::Control(message)),
            Action::Publish(context_id, ballot) => detector_state.publish(context_id, &ballot),
            Action::Finish(context_id, outcome) => {
                detector_state.finish(context_id, outcome);
                has_finished = true;
            }
        }
    }
    for (peer, message) in std::mem::take(&mut detector_state.outbox) {
        connections.send(peer, message);
    }
    has_finished
}
