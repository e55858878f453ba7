//! Scratch memory, which a call borrows so that an idle communicator holds none.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use tutti_plan::segments::SCRATCH_BYTES;

use tutti_sys::fork::PerProcess;
use tutti_sys::thread::unpoisoned;

/// A communicator keeps scratch up to this size, so that small calls take no lock.
const KEPT_BYTES: usize = 1 << 10;
/// The most that the pool keeps between calls.
const POOLED_BYTES: usize = 2 * SCRATCH_BYTES;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[allow(dead_code, reason = "read through pointers")] [u8; 64]);

/// Memory that is written before it is read, so it is never cleared.
#[derive(Default)]
pub struct Scratch(Vec<Line>);

/// The large scratch buffers that no call is using.
#[derive(Default)]
pub struct ScratchPool(Mutex<Vec<Scratch>>);

impl ScratchPool {
    /// The pool that this process's communicators on `endpoint` share.
    pub fn of_endpoint(endpoint: usize) -> Arc<Self> {
        static POOLS: PerProcess<Mutex<HashMap<usize, Weak<ScratchPool>>>> = PerProcess::new();
        let mut pools = unpoisoned(POOLS.get().lock());
        let known = pools.entry(endpoint).or_default();
        known.upgrade().unwrap_or_else(|| {
            let fresh = Arc::default();
            *known = Arc::downgrade(&fresh);
            fresh
        })
    }
}

impl Scratch {
    fn bytes(&self) -> usize {
        self.0.capacity() * size_of::<Line>()
    }

    /// Makes room for `bytes`.
    pub fn reserve(&mut self, bytes: usize, pool: Option<&ScratchPool>) -> *mut u8 {
        if let Some(spare) = pool.filter(|_| bytes > KEPT_BYTES).and_then(|pool| unpoisoned(pool.0.lock()).pop()) {
            *self = spare;
        }
        if self.bytes() < bytes {
            self.0 = Vec::with_capacity(bytes.div_ceil(size_of::<Line>()));
        }
        self.0.as_mut_ptr().cast()
    }

    /// Gives up a large buffer.
    #[inline]
    pub fn release(&mut self, pool: Option<&ScratchPool>) {
        if self.bytes() > KEPT_BYTES {
            let large = std::mem::take(self);
            if let Some(mut spares) = pool.map(|pool| unpoisoned(pool.0.lock()))
                && spares.iter().map(Self::bytes).sum::<usize>() + large.bytes() <= POOLED_BYTES
            {
                spares.push(large);
            }
        }
    }
}
