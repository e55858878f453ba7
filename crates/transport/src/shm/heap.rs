//! The library's allocator: memory that peers on this host map, and so read with no copy and no system call.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, RwLock};

use rustix::fs::{FallocateFlags, fallocate, fstat};
use rustix::mm::ProtFlags;
use tutti_sys::error::{Error, ErrorKind, Result};
use tutti_sys::fork::{Generation, Singleton};
use tutti_sys::mapping::{Mapping, create_file, resize_file};
use tutti_sys::thread::unpoisoned;

use super::fork;

/// The one file that holds all of a process's shared buffers.
pub struct Heap {
    pub file: OwnedFd,
    index: RwLock<Index>,
    /// Lets `locate` skip the lock in a process that has never allocated a shared buffer.
    is_used: AtomicBool,
}

#[derive(Default)]
struct Index {
    file_bytes: usize,
    /// Lengths by offset in the file.
    taken: BTreeMap<usize, usize>,
    /// Offset and length by address.
    mapped: BTreeMap<usize, (usize, usize)>,
}

impl Heap {
    /// This process's heap. It is created if nothing holds one.
    pub fn get() -> Result<Arc<Self>> {
        static HEAP: Singleton<Heap> = Singleton::new();
        HEAP.get_or_create(|| {
            Ok(Self { file: create_file("tutti-buffers")?, index: RwLock::default(), is_used: AtomicBool::new(false) })
        })
    }

    /// Whether any shared buffer was ever allocated.
    pub fn is_used(&self) -> bool {
        self.is_used.load(Ordering::Relaxed)
    }

    /// Where in the file the `bytes` at `address` are, if they lie in one shared buffer.
    pub fn locate(&self, address: *const u8, bytes: usize) -> Option<usize> {
        let index = self.is_used().then(|| unpoisoned(self.index.read()))?;
        let (start, &(offset, len)) = index.mapped.range(..=address.addr()).next_back()?;
        let inside = address.addr() - start;
        (inside + bytes <= len).then_some(offset + inside)
    }

    fn allocate(&self, bytes: usize) -> Result<(Mapping, usize)> {
        let mut index = unpoisoned(self.index.write());
        self.is_used.store(true, Ordering::Relaxed);
        let mut offset = 0;
        for (&start, &len) in &index.taken {
            if start - offset >= bytes {
                break;
            }
            offset = start + len;
        }
        if offset + bytes > index.file_bytes {
            resize_file(&self.file, offset + bytes)?;
            index.file_bytes = offset + bytes;
        }
        let mapping = Mapping::new(&self.file, offset, bytes, ProtFlags::READ | ProtFlags::WRITE)?;
        index.taken.insert(offset, bytes);
        index.mapped.insert(mapping.start().addr(), (offset, bytes));
        // SAFETY: `free` forgets it, and a buffer keeps its heap.
        unsafe { fork::note(mapping.start(), self.file.as_raw_fd(), offset, bytes) };
        Ok((mapping, offset))
    }

    fn free(&self, mapping: &Mapping) {
        fork::forget(mapping.start());
        let mut index = unpoisoned(self.index.write());
        let Some((offset, len)) = index.mapped.remove(&mapping.start().addr()) else { return };
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // A range whose pages could not be returned is not zero, so it stays taken.
        if fallocate(&self.file, hole, offset as u64, len as u64).is_ok() {
            index.taken.remove(&offset);
        }
    }
}

/// Memory that other ranks on this host read directly. It starts zeroed and on a page boundary.
pub struct SharedBuffer {
    heap: ManuallyDrop<Arc<Heap>>,
    mapping: Mapping,
    len: usize,
    offset: usize,
    generation: Generation,
}

impl SharedBuffer {
    /// Allocates `bytes` bytes.
    pub fn new(bytes: usize) -> Result<Self> {
        // A sparse file would accept any size, and the kernel would end the process later.
        let machine = rustix::system::sysinfo();
        let most = (machine.totalram + machine.totalswap) as usize * machine.mem_unit as usize;
        if bytes > most {
            return Err(Error::new(ErrorKind::System, format!("cannot allocate {bytes} bytes: this host has {most}")));
        }
        let heap = Heap::get()?;
        let (mapping, offset) = heap.allocate(bytes.max(1).next_multiple_of(rustix::param::page_size()))?;
        Ok(Self { heap: ManuallyDrop::new(heap), mapping, len: bytes, offset, generation: Generation::now() })
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.start()
    }

    /// Its offset in the heap's file, which another rank on this host needs for a [`View`] of it.
    pub fn place(&self) -> u64 {
        self.offset as u64
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl Drop for SharedBuffer {
    fn drop(&mut self) {
        // In a forked child the file is still the parent's.
        if self.generation.is_current() {
            self.heap.free(&self.mapping);
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.heap) };
        }
    }
}

/// Another rank's [`SharedBuffer`], mapped for reading. It stays readable whatever becomes of its owner, and reads as
/// zeros once the owner has freed it.
pub struct View(Mapping);

impl View {
    pub fn new(heap_file: &OwnedFd, place: u64, bytes: usize) -> Option<Self> {
        // Past the file's end a read would raise SIGBUS. The file never shrinks.
        if place.checked_add(bytes as u64)? > fstat(heap_file).ok()?.st_size as u64 {
            return None;
        }
        Mapping::new(heap_file, place as usize, bytes, ProtFlags::READ).ok().map(Self)
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *const u8 {
        self.0.start()
    }

    /// The size in bytes, which is never zero.
    #[allow(clippy::len_without_is_empty, reason = "it cannot be empty")]
    pub fn len(&self) -> usize {
        self.0.len()
    }
}
