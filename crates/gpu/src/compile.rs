//! Compiles the kernel, keeps it on disk, and loads it once for each GPU.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use tutti_cuda::{Device, Function, Image, Module, Nvrtc, Stream, driver_version};
use tutti_plan::gpu::THREADS;
use tutti_runtime::{Error, ErrorKind, Result, Settings};
use tutti_settings::Level;

use crate::layout::SHARED_BYTES;
use crate::{cuda_error, unpoisoned};

macro_rules! sources {
    ($($name:literal),+) => {
        [$(($name, include_str!(concat!("../kernel/", $name)))),+]
    };
}

pub(crate) const SOURCES: &[(&str, &str)] = &sources![
    "main.cu",
    "fold.cuh",
    "issue.cuh",
    "items.cuh",
    "layout.cuh",
    "lines.cuh",
    "machine.cuh",
    "numbers.cuh",
    "poster.cuh",
    "program.cuh",
    "scheduler.cuh",
    "task.cuh",
    "workers.cuh"
];

/// Fusing a multiplication with an addition would give other bits than the host's.
pub(crate) const OPTIONS: [&str; 3] = ["-std=c++17", "--fmad=false", "-default-device"];

/// The kernel needs threads that progress independently.
const LEAST_CAPABILITY: u32 = 70;

#[derive(Clone, Copy)]
pub(crate) struct Kernels {
    pub run: Function,
    nothing: Function,
}

/// An NVRTC library, and the cache file for the kernel that it compiles.
struct Compiler<'a> {
    nvrtc: Nvrtc,
    file: Option<PathBuf>,
    settings: &'a Settings,
}

impl<'a> Compiler<'a> {
    fn new(driver: u32, capability: u32, settings: &'a Settings) -> Result<Self> {
        if capability < LEAST_CAPABILITY {
            let version = format!("{}.{}", capability / 10, capability % 10);
            let message = format!("this GPU has compute capability {version}, but Tutti needs 7.0 or later");
            return Err(Error::new(ErrorKind::System, message));
        }
        let library = settings.nvrtc_library.as_deref().map(Path::new);
        let nvrtc = Nvrtc::find(library, driver, capability).map_err(cuda_error)?;
        let [major, minor] = nvrtc.version;
        let key = blake3::hash(format!("{SOURCES:?}{OPTIONS:?}").as_bytes()).to_hex();
        let name = format!("kernel-{}-nvrtc{major}.{minor}-{}", nvrtc.architecture, &key[..24]);
        Ok(Self { nvrtc, file: cache(settings).map(|folder| folder.join(name)), settings })
    }

    /// Returns the cached kernel. If there is none, or it equals `refused`, compiles the kernel and replaces the cached
    /// one.
    fn image(&self, refused: Option<&Image>) -> Result<Image> {
        let cached = || self.file.as_deref().and_then(read).filter(|image| Some(image) != refused);
        if let Some(image) = cached() {
            return Ok(image);
        }
        // One rank compiles, while the others wait for this file lock.
        let _turn = self.file.as_deref().and_then(|file| take_turn(file).ok());
        if let Some(image) = cached() {
            return Ok(image);
        }
        let Nvrtc { version: [major, minor], architecture, .. } = &self.nvrtc;
        self.settings
            .log(Level::Info, format_args!("compiling the GPU kernel for {architecture} with NVRTC {major}.{minor}"));
        let image = self.nvrtc.compile(SOURCES, &OPTIONS).map_err(cuda_error)?;
        let file = self.file.as_deref().ok_or(io::Error::other("there is no home directory"));
        if let Err(error) = file.and_then(|file| write(file, &image)) {
            let advice = "set TUTTI_KERNEL_CACHE to a writable directory";
            self.settings.log(Level::Warn, format_args!("cannot keep the compiled GPU kernel: {error}; {advice}"));
        }
        Ok(image)
    }
}

