use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use proptest::prelude::*;
use proptest::sample::{Index, subsequence};

use super::*;
use crate::Carrier;

const SRUN: &str = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1 SLURM_JOB_ID=17 SLURM_STEP_ID=3";
const SRUN_PMIX: &str = "PMIX_NAMESPACE=slurm.pmix.17.3 PMIX_RANK=1";
const SRUN_PMI2: &str = "PMI_FD=9 PMI_RANK=1 PMI_SIZE=2";
const MPIEXEC: &str = "PMI_FD=9 PMI_RANK=2 PMI_SIZE=3 MPI_LOCALNRANKS=3";
const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=prterun@1 PMIX_RANK=3";
const FLUX: &str = "PMI_FD=9 PMI_RANK=5 PMI_SIZE=6 FLUX_JOB_ID=f2 FLUX_JOB_SIZE=6";
const PALS: &str = "PALS_RANKID=3 PMI_RANK=3 PMI_SIZE=8 PALS_APID=a1 PALS_LOCAL_SIZE=4";
const ONE_TASK: &str = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1";
const TORCH: &str = "RANK=4 WORLD_SIZE=5 MASTER_ADDR=localhost MASTER_PORT=29500";
const AGENT: &str =
    "TORCHELASTIC_RUN_ID=none TORCHELASTIC_USE_AGENT_STORE=True TORCHELASTIC_RESTART_COUNT=1 LOCAL_WORLD_SIZE=5";

