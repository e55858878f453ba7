//! Locks within the native module.

use std::sync::{Mutex, MutexGuard};

use tutti_sys::thread::unpoisoned;

/// No Python code runs under these locks, so they are never held across a release of the interpreter.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    unpoisoned(mutex.lock())
}
