//! The MPI that JAX loads through MPItrampoline. It has the functions that XLA calls, and needs no other MPI.
//!
//! MPItrampoline looks every name of its ABI up with the prefix `MPIABI_`, and reads the constants from variables. So
//! this library chooses their values.

mod calls;
mod communicators;
mod constants;
mod errors;
mod pages;
mod unsupported;
