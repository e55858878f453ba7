//! Memory on a chosen NUMA node.

use std::ffi::c_int;
use std::io;
use std::ptr::{self, NonNull};

use tutti_cuda::{Device, Registered};

use crate::affinity::{self, Mask};
use crate::{Error, IdSet, Result, Topology};

/// The smallest page of any machine.
const PAGE: usize = 4096;

/// Has new pages of a range come from `node`. For a shared file this holds whoever touches them.
fn set_policy(start: *mut u8, bytes: usize, policy: c_int, node: u32) -> io::Result<()> {
    let mask = IdSet::from(vec![node]).to_words();
    // SAFETY: it changes no contents. The kernel checks the range, and reads one bit fewer of the mask than it is told.
    match unsafe { libc::syscall(libc::SYS_mbind, start, bytes, policy, mask.as_ptr(), mask.len() * 64 + 1, 0) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Has new pages of a mapped range come from `node` while that has any.
pub fn prefer(start: *mut u8, bytes: usize, node: u32) -> io::Result<()> {
    set_policy(start, bytes, libc::MPOL_PREFERRED, node)
}

/// The node of the page that holds `address`, which is touched if it has not been.
pub fn node_at(address: &u8) -> io::Result<u32> {
    const NODE_OF_ADDRESS: c_int = 3;
    let mut node: c_int = 0;
    // SAFETY: the kernel writes one integer.
    match unsafe { libc::syscall(libc::SYS_get_mempolicy, &raw mut node, 0_usize, 0_usize, address, NODE_OF_ADDRESS) } {
        0 => Ok(node as u32),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Zeroed pages on one node, which are freed when this is dropped.
#[derive(Debug)]
pub struct NodeMemory {
    start: NonNull<u8>,
    bytes: usize,
    registered: Option<Registered>,
}

// SAFETY: it owns its pages as a `Vec` does.
unsafe impl Send for NodeMemory {}
// SAFETY: as above.
unsafe impl Sync for NodeMemory {}

impl NodeMemory {
    /// Maps `bytes` bytes whose pages come from `node` and no other.
    pub fn new(machine: &Topology, node: u32, bytes: usize) -> Result<Self> {
        let home = machine.named_node(node)?;
        let refuse = |why: String| Error::System(format!("cannot allocate {bytes} bytes on NUMA node {node}: {why}"));
        // Touching more than a node has would not fail, but have the process killed.
        if let Some(size) = home.memory_bytes.filter(|&size| bytes as u64 > size) {
            return Err(refuse(format!("it has {size}")));
        }
        if !machine.allowed.numa_nodes.contains(node) {
            return Err(refuse(format!("this process may have memory only on {}", machine.allowed.numa_nodes)));
        }
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let start = unsafe { libc::mmap(ptr::null_mut(), bytes.max(1), access, kind, -1, 0) };
        let start = NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED);
        let start = start.ok_or_else(|| refuse(io::Error::last_os_error().to_string()))?;
        let mut this = Self { start, bytes, registered: None };

        let Err(cause) = set_policy(start.as_ptr(), bytes.max(1), libc::MPOL_BIND, node) else { return Ok(this) };
        // Containers often forbid the call. The kernel then takes pages from the node of the CPU that first writes them.
        let cpus = home.cpus.and(&affinity::granted());
        match cause.raw_os_error() {
            Some(libc::EPERM | libc::ENOSYS) if machine.allowed.numa_nodes.len() == 1 => Ok(this),
            Some(libc::EPERM | libc::ENOSYS) if !cpus.is_empty() => {
                this.touch_from(&cpus).map(|()| this).map_err(|cause| refuse(cause.to_string()))
            }
            _ => Err(refuse(format!("mbind: {cause}"))),
        }
    }

    fn touch_from(&mut self, cpus: &IdSet) -> io::Result<()> {
        let before = Mask::new(&affinity::current());
        Mask::new(cpus).apply()?;
        // SAFETY: each byte is ours. The writes are volatile since they change no value.
        self.as_mut_slice().iter_mut().step_by(PAGE).for_each(|byte| unsafe { ptr::write_volatile(byte, 0) });
        before.apply()
    }

    /// Page-locks the memory for all GPUs, in the context of the one that CUDA numbers `ordinal`.
    pub fn register(&mut self, ordinal: usize) -> Result<()> {
        if self.registered.is_none() {
            // SAFETY: `drop` ends the registration before it unmaps.
            let (registered, _) = unsafe { Registered::new(Device::new(ordinal)?, self.as_ptr(), self.bytes.max(1)) }?;
            self.registered = Some(registered);
        }
        Ok(())
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.bytes
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// The first byte, which starts a page.
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The contents.
    pub fn as_slice(&self) -> &[u8] {
        // SAFETY: the range is mapped, initialised and ours.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.bytes) }
    }

    /// The contents.
    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.bytes) }
    }
}

impl Drop for NodeMemory {
    fn drop(&mut self) {
        self.registered = None;
        // SAFETY: the range is ours, and nothing borrows it.
        unsafe { libc::munmap(self.as_ptr().cast(), self.bytes.max(1)) };
    }
}
