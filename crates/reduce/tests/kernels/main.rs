//! Checks every instruction set that this processor has against a reference that shares no code with the kernels.

mod codecs;
mod conversions;
mod interface;
mod promises;
mod random;
mod reference;
mod support;
