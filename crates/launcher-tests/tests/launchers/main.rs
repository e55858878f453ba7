//! Tutti under the real launchers, which `.ci/launchers` installs. The tests need root, to make namespaces.

mod bed;
mod mpich;
mod open_mpi;
mod slurm;
mod torchrun;
