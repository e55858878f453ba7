//! Typed GPU memory.

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use tutti_core::cuda_error;

use super::pool::Allocation;
use super::{Gpu, Queue};
use crate::{Element, Result, invalid};

/// Elements in the memory of one [`Gpu`]. All that is done with them happens in the order of its stream, so a buffer
/// may be dropped while calls on it are queued. Its memory then serves that GPU's later buffers.
pub struct GpuBuffer<T> {
    allocation: ManuallyDrop<Allocation>,
    len: usize,
    queue: Arc<Queue>,
    elements: PhantomData<T>,
}

impl Gpu {
    /// A buffer of `len` zeros.
    pub fn zeros<T: Element>(&self, len: usize) -> Result<GpuBuffer<T>> {
        let bytes = std::alloc::Layout::array::<T>(len)
            .map_err(|_| invalid(format_args!("len is {len}, which is more than memory can hold")))?
            .size();
        let queue = &self.0;
        let _entered = self.0.device.enter().map_err(cuda_error)?;
        let allocation = queue.pool.take(bytes).or_else(|_| {
            let unused = queue.pool.empty();
            queue.drain()?;
            drop(unused);
            queue.pool.take(bytes).map_err(cuda_error)
        });
        let allocation = ManuallyDrop::new(allocation?);
        let buffer = GpuBuffer::<T> { allocation, len, queue: Arc::clone(queue), elements: PhantomData };
        if len > 0 {
            // SAFETY: the memory is this long, and is not freed before the stream is idle.
            unsafe { queue.stream.fill(buffer.as_ptr().cast(), 0, bytes) }.map_err(cuda_error)?;
        }
        Ok(buffer)
    }

    /// A buffer that holds a copy of `data`. It waits for all that has been queued.
    pub fn upload<T: Element>(&self, data: &[T]) -> Result<GpuBuffer<T>> {
        let mut buffer = self.zeros(data.len())?;
        buffer.copy_from(data)?;
        Ok(buffer)
    }
}

impl<T: Element> GpuBuffer<T> {
    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device address, for kernels that are queued on [`Gpu::stream`].
    pub fn as_ptr(&self) -> *mut T {
        self.allocation.memory.as_ptr().cast()
    }

    /// Waits for all that has been queued, and replaces the elements with `data`, which has as many.
    pub fn copy_from(&mut self, data: &[T]) -> Result<()> {
        if data.len() != self.len {
            return Err(invalid(format_args!("data has {} elements, but the buffer has {}", data.len(), self.len)));
        }
        // SAFETY: both have `len` elements.
        unsafe { self.copy(self.as_ptr(), data.as_ptr()) }
    }

    /// Waits for all that has been queued, and returns the elements, unless a call has failed.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut data = vec![T::default(); self.len];
        // SAFETY: both have `len` elements, and any bytes are a valid element.
        unsafe { self.copy(data.as_mut_ptr(), self.as_ptr()) }.map(|()| data)
    }

    /// # Safety
    /// Both pointers are valid for this buffer's length until the function returns.
    unsafe fn copy(&self, to: *mut T, from: *const T) -> Result<()> {
        // A copy of ordinary memory would wait inside the driver, where it may hold up other threads' launches.
        self.queue.drain()?;
        if self.is_empty() {
            return Ok(());
        }
        let _entered = self.queue.device.enter().map_err(cuda_error)?;
        // SAFETY: passed on from the caller, and the copy is waited for.
        unsafe { self.queue.stream.copy(to.cast(), from.cast(), self.len * size_of::<T>()) }.map_err(cuda_error)?;
        self.queue.drain()
    }

    pub(super) fn as_raw_slice(&self) -> *mut [T] {
        std::ptr::slice_from_raw_parts_mut(self.as_ptr(), self.len)
    }

    /// That of the GPU which made it. Another's stream would not order its memory.
    pub(super) fn queue(&self) -> &Arc<Queue> {
        &self.queue
    }
}

impl<T> Drop for GpuBuffer<T> {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        self.queue.pool.give(unsafe { ManuallyDrop::take(&mut self.allocation) });
    }
}

impl<T> fmt::Debug for GpuBuffer<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("GpuBuffer").field("len", &self.len).finish_non_exhaustive()
    }
}
