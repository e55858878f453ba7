//! The few calls of libpmix that Tutti makes. The layouts are those of the PMIx standard's ABI.

use std::error::Error as _;
use std::ffi::{CStr, CString, c_char, c_int};
use std::path::Path;
use std::ptr::{self, NonNull};
use std::slice;
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

use crate::MAX_TICKET;
use crate::error::{Error, Result};

const SUCCESS: c_int = 0;
const NO_SUCH_PROCESS: c_int = -17;
const TIMEOUT: c_int = -24;
const NOT_FOUND: c_int = -46;

const STRING: u16 = 3;
const INT: u16 = 6;
const UINT32: u16 = 14;
const BYTES: u16 = 27;

/// In place of a rank, for what is said of the whole job.
const WILDCARD: u32 = u32::MAX - 1;

const GLOBAL_SCOPE: u8 = 3;

#[repr(C)]
#[derive(Clone, Copy)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Bytes {
    start: *const u8,
    length: usize,
}

#[repr(C)]
union Data {
    integer: c_int,
    string: *mut u8,
    bytes: Bytes,
    whole: [usize; 3],
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

/// A published name, and room for its publisher and value.
#[repr(C)]
struct Publication {
    publisher: Process,
    key: [u8; 512],
    value: Value,
}

impl Info {
    /// `name` must be shorter than a key.
    fn new(name: &CStr, kind: u16, data: Data) -> Self {
        let mut key = [0; 512];
        key[..name.count_bytes()].copy_from_slice(name.to_bytes());
        Self { key, flags: 0, value: Value { kind, data } }
    }
}

#[derive(Clone, Copy)]
pub struct Pmix {
    init: unsafe extern "C" fn(*mut Process, *const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    get: unsafe extern "C" fn(*const Process, *const c_char, *const Info, usize, *mut *mut Value) -> c_int,
    publish: unsafe extern "C" fn(*const Info, usize) -> c_int,
    look_up: unsafe extern "C" fn(*mut Publication, usize, *const Info, usize) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    initialized: unsafe extern "C" fn() -> c_int,
    version: unsafe extern "C" fn() -> *const c_char,
    describe: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Pmix {
    pub fn load(path: &Path, only_if_loaded: bool) -> Result<Self> {
        // Release 3 has plug-ins that expect the library's symbols to be global. It is never unloaded, which
        // keeps the function pointers valid.
        let flags = RTLD_LAZY | RTLD_GLOBAL | libc::RTLD_NODELETE | if only_if_loaded { libc::RTLD_NOLOAD } else { 0 };
        // SAFETY: the user or the launcher vouches that this is libpmix, whose functions have these signatures.
        let load = || unsafe {
            let library = Library::open(Some(path), flags)?;
            Ok(Self {
                init: *library.get(c"PMIx_Init")?,
                put: *library.get(c"PMIx_Put")?,
                commit: *library.get(c"PMIx_Commit")?,
                get: *library.get(c"PMIx_Get")?,
                publish: *library.get(c"PMIx_Publish")?,
                look_up: *library.get(c"PMIx_Lookup")?,
                finalize: *library.get(c"PMIx_Finalize")?,
                initialized: *library.get(c"PMIx_Initialized")?,
                version: *library.get(c"PMIx_Get_version")?,
                describe: *library.get(c"PMIx_Error_string")?,
            })
        };
        load().map_err(|error: libloading::Error| Error::new(error.source().unwrap_or(&error).to_string()))
    }

    pub fn is_in_use(&self) -> bool {
        // SAFETY: this may be called at any time.
        unsafe { (self.initialized)() != 0 }
    }

    /// The first number in a string such as `3.2.5a1` or `OpenPMIx 5.0.8 (...)`.
    pub fn release(&self) -> Option<u32> {
        // SAFETY: this may be called at any time, and returns a static string.
        let version = unsafe { CStr::from_ptr((self.version)()) }.to_string_lossy();
        version.split(|letter: char| !letter.is_ascii_digit()).find_map(|digits| digits.parse().ok())
    }

    /// Connects to `server`, or else to the one that the environment names.
    pub fn init(self, server: Option<CString>) -> Result<Session> {
        let mut own = Process { namespace: [0; 256], rank: 0 };
        let mut server = server.map(CString::into_bytes_with_nul);
        let option = server.as_mut().map(|uri| Info::new(c"pmix.srvr.uri", STRING, Data { string: uri.as_mut_ptr() }));
        let (options, count) = option.as_ref().map_or((ptr::null(), 0), |option| (ptr::from_ref(option), 1));
        // SAFETY: `own` is writable, and so is the string, which the library splits in place and does not keep.
        self.check("PMIx_Init", unsafe { (self.init)(&mut own, options, count) })?;
        Ok(Session { pmix: self, own })
    }

    fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: the function returns a static string for every number.
        let name = unsafe { CStr::from_ptr((self.describe)(status)) };
        Err(Error::new(format!("{call} failed with {} ({status})", name.to_string_lossy())))
    }
}

/// One count of `PMIx_Init`.
pub struct Session {
    pmix: Pmix,
    own: Process,
}

impl Session {
    pub fn put(&self, key: &CStr, bytes: &[u8]) -> Result<()> {
        let mut value =
            Value { kind: BYTES, data: Data { bytes: Bytes { start: bytes.as_ptr(), length: bytes.len() } } };
        // SAFETY: the library is initialised, and copies the key and the bytes without changing them.
        self.pmix.check("PMIx_Put", unsafe { (self.pmix.put)(GLOBAL_SCOPE, key.as_ptr(), &mut value) })
    }

