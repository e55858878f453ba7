//! The benchmark's buffers.

use tutti_runtime::SharedBuffer;

use crate::Result;

const CACHE_LINE: usize = 64;

/// Zeroed bytes that start on a cache line, so that figures do not depend on the allocator's luck.
pub enum Memory {
    Heap(Vec<u8>),
    Library(SharedBuffer),
}

impl Memory {
    pub fn new(bytes: usize, from_library: bool) -> Result<Self> {
        if from_library {
            return Ok(Self::Library(SharedBuffer::new(bytes.max(1))?));
        }
        let mut heap = Vec::new();
        heap.try_reserve_exact(bytes + CACHE_LINE)
            .map_err(|_| format!("cannot allocate a buffer of {bytes} bytes; lower -e"))?;
        heap.resize(bytes + CACHE_LINE, 0);
        Ok(Self::Heap(heap))
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(heap) => {
                let skipped = heap.as_ptr().align_offset(CACHE_LINE);
                &mut heap[skipped..]
            }
            // SAFETY: the buffer is initialised and this long, the borrow is exclusive, and peers only read it.
            Self::Library(shared) => unsafe { std::slice::from_raw_parts_mut(shared.as_ptr(), shared.len()) },
        }
    }
}
