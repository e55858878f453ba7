//! A transformer, and its training step as Megatron-LM runs it.
//!
//! A [`Model`] is the shape, and a [`Training`] the choices. With the sizes of the groups they make a [`Plan`], which
//! gives the memory and the step's tasks.

mod config;
mod kernels;
mod layers;
mod memory;
mod plan;
mod shape;
mod tasks;
mod training;

pub use memory::Memory;
pub use plan::Plan;
pub use shape::{Latent, Model};
pub use tasks::Forecast;
pub use training::{Precision, Recompute, Sharding, Training};
