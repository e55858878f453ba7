//! The parts of CUDA's driver, of NVRTC and of NVML that Tutti uses. Each is loaded when first needed, so a program
//! builds and runs without them, and their absence is an [`Error`].
//!
//! The functions are declared here, not taken from a crate, so that a missing library or symbol is never a panic and
//! NVRTC can be loaded from a path. Everything works in a GPU's primary context, which CUDA's runtime uses too.

mod api;
mod device;
mod error;
mod memory;
mod module;
mod nvml;
mod nvrtc;
mod site;
mod stream;

pub use device::{Current, Device, Entered};
pub use error::{Error, Result, loader_message};
pub use memory::{DeviceMemory, Imported, IpcHandle, MemoryKind, PinnedMemory, Registered};
pub use module::{Function, Module};
pub use nvml::{NvlinkEnd, Nvml, NvmlGpu};
pub use nvrtc::Nvrtc;
pub use site::Site;
pub use stream::{Event, Graph, OwnedStream, Stream};
