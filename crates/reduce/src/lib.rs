//! Tutti's element types, and the loops that reduce and compress them.
//!
//! A [`Kernel`] is chosen once for a [`DataType`], an [`Operation`] and an [`Isa`]. It folds any number of sources
//! into any number of destinations in one pass over memory.
//!
//! ```
//! use tutti_reduce::{DataType, Destination, Factors, Isa, Kernel, Operation, Source, bf16};
//!
//! let inputs = [256.0, 1.0, -256.0].map(bf16::from_f32);
//! let mut sum = bf16::ZERO;
//! let sources = inputs.each_ref().map(|input| Source { data: std::ptr::from_ref(input).cast(), wide: false });
//! let destination = Destination { data: (&raw mut sum).cast(), wide: false };
//!
//! let kernel = Kernel::new(DataType::Bf16, Operation::Sum, Isa::best())?;
//! // SAFETY: each pointer is to one bf16.
//! unsafe { kernel.fold(&sources, &[destination], 1, &Factors::default()) };
//! assert_eq!(sum, bf16::ONE); // Rounding after each addition would give 0.
//! # Ok::<(), tutti_reduce::Unsupported>(())
//! ```
//!
//! # Results
//!
//! Finished results have the same bits on every instruction set, and wherever in a buffer the element lies.
//!
//! - Integers wrap. Their average is the wrapped sum, divided toward zero.
//! - 16- and 8-bit floats are added and multiplied in `f32`, then rounded once, to nearest even.
//! - fp8 saturates: finite inputs give a finite result. Infinities in e5m2 inputs stay infinite.
//! - A NaN wins every minimum and maximum, and -0 is less than +0.
//! - Every finished NaN is the type's positive quiet NaN without a payload.
//!
//! Like all Rust code, the kernels assume the default floating-point environment, which keeps subnormals.
//! [`DefaultFloatMode`] makes sure of it.

mod block;
mod codec;
mod environment;
mod float;
mod format;
mod fp8;
mod isa;
mod kernel;
mod located;
mod loops;
mod operands;
mod rule;
mod single;
mod streaming;
mod target;
mod types;
mod vector;

pub use codec::{Codec, Malformed};
pub use environment::DefaultFloatMode;
pub use fp8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};
pub use isa::Isa;
pub use kernel::{Kernel, Unsupported};
pub use located::Located;
pub use operands::{Destination, Factors, Source};
pub use streaming::copy_streaming;
pub use types::{DataType, Operation};