fn assignments(layers: &[&'static str]) -> Vec<(&'static str, OsString)> {
    let pairs = layers.iter().flat_map(|layer| layer.split(' ')).map(|pair| pair.split_once('=').unwrap());
    pairs.map(|(name, value)| (name, value.into())).collect()
}

fn detect_in(assignments: Vec<(&str, OsString)>) -> Result<Option<Job>> {
    let variables: HashMap<_, _> = assignments.into_iter().collect();
    job(&Environment { lookup: &|name| variables.get(name).cloned(), pmix_library: None })
}

/// Later layers override earlier ones.
fn detect(layers: &[&'static str]) -> Result<Option<Job>> {
    detect_in(assignments(layers))
}

#[test]
fn the_innermost_launcher_gives_both_rank_and_size() {
    let cases: [(&[&str], _); 13] = [
        (&[SRUN], ("srun", 1, 2)),
        (&[SRUN, TORCH], ("srun", 1, 2)),
        (&[SRUN, SRUN_PMIX], ("srun --mpi=pmix", 1, 2)),
        (&[SRUN, SRUN_PMI2], ("srun --mpi=pmi2", 1, 2)),
        (&[SRUN, SRUN_PMIX, MPIEXEC], ("mpiexec", 2, 3)),
        (&[SRUN, SRUN_PMI2, MPIRUN], ("mpirun", 3, 4)),
        (&[SRUN, MPIRUN, TORCH, AGENT], ("torchrun", 4, 5)),
        (&[TORCH], ("RANK and WORLD_SIZE", 4, 5)),
        (&[SRUN, ONE_TASK, TORCH], ("RANK and WORLD_SIZE", 4, 5)),
        (&[MPIRUN, "RANK=7 WORLD_SIZE=8"], ("RANK and WORLD_SIZE", 7, 8)),
        (&[SRUN, FLUX], ("Flux", 5, 6)),
        (&[PALS], ("PALS", 3, 8)),
        (&[SRUN, MPIEXEC, "PMI_RANK=0 PMI_SIZE=1 MPI_LOCALNRANKS=1"], ("mpiexec", 0, 1)),
    ];
    for (layers, expected) in cases {
        let job = detect(layers).unwrap().unwrap();
        assert_eq!((job.launcher, job.rank, job.size), expected);
    }
}

#[test]
fn a_batch_script_is_not_a_job_of_ranks() {
    assert_eq!(detect(&["SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=17 PMI_FD="]), Ok(None));
}

#[test]
fn each_launcher_offers_what_it_has() {
    let carrier = |layers| detect(layers).unwrap().unwrap().carrier();
    let no_store = "TORCHELASTIC_USE_AGENT_STORE=False";
    assert_eq!(carrier(&[TORCH, AGENT]), Carrier::Store { open: true, is_on_one_host: true });
    assert_eq!(carrier(&[MPIEXEC]), Carrier::Store { open: false, is_on_one_host: false });
    assert_eq!(carrier(&[MPIRUN]), Carrier::Store { open: false, is_on_one_host: false });
    assert_eq!(carrier(&[SRUN]), Carrier::OneHost { name: "slurm-17.3".into() });
    let layers = [TORCH, AGENT, no_store];
    assert_eq!(carrier(&layers), Carrier::OneHost { name: "torchrun-none-29500-1".into() });

    let helpless: [(&[&str], _); 4] = [
        (&[SRUN, "SLURM_STEP_NUM_NODES=2"], "--mpi=pmi2 or --mpi=pmix"),
        (&[PALS], "PALS"),
        (&[MPIRUN, "PMIX_RANK="], "PMIX_RANK"),
        (&["RANK=1 WORLD_SIZE=2"], "use torchrun"),
    ];
    for (layers, hint) in helpless {
        let Carrier::None { remedy } = carrier(layers) else { panic!("{layers:?} has a carrier") };
        assert!([hint, "TUTTI_RENDEZVOUS", "TUTTI_SECRET"].iter().all(|part| remedy.contains(part)), "{remedy}");
    }
}

#[test]
fn ranks_without_a_store_meet_on_the_first_host() {
    let address = |layers| match detect(layers).unwrap().unwrap().carrier() {
        Carrier::FirstHost(first) if first.remedy.contains("TUTTI_SECRET") => first.address(),
        other => panic!("{layers:?} has {other:?}"),
    };
    let steps = [SRUN, "SLURM_STEP_NUM_NODES=3 SLURM_STEP_NODELIST=gpu[07-08,11]", "SLURM_STEP_ID=4"];
    assert!(address(&steps).starts_with("gpu07:2") && address(&steps) != address(&steps[..2]));
    assert!(address(&[TORCH, "MASTER_ADDR=fd00::7"]).starts_with("[fd00::7]:2"));
    assert!(
        address(&[TORCH, AGENT, "TORCHELASTIC_USE_AGENT_STORE=False LOCAL_WORLD_SIZE=1"]).starts_with("localhost:")
    );
    for (list, first) in [("a", "a"), ("a,b[1-2]", "a"), ("r[1-2]n[03,07]-ib,c", "r1n03-ib"), ("n[9,11]", "n9")] {
        assert_eq!(launchers::first_of_hostlist(list), first);
    }
}

#[test]
fn no_process_runs_alone_while_a_variable_speaks_of_more_ranks() {
    let cases: [(&[&str], _); 5] = [
        (&["WORLD_SIZE=8"], "WORLD_SIZE to 8"),
        (&["PMI_RANK=3 PMI_SIZE=8"], "PMI_SIZE to 8"),
        (&["FLUX_TASK_RANK=3 FLUX_JOB_SIZE=8"], "FLUX_JOB_SIZE to 8"),
        (&[MPIEXEC, "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1"], "PMI_SIZE to 3, but mpirun"),
        (&[SRUN, ONE_TASK, "HOROVOD_SIZE=2"], "HOROVOD_SIZE to 2, but srun"),
    ];
    for (layers, cause) in cases {
        let error = detect(layers).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("TUTTI_WORLD_SIZE=1"), "{error}");
    }
}

#[test]
fn a_bad_variable_is_named() {
    let cases: [(&[&str], _); 6] = [
        (&[MPIEXEC, "PMI_RANK=3"], "PMI_RANK is 3, but PMI_SIZE is 3"),
        (&[MPIEXEC, "PMI_FD=x"], "PMI_FD is \"x\""),
        (&[MPIRUN, "OMPI_COMM_WORLD_SIZE="], "OMPI_COMM_WORLD_SIZE is not set"),
        (&[TORCH, AGENT, "MASTER_PORT=65536"], "MASTER_PORT is \"65536\""),
        (&["PALS_RANKID=0"], "PMI_SIZE is not set"),
        (&["PMI_PORT=no-port PMI_ID=0"], "PMI_PORT no-port"),
    ];
    for (layers, cause) in cases {
        let error = detect(layers).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

proptest! {
    #![proptest_config(crate::fuzz::config())]

    #[test]
    fn a_damaged_environment_gives_a_valid_place_or_an_error(
        layers in subsequence(&[SRUN, PALS, MPIEXEC, MPIRUN, TORCH, AGENT], 1..=6),
        damage in prop::collection::vec(
            (any::<Index>(), prop_oneof!["-?[0-9]{0,11}".prop_map(String::into_bytes), any::<Vec<u8>>()]),
            0..6,
        ),
    ) {
        let mut assignments = assignments(&layers);
        for (index, value) in damage {
            index.get_mut(&mut assignments).1 = OsString::from_vec(value);
        }
        match detect_in(assignments) {
            Ok(job) => prop_assert!(job.is_none_or(|job| job.rank < job.size)),
            Err(error) => prop_assert!(error.to_string().starts_with("a launcher has set "), "{error}"),
        }
    }
}

#[test]
fn any_sign_of_a_second_process_rules_out_a_job_of_one() {
    let signs = ["MPI_LOCALNRANKS=2", "LOCAL_WORLD_SIZE=2", "RANK=1", "PMI_RANK=1", "PMIX_RANK=1", "ALPS_APP_PE=1"];
    for sign in signs {
        for outer in [&[][..], &["OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1"]] {
            let error = detect(&[outer, &[sign]].concat()).expect_err(sign).to_string();
            assert!(error.contains(&sign.replace('=', " to ")), "{error}");
        }
    }
    assert!(detect(&["RANK=0 LOCAL_WORLD_SIZE=1"]).unwrap().is_none());
}
