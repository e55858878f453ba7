//! The control thread. It sleeps until one of these happens:
//!
//! - Another process asks for this one's shared memory.
//! - A peer process ends.
//! - A TCP handshake can make progress.
//! - A socket that a sleeping thread waits for is ready.
//!
//! All of these may happen while the program computes, when no thread drives an engine.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::pipe::{PipeFlags, pipe_with};
use socket2::{Socket, Type};
use tutti_sys::error::{Context, Error, ErrorKind, Result};
use tutti_sys::fork::keep_from_children;
use tutti_sys::poll::{Event, Interest, Poller};
use tutti_sys::thread::{spawn, unpoisoned};
use tutti_sys::unix_socket;

use crate::connect::connection_manager::ConnectionManager;
use crate::shm::arena::Arena;
use crate::shm::heap::Heap;
use crate::shm::process::{Process, Remote};

/// The event keys that are not a peer's id. An id is 64 random bits, so it is none of them.
const CONNECTION: u64 = 0;
const STOP: u64 = 1;
const HANDSHAKE: u64 = 2;
const AWAITED: u64 = 3;
const CLIENT: u64 = 4;

/// The most clients that may be connected without having sent a password. Beyond that, the oldest is dropped.
const MOST_SILENT: usize = 256;

/// What a client must send to get a process's shared memory. Only the ranks of that process's jobs learn it.
pub type Password = [u8; 16];

/// The thread, which ends when this is dropped.
pub struct Control {
    shared: Arc<Shared>,
    /// Peers hold the other end of this pipe.
    _lifeline: OwnedFd,
    stop: Event,
    thread: Option<JoinHandle<()>>,
}

/// What the thread works with.
struct Shared {
    poller: Arc<Poller>,
    listener: Socket,
    password: Password,
    own: Arc<Process>,
    arena_file: OwnedFd,
    heap: Arc<Heap>,
    lifeline_end: OwnedFd,
    peers: Mutex<HashMap<u64, Weak<Process>>>,
    /// Made for the first job that spans hosts.
    connection_manager: Mutex<Option<Arc<ConnectionManager>>>,
}

fn socket_name(id: u64) -> String {
    format!("process/{id:016x}")
}

impl Control {
    pub fn start(id: u64, password: Password, own: Arc<Process>, arena_file: OwnedFd, heap: Arc<Heap>) -> Result<Self> {
        let listener = unix_socket::listen(&socket_name(id), Type::SEQPACKET).to("listen on a Unix socket")?;
        let listener =
            listener.ok_or_else(|| Error::new(ErrorKind::System, "two processes drew the same random id"))?;
        let poller = Arc::new(Poller::new().to("create an event queue")?);
        let (lifeline_end, lifeline) = pipe_with(PipeFlags::CLOEXEC).to("create a pipe")?;
        keep_from_children(&lifeline);
        // Otherwise a forked child would be listed as hosting this process's ranks.
        keep_from_children(&arena_file);
        let stop = Event::new()?;
        for (source, key) in [(listener.as_fd(), CONNECTION), (stop.as_fd(), STOP)] {
            poller.add(source, key, Interest::IN).to("watch a descriptor")?;
        }
        let shared = Arc::new(Shared {
            poller,
            listener,
            password,
            own,
            arena_file,
            heap,
            lifeline_end,
            peers: Mutex::default(),
            connection_manager: Mutex::default(),
        });
        let served = shared.clone();
        let thread = Some(spawn("tutti-control", move || served.serve())?);
        Ok(Self { shared, _lifeline: lifeline, stop, thread })
    }

    pub fn connection_manager(&self) -> Result<Arc<ConnectionManager>> {
        let mut connection_manager = unpoisoned(self.shared.connection_manager.lock());
        if let Some(made) = &*connection_manager {
            return Ok(made.clone());
        }
        let watch =
            |handshake_poller: BorrowedFd<'_>| self.shared.poller.add(handshake_poller, HANDSHAKE, Interest::IN);
        Ok(connection_manager.insert(Arc::new(ConnectionManager::new(watch).to("create an event queue")?)).clone())
    }

    /// Wakes this process's sleepers once, when `socket` is ready for `interest`.
    pub fn notify_when(&self, socket: &Socket, interest: Interest) -> io::Result<()> {
        self.shared.poller.add_once(socket, AWAITED, interest)
    }

