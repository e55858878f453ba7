//! The control thread, which sleeps until a process asks for this one's memory or a peer ends.
//!
//! Both happen while the program computes, when no thread drives an engine.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::pipe::{PipeFlags, pipe_with};

use super::peer::{Process, Remote};
use super::socket::Socket;
use super::{LIFELINE, spawn, unpoisoned};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::shm::arena::Arena;
use crate::shm::heap::Heap;

/// The event keys that are not a peer's id. An id is 64 random bits, so it is neither.
const CONNECTION: u64 = 0;
const STOP: u64 = 1;

/// The thread, which ends when this is dropped.
pub struct Control {
    desk: Arc<Desk>,
    /// Peers hold the other end of this pipe.
    lifeline: OwnedFd,
    stop: OwnedFd,
    thread: Option<JoinHandle<()>>,
}

/// What the thread works with.
struct Desk {
    events: OwnedFd,
    listener: Socket,
    own: Arc<Process>,
    arena_file: OwnedFd,
    heap: Arc<Heap>,
    lifeline_end: OwnedFd,
    peers: Mutex<HashMap<u64, Weak<Process>>>,
}

fn socket_name(id: u64) -> String {
    format!("process/{id:016x}")
}

impl Control {
    pub fn start(id: u64, own: Arc<Process>, arena_file: OwnedFd, heap: Arc<Heap>) -> Result<Self> {
        let listener = Socket::listen(&socket_name(id)).to("listen on a Unix socket")?;
        let listener =
            listener.ok_or_else(|| Error::new(ErrorKind::System, "two processes drew the same random id"))?;
        let events = epoll::create(epoll::CreateFlags::CLOEXEC).to("create an event queue")?;
        let (lifeline_end, lifeline) = pipe_with(PipeFlags::CLOEXEC).to("create a pipe")?;
        let stop = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC).to("create an event")?;
        for (source, key) in [(listener.as_fd(), CONNECTION), (stop.as_fd(), STOP)] {
            epoll::add(&events, source, EventData::new_u64(key), EventFlags::IN).to("watch a descriptor")?;
        }
        let desk = Arc::new(Desk { events, listener, own, arena_file, heap, lifeline_end, peers: Mutex::default() });
        let served = desk.clone();
        let thread = Some(spawn("tutti-control", move || served.serve())?);
        LIFELINE.store(lifeline.as_raw_fd(), Ordering::Relaxed);
        Ok(Self { desk, lifeline, stop, thread })
    }

    /// Maps the memory of the process `id`, unless it is mapped already, and watches for its end.
    pub fn attach(&self, id: u64, deadline: Instant) -> Result<Arc<Process>> {
        if let Some(known) = self.desk.peer(id) {
            return Ok(known);
        }
        let socket = Socket::connect(&socket_name(id)).to("connect to its process")?;
        let socket = socket.ok_or_else(|| Error::new(ErrorKind::PeerLost, "its process has ended"))?;
        let (probe, files) = socket.receive::<usize>(deadline).to("get its shared memory")?;
        let Ok([arena, heap_file, lifeline]) = <[OwnedFd; 3]>::try_from(files) else {
            return Err(Error::new(ErrorKind::System, "its process sent no shared memory"));
        };
        let pid = socket.credentials().to("identify its process")?.pid;
        let remote = Remote { pid, probe, lifeline, gone: false.into(), heap_file, heap: Mutex::default() };
        let arena = Arena::map(arena)?;

        let mut peers = unpoisoned(self.desk.peers.lock());
        peers.retain(|_, peer| peer.strong_count() > 0);
        if let Some(raced) = peers.get(&id).and_then(Weak::upgrade) {
            return Ok(raced);
        }
        epoll::add(&self.desk.events, &remote.lifeline, EventData::new_u64(id), EventFlags::ONESHOT)
            .to("watch its process")?;
        let process = Arc::new(Process { arena, remote: Some(remote) });
        peers.insert(id, Arc::downgrade(&process));
        Ok(process)
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        // A newer hub may have put its own there.
        let _ = LIFELINE.compare_exchange(self.lifeline.as_raw_fd(), -1, Ordering::Relaxed, Ordering::Relaxed);
        if rustix::io::write(&self.stop, &1u64.to_ne_bytes()).is_ok() {
            self.thread.take().map(JoinHandle::join);
        }
    }
}

impl Desk {
    fn peer(&self, id: u64) -> Option<Arc<Process>> {
        unpoisoned(self.peers.lock()).get(&id)?.upgrade()
    }

    fn serve(&self) {
        let mut events = Vec::with_capacity(16);
        // Interruption, by a debugger, is the only failure possible.
        while rustix::io::retry_on_intr(|| epoll::wait(&self.events, spare_capacity(&mut events), None)).is_ok() {
            for event in events.drain(..) {
                match event.data.u64() {
                    STOP => return,
                    CONNECTION => self.greet(),
                    id => self.mourn(id),
                }
            }
        }
    }

    fn greet(&self) {
        match self.listener.accept() {
            Ok(Some(socket)) => {
                let probe = self.own.arena.header().owner.as_ptr().addr();
                let files = [self.arena_file.as_fd(), self.heap.file.as_fd(), self.lifeline_end.as_fd()];
                // If this fails the other side sees the socket close, and reports it.
                let _ = socket.send(&probe, &files);
            }
            Ok(None) => {}
            // Out of descriptors: the connection stays queued, so do not spin on it.
            Err(_) => std::thread::sleep(Duration::from_millis(10)),
        }
    }

    fn mourn(&self, id: u64) {
        if let Some(remote) = self.peer(id).as_ref().and_then(|peer| peer.remote.as_ref()) {
            remote.gone.store(true, Ordering::Release);
            self.own.arena.header().bell.ring();
        }
    }
}
