//! What lives in shared memory, and the protocols by which ranks use it.

pub mod arena;
pub mod board;
pub mod directory;
mod fork;
pub mod heap;
pub mod lease;
mod lending;
pub mod link;
pub mod mailbox;
pub mod member;
pub mod memory;
pub mod notifier;
pub mod numa;
mod post;
pub mod process;
pub mod publisher;
pub mod ring;
pub mod slot;
mod sync;
mod warm;
