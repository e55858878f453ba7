//! NVIDIA's management library, which knows every GPU that the process may open, and their links.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::OnceLock;

use libloading::Library;

use crate::abi::{Handle, constants, functions, structure};
use crate::error::{Error, Result, loader_message};
use crate::site::string;

/// More than any GPU has. Asking about a link that does not exist is only refused.
const MAX_NVLINKS: c_uint = 36;

constants! {
    NVML_FI_DEV_C2C_LINK_COUNT: u32 = 170;
    NVML_FI_DEV_C2C_LINK_GET_MAX_BW: u32 = 172;
    NVML_FEATURE_ENABLED: c_int = 1;
    NVML_NVLINK_DEVICE_TYPE_GPU: c_int = 0;
    NVML_NVLINK_DEVICE_TYPE_IBMNPU: c_int = 1;
    NVML_NVLINK_DEVICE_TYPE_SWITCH: c_int = 2;
}

structure! {
    #[derive(Default)]
    PciInfo = "nvmlPciInfo_t" {
        old_bus_id: [u8; 16] = "busIdLegacy",
        domain: c_uint = "domain",
        bus: c_uint = "bus",
        device: c_uint = "device",
        device_id: c_uint = "pciDeviceId",
        subsystem_id: c_uint = "pciSubSystemId",
        bus_id: [u8; 32] = "busId",
    }
}

structure! {
    /// Its value is a union, of which all fields that are read here use the first word.
    #[derive(Default)]
    Field = "nvmlFieldValue_t" {
        id: u32 = "fieldId",
        scope: u32 = "scopeId",
        time: i64 = "timestamp",
        latency: i64 = "latencyUsec",
        value_type: c_int = "valueType",
        status: c_int = "nvmlReturn",
        value: [u32; 2] = "value",
    }
}

functions! {
    Functions {
        nvmlInit_v2();
        nvmlShutdown();
        nvmlDeviceGetCount_v2(*mut c_uint);
        nvmlDeviceGetHandleByIndex_v2(c_uint, *mut Handle);
        nvmlDeviceGetPciInfo_v3(Handle, *mut PciInfo);
        nvmlDeviceGetName(Handle, *mut u8, c_uint);
        nvmlDeviceGetUUID(Handle, *mut u8, c_uint);
        nvmlDeviceGetCudaComputeCapability(Handle, *mut c_int, *mut c_int);
        nvmlDeviceGetNvLinkState(Handle, c_uint, *mut c_int);
        nvmlDeviceGetNvLinkRemoteDeviceType(Handle, c_uint, *mut c_int);
        nvmlDeviceGetNvLinkRemotePciInfo_v2(Handle, c_uint, *mut PciInfo);
        nvmlDeviceGetFieldValues(Handle, c_int, *mut Field);
    }
}

/// The library, loaded.
pub struct Nvml {
    functions: Functions,
    explain: unsafe extern "C" fn(c_int) -> *const c_char,
    /// Older drivers lack it.
    numa_node: Option<unsafe extern "C" fn(Handle, *mut c_uint) -> c_int>,
}

/// What an NVLink leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NvlinkEnd {
    /// Another GPU.
    Gpu,
    /// A POWER processor.
    Cpu,
    /// An NVSwitch.
    Switch,
}

/// What NVML says of a GPU.
#[derive(Clone, Debug)]
pub struct NvmlGpu {
    /// Its PCI address.
    pub bus_id: String,
    /// Its product name.
    pub name: Option<String>,
    /// Such as `GPU-5f1e…`.
    pub uuid: Option<String>,
    /// Its compute capability, such as 90 for 9.0.
    pub capability: Option<u32>,
    /// The NUMA node that its memory is, if that is one.
    pub memory_node: Option<u32>,
    /// Each active link, with the address of its far end if that is shown.
    pub nvlinks: Vec<(NvlinkEnd, Option<String>)>,
    /// The bandwidth of its coherent link to the CPU, in MB/s.
    pub c2c_mbyte: Option<u64>,
}

