//! Unedited MPI programs under `tutti run --as-mpi`. Their sources are in the folder `mpi`.

use crate::bed::{Bed, Outcome, bed};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/mpi");
const MPIS: [&str; 3] = ["mpich", "openmpi", "openmpi4"];

/// Runs a `script`, and prints the report without spaces. `$MPIRUN` starts ranks with the preload, `$CC` and `$FC`
/// compile, and `$SOURCES` is their folder.
fn run(bed: &Bed, mpi: &str, script: &str) -> Outcome {
    let flags = if mpi == "mpich" { "" } else { "--oversubscribe --bind-to none" };
    let prelude = format!(
        "gfortran=$TUTTI_TEST_LAUNCHERS/fortran/bin/gfortran
         export MPICH_CC=cc MPICH_FC=$gfortran OMPI_CC=cc OMPI_FC=$gfortran UCX_TLS=self,sm TUTTI_MPI_REPORT=$PWD/report
         export LD_RUN_PATH=$TUTTI_TEST_LAUNCHERS/{mpi}/lib
         SOURCES={SOURCES} CC='mpicc -Wall -Werror -pthread' FC=\"mpifort -w -fallow-argument-mismatch -Wl,-rpath,$LD_RUN_PATH\"
         MPIRUN='{} run --as-mpi mpirun {flags}'",
        tutti_test_support::built().join("tutti").display()
    );
    bed.run(mpi, &format!("{prelude}\n{script}\n[ ! -e report ] || tr -d ' \\n' < report"))
}

fn run_c(bed: &Bed, mpi: &str, program: &str, script: &str) -> Outcome {
    run(bed, mpi, &format!("$CC $SOURCES/{program}.c -o {program}\n{script}"))
}

#[test]
fn every_collective_gives_the_mpis_own_result() {
    let bed = bed!();
    for (mpi, ranks) in MPIS.into_iter().zip([2, 3, 4]) {
        let script = format!("$MPIRUN -n {ranks} ./results reductions moves");
        run_c(&bed, mpi, "results", &script).completes(ranks, 1).says(r#""passed":0,"reasons":{}"#, 1);
    }
}

#[test]
fn the_standard_abi_is_served() {
    let script = "mpicc_abi $SOURCES/results.c -o results; mpicc_abi -pthread $SOURCES/traps.c -o traps
        $MPIRUN -n 2 ./traps progress addresses others; $MPIRUN -n 2 ./results reductions moves";
    run(&bed!(), "mpich", script).completes(2, 2).says(r#""passed":0,"reasons":{}"#, 1);
}

#[test]
fn a_correct_program_stays_correct() {
    let bed = bed!();
    for mpi in MPIS {
        let script = "$MPIRUN -n 3 ./traps progress addresses repeats communicators threads others callback";
        let reasons =
            r#""bad_argument":1,"intercommunicator":20,"one_rank":141,"operation_or_datatype":1,"warmup":240"#;
        run_c(&bed, mpi, "traps", script).completes(3, 1).says(reasons, 1);
    }
}

#[test]
fn a_linked_profiler_sees_the_calls_that_tutti_takes() {
    let bed = bed!();
    for mpi in MPIS {
        let script =
            "$CC -shared -fPIC $SOURCES/profiler.c -o profiler.so; $CC $SOURCES/traps.c $PWD/profiler.so -o traps
            touch go; $MPIRUN -n 2 ./traps late";
        run(&bed, mpi, script).completes(2, 1).says("the profiler saw 1 barrier", 2).says(r#""taken":1,"version""#, 1);
    }
}

#[test]
fn each_of_fortrans_bindings_is_served() {
    let bed = bed!();
    for (mpi, binding) in MPIS.into_iter().flat_map(|mpi| [1, 2, 3].map(|binding| (mpi, binding))) {
        let script = format!("$FC -DBINDING={binding} $SOURCES/bindings.F90 -o bindings; $MPIRUN -n 3 ./bindings");
        run(&bed, mpi, &script).completes(3, 1).says(r#""reasons":{},"taken":6"#, 1);
    }
}

#[test]
fn mpi4py_is_served_whether_or_not_its_mpi_has_large_counts() {
    let bed = bed!();
    for mpi in MPIS {
        let script = "$MPIRUN -n 3 python $SOURCES/large_counts.py";
        run(&bed, mpi, script).completes(3, 1).says(r#""reasons":{"warmup":3},"taken":3"#, 1);
    }
}

#[test]
fn ranks_on_other_hosts_get_the_library_and_the_settings() {
    let bed = bed!();
    let launches = [
        "-launcher ssh -launcher-exec $(which bare-ssh) -hosts a:2,b:1 -iface near",
        "--mca plm_ssh_agent bare-ssh --host a:2,b:1",
        "--mca plm_rsh_agent bare-ssh --host a:2,b:1",
    ];
    for (mpi, launch) in MPIS.into_iter().zip(launches) {
        let rank = "sh -c 'TUTTI_HOST_ID=$(hostname) exec ./traps progress communicators'";
        let script = format!("TUTTI_MPI_WARMUP=0 $MPIRUN {launch} -n 3 {rank}");
        run_c(&bed, mpi, "traps", &script).completes(3, 1).says(r#""reasons":{"one_rank":140},"taken":263"#, 1);
    }
}

#[test]
fn a_mismatch_reaches_the_error_handler_with_both_calls() {
    let bed = bed!();
    for mpi in MPIS {
        let script =
            "$MPIRUN -n 2 ./traps mismatch | grep 'the handler got.*allreduce(1 f32' | grep -c 'allreduce(2 f32'";
        run_c(&bed, mpi, "traps", &format!("echo handlers: $({script})")).exits_with(0).says("handlers: 2", 1);
    }
}

#[test]
fn a_late_rank_is_named_and_waited_for() {
    let script = "unset TUTTI_TIMEOUT
        TUTTI_STALL_WARNING=0.3 $MPIRUN -n 2 ./traps late 2> warnings &
        until grep -q 'for rank 1 .* to reach barrier.* it goes on waiting' warnings; do
            kill -0 $!; sleep 0.1
        done
        ${MPIRUN%% *} status; touch go; wait $!";
    run_c(&bed!(), "mpich", "traps", script).completes(2, 1).says("held up by rank 1", 1);
}

#[test]
fn if_one_rank_cannot_start_all_say_so_once_and_use_the_mpi() {
    let bed = bed!();
    for (variable, cause) in [
        ("TUTTI_COPY=never", "on rank 1: environment variable TUTTI_COPY"),
        ("TUTTI_MPI_WARMUP=3", "the ranks differ in the `mpi_warmup` setting"),
        ("TUTTI_TRANSPORTS=tcp", "on rank 0: "),
    ] {
        let rank = format!("sh -c '[ $PMI_RANK != 1 ] || export {variable}; exec ./traps progress threads'");
        run_c(&bed, "mpich", "traps", &format!("$MPIRUN -n 2 {rank}"))
            .completes(2, 1)
            .says(&format!("Tutti cannot start, so the MPI runs the collectives: {cause}"), 2)
            .says(r#"},"taken":0"#, 1);
    }
}
