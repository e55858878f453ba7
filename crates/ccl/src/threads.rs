//! A job whose ranks are threads.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread;

use crate::{Communicator, Error, ErrorKind, Result, Settings, UniqueId, invalid};

/// Runs `rank` on each of `size` new threads, as the ranks of one job, and returns their results in rank order.
///
/// A rank that fails or panics aborts its communicator, so that the others do not wait for it. The first such error is
/// returned, or the first panic resumed, once all threads have ended.
///
/// ```
/// use tutti_ccl::{Op, Settings};
///
/// let sums = tutti_ccl::threads(4, &Settings::load()?, |comm| {
///     let mut sum = [0];
///     comm.scan(&[comm.rank() as u64], &mut sum, Op::Sum)?;
///     Ok(sum[0])
/// })?;
/// assert_eq!(sums, [0, 1, 3, 6]);
/// # Ok::<(), tutti_ccl::Error>(())
/// ```
pub fn threads<R: Send>(
    size: usize,
    settings: &Settings,
    rank: impl Fn(&Communicator) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    if size == 0 {
        return Err(invalid(format_args!("size is 0, but a job needs at least one rank")));
    }
    let id = UniqueId(tutti_core::UniqueId::generate_local(&settings.0)?);
    // A rank records its failure before it aborts, so the first is the cause and the rest are its echoes.
    let first_failure = Mutex::new(None);
    let fail = |failure: thread::Result<Error>| {
        first_failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(failure);
    };
    // Nobody joins until all have threads, or they would wait for a rank that never comes.
    let all_started = OnceLock::<bool>::new();
    let run = |number| {
        if !all_started.wait() {
            return None;
        }
        let comm = Communicator::join(&id, number, size, settings).map_err(|error| fail(Ok(error))).ok()?;
        match catch_unwind(AssertUnwindSafe(|| rank(&comm))) {
            Ok(Ok(value)) => return Some(value),
            Ok(Err(error)) => fail(Ok(error)),
            Err(panic) => fail(Err(panic)),
        }
        comm.0.cancel();
        None
    };
    let values: Vec<R> = thread::scope(|scope| {
        let spawn = |number| {
            let spawned =
                thread::Builder::new().name(format!("rank {number}")).spawn_scoped(scope, move || run(number));
            let refusal =
                |cause| Error::new(ErrorKind::System, format!("cannot start rank {number}'s thread: {cause}"));
            spawned.map_err(|cause| fail(Ok(refusal(cause)))).ok()
        };
        let handles: Vec<_> = (0..size).map_while(spawn).collect();
        all_started.get_or_init(|| handles.len() == size);
        handles.into_iter().filter_map(|handle| handle.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
    });
    match first_failure.into_inner().unwrap_or_else(PoisonError::into_inner) {
        None => Ok(values),
        Some(Ok(error)) => Err(error),
        Some(Err(panic)) => resume_unwind(panic),
    }
}
