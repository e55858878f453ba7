//! What each launcher says of a process's job, and what it offers to bring the ranks together.

use std::io::{BufRead, BufReader, Read};

use super::Environment;
use crate::error::{Error, Result};
use crate::pmix::{self, Way};
use crate::{Carrier, FirstHost, Job, Route, pmi};

pub const BY_HAND: &str = "set TUTTI_RENDEZVOUS (a host:port of rank 0) and TUTTI_SECRET on every rank";
const WITH_A_SECRET: &str = "set the same TUTTI_SECRET on every rank";

fn one_host(name: String) -> Route {
    Route::Bare(Carrier::OneHost { name })
}

fn nothing(remedy: String) -> Route {
    Route::Bare(Carrier::None { remedy })
}

/// For a job called `name` whose ranks have no store. `problem` says so, and ends with the start of a remedy.
fn first_host(host: Option<String>, variable: &'static str, name: String, problem: &str) -> Route {
    match host {
        Some(host) => {
            let remedy = format!("{problem} {WITH_A_SECRET}");
            Route::Bare(Carrier::FirstHost(FirstHost { host, variable, name, remedy }))
        }
        None => nothing(format!("{problem} {BY_HAND}")),
    }
}

fn master_address(environment: &Environment, name: String, problem: &str) -> Route {
    first_host(environment.text("MASTER_ADDR").ok(), "MASTER_ADDR", name, problem)
}

pub fn torchrun(environment: &Environment) -> Result<Job> {
    let port = environment.number("MASTER_PORT")?;
    let is_on_one_host = environment.agree("LOCAL_WORLD_SIZE", "WORLD_SIZE");
    let name = format!("torchrun-{}-{port}", environment.text("TORCHELASTIC_RUN_ID")?);
    // Without the agent's store, MASTER_PORT is PyTorch's to bind, if the program ever asks it to.
    let route = if environment.get("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|value| value == "True") {
        Route::Torch { host: environment.text("MASTER_ADDR")?, port, is_on_one_host }
    } else if is_on_one_host {
        one_host(format!("{name}-{}", environment.number::<u32>("TORCHELASTIC_RESTART_COUNT")?))
    } else {
        let problem = "torchrun shares no store with this job, which spans hosts (TORCHELASTIC_USE_AGENT_STORE is not \
                       True): unset TORCH_DISABLE_SHARE_RDZV_TCP_STORE, use --rdzv-backend=static, or";
        master_address(environment, name, problem)
    };
    environment.job("torchrun", ["RANK", "WORLD_SIZE"], route)
}

/// Many schedulers and spawners set PyTorch's variables themselves.
pub fn torch_variables(environment: &Environment) -> Result<Job> {
    let port = environment.text("MASTER_PORT");
    let name = format!("torch-{}", port.as_deref().unwrap_or_default());
    let route = if port.is_ok() && environment.agree("LOCAL_WORLD_SIZE", "WORLD_SIZE") {
        one_host(name)
    } else {
        let problem = "RANK and WORLD_SIZE describe a job that torchrun did not start: use torchrun, or";
        master_address(environment, name, problem)
    };
    environment.job("RANK and WORLD_SIZE", ["RANK", "WORLD_SIZE"], route)
}

