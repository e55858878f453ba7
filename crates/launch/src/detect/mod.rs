//! Tells the launcher from the environment.
//!
//! Launchers nest, and the outer one's variables leak through. So each is tried before those that may have started
//! it, and the rank and the size always come from the same one.

#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::str::FromStr;

use crate::error::{Error, Result};
use crate::pmix::Way;
use crate::{Job, Route, pmi};

const BY_HAND: &str = "set TUTTI_RENDEZVOUS (a host:port of rank 0) and TUTTI_SECRET on every rank";

type Lookup<'a> = &'a dyn Fn(&str) -> Option<OsString>;
type Reader = fn(&Environment) -> Result<Job>;

/// The variables that together give a launcher away, and what reads the rest.
const LAUNCHERS: &[(&[&str], Reader)] = &[
    (&["TORCHELASTIC_RUN_ID"], torchrun),
    (&["OMPI_COMM_WORLD_RANK"], mpirun),
    (&["PMI_FD"], pmi_socket),
    (&["PMI_PORT", "PMI_ID"], pmi_port),
    (&["PMIX_NAMESPACE", "PMIX_RANK"], pmix),
    // A batch script has SLURM_PROCID and SLURM_NTASKS without being one of several ranks.
    (&["SLURM_STEP_NUM_TASKS"], srun),
    (&["RANK", "WORLD_SIZE", "MASTER_ADDR"], torch_variables),
];

pub fn job(lookup: Lookup) -> Result<Option<Job>> {
    let environment = Environment(lookup);
    let found = LAUNCHERS.iter().find(|(marks, _)| marks.iter().all(|mark| environment.has(mark)));
    let read = |(marks, read): &(&[&str], Reader)| {
        read(&environment).map_err(|error| error.within(format_args!("a launcher has set {}", marks[0])))
    };
    found.map(read).transpose()
}

struct Environment<'a>(Lookup<'a>);

impl Environment<'_> {
    fn get(&self, name: &str) -> Option<OsString> {
        self.0(name).filter(|value| !value.is_empty())
    }

    fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    fn text(&self, name: &str) -> Result<String> {
        let value = self.get(name).ok_or_else(|| Error::new(format!("{name} is not set")))?;
        value.into_string().map_err(|_| Error::new(format!("{name} is not UTF-8 text")))
    }

    fn number<T: FromStr>(&self, name: &str) -> Result<T> {
        let text = self.text(name)?;
        text.parse().map_err(|_| Error::new(format!("{name} is {text:?}, which is not a number in its range")))
    }

    fn job(&self, launcher: &'static str, [rank_name, size_name]: [&str; 2], route: Route) -> Result<Job> {
        let (rank, size) = (self.number(rank_name)?, self.number(size_name)?);
        if rank >= size {
            return Err(Error::new(format!("{rank_name} is {rank}, but {size_name} is {size}")));
        }
        Ok(Job { launcher, rank, size, route })
    }
}

fn torchrun(environment: &Environment) -> Result<Job> {
    let port = environment.number("MASTER_PORT")?;
    // Without the agent's store, MASTER_PORT is PyTorch's to bind, if the program ever asks it to.
    let route = if environment.get("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|value| value == "True") {
        Route::Torch { host: environment.text("MASTER_ADDR")?, port }
    } else if environment.number::<u32>("LOCAL_WORLD_SIZE")? == environment.number("WORLD_SIZE")? {
        let (run, restarts) = (environment.text("TORCHELASTIC_RUN_ID")?, "TORCHELASTIC_RESTART_COUNT");
        Route::OneHost { name: format!("torchrun-{run}-{port}-{}", environment.number::<u32>(restarts)?) }
    } else {
        let remedy = format!(
            "torchrun shares no store with this job, which spans hosts (TORCHELASTIC_USE_AGENT_STORE is not True): \
             unset TORCH_DISABLE_SHARE_RDZV_TCP_STORE, use --rdzv-backend=static, or {BY_HAND}"
        );
        Route::None { remedy }
    };
    environment.job("torchrun", ["RANK", "WORLD_SIZE"], route)
}

fn mpirun(environment: &Environment) -> Result<Job> {
    let route = if environment.has("PMIX_NAMESPACE") && environment.has("PMIX_RANK") {
        Route::Pmix { way: Way::Published, launcher_libraries: environment.get("OMPI_LIBDIR_LOC").map(Into::into) }
    } else {
        Route::None { remedy: format!("mpirun offers no PMIx (PMIX_NAMESPACE or PMIX_RANK is not set): {BY_HAND}") }
    };
    environment.job("mpirun", ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"], route)
}

fn pmi_socket(environment: &Environment) -> Result<Job> {
    // Hydra may itself run in a step of Slurm's, and is told from it by a variable of its own.
    let slurm = environment.has("SLURM_STEP_ID") && !environment.has("MPI_LOCALNRANKS");
    let server = pmi::Server::Inherited { descriptor: environment.number("PMI_FD")?, slurm };
    environment.job(if slurm { "srun --mpi=pmi2" } else { "mpiexec" }, ["PMI_RANK", "PMI_SIZE"], Route::Pmi(server))
}

fn pmi_port(environment: &Environment) -> Result<Job> {
    let (address, id) = (environment.text("PMI_PORT")?, environment.number("PMI_ID")?);
    let (rank, size) = pmi::place(&address, id)?;
    Ok(Job { launcher: "mpiexec", rank, size, route: Route::Pmi(pmi::Server::Port { address }) })
}

fn pmix(environment: &Environment) -> Result<Job> {
    if !environment.text("PMIX_NAMESPACE")?.starts_with("slurm.pmix.") {
        return Err(Error::new(format!(
            "it is neither mpirun nor srun, so the job's size is unknown: use one of those, or set TUTTI_RANK and \
             TUTTI_WORLD_SIZE, and {BY_HAND}"
        )));
    }
    environment.job(
        "srun --mpi=pmix",
        ["PMIX_RANK", "SLURM_STEP_NUM_TASKS"],
        Route::Pmix { way: Way::Committed, launcher_libraries: None },
    )
}

fn srun(environment: &Environment) -> Result<Job> {
    let route = match environment.number::<u32>("SLURM_STEP_NUM_NODES")? {
        1 => {
            let (job, step) = (environment.text("SLURM_JOB_ID")?, environment.text("SLURM_STEP_ID")?);
            Route::OneHost { name: format!("slurm-{job}.{step}") }
        }
        hosts => Route::None {
            remedy: format!(
                "plain srun gives ranks on {hosts} hosts no way to find each other: \
                 add --mpi=pmi2 or --mpi=pmix, or {BY_HAND}"
            ),
        },
    };
    environment.job("srun", ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"], route)
}

/// Many schedulers set PyTorch's variables themselves. Their processes must not each run as a job of one rank.
fn torch_variables(environment: &Environment) -> Result<Job> {
    let remedy = format!("RANK and WORLD_SIZE describe a job that torchrun did not start: use torchrun, or {BY_HAND}");
    environment.job("RANK and WORLD_SIZE", ["RANK", "WORLD_SIZE"], Route::None { remedy })
}
