//! Memory from the library's allocator.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use tutti_core::SharedBuffer;

use crate::{Reducible, Result, invalid};

/// A slice that the other ranks of this host can read without a copy, which makes large calls faster.
///
/// It starts zeroed and on a page boundary, and belongs to no communicator. Making one costs system calls, so keep it.
///
/// ```
/// use tutti_ccl::{Buffer, Op, Settings};
///
/// tutti_ccl::threads(2, &Settings::load()?, |comm| {
///     let mut weights = Buffer::<f32>::new(1 << 20)?;
///     weights.fill(comm.rank() as f32);
///     comm.allreduce_in_place(&mut weights, Op::Average)?;
///     assert!(weights.iter().all(|&weight| weight == 0.5));
///     Ok(())
/// })?;
/// # Ok::<(), tutti_ccl::Error>(())
/// ```
pub struct Buffer<T> {
    memory: SharedBuffer,
    len: usize,
    elements: PhantomData<[T]>,
}

impl<T: Reducible> Buffer<T> {
    /// Allocates `len` elements.
    pub fn new(len: usize) -> Result<Self> {
        let layout = std::alloc::Layout::array::<T>(len)
            .map_err(|_| invalid(format_args!("len is {len}, which is more than memory can hold")))?;
        // Even an empty slice needs an aligned address.
        Ok(Self { memory: SharedBuffer::new(layout.size().max(1))?, len, elements: PhantomData })
    }
}

impl<T> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the memory is aligned and holds `len` elements, for which zeros are valid. Peers only read it.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.len) }
    }
}

impl<T> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.memory.as_ptr().cast(), self.len) }
    }
}

impl<T: fmt::Debug> fmt::Debug for Buffer<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(out)
    }
}
