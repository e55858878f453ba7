//! What the library can do on this host.

use std::ffi::CString;
use std::io;
use std::net::IpAddr;
use std::ptr::{null, null_mut};

use crate::abi::*;
use crate::exit;
use crate::library::{Library, setting_up, string};

/// The providers that drive a fabric's own NICs, best first where several drive the same one.
pub const HARDWARE: [&str; 5] = ["cxi", "efa", "opx", "psm2", "verbs"];

/// A provider on one NIC, with its attributes: one `fi_info`.
pub struct Offer {
    pub(crate) library: &'static Library,
    /// A full copy of the `fi_info`, which this offer owns.
    pub(crate) info: *mut Info,
    /// Such as `tcp` or `verbs;ofi_rxm`.
    pub provider: String,
    /// The NIC's name, such as `eth0` or `mlx5_0`.
    pub nic: String,
    /// The NIC's place on the PCI bus, such as `0000:3b:00.0`, if the provider tells.
    pub bus_id: Option<String>,
    /// The protocol on the wire and its version, which both ends must share.
    pub protocol: (u32, u32),
    /// Whether it is software over the kernel's IP interfaces.
    pub is_over_ip: bool,
}

// SAFETY: the description is only read until it is freed, which any thread may do.
unsafe impl Send for Offer {}
// SAFETY: as above.
unsafe impl Sync for Offer {}

impl Library {
    /// One offer for each provider and NIC that can carry messages on reliable unconnected endpoints, best first.
    /// With a `source`, endpoints will have that address.
    pub fn offers(&'static self, provider: Option<&str>, source: Option<IpAddr>) -> io::Result<Vec<Offer>> {
        let provider = provider.map(CString::new).transpose()?;
        let source = source.map(|ip| CString::new(ip.to_string())).transpose()?;
        let (node, flags) = source.as_ref().map_or((null(), 0), |ip| (ip.as_ptr(), FI_SOURCE));
        let _pass = exit::enter_or_fail()?;
        let mut list = null_mut();
        let mut offers = Vec::<Offer>::new();
        // SAFETY: the library allocates the hints with all their attributes, and frees them and the list. The name is
        // ours, and so is taken out first.
        unsafe {
            let hints = (self.dupinfo)(null()).as_mut().ok_or(io::ErrorKind::OutOfMemory)?;
            // Every mode and rule of registration here is one that an endpoint can follow. No order is asked for.
            hints.caps = FI_MSG | FI_TAGGED;
            hints.mode = FI_CONTEXT | FI_CONTEXT2;
            (*hints.ep_attr).r#type = FI_EP_RDM;
            let domain = &mut *hints.domain_attr;
            domain.mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
            domain.threading = FI_THREAD_DOMAIN;
            domain.resource_mgmt = FI_RM_ENABLED;
            domain.control_progress = FI_PROGRESS_MANUAL;
            domain.data_progress = FI_PROGRESS_MANUAL;
            (*hints.fabric_attr).prov_name = provider.as_ref().map_or(null_mut(), |name| name.as_ptr().cast_mut());
            let status = setting_up(|| (self.getinfo)(API_VERSION, node, null(), flags, hints, &mut list));
            (*hints.fabric_attr).prov_name = null_mut();
            (self.freeinfo)(hints);
            if status == -FI_ENODATA {
                return Ok(offers);
            }
            self.check(status, "list its providers")?;
            for info in std::iter::successors(list.as_ref(), |info| info.next.as_ref()) {
                let is_new =
                    |new: &Offer| !offers.iter().any(|it| (&it.provider, &it.nic) == (&new.provider, &new.nic));
                offers.extend(Offer::copy(self, info).ok().filter(is_new));
            }
            (self.freeinfo)(list);
        }
        Ok(offers)
    }
}

impl Offer {
    /// # Safety
    /// `info` must have come from the library's list.
    pub(crate) unsafe fn copy(library: &'static Library, info: *const Info) -> io::Result<Self> {
        // SAFETY: such a description has all its attributes, but perhaps no NIC's.
        unsafe {
            let info = (library.dupinfo)(info).as_mut().ok_or(io::ErrorKind::OutOfMemory)?;
            let bus = info.nic.as_ref().and_then(|nic| nic.bus_attr.as_ref()).filter(|bus| bus.bus_type == FI_BUS_PCI);
            let bus_id = bus.map(|BusAttr { attr: pci, .. }| {
                format!("{:04x}:{:02x}:{:02x}.{:x}", pci.domain_id, pci.bus_id, pci.device_id, pci.function_id)
            });
            let mut offer = Self {
                library,
                provider: string((*info.fabric_attr).prov_name),
                nic: string((*info.domain_attr).name),
                bus_id,
                protocol: ((*info.ep_attr).protocol, (*info.ep_attr).protocol_version),
                is_over_ip: (FI_SOCKADDR..=FI_SOCKADDR_IN6).contains(&info.addr_format),
                info,
            };
            offer.is_over_ip &= !HARDWARE.contains(&offer.core());
            Ok(offer)
        }
    }

    /// A copy of the offer.
    pub fn try_clone(&self) -> io::Result<Self> {
        // SAFETY: it is a copy of one from the library's list.
        unsafe { Self::copy(self.library, self.info) }
    }

    /// The NIC's name in sysfs. Some providers add the kind of endpoint to it.
    pub fn device(&self) -> &str {
        ["-rdm", "-dgram"].into_iter().find_map(|kind| self.nic.strip_suffix(kind)).unwrap_or(&self.nic)
    }

    /// Whether it is one of 1.17's `tcp` and `shm`. The first crashes when a connection closes in the midst of a
    /// message, and the second hangs once a peer is lost.
    pub fn is_unsound(&self) -> bool {
        self.library.is_before(1, 18) && matches!(self.core(), "tcp" | "shm")
    }

    /// The provider without the layers on top of it: `verbs` for `verbs;ofi_rxm`.
    pub fn core(&self) -> &str {
        self.provider.split(';').next().unwrap_or_default()
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        // SAFETY: it is this offer's own.
        unsafe { (self.library.freeinfo)(self.info) };
    }
}
