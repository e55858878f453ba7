//! Zeroed memory, and the host's view of what it shares with the kernel.

use std::marker::PhantomData;
use std::ops::Deref;

use tutti_cuda::{Device, DeviceMemory, OwnedStream, PinnedMemory, Registered};
use tutti_runtime::{Result, SharedBuffer, View};

use crate::cuda_error;
use crate::layout::{Address, Report, Signals};

/// GPU memory that is zero by the time that this returns.
pub fn zeroed(device: Device, bytes: usize) -> Result<DeviceMemory> {
    let make = || {
        let memory = DeviceMemory::new(device, bytes)?;
        let stream = OwnedStream::new(device)?;
        let _entered = device.enter()?;
        // SAFETY: the memory has these bytes, and outlives the wait.
        unsafe { stream.fill(memory.as_ptr(), 0, bytes) }?;
        stream.synchronize().map(|()| memory)
    };
    make().map_err(cuda_error)
}

/// A type of nothing but atomic words.
///
/// # Safety
/// Any bits must be a valid value, and they may change at any time.
pub unsafe trait Atomic {}

// SAFETY: all its fields are `AtomicU64`s.
unsafe impl Atomic for Signals {}
// SAFETY: as above.
unsafe impl Atomic for Report {}

enum Backing {
    Private(PinnedMemory),
    /// Unregistered before it is unmapped.
    Public(#[allow(dead_code, reason = "kept for its drop")] Registered, SharedBuffer),
    Peer(View),
}

/// An array in host memory that kernels, or another rank, use meanwhile.
pub struct Words<T: Atomic> {
    backing: Backing,
    len: usize,
    /// Where kernels find it.
    pub address: Address,
    items: PhantomData<T>,
}

impl<T: Atomic> Words<T> {
    /// A zeroed array that only this rank sees.
    pub fn private(device: Device, len: usize) -> Result<Self> {
        let memory = PinnedMemory::new(device, len * size_of::<T>()).map_err(cuda_error)?;
        // SAFETY: the memory has room for them.
        unsafe { memory.as_ptr().cast::<T>().write_bytes(0, len) };
        Ok(Self { address: memory.as_ptr().addr(), backing: Backing::Private(memory), len, items: PhantomData })
    }

    /// A zeroed array that the ranks of this host can read. Also returns its offset in the shared heap, which they need
    /// to map it.
    pub fn public(device: Device, len: usize) -> Result<(Self, u64)> {
        let buffer = SharedBuffer::new(len * size_of::<T>())?;
        // SAFETY: the backing keeps the buffer for longer than the registration.
        let (pinned, address) =
            unsafe { Registered::new(device, buffer.as_ptr(), buffer.len()) }.map_err(cuda_error)?;
        let place = buffer.place();
        Ok((Self { address: address.addr(), backing: Backing::Public(pinned, buffer), len, items: PhantomData }, place))
    }

    /// Another rank's array. It may only be read, with relaxed loads.
    pub fn of_peer(view: View) -> Self {
        Self { len: view.len() / size_of::<T>(), backing: Backing::Peer(view), address: 0, items: PhantomData }
    }
}

impl<T: Atomic> Deref for Words<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        let start = match &self.backing {
            Backing::Private(memory) => memory.as_ptr().cast_const(),
            Backing::Public(_, buffer) => buffer.as_ptr(),
            Backing::Peer(view) => view.as_ptr(),
        };
        // SAFETY: each backing starts on a page and has `len` items, which `Atomic` lets others change.
        unsafe { std::slice::from_raw_parts(start.cast(), self.len) }
    }
}
