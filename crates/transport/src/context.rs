//! What a process holds while it has a communicator of several ranks.

use std::sync::Arc;
use std::time::Instant;

use tutti_sys::error::Result;
use tutti_sys::fork::Singleton;
use tutti_sys::random;

use crate::service::{Control, Password};
use crate::shm::memory::LocalMemory;
use crate::shm::process::Process;

/// A process's shared memory, and the thread that serves it to peers.
pub struct ProcessContext {
    /// Names this process among those on the host.
    pub id: u64,
    pub password: Password,
    pub memory: Arc<LocalMemory>,
    pub control: Control,
}

impl ProcessContext {
    /// This process's context. It is created if no communicator holds one.
    pub fn get() -> Result<Arc<Self>> {
        static CURRENT: Singleton<ProcessContext> = Singleton::new();
        CURRENT.get_or_create(Self::new)
    }

    fn new() -> Result<Self> {
        let id = u64::from_ne_bytes(random()?);
        let password = random()?;
        let (memory, file) = LocalMemory::new(id)?;
        let control = Control::start(id, password, memory.own.clone(), file, memory.heap.clone())?;
        Ok(Self { id, password, memory: Arc::new(memory), control })
    }

    /// The process with that `id`, with its arena mapped.
    pub fn process(&self, id: u64, password: &Password, deadline: Instant) -> Result<Arc<Process>> {
        if id == self.id { Ok(self.memory.own.clone()) } else { self.control.attach(id, password, deadline) }
    }
}