pub fn mpirun(environment: &Environment) -> Result<Job> {
    let route = if environment.has("PMIX_NAMESPACE") && environment.has("PMIX_RANK") {
        Route::Pmix { way: Way::Published, launcher_libraries: environment.get("OMPI_LIBDIR_LOC").map(Into::into) }
    } else {
        nothing(format!("mpirun offers no PMIx (PMIX_NAMESPACE or PMIX_RANK is not set): {BY_HAND}"))
    };
    environment.job("mpirun", ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"], route)
}

pub fn pmi_socket(environment: &Environment) -> Result<Job> {
    // Hydra and Flux may themselves run in a step of Slurm's, and are told from it by variables of their own.
    let (launcher, slurm) = if environment.has("MPI_LOCALNRANKS") {
        ("mpiexec", false)
    } else if environment.has("FLUX_JOB_ID") {
        ("Flux", false)
    } else if environment.has("SLURM_STEP_ID") {
        ("srun --mpi=pmi2", true)
    } else {
        ("mpiexec", false)
    };
    let server = pmi::Server::Inherited { descriptor: environment.number("PMI_FD")?, slurm };
    environment.job(launcher, ["PMI_RANK", "PMI_SIZE"], Route::Pmi(server))
}

pub fn pmi_port(environment: &Environment) -> Result<Job> {
    let address = environment.text("PMI_PORT")?;
    let id = environment.number("PMI_ID")?;
    let (rank, size) = pmi::place(&address, id)?;
    Ok(Job { launcher: "mpiexec", rank, size, route: Route::Pmi(pmi::Server::Port { address }) })
}

pub fn pmix(environment: &Environment) -> Result<Job> {
    let launcher_libraries = environment.get("OMPI_LIBDIR_LOC").map(std::path::PathBuf::from);
    let route = Route::Pmix { way: Way::Committed, launcher_libraries: launcher_libraries.clone() };
    if environment.text("PMIX_NAMESPACE")?.starts_with("slurm.pmix.") {
        return environment.job("srun --mpi=pmix", ["PMIX_RANK", "SLURM_STEP_NUM_TASKS"], route);
    }
    let rank = environment.number("PMIX_RANK")?;
    let size = pmix::job_size(environment.pmix_library.map(Into::into), launcher_libraries)?;
    if rank >= size {
        return Err(Error::new(format!("PMIX_RANK is {rank}, but the server says that there are {size} ranks")));
    }
    Ok(Job { launcher: "a PMIx server", rank, size, route })
}

/// Cray's `mpiexec` and `aprun`.
pub fn pals(environment: &Environment) -> Result<Job> {
    let name = format!("pals-{}", environment.text("PALS_APID").unwrap_or_default());
    let route = if environment.has("PALS_APID") && environment.agree("PALS_LOCAL_SIZE", "PMI_SIZE") {
        one_host(name)
    } else {
        let first_node = environment.get("PBS_NODEFILE").and_then(|path| {
            let lines = BufReader::new(std::fs::File::open(path).ok()?.take(4096)).lines();
            lines.map_while(std::result::Result::ok).find_map(|line| Some(line.split_whitespace().next()?.to_owned()))
        });
        first_host(first_node, "PBS_NODEFILE", name, "PALS gives ranks on several hosts no way to find each other:")
    };
    environment.job("PALS", ["PALS_RANKID", "PMI_SIZE"], route)
}

pub fn srun(environment: &Environment) -> Result<Job> {
    let hosts = environment.number::<u32>("SLURM_STEP_NUM_NODES")?;
    let name = format!("slurm-{}.{}", environment.text("SLURM_JOB_ID")?, environment.text("SLURM_STEP_ID")?);
    let route = if hosts == 1 {
        one_host(name)
    } else {
        let first_node = environment.text("SLURM_STEP_NODELIST").ok().map(|list| first_of_hostlist(&list));
        let problem = format!(
            "plain srun gives ranks on {hosts} hosts no way to find each other: add --mpi=pmi2 or --mpi=pmix, or"
        );
        first_host(first_node, "SLURM_STEP_NODELIST", name, &problem)
    };
    environment.job("srun", ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"], route)
}

/// `r1n03` for `r[1-2]n[03,07-09],login`.
pub(super) fn first_of_hostlist(list: &str) -> String {
    let mut host = String::new();
    let mut rest = list;
    while let Some((stem, after)) = rest.split_once('[').filter(|(stem, _)| !stem.contains(',')) {
        let (ranges, after) = after.split_once(']').unwrap_or((after, ""));
        host.extend([stem, ranges.split([',', '-']).next().unwrap_or_default()]);
        rest = after;
    }
    host + rest.split(',').next().unwrap_or_default()
}
