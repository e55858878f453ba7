//! Takes an MPI's blocking collectives.
//!
//! A call passes through these modules:
//!
//! 1. [`exports`] has the functions that the program calls.
//! 2. [`communicators`] finds Tutti's communicator for the handle, which [`start`] makes.
//! 3. [`moving`] or [`reducing`] turns the arguments into a call, on buffers from [`staging`]. A call that the
//!    communicator has had before comes from [`translations`] instead.
//! 4. [`taken`] runs it. A call that is not taken goes through [`forward`], and [`report`] counts both kinds.
//!
//! All ranks of a correct program must decide alike whether a call is taken. So the decision depends only on the
//! communicator, on how many collectives it has had, and on a reduction's datatype and operation.

mod arguments;
mod communicators;
mod exports;
mod forward;
mod moving;
mod pairs;
mod reducing;
mod report;
mod staging;
mod start;
mod taken;
mod translations;
