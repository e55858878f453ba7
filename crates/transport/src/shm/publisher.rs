//! Lets a thread that does not hold a communicator's [`Directory`] publish values to the members on its host.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use tutti_sys::error::Result;

use super::arena::Allocation;
use super::directory::Directory;
use super::member::Member;
use super::memory::LocalMemory;

/// What it publishes stays readable until all members have left the communicator.
pub struct Publisher {
    /// The ranks on this host, in order, this one included.
    pub members: Vec<Member>,
    memory: Arc<LocalMemory>,
    claimant: u64,
    records: Vec<Allocation>,
}

impl Publisher {
    /// For a directory that has its members.
    pub fn new(directory: &Directory) -> Self {
        let Directory { members, memory, claimant, .. } = directory;
        Self { members: members.clone(), memory: memory.clone(), claimant: *claimant, records: Vec::new() }
    }

    /// As [`Directory::publish`].
    pub fn publish(&mut self, at: &AtomicU32, value: &impl serde::Serialize) -> Result<()> {
        self.records.push(self.memory.publish(at, value)?);
        Ok(())
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        if !self.records.is_empty() {
            self.memory.retire(std::mem::take(&mut self.members), self.claimant, std::mem::take(&mut self.records));
        }
    }
}
