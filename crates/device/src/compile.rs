//! Compiles the kernel, keeps it on disk, and loads it once for each GPU.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use tutti_driver::{Device, Function, Module, Nvrtc, Stream};
use tutti_runtime::{Error, ErrorKind, Result, Settings};
use tutti_settings::Level;

use crate::{cuda_error, unpoisoned};

macro_rules! sources {
    ($($name:literal),+) => {
        [$(($name, include_str!(concat!("../kernel/", $name)))),+]
    };
}

const SOURCES: &[(&str, &str)] = &sources![
    "main.cu",
    "block.cuh",
    "fold.cuh",
    "layout.cuh",
    "lines.cuh",
    "machine.cuh",
    "move.cuh",
    "numbers.cuh",
    "scheduler.cuh"
];

/// Fusing a multiplication with an addition would give other bits than the host's.
const OPTIONS: [&str; 3] = ["-std=c++17", "--fmad=false", "-default-device"];

/// The kernel needs threads that progress independently.
const LEAST_CAPABILITY: u32 = 70;

#[derive(Clone, Copy)]
pub(crate) struct Kernels {
    pub run: Function,
    nothing: Function,
}

/// The kernel's machine code for a compute capability, such as 90, from the cache or else from NVRTC.
pub fn compile(capability: u32, settings: &Settings) -> Result<Vec<u8>> {
    if capability < LEAST_CAPABILITY {
        let (major, minor) = (capability / 10, capability % 10);
        let message = format!("this GPU has compute capability {major}.{minor}, but Tutti needs 7.0 or later");
        return Err(Error::new(ErrorKind::System, message));
    }
    let key = blake3::hash(format!("{SOURCES:?}{OPTIONS:?}").as_bytes()).to_hex();
    let path = cache(settings).map(|folder| folder.join(format!("kernel-sm{capability}-{}", &key[..24])));
    if let Some(image) = path.as_deref().and_then(read) {
        return Ok(image);
    }
    // The ranks of a host wait for one of them, and do not all compile.
    let _turn = path.as_deref().and_then(|path| take_turn(path).ok());
    if let Some(image) = path.as_deref().and_then(read) {
        return Ok(image);
    }
    let nvrtc = Nvrtc::load(settings.nvrtc_library.as_deref().map(Path::new)).map_err(cuda_error)?;
    settings.log(Level::Info, format_args!("compiling the GPU kernel for sm_{capability}"));
    let architecture = format!("-arch=sm_{capability}");
    let image = nvrtc.compile(SOURCES, &[&OPTIONS[..], &[&architecture]].concat()).map_err(cuda_error)?;
    let kept = path.ok_or(io::Error::other("there is no home directory")).and_then(|path| write(&path, &image));
    if let Err(error) = kept {
        let advice = "set TUTTI_KERNEL_CACHE to a writable directory";
        settings.log(Level::Warn, format_args!("cannot keep the compiled GPU kernel: {error}; {advice}"));
    }
    Ok(image)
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

/// A file ends in its hash, since the driver would read past the end of a truncated image.
fn read(path: &Path) -> Option<Vec<u8>> {
    let bytes = fs::read(path).ok()?;
    let (image, hash) = bytes.split_last_chunk()?;
    (blake3::hash(image) == *hash).then(|| image.to_vec())
}

fn write(path: &Path, image: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
    file.write_all(&[image, blake3::hash(image).as_bytes()].concat())?;
    file.persist(path).map(drop).map_err(Into::into)
}

impl Kernels {
    pub fn on(device: Device, settings: &Settings) -> Result<Self> {
        static LOADED: Mutex<Vec<(Device, Kernels)>> = Mutex::new(Vec::new());
        let mut loaded = unpoisoned(LOADED.lock());
        if let Some(&(_, known)) = loaded.iter().find(|it| it.0 == device) {
            return Ok(known);
        }
        let image = compile(device.capability().map_err(cuda_error)?, settings)?;
        // SAFETY: the image is NVRTC's, or has its hash.
        let module = unsafe { Module::load(device, &image) }.map_err(cuda_error)?;
        let [run, nothing] = [c"tutti_run", c"tutti_nothing"].map(|name| module.function(name).map_err(cuda_error));
        let kernels = Self { run: run?, nothing: nothing? };
        loaded.push((device, kernels));
        Ok(kernels)
    }
}

/// Queues a kernel that does nothing, for benchmarks to compare with.
pub fn launch_nothing(device: Device, stream: Stream, settings: &Settings) -> Result<()> {
    let kernels = Kernels::on(device, settings)?;
    let _entered = device.enter().map_err(cuda_error)?;
    // SAFETY: the kernel takes no argument and touches no memory.
    unsafe { kernels.nothing.launch(stream, 1, &0) }.map_err(cuda_error)
}
