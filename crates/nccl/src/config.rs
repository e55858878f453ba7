//! The versioned structs that carry options. Each is longer in a newer header, and only its start is read.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::NonNull;

use crate::environment::block_limit;
use crate::result::{Code, Result, export, invalid, misuse, positive};

const MAGIC: c_uint = 0xcafe_beef;
/// `NCCL_CONFIG_UNDEF_INT`.
const UNSET: c_int = c_int::MIN;

/// What all of these structs start with.
#[repr(C)]
pub struct Head {
    pub size: usize,
    magic: c_uint,
    version: c_uint,
}

impl Head {
    /// Checks that the struct came from `initializer`, and is at least as long as a `T`.
    pub fn check<T>(&self, initializer: &str) -> Result<()> {
        self.check_with::<T>(MAGIC, initializer)
    }

    fn check_with<T>(&self, magic: c_uint, initializer: &str) -> Result<()> {
        if self.magic != magic || self.size < size_of::<T>() {
            return Err(invalid(format_args!("the struct was not initialised with {initializer}")));
        }
        Ok(())
    }
}

/// `ncclConfig_t` as it first was.
#[repr(C)]
struct FirstConfig {
    head: Head,
    blocking: c_int,
}

/// `ncclConfig_t` as it is since NCCL 2.17. Its later fields tune NCCL's own kernels and networks.
#[repr(C)]
struct ConfigWithBlocks {
    first: [c_int; 5],
    cluster_size: c_int,
    min_blocks: c_int,
    max_blocks: c_int,
}

/// A pointer to a `ncclConfig_t` of any version. It comes from C, which vouches for as many bytes as it says it has.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Config(NonNull<FirstConfig>);

/// What a communicator takes from its config.
#[derive(Clone, Copy)]
pub struct Options {
    /// Whether calls that make communicators wait for the other ranks.
    pub blocks: bool,
    /// The most thread blocks of a kernel.
    pub max_blocks: Option<u32>,
}

impl Default for Options {
    fn default() -> Self {
        Self { blocks: true, max_blocks: None }
    }
}

impl Options {
    /// Those of `config`, or without one these.
    pub fn with(self, config: Option<Config>) -> Result<Self> {
        let Some(Config(config)) = config else { return Ok(self) };
        // SAFETY: every version has these fields.
        let FirstConfig { head, blocking } = unsafe { config.as_ref() };
        head.check::<FirstConfig>("NCCL_CONFIG_INITIALIZER")?;
        let blocks = match *blocking {
            0 => false,
            1 | UNSET => true,
            other => return Err(invalid(format_args!("config.blocking is {other}, but must be 0 or 1"))),
        };
        let has_limit = head.size >= size_of::<ConfigWithBlocks>();
        // SAFETY: the struct is long enough.
        let max_blocks = match has_limit.then(|| unsafe { config.cast::<ConfigWithBlocks>().as_ref() }.max_blocks) {
            None | Some(UNSET) => None,
            Some(most) => Some(block_limit(positive(most, "config.maxCTAs")? as u32)),
        };
        Ok(Self { blocks, max_blocks })
    }
}

/// `ncclCollConfig_t` as it first was.
#[repr(C)]
pub struct CallConfig {
    head: Head,
    extensions: *const c_void,
    block_counts: [c_int; 4],
    algorithms: *const c_char,
    force_algorithms: c_int,
    policy: c_int,
    profiler_tag: u64,
}

/// Checks a call's options, and returns the CUDA event that is to mark its launch, or null.
///
/// # Safety
/// `config` is null, or points to as many bytes as it says.
pub unsafe fn launch_event(config: *const CallConfig) -> Result<*mut c_void> {
    // SAFETY: passed on to the caller.
    let Some(head) = (unsafe { config.cast::<Head>().as_ref() }) else { return Ok(std::ptr::null_mut()) };
    head.check::<CallConfig>("NCCL_COLLCONFIG_INITIALIZER")?;
    // SAFETY: the struct is long enough.
    let &CallConfig { algorithms, force_algorithms, .. } = unsafe { &*config };
    // SAFETY: the field is a C string if it is not null.
    if force_algorithms != 0 && !algorithms.is_null() && !unsafe { CStr::from_ptr(algorithms) }.is_empty() {
        return Err(misuse(
            "config.algSelection cannot force an algorithm on one call; set NCCL_ALGO, or clear forceAlgSelection",
        ));
    }
    if head.size < size_of::<(CallConfig, *mut c_void)>() {
        return Ok(std::ptr::null_mut());
    }
    // SAFETY: the struct has the event, which is the next field.
    Ok(unsafe { config.add(1).cast::<*mut c_void>().read() })
}

/// `ncclSimInfo_t`.
#[repr(C)]
pub struct Simulation {
    head: Head,
    pub microseconds: f32,
}

impl Simulation {
    pub fn check(&self) -> Result<()> {
        self.head.check_with::<Self>(0x7468_5283, "NCCL_SIM_INFO_INITIALIZER")
    }
}

/// `ncclEncryptionConfig_t`.
#[repr(C)]
struct Encryption {
    head: Head,
    mode: c_int,
}

#[unsafe(no_mangle)]
extern "C" fn ncclSetEncryption(config: Option<&Encryption>) -> Code {
    export(|| {
        let Some(config) = config else { return Ok(()) };
        config.head.check::<Encryption>("NCCL_ENCRYPTION_CONFIG_INITIALIZER")?;
        match config.mode {
            0 => Ok(()),
            _ => Err(misuse(
                "ncclSetEncryption: Tutti cannot encrypt by this call; set TUTTI_ENCRYPTION and TUTTI_SECRET",
            )),
        }
    })
}
