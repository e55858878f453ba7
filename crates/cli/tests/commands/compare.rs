//! `tutti compare`, under the MPIs that `.ci/launchers` installs.

use std::path::PathBuf;

use super::{finish, refused, tutti};

#[test]
fn both_libraries_are_timed_at_each_size_under_each_mpi() {
    let Some(launchers) = std::env::var_os("TUTTI_TEST_LAUNCHERS").map(PathBuf::from) else {
        return tutti_test_support::skip("TUTTI_TEST_LAUNCHERS is not set");
    };
    let mut command = tutti("compare all -b 64 -e 64k -f 1024 --rounds 1 --json");
    command.arg("--mpi").arg(launchers.join("mpich")).arg("--mpi").arg(launchers.join("openmpi"));
    command.envs([
        ("FI_PROVIDER", "tcp"),
        ("FI_TCP_IFACE", "lo"),
        ("UCX_TLS", "self,sm"),
        ("HYDRA_IFACE", "lo"),
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_pml", "ob1"),
        ("OMPI_MCA_btl", "self,sm"),
        ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    ]);
    let (code, out, errors) = finish(&mut command);
    assert_eq!(code, Some(0), "{errors}");
    let report: serde_json::Value = serde_json::from_str(&out).unwrap();
    for (at, name) in ["MPICH", "Open MPI"].into_iter().enumerate() {
        let mpi = &report["mpis"][at];
        assert!(mpi["name"].as_str().unwrap().starts_with(name), "{mpi}");
        let results = mpi["results"].as_array().unwrap();
        let sizes = Vec::from_iter(results.iter().map(|cell| cell["bytes"].as_u64().unwrap()));
        // The barrier comes after the other collectives, and before the ping-pong.
        assert_eq!(sizes, [[64, 65536].repeat(15), vec![0, 64, 65536]].concat());
        for cell in results {
            let [ours, theirs, ratio] = ["time_us", "mpi_time_us", "speedup"].map(|key| cell[key].as_f64().unwrap());
            assert!(ours > 0.0 && (theirs / ours / ratio - 1.0).abs() < 1e-9, "{cell}");
        }
    }
}

#[test]
fn mistakes_are_refused_before_anything_is_timed() {
    refused(&mut tutti("compare --mpi /nowhere"), "cannot start /nowhere/bin/mpicc");
    refused(&mut tutti("compare scatterw"), "The choices are allreduce");
    refused(&mut tutti("compare -b 8G"), "4 GiB");
}
