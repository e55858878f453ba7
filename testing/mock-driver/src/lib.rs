//! A mock of CUDA's driver, which runs the PTX that NVRTC emits. It is as strict as CUDA where Tutti could go wrong.
//!
//! It shows four H100s, of 132 multiprocessors each. NVLink joins 0 and 1, 2 reaches those two without it, and 3
//! reaches no other. `CUDA_VISIBLE_DEVICES` selects among them, and each `TUTTI_HOST_ID` has its own.
//!
//! | It enforces | In |
//! |---|---|
//! | An unknown instruction, a misaligned or stray access, or a barrier that cannot complete is an error | `ptx`, `gpu` |
//! | Memory is weakly ordered: stores wait for a fence, and loads are stale until an acquire | `gpu::cache` |
//! | A multiprocessor holds one block, and the others wait | `gpu::grid` |
//! | The CPU cannot touch a GPU's memory; freeing waits for the GPU; exported memory must outlive its imports | `api::memory` |
//! | The default stream synchronises with blocking ones; capture modes; a failed kernel breaks its context | `api` |
//!
//! It does not model time, ptxas, the turns that processes take on a GPU, or hardware queues that streams share.
//!
//! | Variable | Effect |
//! |---|---|
//! | `MOCK_CUDA_VERSION` | The driver's version, such as `12040`. It refuses code of a later major version. |
//! | `MOCK_CUDA_DELAY_MS` | Also reorders relaxed and volatile accesses, and delays a store by a few times this. |
//! | `MOCK_CUDA_DROP_FENCE` | Leaves out the fence or acquire with this number, counted through the PTX from zero. |
//! | `MOCK_CUDA_ALLOCATION_WAITS` | Allocating waits for running kernels, as it may on a real GPU. |

mod api;
mod gpu;
mod ptx;

use std::sync::{Mutex, MutexGuard};

/// The value of a variable, if it is set.
fn variable<T: std::str::FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} cannot be {text:?}")))
}

/// A panic ends the process, so no lock is ever poisoned.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}
