//! Tutti under the real launchers, which `.ci/launchers` installs. The tests need root, to make namespaces.

mod bed;
mod flux;
mod mpich;
mod open_mpi;
mod preload;
mod slurm;
mod torchrun;
mod variables;
