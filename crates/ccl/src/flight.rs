//! Calls in flight. Each is held by a [`Flight`] that user code cannot leak without leaking the buffers too.

use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError};

use tutti_core::{Drive, Grouped, Requests, Work};

use crate::{Call, Communicator, Result, Status};

/// A started call, which has let go of its buffers by the time this is dropped.
struct Flight {
    request: Request,
    comm: Communicator,
}

impl Flight {
    /// # Safety
    /// `work` came from [`Communicator::work`], and its buffers stay borrowed until the flight is dropped.
    unsafe fn start(comm: &Communicator, work: Work) -> Result<Self> {
        // SAFETY: passed on to the caller.
        let request = unsafe { comm.0.start(work, Drive::Background) }?;
        Ok(Self { request: Request(Arc::new(request)), comm: comm.clone() })
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        // A rank that panics will not make the calls that its peers need to get here, so waiting could take until the
        // timeout. Aborting ends the wait, and tells the peers.
        if std::thread::panicking() && self.request.test().is_none() {
            self.comm.0.cancel();
        }
        let _ = self.request.wait();
    }
}

/// Makes several calls so that they progress together, on one communicator or several, and waits for them all.
///
/// If any argument is wrong, none of the calls is made. The statuses are in the order of the calls.
///
/// ```
/// use tutti_ccl::{Call, Settings};
///
/// // Each rank passes a value round a ring. With blocking calls, all could wait in `send` for ever.
/// tutti_ccl::threads(3, &Settings::load()?, |comm| {
///     let (next, previous) = ((comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
///     let (mine, mut theirs) = ([comm.rank() as u32], [0_u32]);
///     tutti_ccl::group([(comm, Call::send(&mine, next, 0)), (comm, Call::receive(&mut theirs, previous, 0))])?;
///     assert_eq!(theirs, [previous as u32]);
///     Ok(())
/// })?;
/// # Ok::<(), tutti_ccl::Error>(())
/// ```
pub fn group<'a>(calls: impl IntoIterator<Item = (&'a Communicator, Call<'a>)>) -> Result<Vec<Status>> {
    let bind = |(comm, call): (&'a Communicator, _)| Ok(Grouped::new(&comm.0, comm.work(call)?));
    // The caller's iterator, which may panic, is spent before anything starts.
    let calls = calls.into_iter().map(bind).collect::<Result<Vec<_>>>()?;
    // SAFETY: the buffers are borrowed until this function returns, which is not before the wait has.
    unsafe { Requests::start(calls, Drive::Caller) }?.wait()
}

/// Runs `body`, which may start calls in the background on borrowed buffers, and then waits for all of those.
///
/// It returns the body's error, or else the first error of a call. If the body panics, the communicators of unfinished
/// calls are aborted.
///
/// ```
/// use tutti_ccl::{Call, Op, Settings};
///
/// tutti_ccl::threads(2, &Settings::load()?, |comm| {
///     let mut gradients = vec![1.0_f32; 3000];
///     tutti_ccl::scope(|scope| {
///         for bucket in gradients.chunks_mut(1000) {
///             bucket.fill(2.0); // Overlaps with the reduction of the buckets before it.
///             scope.start(comm, Call::allreduce_in_place(bucket, Op::Sum))?;
///         }
///         Ok(())
///     })?;
///     assert_eq!(gradients, [4.0; 3000]);
///     Ok(())
/// })?;
/// # Ok::<(), tutti_ccl::Error>(())
/// ```
///
/// A buffer cannot be touched before the scope ends, whatever becomes of its request:
///
/// ```compile_fail,E0506
/// # use tutti_ccl::{Call, Communicator, Op};
/// # let comm = Communicator::from_env().unwrap();
/// let mut data = [0_u8; 4];
/// tutti_ccl::scope(|scope| {
///     std::mem::forget(scope.start(&comm, Call::allreduce_in_place(&mut data, Op::Sum))?);
///     data[0] = 1;
///     Ok(())
/// });
/// ```
///
/// Nor can it be one that is freed sooner:
///
/// ```compile_fail,E0597
/// # use tutti_ccl::{Call, Communicator, Op};
/// # let comm = Communicator::from_env().unwrap();
/// tutti_ccl::scope(|scope| {
///     let mut data = vec![0_u8; 4];
///     scope.start(&comm, Call::allreduce_in_place(&mut data, Op::Sum))?;
///     Ok(())
/// });
/// ```
pub fn scope<'env, R>(body: impl FnOnce(&Scope<'env>) -> Result<R>) -> Result<R> {
    let mut scope = Scope { flights: Mutex::default(), buffers: PhantomData };
    let value = body(&scope)?;
    let flights = scope.flights.get_mut().unwrap_or_else(PoisonError::into_inner);
    flights.iter().try_for_each(|flight| flight.request.wait().map(drop))?;
    Ok(value)
}

/// Starts calls whose buffers outlive a [`scope`].
pub struct Scope<'env> {
    /// Dropped by `scope` however it is left. The body gets only a shared reference, and cannot take them out.
    flights: Mutex<Vec<Flight>>,
    /// Invariant, or the body could shorten `'env` to fit its own locals.
    buffers: PhantomData<fn(&'env ()) -> &'env ()>,
}

