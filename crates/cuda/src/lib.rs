//! The parts of CUDA's driver, of NVRTC and of NVML that Tutti uses. Each is loaded when first needed, so a program
//! builds and runs without them, and their absence is an [`Error`].
//!
//! The functions are declared here, not taken from a crate, so that a missing library or symbol is never a panic and
//! NVRTC can be loaded from a path. Everything works in a GPU's primary context, which CUDA's runtime uses too.

mod abi;
mod api;
mod constants;
mod device;
mod error;
mod graph;
#[cfg(test)]
mod headers;
mod memory;
mod module;
mod nvml;
mod nvrtc;
#[cfg(test)]
mod shape;
mod site;
mod stream;

pub use api::IpcHandle;
pub use device::{Current, Device, Entered, driver_version};
pub use error::{Error, Result, loader_message};
pub use graph::{Capture, Graph, Node};
pub use memory::{DeviceMemory, Imported, MemoryKind, PinnedMemory, Registered};
pub use module::{Function, Module};
pub use nvml::{NvlinkEnd, Nvml, NvmlGpu};
pub use nvrtc::{Image, Nvrtc};
pub use site::Site;
pub use stream::{Event, OwnedStream, Stream};
