//! Turns the runtime's errors into the exceptions of `tutti_ccl._errors`.

use pyo3::prelude::*;
use tutti_core::{Error, ErrorKind};

/// The exception for `error`.
#[cold]
pub fn exception(error: Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::InvalidArgument => "InvalidArgumentError",
        ErrorKind::Setting => "SettingError",
        ErrorKind::Usage => "UsageError",
        ErrorKind::Mismatch => "MismatchError",
        ErrorKind::PeerLost => "PeerLostError",
        ErrorKind::Timeout => "TimedOutError",
        ErrorKind::Aborted => "AbortedError",
        _ => "Error",
    };
    Python::attach(|py| {
        let made =
            py.import("tutti_ccl._errors").and_then(|it| it.call_method1(class, (error.to_string(), error.rank())));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

/// The exception for an argument that is refused.
#[cold]
pub fn invalid(message: impl Into<String>) -> PyErr {
    exception(Error::new(ErrorKind::InvalidArgument, message))
}

/// An integer argument that may not be negative.
pub fn natural<T: TryFrom<i64>>(name: &str, value: i64) -> PyResult<T> {
    value.try_into().map_err(|_| invalid(format!("{name} is {value}, which is out of range")))
}
