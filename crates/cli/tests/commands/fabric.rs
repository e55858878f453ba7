//! What the commands say of libfabric.

use crate::{finish, json, tutti};

/// The exit code of `doctor` under these variables, and its two findings on libfabric.
fn doctor(variables: &[(&str, &str)]) -> (Option<i32>, String, String) {
    let (code, out, errors) = finish(tutti("doctor -n 1 --json").envs(variables.iter().copied()));
    let report: serde_json::Value = serde_json::from_str(&out).expect(&errors);
    let finding = |name: &str| {
        let check = report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap();
        format!("{}: {}", check["status"].as_str().unwrap(), check["found"].as_str().unwrap())
    };
    (code, finding("libfabric"), finding("between hosts"))
}

#[test]
fn a_missing_library_matters_only_where_it_is_asked_for_or_there_is_a_nic() {
    let root = tempfile::tempdir().unwrap();
    let absent = [("TUTTI_OFI_LIBRARY", "/no/libfabric.so"), ("TUTTI_SYSROOT", root.path().to_str().unwrap())];
    std::fs::create_dir_all(root.path().join("sys/devices/system/cpu")).unwrap();
    let (code, has, takes) = doctor(&absent);
    assert!(code == Some(0) && has.starts_with("ok: cannot load libfabric") && takes.starts_with("ok: TCP"), "{takes}");

    let (code, _, takes) = doctor(&[absent[0], absent[1], ("TUTTI_TRANSPORTS", "shm,ofi")]);
    assert!(code == Some(1) && takes.starts_with("fail: cannot load libfabric: /no/libfabric.so"), "{takes}");

    std::fs::create_dir_all(root.path().join("sys/class/cxi/cxi0/device")).unwrap();
    let (code, _, takes) = doctor(&absent);
    assert!(code == Some(0) && takes.starts_with("warn: TCP, although there is a fabric's NIC"), "{takes}");
}

#[test]
fn doctor_lists_the_providers_and_explain_names_the_one_that_a_peer_got() {
    let Ok(libraries) = std::env::var("TUTTI_TEST_LIBFABRICS") else {
        return tutti_test_support::skip("TUTTI_TEST_LIBFABRICS is not set");
    };
    for library in libraries.split(':').map(|path| ("TUTTI_OFI_LIBRARY", path)) {
        let (code, has, takes) = doctor(&[library, ("TUTTI_OFI_PROVIDER", "tcp")]);
        assert!(code == Some(0) && has.contains("shm (shm)") && has.contains("tcp ("), "{has}");
        assert!(takes.starts_with("ok: libfabric's tcp") && takes.ends_with(" on lo"), "{takes}");

        let mut explain = tutti("explain allreduce -n 2 --bytes 1k");
        let all = json(explain.envs([library, ("TUTTI_TRANSPORTS", "ofi"), ("TUTTI_OFI_PROVIDER", "shm")]));
        let link = &all["peers"][0];
        assert_eq!(all["links"], "ofi:shm");
        assert!(link["transport"] == "ofi" && link["detail"] == "by the provider shm on shm", "{link}");
    }
}