impl<'env> Scope<'env> {
    /// Starts a call in the background. The scope waits for it, so the request may be ignored.
    pub fn start(&self, comm: &Communicator, call: Call<'env>) -> Result<Request> {
        // SAFETY: `'env` outlives the call of `scope`, which drops the flight.
        let flight = unsafe { Flight::start(comm, comm.work(call)?) }?;
        let request = flight.request.clone();
        self.flights.lock().unwrap_or_else(PoisonError::into_inner).push(flight);
        Ok(request)
    }
}

/// Follows a call that was started in a [`Scope`].
#[derive(Clone)]
pub struct Request(Arc<tutti_core::Request>);

impl Request {
    /// Waits until the call is complete.
    pub fn wait(&self) -> Result<Status> {
        self.0.wait()
    }

    /// How the call ended, or `None` while it is in flight.
    pub fn test(&self) -> Option<Result<Status>> {
        self.0.test()
    }
}

/// A value on the heap that may be borrowed while its owner moves, which a `Box` does not permit.
struct Lent<B>(NonNull<B>);

// SAFETY: it owns the value, as a `Box` would.
unsafe impl<B: Send> Send for Lent<B> {}

// SAFETY: a shared reference gives no access to the value.
unsafe impl<B> Sync for Lent<B> {}

impl<B> Lent<B> {
    fn into_inner(self) -> B {
        let pointer = std::mem::ManuallyDrop::new(self).0;
        // SAFETY: the pointer is from a leaked box, and is not used again.
        *unsafe { Box::from_raw(pointer.as_ptr()) }
    }
}

impl<B> Drop for Lent<B> {
    fn drop(&mut self) {
        // SAFETY: the pointer is from a leaked box, and is not used again.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// A call in the background, and the buffers that it owns until it is complete.
///
/// Dropping it waits for the call; during a panic it aborts the communicator instead. Forgetting it leaks the buffers.
#[must_use = "dropping it waits for the call, and discards the result"]
pub struct Pending<B> {
    /// First, so that it is dropped before the buffers.
    flight: Flight,
    buffers: Lent<B>,
}

impl Communicator {
    /// Starts a call in the background on buffers that it takes over. `describe` says what to do with them.
    ///
    /// `buffers` is any value that owns its memory, such as a `Vec`, a [`Buffer`](crate::Buffer) or a tuple of them.
    /// It is dropped if the call is refused or fails.
    ///
    /// ```
    /// use tutti_ccl::{Call, Settings};
    ///
    /// tutti_ccl::threads(2, &Settings::load()?, |comm| {
    ///     let buffers = ([comm.rank() as u8], vec![0; 2]);
    ///     let pending = comm.start(buffers, |(mine, all)| Call::allgather(mine, all))?;
    ///     // Other work goes here.
    ///     let ((_, all), _) = pending.wait()?;
    ///     assert_eq!(all, [0, 1]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti_ccl::Error>(())
    /// ```
    ///
    /// A borrowed buffer will not do, since forgetting the call would end the borrow:
    ///
    /// ```compile_fail,E0597
    /// # use tutti_ccl::{Call, Communicator, Op};
    /// # let comm = Communicator::from_env().unwrap();
    /// let mut data = vec![0_u8; 4];
    /// std::mem::forget(comm.start(&mut data, |data| Call::allreduce_in_place(data, Op::Sum)));
    /// ```
    ///
    /// Nor can the call borrow from elsewhere:
    ///
    /// ```compile_fail,E0597
    /// # use tutti_ccl::{Call, Communicator, Op};
    /// # let comm = Communicator::from_env().unwrap();
    /// let input = vec![0_u8; 4];
    /// std::mem::forget(comm.start(vec![0; 4], |output| Call::allreduce(&input, output, Op::Sum)));
    /// ```
    pub fn start<B: 'static>(&self, buffers: B, describe: impl FnOnce(&mut B) -> Call<'_>) -> Result<Pending<B>> {
        let mut buffers = Lent(NonNull::from(Box::leak(Box::new(buffers))));
        // SAFETY: nothing else can reach the value until the flight is dropped. `describe` works for any lifetime, so
        // it cannot keep the reference, and its call borrows only from the value or for ever.
        let flight = unsafe { Flight::start(self, self.work(describe(buffers.0.as_mut()))?) }?;
        Ok(Pending { flight, buffers })
    }
}

impl<B> Pending<B> {
    /// Waits until the call is complete, and gives the buffers back. The status says something only about a receive.
    pub fn wait(self) -> Result<(B, Status)> {
        let status = self.flight.request.wait()?;
        Ok((self.buffers.into_inner(), status))
    }

    /// Whether [`Self::wait`] would return at once.
    pub fn is_finished(&self) -> bool {
        self.flight.request.test().is_some()
    }
}

impl fmt::Debug for Scope<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Scope").finish_non_exhaustive()
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("Request").field(&self.test()).finish()
    }
}

impl<B> fmt::Debug for Pending<B> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("Pending").field(&self.flight.request.test()).finish()
    }
}
