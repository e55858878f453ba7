//! The crate's error.

use std::ffi::c_int;
use std::fmt;

/// The result of a call into CUDA.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What CUDA refused, and why.
#[derive(Clone, Debug)]
pub struct Error {
    pub(crate) message: String,
    pub(crate) status: Option<c_int>,
}

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), status: None }
    }

    /// Whether a call into the driver failed. Otherwise something is absent, or NVRTC or NVML failed.
    pub fn is_from_driver(&self) -> bool {
        self.status.is_some()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// What the loader said, which `libloading` keeps as the error's source.
pub fn loader_message(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or(error.to_string(), ToString::to_string)
}
