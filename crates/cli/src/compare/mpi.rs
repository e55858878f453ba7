//! The user's MPI, behind the small library that `mpi.c` makes.

use std::ffi::{CStr, c_int};
use std::path::{Path, PathBuf};
use std::process::Command;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::Result;

/// Where an MPI is installed; without a prefix, on the PATH.
pub struct Installation<'a>(pub Option<&'a Path>);

impl Installation<'_> {
    pub fn program(&self, name: &str) -> PathBuf {
        self.0.map_or(name.into(), |prefix| prefix.join("bin").join(name))
    }

    /// Compiles the library in `folder`.
    pub fn compile(&self, folder: &Path) -> Result<PathBuf> {
        let source = folder.join("mpi.c");
        let library = folder.join("mpi.so");
        std::fs::write(&source, include_str!("mpi.c"))?;
        // Not every mpicc records where its library is.
        let flags = self.mpicc(|command| command.arg("-show"))?;
        let folders = flags.split_whitespace().filter_map(|flag| flag.strip_prefix("-L"));
        let paths = folders.map(|folder| format!("-Wl,-rpath,{}", folder.trim_matches('"')));
        self.mpicc(|command| command.args(["-O2", "-shared", "-fPIC", "-o"]).args([&library, &source]).args(paths))?;
        Ok(library)
    }

    /// Returns what it printed.
    fn mpicc(&self, arguments: impl FnOnce(&mut Command) -> &mut Command) -> Result<String> {
        let compiler = self.program("mpicc");
        let mut command = Command::new(&compiler);
        // A packaged MPI often names a compiler that only its packager had.
        for variable in ["MPICH_CC", "OMPI_CC"].into_iter().filter(|name| std::env::var_os(name).is_none()) {
            command.env(variable, "cc");
        }
        let done = arguments(&mut command).output().map_err(|cause| {
            format!("cannot start {}: {cause}; give the folder that holds bin/mpicc as --mpi", compiler.display())
        })?;
        if !done.status.success() {
            let complaint = String::from_utf8_lossy(&done.stderr);
            return Err(format!("{} failed: {}", compiler.display(), complaint.trim()).into());
        }
        Ok(String::from_utf8_lossy(&done.stdout).into())
    }
}

/// Takes the input, the output, the elements in the vector or in one block, and all blocks' counts and starts.
pub type Function = unsafe extern "C" fn(*mut u8, *mut u8, c_int, *const c_int, *const c_int);

/// This process as one of MPI's ranks.
pub struct Mpi {
    /// Never closed, since MPIs leave handlers behind for the exit.
    library: &'static Library,
    largest: unsafe extern "C" fn(&mut [f64; 2]),
    pub rank: usize,
    pub size: usize,
    pub version: String,
}

impl Mpi {
    pub fn start(path: &Path) -> Result<Self> {
        let mut rank = 0;
        let mut size = 0;
        // SAFETY: the library is `mpi.c`, whose functions have these types. MPI's plug-ins need its symbols global.
        unsafe {
            let library = Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL)
                .map_err(|error| format!("cannot load MPI: {}", tutti_cuda::loader_message(&error)))?;
            let library = &*Box::leak(Box::new(library));
            let room = library.get::<unsafe extern "C" fn() -> c_int>("peer_version_bytes")?();
            let mut version = vec![0_u8; room as usize + 1];
            let start = library.get::<unsafe extern "C" fn(&mut c_int, &mut c_int, *mut u8)>("peer_start")?;
            start(&mut rank, &mut size, version.as_mut_ptr());
            let version = first_words(&CStr::from_bytes_until_nul(&version)?.to_string_lossy());
            let largest = *library.get("peer_largest")?;
            Ok(Self { library, largest, rank: rank as usize, size: size as usize, version })
        }
    }

    pub fn function(&self, name: &str) -> Result<Function> {
        // SAFETY: all timed calls of `mpi.c` have this type.
        Ok(*unsafe { self.library.get(format!("peer_{name}")) }?)
    }

    /// Gives all ranks the bytes of rank 0.
    pub fn share(&self, bytes: &mut [u8; 128]) -> Result<()> {
        // SAFETY: the function has this type, and is given the buffer's length.
        unsafe { self.library.get::<unsafe extern "C" fn(*mut u8, c_int)>("peer_share")?(bytes.as_mut_ptr(), 128) };
        Ok(())
    }

    pub fn largest(&self, values: &mut [f64; 2]) {
        // SAFETY: it reads and writes two numbers.
        unsafe { (self.largest)(values) }
    }

    pub fn stop(self) -> Result<()> {
        // SAFETY: the function has this type, and nothing of MPI is called afterwards.
        unsafe { self.library.get::<unsafe extern "C" fn()>("peer_stop")?() };
        Ok(())
    }
}

/// An MPI's name and release, out of its long description.
fn first_words(description: &str) -> String {
    let mut words = Vec::new();
    for word in description.split_whitespace().filter(|word| !["Version:", "Library"].contains(word)).take(6) {
        words.push(word.trim_end_matches(',').replace("(R)", ""));
        if word.contains(|letter: char| letter.is_ascii_digit()) && word.contains('.') {
            break;
        }
    }
    words.join(" ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_mpi_is_named_by_its_first_words() {
        for (description, name) in [
            ("MPICH Version:      4.3.2\nMPICH Release date: Mon", "MPICH 4.3.2"),
            ("Open MPI v5.0.8, package: Open MPI", "Open MPI v5.0.8"),
            ("Intel(R) MPI Library 2021.17 for Linux* OS\n", "Intel MPI 2021.17"),
        ] {
            assert_eq!(super::first_words(description), name);
        }
    }
}
