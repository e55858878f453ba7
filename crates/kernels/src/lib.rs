//! Tutti's element types and reduction kernels.
