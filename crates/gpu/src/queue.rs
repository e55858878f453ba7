//! The state that a rank keeps from one launch to the next. [`Queue::launch`] uses it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use tutti_cuda::{Device, Event, Node, OwnedStream};
use tutti_runtime::Result;

use crate::captured::Captured;
use crate::cuda_error;
use crate::layout::{Address, Item, Report};
use crate::plans::Plans;
use crate::storage::{Arena, Fifo, Reservation, Stored};

/// State that only the enqueueing thread uses, under the engine's `queue` lock.
pub struct Queue {
    pub plans: Plans,
    pub memory: WorkMemory,
    pub items: Vec<Item>,
    /// Copies programs to the GPU while the caller's stream is being captured.
    pub uploader: Option<OwnedStream>,
    /// Joins the streams of a group.
    pub join: Event,
    /// Recorded after the last launch in the latest graph capture.
    pub last_captured: Event,
    pub graph: Option<GraphSoFar>,
}

/// What has been added to the latest capture.
pub struct GraphSoFar {
    pub id: u64,
    /// The node that records the engine's event after the last launch.
    pub record: Option<Node>,
    pub captured: Arc<Captured>,
}

/// Where programs and work items are kept for the kernel.
pub struct WorkMemory {
    arena: Arena,
    fifo: Fifo,
    /// What must be copied to the GPU before the next launch.
    pub uploads: Vec<Stored>,
    /// What has been stored for the launch that is being captured.
    pub reservations: Vec<Reservation>,
}

impl WorkMemory {
    fn on_device(&mut self, stored: Stored) -> Address {
        if !self.uploads.last_mut().is_some_and(|last| last.join(stored)) {
            self.uploads.push(stored);
        }
        stored.on_device
    }

    /// Puts words on the GPU for the life of the communicator.
    pub fn keep(&mut self, words: &[u64]) -> Result<Address> {
        self.arena.keep(words).map(|stored| self.on_device(stored))
    }

    /// Puts words where the launch with this id can read them. A captured launch has id 0. If blocks read the words
    /// only once, that is quickest from the host's memory.
    pub fn store(&mut self, report: &Report, words: &[u64], id: u64, is_read_once: bool) -> Result<Address> {
        match id {
            _ if words.is_empty() => Ok(0),
            0 => {
                let (stored, reservation) = self.arena.reserve(words)?;
                self.reservations.push(reservation);
                Ok(self.on_device(stored))
            }
            _ => {
                let stored = self.fifo.push(words, id, report.finished_launch.load(Acquire))?;
                Ok(if is_read_once { stored.on_host } else { self.on_device(stored) })
            }
        }
    }
}

impl Queue {
    pub fn new(device: Device) -> Result<Self> {
        Ok(Self {
            plans: Plans::default(),
            memory: WorkMemory {
                arena: Arena::new(device)?,
                fifo: Fifo::new(device)?,
                uploads: Vec::new(),
                reservations: Vec::new(),
            },
            items: Vec::new(),
            uploader: None,
            join: Event::new(device).map_err(cuda_error)?,
            last_captured: Event::new(device).map_err(cuda_error)?,
            graph: None,
        })
    }
}
