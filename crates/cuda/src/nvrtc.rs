//! NVIDIA's run-time compiler, which needs no GPU.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::Library;
use libloading::os::unix;

use crate::abi::{Handle, functions};
use crate::error::{Error, Result, loader_message};

/// The oldest major version that Tutti uses.
const OLDEST: u32 = 12;

functions! {
    Functions {
        nvrtcVersion(*mut c_int, *mut c_int);
        nvrtcGetNumSupportedArchs(*mut c_int);
        nvrtcGetSupportedArchs(*mut c_int);
        nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
        nvrtcCompileProgram(Handle, c_int, *const *const c_char);
        nvrtcGetProgramLogSize(Handle, *mut usize);
        nvrtcGetProgramLog(Handle, *mut u8);
        nvrtcGetCUBINSize(Handle, *mut usize);
        nvrtcGetCUBIN(Handle, *mut u8);
        nvrtcGetPTXSize(Handle, *mut usize);
        nvrtcGetPTX(Handle, *mut u8);
        nvrtcDestroyProgram(*mut Handle);
    }
}

/// An NVRTC that suits one driver and one kind of GPU.
pub struct Nvrtc {
    functions: Functions,
    /// Its major and minor version.
    pub version: [u32; 2],
    /// What it compiles for: the GPU itself, as in `sm_90`, or else the latest PTX that it knows, as in `compute_89`.
    pub architecture: String,
}

/// Compiled code, in the two forms that a driver loads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image {
    /// Empty if the compiler is older than the GPU.
    pub machine_code: Vec<u8>,
    /// It ends in a zero.
    pub ptx: Vec<u8>,
}

/// The file that holds the code at `address`.
fn file_of(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: all zeros is a valid `Dl_info`, whose file name is a C string once `dladdr` has succeeded.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut found) != 0)
            .then(|| OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into())
    }
}

