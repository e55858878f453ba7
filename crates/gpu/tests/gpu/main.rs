//! The GPU engine, whose kernel NVRTC compiles and the mock driver runs. With `TUTTI_TEST_GPU=1` the same tests, with
//! more cases, use real GPUs; give them `--test-threads 1`.

mod cases;
mod collectives;
mod faults;
mod fences;
mod holding;
mod job;
mod memory;
mod places;
mod streams;