    /// Maps the memory of the process `id`, unless it is mapped already, and watches for its end.
    pub fn attach(&self, id: u64, password: &Password, deadline: Instant) -> Result<Arc<Process>> {
        if let Some(known) = self.shared.peer(id) {
            return Ok(known);
        }
        let socket = unix_socket::connect(&socket_name(id), Type::SEQPACKET).to("connect to its process")?;
        let socket = socket.ok_or_else(|| Error::new(ErrorKind::PeerLost, "its process has ended"))?;
        let asked = socket.send_with_flags(password, libc::MSG_NOSIGNAL);
        let (probe, [arena, heap_file, lifeline]) =
            match asked.and_then(|_| unix_socket::receive_files(&socket, deadline)) {
                Err(error) if error.raw_os_error() != Some(libc::EMFILE) => {
                    return Err(Error::new(ErrorKind::PeerLost, format!("cannot get its shared memory: {error}")));
                }
                files => files.to("get its shared memory")?,
            };
        let pid = unix_socket::credentials(&socket).to("identify its process")?.pid;
        let remote = Remote {
            pid,
            probe,
            lifeline,
            poller: Arc::downgrade(&self.shared.poller),
            gone: false.into(),
            heap_file,
            heap: Mutex::default(),
        };
        let arena = Arena::map(arena)?;

        let mut peers = unpoisoned(self.shared.peers.lock());
        peers.retain(|_, peer| peer.strong_count() > 0);
        if let Some(raced) = peers.get(&id).and_then(Weak::upgrade) {
            return Ok(raced);
        }
        self.shared.poller.add_once(&remote.lifeline, id, Interest::empty()).to("watch its process")?;
        let process = Arc::new(Process { arena, remote: Some(remote) });
        peers.insert(id, Arc::downgrade(&process));
        Ok(process)
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.stop.set();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn peer(&self, id: u64) -> Option<Arc<Process>> {
        unpoisoned(self.peers.lock()).get(&id)?.upgrade()
    }

    fn serve(&self) {
        let mut expiry = None::<Instant>;
        let mut clients = VecDeque::new();
        loop {
            let ready = self.poller.wait(expiry.map(|expiry| expiry.saturating_duration_since(Instant::now())));
            let mut shakes = expiry.is_some_and(|expiry| expiry <= Instant::now());
            for key in ready {
                match key {
                    STOP => return,
                    CONNECTION => self.greet(&mut clients),
                    CLIENT => self.hear(&mut clients),
                    HANDSHAKE => shakes = true,
                    AWAITED => self.notify(),
                    id => self.mark_gone(id),
                }
            }
            if let Some(connection_manager) =
                shakes.then(|| unpoisoned(self.connection_manager.lock()).clone()).flatten()
            {
                expiry = connection_manager.serve(|| self.notify());
            }
        }
    }

    fn notify(&self) {
        self.own.arena.header().notifier.notify();
    }

    fn greet(&self, clients: &mut VecDeque<Socket>) {
        match self.listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
            Ok((client, _)) if unix_socket::is_same_user(&client) => {
                if self.poller.add(&client, CLIENT, Interest::IN).is_ok() {
                    clients.push_back(client);
                }
                self.hear(clients);
                clients
                    .drain(..clients.len().saturating_sub(MOST_SILENT))
                    .for_each(|client| self.poller.remove(&client));
            }
            // Out of descriptors: the connection stays queued, so do not spin on it.
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => std::thread::sleep(Duration::from_millis(10)),
            _ => {}
        }
    }

    /// Gives this process's memory to each client that has sent the password. Drops the clients that have sent a wrong
    /// one.
    fn hear(&self, clients: &mut VecDeque<Socket>) {
        clients.retain(|mut client| {
            let mut said = Password::default();
            match client.read(&mut said) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return true,
                // Hashes are compared in constant time.
                Ok(_) if blake3::hash(&said) == blake3::hash(&self.password) => {
                    let probe = self.own.arena.header().owner.as_ptr().addr();
                    let files = [self.arena_file.as_fd(), self.heap.file.as_fd(), self.lifeline_end.as_fd()];
                    // If this fails the other side sees the socket close, and reports it.
                    let _ = unix_socket::send_files(client, probe, files);
                }
                _ => {}
            }
            self.poller.remove(client);
            false
        });
    }

    fn mark_gone(&self, id: u64) {
        if let Some(remote) = self.peer(id).as_ref().and_then(|peer| peer.remote.as_ref()) {
            remote.gone.store(true, Ordering::Release);
            self.notify();
        }
    }
}
