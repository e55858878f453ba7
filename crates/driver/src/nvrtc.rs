//! NVIDIA's run-time compiler, which needs no GPU.

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::Library;
use libloading::os::unix;

use crate::api::{Handle, functions};
use crate::error::{Error, Result, loader_message};

const NAMES: [&str; 2] = ["libnvrtc.so.13", "libnvrtc.so.12"];

functions! {
    Functions {
        nvrtcVersion(*mut c_int, *mut c_int);
        nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
        nvrtcCompileProgram(Handle, c_int, *const *const c_char);
        nvrtcGetProgramLogSize(Handle, *mut usize);
        nvrtcGetProgramLog(Handle, *mut u8);
        nvrtcGetCUBINSize(Handle, *mut usize);
        nvrtcGetCUBIN(Handle, *mut u8);
        nvrtcDestroyProgram(*mut Handle);
    }
}

/// A loaded NVRTC.
pub struct Nvrtc(Functions);

impl Nvrtc {
    /// Loads the one at `path`. Without that: the one that the process has, the system's, or that of a CUDA toolkit.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let toolkits = std::env::var_os("CUDA_HOME").into_iter().chain(["/usr/local/cuda".into()]);
        let folders = [PathBuf::new()].into_iter().chain(toolkits.map(|home| Path::new(&home).join("lib64")));
        let places: Vec<_> = folders.flat_map(|folder| NAMES.map(|name| folder.join(name))).collect();
        // SAFETY: NVRTC's initialisers are fit to run in any program.
        let library = unsafe {
            let loaded =
                |name| unix::Library::open(Some(name), libc::RTLD_LAZY | libc::RTLD_NOLOAD).ok().map(Library::from);
            match path {
                Some(path) => Library::new(path).map_err(|error| loader_message(&error)),
                None => (NAMES.into_iter().find_map(loaded))
                    .or_else(|| places.iter().find_map(|place| Library::new(place).ok()))
                    .ok_or(format!("neither {} nor {} was found", NAMES[0], NAMES[1])),
            }
        };
        let functions = library.and_then(|library| Functions::new(library).map_err(|error| loader_message(&error)));
        functions.map(Self).inspect(Self::load_builtins).map_err(|cause| {
            Error(format!(
                "the GPU kernel needs NVRTC: {cause}; install a CUDA toolkit or `pip install nvidia-cuda-nvrtc`, \
                 and set TUTTI_NVRTC_LIBRARY to its libnvrtc"
            ))
        })
    }

    /// NVRTC opens a second library by name alone, and the one from PyPI does not look for that beside itself.
    fn load_builtins(&self) {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: all zeros is a valid `Dl_info`, whose file name is a C string once `dladdr` has succeeded.
        unsafe {
            let mut found: libc::Dl_info = std::mem::zeroed();
            if (self.0.nvrtcVersion)(&mut major, &mut minor) == 0
                && libc::dladdr(self.0.nvrtcVersion as _, &mut found) != 0
            {
                let own = Path::new(OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()));
                std::mem::forget(Library::new(own.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"))));
            }
        }
    }

    /// Compiles the first of `files`, each a name and a text, to machine code. It may include the others.
    pub fn compile(&self, files: &[(&str, &str)], options: &[&str]) -> Result<Vec<u8>> {
        fn terminated<'a>(texts: impl Iterator<Item = &'a str>) -> Result<(Vec<CString>, Vec<*const c_char>)> {
            let texts = texts.map(CString::new).collect::<Result<Vec<_>, _>>().map_err(|it| Error(it.to_string()))?;
            let pointers = texts.iter().map(|text| text.as_ptr()).collect();
            Ok((texts, pointers))
        }
        let (_names, names) = terminated(files.iter().map(|file| file.0))?;
        let (_texts, texts) = terminated(files.iter().map(|file| file.1))?;
        let (_options, options) = terminated(options.iter().copied())?;
        let (api, mut program) = (&self.0, 0);
        // SAFETY: the strings outlive the program, and each buffer has the size that NVRTC asks for.
        unsafe {
            let headers = files.len() as c_int - 1;
            let mut status = (api.nvrtcCreateProgram)(
                &mut program,
                texts[0],
                names[0],
                headers,
                texts[1..].as_ptr(),
                names[1..].as_ptr(),
            );
            if status == 0 {
                status = (api.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr());
            }
            let (measure, fetch) = match status {
                0 => (api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
                _ => (api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog),
            };
            let mut size = 0;
            measure(program, &mut size);
            let mut bytes = vec![0; size];
            let fetched = fetch(program, bytes.as_mut_ptr());
            (api.nvrtcDestroyProgram)(&mut program);
            if status == 0 && fetched == 0 {
                return Ok(bytes);
            }
            let log = CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy();
            Err(Error(format!("NVRTC cannot compile the GPU kernel (status {}): {}", status.max(fetched), log.trim())))
        }
    }
}