    pub fn rank(&self) -> u32 {
        self.own.rank
    }

    /// The job's name, of at most 256 bytes, in ASCII.
    pub fn namespace(&self) -> String {
        self.own.namespace.iter().take_while(|&&byte| byte != 0).map(|&byte| char::from(byte.min(127))).collect()
    }

    pub fn publish(&self, key: &CStr, bytes: &[u8]) -> Result<()> {
        let entry = Info::new(key, BYTES, Data { bytes: Bytes { start: bytes.as_ptr(), length: bytes.len() } });
        // SAFETY: the library is initialised, and only reads the entry.
        self.pmix.check("PMIx_Publish", unsafe { (self.pmix.publish)(&entry, 1) })
    }

    /// Fetches a published ticket, without waiting for it.
    pub fn look_up(&self, key: &CStr) -> Result<Option<Vec<u8>>> {
        let blank = Info::new(key, 0, Data { whole: [0; 3] });
        let mut entry =
            Publication { publisher: Process { namespace: [0; 256], rank: 0 }, key: blank.key, value: blank.value };
        // SAFETY: the library is initialised, the entry is writable, and the list of options is empty.
        match unsafe { (self.pmix.look_up)(&mut entry, 1, ptr::null(), 0) } {
            NOT_FOUND => return Ok(None),
            status => self.pmix.check("PMIx_Lookup", status)?,
        }
        // SAFETY: a successful call hands over what the value points to.
        let ticket = unsafe { take_bytes(entry.value) };
        ticket.map(Some).ok_or_else(|| Error::new(format!("what is published as {key:?} is not a ticket")))
    }

    pub fn job_size(&self) -> Result<u32> {
        let job = Process { rank: WILDCARD, ..self.own };
        let mut value = ptr::null_mut();
        // SAFETY: the library is initialised, and every pointer is valid for the call.
        let status = unsafe { (self.pmix.get)(&job, c"pmix.job.size".as_ptr(), ptr::null(), 0, &mut value) };
        self.pmix.check("PMIx_Get of the job's size", status)?;
        // SAFETY: a successful call hands over a value from `malloc`, whose union is read as its kind says.
        let size = NonNull::new(value).and_then(|value| unsafe {
            let Value { kind, data } = value.read();
            libc::free(value.as_ptr().cast());
            (kind == UINT32).then(|| data.integer.cast_unsigned())
        });
        size.ok_or_else(|| Error::new("the job's size is not a 32-bit number"))
    }

    pub fn commit(&self) -> Result<()> {
        // SAFETY: the library is initialised.
        self.pmix.check("PMIx_Commit", unsafe { (self.pmix.commit)() })
    }

    /// Fetches the bytes, no more than a ticket has, that `rank` has committed. The server may or may not wait for it,
    /// up to about `patience`.
    pub fn get(&self, rank: u32, key: &CStr, patience: Duration) -> Result<Option<Vec<u8>>> {
        // To PMIx, zero seconds are forever.
        let seconds = patience.as_secs().clamp(1, c_int::MAX as u64) as c_int;
        let options = [Info::new(c"pmix.timeout", INT, Data { integer: seconds })];
        let process = Process { rank, ..self.own };
        let mut value = ptr::null_mut();
        // SAFETY: the library is initialised, and every pointer is valid for the call.
        match unsafe { (self.pmix.get)(&process, key.as_ptr(), options.as_ptr(), options.len(), &mut value) } {
            TIMEOUT | NOT_FOUND | NO_SUCH_PROCESS => return Ok(None),
            status => self.pmix.check("PMIx_Get", status)?,
        }
        // SAFETY: a successful call hands over a value from `malloc`, which is moved out before it is freed.
        let ticket = NonNull::new(value).and_then(|value| unsafe {
            let ticket = take_bytes(value.read());
            libc::free(value.as_ptr().cast());
            ticket
        });
        ticket.map(Some).ok_or_else(|| Error::new(format!("what rank {rank} has under {key:?} is not a ticket")))
    }
}

/// # Safety
/// The caller owns the bytes that `value` points to, which come from `malloc`.
unsafe fn take_bytes(value: Value) -> Option<Vec<u8>> {
    if value.kind != BYTES {
        return None;
    }
    // SAFETY: by the contract; the union is read as its kind says, and the bytes are copied before they are freed.
    unsafe {
        let Bytes { start, length } = value.data.bytes;
        let fits = !start.is_null() && (1..=MAX_TICKET).contains(&length);
        let ticket = fits.then(|| slice::from_raw_parts(start, length).to_vec());
        libc::free(start.cast_mut().cast());
        ticket
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // SAFETY: this undoes the session's own `PMIx_Init`.
        unsafe { (self.pmix.finalize)(ptr::null(), 0) };
    }
}