/// The kernel for a driver's major version, such as 13, and a compute capability, such as 90.
pub fn compile(driver: u32, capability: u32, settings: &Settings) -> Result<Image> {
    Compiler::new(driver, capability, settings)?.image(None)
}

fn cache(settings: &Settings) -> Option<PathBuf> {
    let shared = std::env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let usual = shared.or(std::env::home_dir().map(|home| home.join(".cache"))).map(|folder| folder.join("tutti"));
    settings.kernel_cache.as_ref().map(PathBuf::from).or(usual)
}

fn take_turn(path: &Path) -> io::Result<File> {
    fs::create_dir_all(path.with_file_name(""))?;
    let lock = File::create(path.with_file_name("lock"))?;
    lock.lock().map(|()| lock)
}

/// A file has the PTX with its closing zero, the machine code, and the hash of both: the driver would read past the end
/// of a truncated image.
fn read(path: &Path) -> Option<Image> {
    let bytes = fs::read(path).ok()?;
    let (both, _) = bytes.split_last_chunk().filter(|(both, hash)| blake3::hash(both) == **hash)?;
    let (ptx, machine_code) = both.split_at(both.iter().position(|&byte| byte == 0)? + 1);
    Some(Image { ptx: ptx.into(), machine_code: machine_code.into() })
}

fn write(path: &Path, image: &Image) -> io::Result<()> {
    let both = [&*image.ptx, &image.machine_code].concat();
    let mut file = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
    file.write_all(&both)?;
    file.write_all(blake3::hash(&both).as_bytes())?;
    file.persist(path).map(drop).map_err(Into::into)
}

/// Loads the machine code or, as CUDA's runtime does where there is none that fits, the PTX.
fn load(device: Device, image: &Image, settings: &Settings) -> tutti_cuda::Result<Module> {
    if !image.machine_code.is_empty() {
        // SAFETY: the image is NVRTC's, or has its hash.
        match unsafe { Module::load(device, &image.machine_code) } {
            Ok(module) => return Ok(module),
            Err(cause) => settings.log(Level::Info, format_args!("loading the GPU kernel as PTX, since {cause}")),
        }
    }
    // SAFETY: as above.
    unsafe { Module::load(device, &image.ptx) }
}

impl Kernels {
    pub fn on(device: Device, settings: &Settings) -> Result<Self> {
        static LOADED: Mutex<Vec<(Device, Kernels)>> = Mutex::new(Vec::new());
        let mut loaded = unpoisoned(LOADED.lock());
        if let Some(&(_, known)) = loaded.iter().find(|it| it.0 == device) {
            return Ok(known);
        }
        let driver = driver_version().map_err(cuda_error)?;
        let compiler = Compiler::new(driver, device.capability().map_err(cuda_error)?, settings)?;
        let image = compiler.image(None)?;
        // A file that the driver refuses must not stay, for other hosts may share the cache.
        let module = match load(device, &image, settings) {
            Ok(module) => module,
            Err(_) => load(device, &compiler.image(Some(&image))?, settings).map_err(cuda_error)?,
        };
        let kernels = Self {
            run: module.function(c"tutti_run", THREADS, SHARED_BYTES).map_err(cuda_error)?,
            nothing: module.function(c"tutti_nothing", THREADS, 0).map_err(cuda_error)?,
        };
        loaded.push((device, kernels));
        Ok(kernels)
    }
}

/// Makes sure that the kernel can run on `device`.
pub fn load_kernel(device: Device, settings: &Settings) -> Result<()> {
    Kernels::on(device, settings).map(drop)
}

/// Queues a kernel that does nothing, for benchmarks to compare with.
pub fn launch_nothing(device: Device, stream: Stream, settings: &Settings) -> Result<()> {
    let kernels = Kernels::on(device, settings)?;
    let _entered = device.enter().map_err(cuda_error)?;
    // SAFETY: the kernel takes no argument and touches no memory.
    unsafe { kernels.nothing.launch(stream, 1, &0) }.map_err(cuda_error)
}
