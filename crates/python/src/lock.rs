//! Locks within the native module.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No Python code runs under these locks, so they are never held across a release of the interpreter.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
