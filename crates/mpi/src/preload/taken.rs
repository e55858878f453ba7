//! A communicator whose collectives Tutti takes, and the ways in which a call on it can end.

use std::cell::{Cell, UnsafeCell};
use std::ffi::c_int;
use std::sync::OnceLock;

use tutti_core::{Call, Communicator, Error, ErrorKind, Request};
use tutti_settings::Level;

use super::arguments::Role;
use super::report::Reason;
use super::translations::{Arguments, Caller, Translations};
use crate::native::abi::Word;
use crate::native::{Code, Datatype, Elements, Mpi, Progress};
use tutti_cuda::MemoryKind;

/// Why Tutti does not complete a call.
pub enum Stop {
    Pass(Reason),
    Fail(Error),
    Mpi(Code),
}

pub type Outcome<T = ()> = Result<T, Stop>;

impl From<Reason> for Stop {
    fn from(reason: Reason) -> Self {
        Self::Pass(reason)
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Fail(error)
    }
}

impl From<Code> for Stop {
    fn from(code: Code) -> Self {
        Self::Mpi(code)
    }
}

#[inline]
pub fn count(value: isize) -> Outcome<usize> {
    value.try_into().map_err(|_| Reason::BadArgument.into())
}

/// Whether a buffer of the call may be in a GPU's memory. One that the rank does not use may be any address.
#[inline(always)]
fn is_on_gpu(call: &Call) -> bool {
    [call.input, call.output]
        .into_iter()
        .any(|at| !matches!(MemoryKind::of(at), Ok(MemoryKind::Pageable | MemoryKind::Pinned)))
}

pub struct Taken {
    pub mpi: &'static Mpi,
    handle: Word,
    pub comm: Communicator,
    pub rank: usize,
    pub size: usize,
    /// The MPI's code for the error that has failed the communicator.
    error_code: OnceLock<c_int>,
    /// The MPI standard lets only one thread at a time make a collective on a communicator.
    translations: UnsafeCell<Translations>,
    /// What the current call was translated to, if that can be kept.
    pub translated: Cell<Option<Call>>,
    /// How many more calls of `MPI_Gatherv` and `MPI_Scatterv` leave their counts with the root, and whether the
    /// current one does. Both are the same on all ranks.
    pub private_calls_left: Cell<u32>,
    pub has_private_counts: Cell<bool>,
}

// SAFETY: only the one thread that is in a collective of the communicator uses its cells. The calls in them are
// only descriptions.
unsafe impl Sync for Taken {}
// SAFETY: as above.
unsafe impl Send for Taken {}

impl Taken {
    pub fn new(mpi: &'static Mpi, handle: Word, comm: Communicator) -> Self {
        let (error_code, translations, translated, private_calls_left, has_private_counts) = Default::default();
        Self {
            mpi,
            handle,
            rank: comm.rank(),
            size: comm.size(),
            comm,
            error_code,
            translations,
            translated,
            private_calls_left,
            has_private_counts,
        }
    }

    /// Runs the call by an earlier translation of such `arguments`, or else has `take` translate and run it.
    ///
    /// # Safety
    /// These must be the arguments of a collective that this thread is making on the communicator.
    #[inline(always)]
    pub unsafe fn repeat_or<const N: usize>(
        &self,
        arguments: Arguments<N>,
        take: impl FnOnce(&Self) -> Outcome,
    ) -> Outcome {
        let caller = Caller { rank: self.rank, size: self.size, in_place: self.mpi.abi.in_place() };
        let handle = |argument| self.mpi.abi.handle(argument);
        if arguments.given(Role::RootArray).is_some() {
            self.has_private_counts.set(self.private_calls_left.get() > 0);
            self.private_calls_left.update(|left| left.saturating_sub(1));
            if !self.has_private_counts.get() {
                return self.translate(take).inspect(|()| self.translated.set(None));
            }
        }
        // SAFETY: passed on from the caller.
        if let Some(call) = unsafe { (*self.translations.get()).find(arguments, caller, handle) }
            && !is_on_gpu(call)
        {
            // SAFETY: the call has the program's buffers.
            match unsafe { self.run(call) } {
                // These buffers overlap, and need a copy. Nothing has been sent.
                Err(Stop::Fail(error)) if error.kind() == ErrorKind::InvalidArgument => {}
                outcome => return outcome,
            }
        }
        self.translate(take)?;
        if let Some(call) = self.translated.take().filter(|_| arguments.given(Role::Handles).is_none()) {
            // SAFETY: passed on from the caller.
            unsafe { (*self.translations.get()).keep(arguments, caller, handle, call) };
        }
        Ok(())
    }

    #[inline(never)]
    fn translate(&self, take: impl FnOnce(&Self) -> Outcome) -> Outcome {
        take(self)
    }

    #[inline]
    pub fn root(&self, argument: Word) -> Outcome<usize> {
        Some(argument as c_int as usize).filter(|&root| root < self.size).ok_or(Reason::BadArgument.into())
    }

    #[inline]
    pub fn is_in_place(&self, buffer: Word) -> bool {
        buffer == self.mpi.abi.in_place()
    }

    #[inline]
    pub fn datatype(&self, argument: Word) -> Outcome<Datatype> {
        self.mpi.datatype(argument)?.ok_or(Reason::BadArgument.into())
    }

    /// The `count` elements at `buffer`.
    #[inline]
    pub fn elements(&self, buffer: Word, count: usize, datatype: Datatype) -> Outcome<Elements> {
        let elements = Elements { start: buffer as *mut u8, count, datatype };
        // A null buffer is `MPI_BOTTOM` if the datatype holds addresses.
        let is_missing = (buffer == 0 && datatype.true_lower_bound == 0) || self.is_in_place(buffer);
        if is_missing && elements.bytes() > 0 { Err(Reason::BadArgument.into()) } else { Ok(elements) }
    }

    /// # Safety
    /// The buffers that this rank uses must be valid for the call.
    #[inline(always)]
    pub unsafe fn run(&self, call: &Call) -> Outcome {
        // SAFETY: passed on from the caller. After any error, `fail` or the engine has let go of the buffers.
        match unsafe { self.comm.begin(call) }? {
            Some(request) => self.wait(request),
            None => Ok(()),
        }
    }

    #[inline(never)]
    fn wait(&self, request: Request) -> Outcome {
        let mut progress = Progress::new(self.mpi).inspect_err(|_| self.comm.cancel())?;
        request.wait_polling(|| progress.make())?;
        Ok(())
    }

    /// Reports `error` through the communicator's error handler, and returns the code for it.
    #[cold]
    pub fn fail(&self, function: &str, error: Error) -> c_int {
        // The other ranks must not wait for this one.
        let error = self.comm.fail(error);
        let code = self.error_code.get_or_init(|| {
            // An MPI cuts the text short, and its fatal handler may not show it.
            Level::Error.write(format_args!("MPI_{function} failed on rank {}: {error}", self.rank));
            self.mpi.new_error_code(&format!("Tutti: {error}"))
        });
        self.mpi.raise(self.handle, *code)
    }

    /// The error for a rank whose block has another length than the call needs.
    #[cold]
    pub fn wrong_length(&self, given: usize, expected: usize) -> Stop {
        let rank = self.rank;
        let text = format!("rank {rank} has a block of {given} bytes, but the counts for it say {expected}");
        Error::blaming(rank, ErrorKind::Mismatch, text).into()
    }
}
