//! The GPU engine, on the stand-in for CUDA. With `TUTTI_TEST_GPU=1` the same tests, with more cases, use real GPUs; give
//! them `--test-threads 1` and `CUDA_DEVICE_MAX_CONNECTIONS=32`.

mod cases;
mod collectives;
mod faults;
mod job;
mod streams;
