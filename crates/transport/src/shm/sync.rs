//! The primitives under the protocols. The model checks put Loom's in this module's place.

pub use std::cell::UnsafeCell;
pub use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
pub use std::thread::yield_now;

pub use tutti_sys::futex::Futex;
