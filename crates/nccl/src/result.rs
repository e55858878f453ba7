//! Result codes, their texts, and the edge at which errors and panics become codes.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tutti_core::{Error, ErrorKind};

use crate::environment;

pub type Result<T> = std::result::Result<T, Error>;

/// `ncclResult_t`.
pub type Code = c_int;

pub const SUCCESS: Code = 0;
const UNHANDLED_CUDA_ERROR: Code = 1;
const SYSTEM_ERROR: Code = 2;
const INTERNAL_ERROR: Code = 3;
const INVALID_ARGUMENT: Code = 4;
const INVALID_USAGE: Code = 5;
const REMOTE_ERROR: Code = 6;
pub const IN_PROGRESS: Code = 7;
const TIMEOUT: Code = 8;

static LATEST_IN_PROCESS: Mutex<String> = Mutex::new(String::new());

thread_local! {
    /// Ranks that are threads each want their own error.
    static LATEST: RefCell<Option<String>> = const { RefCell::new(None) };
    /// What `ncclGetLastError` last lent out.
    static LENT: RefCell<CString> = RefCell::default();
}

/// A pointer through which a result is returned.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// How far a call has got when it returns.
pub enum Progress {
    Complete,
    /// `ncclCommGetAsyncError` tells when and how it ends.
    Continuing,
}

impl From<()> for Progress {
    fn from((): ()) -> Self {
        Self::Complete
    }
}

/// Runs the body of an exported function.
#[inline(always)]
pub fn export<T: Into<Progress>>(body: impl FnOnce() -> Result<T>) -> Code {
    match catch_unwind(AssertUnwindSafe(|| body().map(T::into))) {
        Ok(Ok(Progress::Complete)) => SUCCESS,
        Ok(Ok(Progress::Continuing)) => IN_PROGRESS,
        Ok(Err(error)) => report(&error),
        Err(panic) => report_panic(&*panic),
    }
}

/// Returns what `value` gives through the argument called `name`.
pub fn answer<T>(out: Out<'_, T>, name: &str, value: impl FnOnce() -> Result<T>) -> Code {
    export(|| {
        required(out, name)?.write(value()?);
        Ok(())
    })
}

/// The error's code. Its text is kept for `ncclGetLastError`.
#[cold]
pub fn report(error: &Error) -> Code {
    remember(error.to_string());
    match error.kind() {
        ErrorKind::InvalidArgument => INVALID_ARGUMENT,
        ErrorKind::Setting | ErrorKind::Usage | ErrorKind::Mismatch | ErrorKind::Aborted => INVALID_USAGE,
        ErrorKind::PeerLost => REMOTE_ERROR,
        ErrorKind::Timeout => TIMEOUT,
        ErrorKind::System => SYSTEM_ERROR,
        ErrorKind::Cuda => UNHANDLED_CUDA_ERROR,
        _ => INTERNAL_ERROR,
    }
}

#[cold]
fn report_panic(panic: &(dyn Any + Send)) -> Code {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    remember(format!("internal error: {}", text.unwrap_or("the library panicked")));
    INTERNAL_ERROR
}

fn remember(text: String) {
    // A watchdog asks for the same error again and again.
    if std::mem::replace(&mut *lock(&LATEST_IN_PROCESS), text.clone()) != text {
        environment::log_failure(&text);
    }
    // A call from an exit handler finds the thread's storage gone.
    let _ = LATEST.try_with(|latest| latest.replace(Some(text)));
}

/// Locks a value that every update leaves whole, so that a panic elsewhere cannot have spoilt it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cold]
pub fn invalid(message: std::fmt::Arguments<'_>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message.to_string())
}

#[cold]
pub fn misuse(message: &str) -> Error {
    Error::new(ErrorKind::Usage, message)
}

/// A pointer argument that must not be null.
#[inline]
pub fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| invalid(format_args!("{name} is NULL")))
}

/// An `int` argument that must not be negative.
#[inline]
pub fn natural(value: c_int, name: &str) -> Result<usize> {
    usize::try_from(value).map_err(|_| invalid(format_args!("{name} is {value}, but cannot be negative")))
}

pub fn positive(value: c_int, name: &str) -> Result<usize> {
    if value < 1 {
        return Err(invalid(format_args!("{name} is {value}, but must be at least 1")));
    }
    natural(value, name)
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(result: Code) -> *const c_char {
    let text = match result {
        SUCCESS => c"no error",
        UNHANDLED_CUDA_ERROR => c"unhandled CUDA error (ncclGetLastError has the cause)",
        SYSTEM_ERROR => c"system error (ncclGetLastError has the cause)",
        INTERNAL_ERROR => c"internal error (ncclGetLastError has the cause)",
        INVALID_ARGUMENT => c"invalid argument (ncclGetLastError names it)",
        INVALID_USAGE => c"invalid usage (ncclGetLastError has the cause)",
        REMOTE_ERROR => c"a rank died, left or aborted (ncclGetLastError names it)",
        IN_PROGRESS => c"operation in progress",
        TIMEOUT => c"timeout (ncclGetLastError says what was awaited)",
        _ => c"unknown result code",
    };
    text.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_comm: *const c_void) -> *const c_char {
    let own = LATEST.try_with(|latest| latest.borrow().clone()).ok().flatten();
    let text = own.unwrap_or_else(|| lock(&LATEST_IN_PROCESS).clone());
    let lend = |lent: &RefCell<CString>| {
        lent.replace(CString::new(text.replace('\0', " ")).unwrap_or_default());
        lent.borrow().as_ptr()
    };
    LENT.try_with(lend).unwrap_or(c"".as_ptr())
}
