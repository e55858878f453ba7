//! NCCL's C API on Tutti.