impl Nvml {
    /// Gives nothing if the machine does not have the library.
    pub fn load() -> Option<Result<&'static Self>> {
        static NVML: OnceLock<Option<Result<Nvml>>> = OnceLock::new();
        let resolve = |library: Library| {
            // SAFETY: the signatures are those of the library's header, and `Functions` never unloads it.
            let (explain, numa_node) = unsafe {
                (*library.get("nvmlErrorString")?, library.get("nvmlDeviceGetNumaNodeId").ok().map(|it| *it))
            };
            Ok(Self { functions: Functions::new(library)?, explain, numa_node })
        };
        let too_old = |error| Error::new(format!("NVML is too old: {}", loader_message(&error)));
        // SAFETY: the library's initialisers are fit to run in any program.
        let load = || Some(resolve(unsafe { Library::new("libnvidia-ml.so.1") }.ok()?).map_err(too_old));
        NVML.get_or_init(load).as_ref().map(|loaded| loaded.as_ref().map_err(Clone::clone))
    }

    fn check(&self, doing: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any status.
        let meaning = unsafe { CStr::from_ptr((self.explain)(status)) };
        Err(Error::new(format!("NVML cannot {doing}: {}", meaning.to_string_lossy())))
    }

    /// Each GPU, or why it cannot be asked about.
    pub fn gpus(&self) -> Result<Vec<Result<NvmlGpu>>> {
        let api = &self.functions;
        let mut count = 0;
        // SAFETY: the library counts its starts, so the program's own use of it goes on. No handle outlives this one.
        unsafe {
            self.check("start", (api.nvmlInit_v2)())?;
            let counted = self.check("count the GPUs", (api.nvmlDeviceGetCount_v2)(&mut count));
            let gpus = counted.map(|()| (0..count).map(|index| self.gpu(index)).collect());
            (api.nvmlShutdown)();
            gpus
        }
    }

    /// # Safety
    /// The library must have been started.
    unsafe fn gpu(&self, index: c_uint) -> Result<NvmlGpu> {
        let api = &self.functions;
        let mut gpu = 0;
        let mut pci = PciInfo::default();
        let mut major = 0;
        let mut minor = 0;
        let mut node = 0;
        let mut fields =
            [NVML_FI_DEV_C2C_LINK_COUNT, NVML_FI_DEV_C2C_LINK_GET_MAX_BW].map(|id| Field { id, ..Field::default() });
        // SAFETY: the handle is the library's own, and every pointer is to room of the size that it expects or is told.
        unsafe {
            self.check(&format!("open its GPU {index}"), (api.nvmlDeviceGetHandleByIndex_v2)(index, &mut gpu))?;
            self.check(&format!("locate its GPU {index}"), (api.nvmlDeviceGetPciInfo_v3)(gpu, &mut pci))?;
            let [name, uuid] = [api.nvmlDeviceGetName, api.nvmlDeviceGetUUID].map(|ask| {
                let mut text = [0; 96];
                (ask(gpu, text.as_mut_ptr(), text.len() as c_uint) == 0).then(|| string(&text))
            });
            let has_capability = (api.nvmlDeviceGetCudaComputeCapability)(gpu, &mut major, &mut minor) == 0;
            let is_node = self.numa_node.is_some_and(|ask| ask(gpu, &mut node) == 0);
            let has_c2c = (api.nvmlDeviceGetFieldValues)(gpu, 2, fields.as_mut_ptr()) == 0
                && fields.iter().all(|field| field.status == 0 && field.value[0] > 0);
            Ok(NvmlGpu {
                bus_id: string(&pci.bus_id),
                name,
                uuid,
                capability: has_capability.then_some((major * 10 + minor) as u32),
                memory_node: Some(node).filter(|&node| is_node && node as c_int >= 0),
                nvlinks: (0..MAX_NVLINKS).filter_map(|link| self.nvlink(gpu, link)).collect(),
                c2c_mbyte: has_c2c.then(|| fields.iter().map(|field| u64::from(field.value[0])).product()),
            })
        }
    }

    /// # Safety
    /// `gpu` must be a live handle.
    unsafe fn nvlink(&self, gpu: Handle, link: c_uint) -> Option<(NvlinkEnd, Option<String>)> {
        let api = &self.functions;
        let mut is_active = 0;
        let mut kind = -1;
        let mut pci = PciInfo::default();
        // SAFETY: every pointer is to room of the size that the library expects.
        let is_shown = unsafe {
            if (api.nvmlDeviceGetNvLinkState)(gpu, link, &mut is_active) != 0 || is_active != NVML_FEATURE_ENABLED {
                return None;
            }
            (api.nvmlDeviceGetNvLinkRemoteDeviceType)(gpu, link, &mut kind);
            (api.nvmlDeviceGetNvLinkRemotePciInfo_v2)(gpu, link, &mut pci) == 0
        };
        // A virtual machine does not see the switches, whose address is then all ones.
        let target = is_shown.then(|| string(&pci.bus_id)).filter(|it| !it.to_ascii_lowercase().ends_with("ff:ff.0"));
        let end = match kind {
            NVML_NVLINK_DEVICE_TYPE_GPU => NvlinkEnd::Gpu,
            NVML_NVLINK_DEVICE_TYPE_IBMNPU => NvlinkEnd::Cpu,
            NVML_NVLINK_DEVICE_TYPE_SWITCH => NvlinkEnd::Switch,
            _ if target.is_some() => NvlinkEnd::Gpu,
            _ => NvlinkEnd::Switch,
        };
        Some((end, target))
    }
}
