//! What all of a process's communicators share.

mod control;
pub(crate) mod exit;
mod hub;
mod peer;
pub(crate) mod progress;

pub(crate) use control::Password;
pub(crate) use hub::Hub;
pub(crate) use peer::Process;
