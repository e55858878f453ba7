//! The loaded library, and the few functions that it exports.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::path::Path;
use std::sync::{Mutex, OnceLock, PoisonError};

use crate::abi::{API_VERSION, Fabric, FabricAttr, Info, Opaque};
use crate::signals;

const SYSTEM_LIBRARY: &str = "libfabric.so.1";

/// Providers' variables, with the values that they get unless the user has set them.
const DEFAULTS: [(&CStr, &CStr); 4] = [
    // Otherwise a fork may abort the process, or cut its NIC off from its buffers.
    (c"FI_EFA_FORK_SAFE", c"1"),
    (c"CXI_FORK_SAFE", c"1"),
    // Otherwise the process aborts when many peers have used up the NIC's list of unmatched messages.
    (c"FI_CXI_RX_MATCH_MODE", c"hybrid"),
    // Otherwise each connection over `verbs` pins 2 MiB of its own.
    (c"FI_OFI_RXM_USE_SRX", c"1"),
];

/// Libfabric. A process has one, which is never unloaded.
pub struct Library {
    name: String,
    version: u32,
    pub(crate) getinfo:
        unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const Info, *mut *mut Info) -> c_int,
    pub(crate) dupinfo: unsafe extern "C" fn(*const Info) -> *mut Info,
    pub(crate) freeinfo: unsafe extern "C" fn(*mut Info),
    pub(crate) fabric: unsafe extern "C" fn(*mut FabricAttr, *mut *mut Fabric, Opaque) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

/// The kind of an error that no peer can have caused.
pub const LOCAL: io::ErrorKind = io::ErrorKind::QuotaExceeded;

/// An error of that kind.
#[cold]
pub fn local(cause: impl ToString) -> io::Error {
    io::Error::new(LOCAL, cause.to_string())
}

/// The NICs for InfiniBand, RoCE, EFA, Omni-Path or Slingshot that the sysfs at `root` shows. Emulated ones have no
/// device.
pub fn devices(root: &Path) -> Vec<String> {
    let classes = ["infiniband", "cxi"].into_iter().filter_map(|class| root.join("class").join(class).read_dir().ok());
    let real = classes.flatten().flatten().filter(|entry| entry.path().join("device").exists());
    real.map(|entry| entry.file_name().to_string_lossy().into()).collect()
}

/// Runs a call that loads the library, starts a provider or opens an endpoint.
pub(crate) fn setting_up<T>(call: impl FnOnce() -> T) -> T {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    signals::preserving(call)
}

/// # Safety
/// `text` must be null or a C string.
pub(crate) unsafe fn string(text: *const c_char) -> String {
    // SAFETY: passed on from the caller.
    if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into() }
}

fn loader_error() -> io::Error {
    // SAFETY: the loader gives null or this thread's message.
    io::Error::other(format!("cannot load libfabric: {}", unsafe { string(libc::dlerror()) }))
}

/// # Safety
/// `T` must be the function's type in that version.
unsafe fn function<T>(handle: *mut c_void, name: &CStr, version: &CStr) -> io::Result<T> {
    // SAFETY: the handle is open, and the caller vouches for the type.
    unsafe {
        // Structures grow, so the newest version of a function, which `dlsym` gives, may expect longer ones.
        #[cfg(target_env = "gnu")]
        let address = libc::dlvsym(handle, name.as_ptr(), version.as_ptr());
        #[cfg(not(target_env = "gnu"))]
        let address = (version, libc::dlsym(handle, name.as_ptr())).1;
        if address.is_null() { Err(loader_error()) } else { Ok(std::mem::transmute_copy(&address)) }
    }
}

impl Library {
    /// The library at `path`. Without one, that which has been loaded before, or else the system's.
    pub fn load(path: Option<&str>) -> io::Result<&'static Self> {
        static LOADED: OnceLock<Library> = OnceLock::new();
        let library = match LOADED.get() {
            Some(library) => library,
            None => setting_up(|| Self::open(path.unwrap_or(SYSTEM_LIBRARY))).map(|it| LOADED.get_or_init(|| it))?,
        };
        match path.filter(|&path| path != library.name) {
            Some(path) => Err(io::Error::other(format!("cannot load {path}: this process has {}", library.name))),
            None => Ok(library),
        }
    }

    fn open(name: &str) -> io::Result<Self> {
        // SAFETY: the user has asked for this library, and the types are those of its headers.
        unsafe {
            // Providers have no other way to be told these.
            DEFAULTS.iter().for_each(|(name, value)| _ = libc::setenv(name.as_ptr(), value.as_ptr(), 0));
            let handle = libc::dlopen(CString::new(name)?.as_ptr(), libc::RTLD_NOW | libc::RTLD_NODELETE);
            if handle.is_null() {
                return Err(loader_error());
            }
            crate::exit::watch();
            let version = function::<unsafe extern "C" fn() -> u32>(handle, c"fi_version", c"FABRIC_1.0")?();
            if version < API_VERSION {
                return Err(io::Error::other(format!("{name} is version {}, but 1.17 is the least", dotted(version))));
            }
            Ok(Self {
                name: name.into(),
                version,
                getinfo: function(handle, c"fi_getinfo", c"FABRIC_1.3")?,
                dupinfo: function(handle, c"fi_dupinfo", c"FABRIC_1.3")?,
                freeinfo: function(handle, c"fi_freeinfo", c"FABRIC_1.3")?,
                fabric: function(handle, c"fi_fabric", c"FABRIC_1.1")?,
                strerror: function(handle, c"fi_strerror", c"FABRIC_1.0")?,
            })
        }
    }

    /// Such as `1.17`.
    pub fn version(&self) -> String {
        dotted(self.version)
    }

    pub(crate) fn is_before(&self, major: u32, minor: u32) -> bool {
        self.version < (major << 16 | minor)
    }

    /// The error for the positive `code`, which came of trying to do what `purpose` says.
    #[cold]
    pub(crate) fn error(&self, code: c_int, purpose: &str) -> io::Error {
        // SAFETY: it gives a static string for any number.
        let text = unsafe { string((self.strerror)(code)) };
        let is_shortage = matches!(code, libc::ENOMEM | libc::EMFILE | libc::ENFILE | libc::ENOSPC);
        let kind = if is_shortage { LOCAL } else { io::ErrorKind::Other };
        io::Error::new(kind, format!("libfabric cannot {purpose}: {text}"))
    }

    pub(crate) fn check(&self, status: c_int, purpose: &str) -> io::Result<()> {
        if status < 0 { Err(self.error(-status, purpose)) } else { Ok(()) }
    }
}

fn dotted(version: u32) -> String {
    format!("{}.{}", version >> 16, version & 0xffff)
}
