//! Where in the machine a GPU is.

use std::ffi::{CStr, c_int};

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::api::{call, get};
use crate::constants::*;
use crate::device::Device;
use crate::error::{Error, Result};

/// What CUDA says of a GPU without a context on it.
#[derive(Clone, Debug)]
pub struct Site {
    /// Its PCI address.
    pub bus_id: String,
    /// Its compute capability, such as 90 for 9.0.
    pub capability: u32,
    /// The NUMA node that its memory is, if that is one.
    pub memory_node: Option<u32>,
}

impl Site {
    /// Starts CUDA, and asks about the visible GPU with this number.
    pub fn of(ordinal: usize) -> Result<Self> {
        let count = Device::count()?;
        if ordinal >= count {
            return Err(Error::new(format!("there is no GPU {ordinal}: this process sees {count}")));
        }
        let ordinal = ordinal as c_int;
        let mut text = [0; 32];
        // SAFETY: the ordinal is in range, and the driver is told how much room there is.
        unsafe { call!(cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), text.len() as c_int, ordinal)) }?;
        // SAFETY: the ordinal is in range.
        let attribute = |which| unsafe { get!(cuDeviceGetAttribute(which, ordinal)) };
        // Drivers before CUDA 12.2 refuse these two.
        let is_node = attribute(CU_DEVICE_ATTRIBUTE_NUMA_CONFIG).is_ok_and(|it| it == CU_DEVICE_NUMA_CONFIG_NUMA_NODE);
        let node = attribute(CU_DEVICE_ATTRIBUTE_NUMA_ID).ok().filter(|_| is_node);
        let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(Self {
            bus_id: string(&text),
            capability: (major * 10 + minor) as u32,
            memory_node: node.and_then(|node| node.try_into().ok()),
        })
    }

    /// Whether the process has CUDA's driver in memory, which is much quicker to ask than to load it.
    pub fn is_driver_loaded() -> bool {
        // SAFETY: nothing is loaded, so no initialiser runs.
        unsafe { Library::open(Some("libcuda.so.1"), RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok()
    }
}

/// The text that a library has left in `buffer`.
pub(crate) fn string(buffer: &[u8]) -> String {
    CStr::from_bytes_until_nul(buffer).unwrap_or_default().to_string_lossy().into()
}
