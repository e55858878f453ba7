//! The environment that puts Tutti's C library in NCCL's place.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use crate::Result;

const LIBRARY: &str = "libtutti_nccl.so";

pub fn variables() -> Result<Vec<(&'static str, OsString)>> {
    let library = OsString::from(library()?);
    // The loader would split or expand such a path, print a warning, and let the program run on NCCL.
    if library.as_bytes().iter().any(|byte| b" :$".contains(byte)) {
        return Err(format!(
            "LD_PRELOAD cannot name {library:?}, as it has a space, colon or dollar sign; install Tutti elsewhere"
        )
        .into());
    }
    // Last, because sanitizers and profilers must come first.
    let earlier = std::env::var_os("LD_PRELOAD").filter(|earlier| !earlier.is_empty());
    let preload = Vec::from_iter(earlier.into_iter().chain([library.clone()])).join(":".as_ref());
    Ok(vec![("LD_PRELOAD", preload), ("VLLM_NCCL_SO_PATH", library)])
}

/// Cargo's build puts it beside this command, and the Python package in a folder where it cannot hide NCCL.
fn library() -> Result<PathBuf> {
    let command = std::env::current_exe().map_err(|cause| format!("cannot find this command's own file: {cause}"))?;
    let prefix = command.ancestors().nth(2).map(|prefix| prefix.join("lib/tutti/libnccl.so.2"));
    let places = Vec::from_iter([command.with_file_name(LIBRARY)].into_iter().chain(prefix));
    let found = places.iter().find(|place| place.is_file()).cloned();
    let advice = "`pip install` and `cargo build` bring it, but `cargo install` cannot";
    found.ok_or_else(|| format!("--as-nccl needs the C library at one of {places:?}; {advice}").into())
}