/// The `site-packages` of the Python environment that is active, and of the one in which Tutti is installed.
fn python_packages() -> Vec<PathBuf> {
    let mut prefixes =
        Vec::from_iter(["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(std::env::var_os).map(PathBuf::from));
    let mut sites = Vec::new();
    let own_files =
        file_of(python_packages as _).into_iter().chain(std::env::current_exe()).filter(|it| it.is_absolute());
    for folder in own_files.filter_map(|file| file.parent().map(Path::to_owned)) {
        let above = |levels| folder.ancestors().nth(levels).map(Path::to_owned);
        if folder.ends_with("tutti_ccl") {
            sites.extend(above(1));
        } else if folder.ends_with("lib/tutti") {
            prefixes.extend(above(2));
        } else if folder.ends_with("bin") {
            prefixes.extend(above(1));
        }
    }
    let libraries = prefixes.iter().flat_map(|prefix| prefix.join("lib").read_dir()).flatten().flatten();
    let pythons = libraries.filter(|entry| entry.file_name().as_bytes().starts_with(b"python3"));
    sites.extend(pythons.map(|entry| entry.path().join("site-packages")));
    sites
}

/// Loads each NVRTC of one major version that can be found, as it is asked for.
fn installed(major: u32) -> impl Iterator<Item = Library> {
    let toolkits = std::env::var_os("CUDA_HOME").into_iter().chain(["/usr/local/cuda".into()]);
    let wheel = if major == OLDEST { "nvidia/cuda_nvrtc/lib".into() } else { format!("nvidia/cu{major}/lib") };
    // An empty folder leaves the search to the loader.
    let folders = [PathBuf::new()].into_iter().chain(toolkits.map(|home| Path::new(&home).join("lib64")));
    let folders = folders.chain(python_packages().into_iter().map(move |site| site.join(&wheel)));
    // SAFETY: NVRTC's initialisers are fit to run in any program.
    folders.filter_map(move |folder| unsafe { Library::new(folder.join(format!("libnvrtc.so.{major}"))) }.ok())
}

fn already_loaded(major: u32) -> Option<Library> {
    // SAFETY: nothing is loaded, so no initialiser runs.
    let library =
        unsafe { unix::Library::open(Some(format!("libnvrtc.so.{major}")), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    library.ok().map(Library::from)
}

impl Nvrtc {
    /// Finds one whose code runs on a driver of that major version and a GPU of that capability, such as 90.
    ///
    /// It takes the one at `path`. Without that it tries those that the process has loaded, and then from the latest
    /// version down: the system's, a CUDA toolkit's, and pip's.
    pub fn find(path: Option<&Path>, driver: u32, capability: u32) -> Result<Self> {
        let majors = || (OLDEST..=driver).rev();
        let mut cause = format!("no libnvrtc.so.{driver} was found");
        let candidates: Box<dyn Iterator<Item = Library>> = match path {
            Some(path) => {
                // SAFETY: NVRTC's initialisers are fit to run in any program.
                let named = unsafe { Library::new(path) };
                Box::new(named.map_err(|error| cause = loader_message(&error)).into_iter())
            }
            None => Box::new(majors().filter_map(already_loaded).chain(majors().flat_map(installed))),
        };
        for library in candidates {
            match Self::examine(library, driver, capability) {
                Ok(found) => return Ok(found),
                Err(refusal) => cause = refusal,
            }
        }
        // Version 13 has dropped the GPUs before 7.5.
        let package = match driver == OLDEST || capability < 75 {
            true => "nvidia-cuda-nvrtc-cu12".into(),
            false => format!("'nvidia-cuda-nvrtc=={driver}.*'"),
        };
        Err(Error::new(format!(
            "the GPU kernel needs NVRTC: {cause}; `pip install {package}`, \
             or set TUTTI_NVRTC_LIBRARY to such a libnvrtc"
        )))
    }

    /// The error says why the library does not suit.
    fn examine(library: Library, driver: u32, capability: u32) -> Result<Self, String> {
        let functions = Functions::new(library).map_err(|error| loader_message(&error))?;
        let [mut major, mut minor, mut count] = [0; 3];
        // SAFETY: each call gets the room that it needs.
        let known = unsafe {
            (functions.nvrtcVersion)(&mut major, &mut minor);
            (functions.nvrtcGetNumSupportedArchs)(&mut count);
            let mut known = vec![0; count as usize];
            (functions.nvrtcGetSupportedArchs)(known.as_mut_ptr());
            known
        };
        if major as u32 > driver {
            return Err(format!("NVRTC {major}.{minor} is too new for this driver, which is for CUDA {driver}"));
        }
        let architecture = match known.into_iter().map(|it| it as u32).filter(|&it| it <= capability).max() {
            Some(nearest) if nearest == capability => format!("sm_{capability}"),
            Some(nearest) => format!("compute_{nearest}"),
            None => return Err(format!("NVRTC {major}.{minor} does not compile for sm_{capability}")),
        };
        // NVRTC opens a second library by name alone, and the one from PyPI does not look for that beside itself.
        if let Some(own) = file_of(functions.nvrtcVersion as _) {
            // SAFETY: it is part of NVRTC.
            std::mem::forget(unsafe {
                Library::new(own.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}")))
            });
        }
        Ok(Self { functions, version: [major as u32, minor as u32], architecture })
    }

    /// Compiles the first of `files`, each a name and a text. It may include the others.
    pub fn compile(&self, files: &[(&str, &str)], options: &[&str]) -> Result<Image> {
        let architecture = format!("-arch={}", self.architecture);
        let names = Strings::new(files.iter().map(|file| file.0))?;
        let texts = Strings::new(files.iter().map(|file| file.1))?;
        let options = Strings::new(options.iter().copied().chain([&*architecture]))?;
        let api = &self.functions;
        let mut program = 0;
        // SAFETY: the strings outlive the program, and each buffer has the size that NVRTC asks for.
        unsafe {
            let mut status = (api.nvrtcCreateProgram)(
                &mut program,
                texts.pointers[0],
                names.pointers[0],
                files.len() as c_int - 1,
                texts.pointers[1..].as_ptr(),
                names.pointers[1..].as_ptr(),
            );
            if status == 0 {
                status = (api.nvrtcCompileProgram)(program, options.pointers.len() as c_int, options.pointers.as_ptr());
            }
            let outputs = [
                (api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
                (api.nvrtcGetPTXSize, api.nvrtcGetPTX),
                (api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog),
            ];
            let [machine_code, ptx, log] = outputs.map(|(measure, fetch)| {
                let mut size = 0;
                measure(program, &mut size);
                let mut bytes = vec![0; size];
                if size > 0 && fetch(program, bytes.as_mut_ptr()) == 0 { bytes } else { Vec::new() }
            });
            (api.nvrtcDestroyProgram)(&mut program);
            if status == 0 && !ptx.is_empty() {
                return Ok(Image { machine_code, ptx });
            }
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            Err(Error::new(format!("NVRTC cannot compile the GPU kernel (status {status}): {}", log.trim())))
        }
    }
}

/// An array of C strings.
struct Strings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl Strings {
    fn new<'a>(texts: impl Iterator<Item = &'a str>) -> Result<Self> {
        let owners = texts.map(CString::new).collect::<Result<Vec<_>, _>>().map_err(|it| Error::new(it.to_string()))?;
        Ok(Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners })
    }
}
