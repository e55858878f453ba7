//! Open MPI's `mpirun`.

use crate::bed::bed;

/// Each host gets a daemon, and so a PMIx server, of its own.
const TWO_HOSTS: &str =
    "mpirun --mca plm_ssh_agent pretend-ssh --host a:2,b:1 --bind-to none -x PRETEND_HOSTS=2 -x TUTTI_INTERFACES -n 3";

#[test]
fn starts_on_one_host_and_on_two() {
    bed!().run("openmpi", &format!("mpirun --oversubscribe -n 3 $PROGRAM; {TWO_HOSTS} $PROGRAM")).completes(3, 2);
}

#[test]
fn an_unknown_pmix_server_is_asked_for_the_size() {
    let disguised = "env -u OMPI_COMM_WORLD_RANK -u OMPI_COMM_WORLD_SIZE $PROGRAM";
    bed!().run("openmpi", &format!("mpirun --oversubscribe -n 3 {disguised}")).completes(3, 1);
}

#[test]
fn programs_in_a_row_get_a_ticket_each() {
    let rank = "$PROGRAM; [ $PMIX_RANK = 1 ] || sleep 0.3; $PROGRAM";
    bed!().run("openmpi", &format!("mpirun --oversubscribe -n 2 sh -c '{rank}'")).completes(2, 2);
}

#[test]
fn works_beside_mpi() {
    bed!().beside_mpi("openmpi", "mpirun --oversubscribe -n 2", 2);
}

#[test]
fn works_beside_mpi_on_two_hosts() {
    bed!().beside_mpi("openmpi", TWO_HOSTS, 3);
}

/// The daemon's main thread answers `PMIx_Finalize` before it notes the call. On one core and at the lowest priority,
/// it usually loses the core in between, for long enough that a rank can close its socket.
#[test]
fn mpi_starts_after_tutti_under_a_slow_daemon() {
    let core = "$(awk '/^Cpus_allowed_list/ { print $2 + 0 }' /proc/self/status)";
    let rank = "chrt --idle --pid 0 $PPID; exec $STEPS tutti mpi";
    let command = format!("taskset -c {core} mpirun --oversubscribe --bind-to none -n 3 sh -c '{rank}'");
    bed!().run("openmpi", &command).completes(3, 1).says("MPI has 3 ranks", 3);
}

#[test]
fn works_beside_mpi_with_a_rendezvous() {
    let by_hand = "-x TUTTI_RENDEZVOUS=127.0.0.1:7100 -x TUTTI_SECRET=known-to-this-test-alone";
    bed!()
        .run("openmpi", &format!("{TWO_HOSTS} {by_hand} $STEPS tutti mpi"))
        .completes(3, 1)
        .says("MPI has 3 ranks", 3);
}

#[test]
fn works_beside_an_mpi_with_its_pmix_built_in() {
    bed!().beside_mpi("openmpi4", "mpirun --mca plm isolated --oversubscribe -n 2", 2);
}

#[test]
fn an_absent_rank_is_named() {
    let launcher = "mpirun --oversubscribe -n 2";
    bed!().names_the_absent("openmpi", launcher, "PMIX_RANK");
}

#[test]
fn a_wrong_library_is_named() {
    let bed = bed!();
    for (library, cause) in [("/absent/libpmix.so", "No such file"), ("libm.so.6", "PMIx_Init")] {
        let command = format!("TUTTI_PMIX_LIBRARY={library} mpirun --oversubscribe -n 2 $PROGRAM");
        bed.run("openmpi", &command).fails_with(&[library, cause, "TUTTI_PMIX_LIBRARY"]);
    }
}
