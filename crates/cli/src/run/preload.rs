//! The environments that put Tutti in NCCL's place, and in front of an MPI.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use crate::Result;

type Variables = Vec<(OsString, OsString)>;

/// Open MPI gives ranks on other hosts only the variables whose names start with this.
const FORWARDED: &str = "OMPI_";
/// The command that Open MPI 4, and Open MPI 5, put in front of each rank.
const AGENTS: [&str; 2] = ["OMPI_MCA_orte_fork_agent", "PRTE_MCA_odls_base_exec_agent"];

pub fn as_nccl() -> Result<Variables> {
    let library = library("--as-nccl", "libtutti_nccl.so", "libnccl.so.2")?;
    Ok(vec![("LD_PRELOAD".into(), preloading(&library)?), ("VLLM_NCCL_SO_PATH".into(), library)])
}

/// MPICH, Intel MPI and Slurm give every rank the whole environment. Open MPI is told to start each rank through this
/// command, which then sets the preload, and takes the settings from their forwarded copies.
pub fn as_mpi() -> Result<Variables> {
    let library = library("--as-mpi", "libtutti_mpi.so", "libtutti_mpi.so")?;
    let mut variables = vec![("LD_PRELOAD".into(), preloading(&library)?)];
    for (name, value) in std::env::vars_os() {
        let Some(name) = name.to_str() else { continue };
        match name.strip_prefix(FORWARDED) {
            Some(own) if own.starts_with("TUTTI_") && std::env::var_os(own).is_none() => {
                variables.push((own.into(), value))
            }
            None if name.starts_with("TUTTI_") => variables.push((format!("{FORWARDED}{name}").into(), value)),
            _ => {}
        }
    }
    let own_agent = [own_file()?.as_os_str(), "run --as-mpi --".as_ref()].join(OsStr::new(" "));
    for name in AGENTS {
        let agent = match std::env::var_os(name).filter(|agent| !agent.is_empty()) {
            Some(agent) if agent.as_bytes().starts_with(own_agent.as_bytes()) => agent,
            Some(agent) => [own_agent.as_os_str(), &agent].join(OsStr::new(" ")),
            None => own_agent.clone(),
        };
        variables.push((name.into(), agent));
    }
    Ok(variables)
}

/// `LD_PRELOAD` with `library` in it.
fn preloading(library: &OsStr) -> Result<OsString> {
    // The loader would split or expand such a path, print a warning, and let the program run without Tutti.
    if library.as_bytes().iter().any(|byte| b" :$".contains(byte)) {
        return Err(format!(
            "LD_PRELOAD cannot name {library:?}, as it has a space, colon or dollar sign; install Tutti elsewhere"
        )
        .into());
    }
    Ok(match std::env::var_os("LD_PRELOAD").filter(|earlier| !earlier.is_empty()) {
        Some(earlier) if earlier.as_bytes().split(|&byte| byte == b':').any(|it| it == library.as_bytes()) => earlier,
        // Last, because sanitizers and profilers must come first.
        Some(earlier) => [&earlier, library].join(OsStr::new(":")),
        None => library.into(),
    })
}

fn own_file() -> Result<PathBuf> {
    Ok(std::env::current_exe().map_err(|cause| format!("cannot find this command's own file: {cause}"))?)
}

/// Cargo's build puts a library beside this command, and the Python package in a folder where it cannot hide NCCL.
fn library(option: &str, built: &str, installed: &str) -> Result<OsString> {
    let command = own_file()?;
    let prefix = command.ancestors().nth(2).map(|prefix| prefix.join("lib/tutti").join(installed));
    let places = Vec::from_iter([command.with_file_name(built)].into_iter().chain(prefix));
    let found = places.iter().find(|place| place.is_file()).map(OsString::from);
    let advice = "`pip install` and `cargo build` bring it, but `cargo install` cannot";
    found.ok_or_else(|| format!("{option} needs the C library at one of {places:?}; {advice}").into())
}
