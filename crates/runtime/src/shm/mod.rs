//! What lives in shared memory, and the protocols by which ranks use it.

pub(crate) mod arena;
pub(crate) mod bell;
pub(crate) mod board;
mod fork;
pub(crate) mod heap;
pub(crate) mod homes;
pub mod lease;
pub(crate) mod link;
pub(crate) mod readings;
pub(crate) mod ring;
pub(crate) mod slot;
mod sync;
pub(crate) mod track;
mod warm;
