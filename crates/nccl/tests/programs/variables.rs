//! NCCL's environment variables.

use crate::Program;

/// The result code of starting a job, and what was logged. The job stays on this host and opens no port.
fn start(program: &Program, variables: &[(&str, &str)]) -> (i32, String) {
    let mut command = program.command();
    let output = command.env_remove("TUTTI_INTERFACES").envs(variables.iter().copied()).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn nccls_variables_become_settings_or_errors() {
    let program = Program::new(include_str!("../c/greeting.c"));
    let others = if_addrs::get_if_addrs().unwrap().into_iter().map(|it| it.name).filter(|name| name != "lo");
    let all_but_loopback = format!("^={}", Vec::from_iter(others).join(","));
    let cases = [
        ("NCCL_HOSTID", "left", 0, "`host_id` to left\n"),
        ("NCCL_TOPO_FILE", "absent.xml", 0, "\"absent.xml\", which is not there; going on without it"),
        ("NCCL_SOCKET_IFNAME", "absent,lo", 0, "`interfaces` to lo\n"),
        ("NCCL_SOCKET_IFNAME", "=lo:1", 0, "`interfaces` to lo\n"),
        ("NCCL_SOCKET_IFNAME", &all_but_loopback, 0, "`interfaces` to lo\n"),
        ("NCCL_SOCKET_IFNAME", "=l", 5, "admits none of this host's interfaces"),
        ("NCCL_PROTO", "^LL128", 0, "`gpu_protocol` to ll+simple\n"),
        ("NCCL_PROTO", "simple;AllReduce:LL,ll128", 0, " to allreduce:ll+ll128,reduce:simple,"),
        ("NCCL_PROTO", "^ll,ll128,simple", 5, "nothing to choose"),
        ("NCCL_PROTO", "fast", 5, "\"fast\" is not one of LL, LL128, Simple"),
        (
            "NCCL_ALGO",
            "ring;allreduce:tree",
            0,
            "allreduce:double_binary_tree,reduce:chain,broadcast:chain,allgather:ring",
        ),
        ("NCCL_ALGO", "Tree", 0, "`gpu_algorithm` to double_binary_tree\n"),
        ("NCCL_ALGO", "^NVLS,NVLSTree", 0, "`gpu_algorithm` to auto\n"),
        ("NCCL_ALGO", "NVLS", 0, "Tutti has Ring, Tree and PAT"),
        ("NCCL_ALGO", "allgather:tree", 0, "chooses by itself"),
        ("NCCL_ALGO", "allreduce:tree;ring", 5, "only the first entry"),
        ("NCCL_P2P_DISABLE", "1", 0, "`gpu_peer_access` to false\n"),
        ("NCCL_P2P_DISABLE", "yes", 0, "takes 0 or 1"),
        ("NCCL_P2P_LEVEL", "nvl", 0, "`gpu_peer_distance` to nvl\n"),
        ("NCCL_P2P_LEVEL", "5", 0, "`gpu_peer_distance` to sys\n"),
        ("NCCL_P2P_LEVEL", "far", 0, "going on without it"),
        ("NCCL_MAX_NCHANNELS", "4", 0, "`gpu_channels` to 4\n"),
        ("NCCL_MAX_CTAS", "64", 0, "`gpu_channels` to 32\n"),
        ("NCCL_MIN_NCHANNELS", "48", 0, "`gpu_channels` to 48\n"),
        ("NCCL_MAX_NCHANNELS", "many", 0, "takes a number"),
        ("NCCL_DEBUG", "trace", 0, "`log` to debug\n"),
        ("NCCL_DEBUG", "VERSION", 0, "stands in for NCCL 2."),
        ("NCCL_DEBUG", "loud", 0, "takes VERSION, WARN, INFO or TRACE"),
    ];
    for (name, value, due, text) in cases {
        let (code, log) = start(&program, &[("NCCL_DEBUG", "INFO"), (name, value)]);
        assert!(code == due && log.contains(text) && (due == 0 || log.contains(name)), "{name}={value}: {code}\n{log}");
    }

    assert_eq!(start(&program, &[("NCCL_PROTO", "fast")]), (5, String::new()));
    assert_eq!(start(&program, &[("NCCL_PROTO", "fast"), ("TUTTI_GPU_PROTOCOL", "ll")]), (0, String::new()));
}

#[test]
fn nccls_file_gives_the_variables_that_the_environment_lacks() {
    let (program, file) = (Program::new(include_str!("../c/greeting.c")), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(file.path(), "NCCL_DEBUG=INFO\nNCCL_HOSTID=from-the-file\nNCCL_PROTO=LL\n").unwrap();
    let (code, log) = start(&program, &[("NCCL_CONF_FILE", file.path().to_str().unwrap()), ("NCCL_PROTO", "simple")]);
    assert!(code == 0 && log.contains("to from-the-file\n") && log.contains("`gpu_protocol` to simple\n"), "{log}");
    let (code, log) = start(&program, &[("NCCL_CONF_FILE", "absent.conf")]);
    assert!(code == 0 && log.contains("cannot read NCCL's variables from \"absent.conf\""), "{log}");
}

#[test]
fn ranks_that_each_make_an_id_meet_at_nccl_comm_id() {
    let program = Program::new(
        r#"
        #include <nccl.h>
        #include <sys/wait.h>
        #include <unistd.h>
        int main(void) {
          int rank = fork() == 0, sum = 1, status = 0;
          for (int round = 0; round < 2; round++) {
            ncclUniqueId id;
            ncclComm_t comm;
            ncclResult_t result = ncclGetUniqueId(&id);
            if (!result) result = ncclCommInitRank(&comm, 2, id, rank);
            if (!result) result = ncclAllReduce(&sum, &sum, 1, ncclInt, ncclSum, comm, 0);
            if (result || ncclCommDestroy(comm)) return result;
          }
          return sum != 4 || (rank == 0 && (wait(&status) < 0 || status));
        }"#,
    );
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    for secret in ["", "a secret that is long enough"] {
        let variables = [("NCCL_COMM_ID", &*address), ("TUTTI_SECRET", secret), ("TUTTI_INTERFACES", "lo")];
        assert_eq!(start(&program, &variables), (0, String::new()));
    }
    // Without a secret nothing is sent to that address, which is reserved for documentation.
    let (code, log) = start(&program, &[("NCCL_COMM_ID", "192.0.2.1:9"), ("NCCL_DEBUG", "WARN"), ("TUTTI_SECRET", "")]);
    assert!(code == 5 && log.contains("NCCL_COMM_ID is 192.0.2.1:9") && log.contains("TUTTI_SECRET"), "{log}");
}

#[test]
fn the_variables_for_infiniband_exclude_adapters_but_not_efa() {
    let (program, root) = (Program::new(include_str!("../c/greeting.c")), tempfile::tempdir().unwrap());
    let (sys, class) = (root.path().join("sys"), root.path().join("sys/class/infiniband"));
    for folder in ["mlx4_0/ports/1", "mlx4_0/ports/2", "mlx5_1/ports/1", "mlx5_10/ports/1", "rdmap0s6/device"] {
        std::fs::create_dir_all(class.join(folder)).unwrap();
    }
    std::os::unix::fs::symlink("../../bus/pci/drivers/efa", class.join("rdmap0s6/device/driver")).unwrap();
    std::fs::create_dir_all(sys.join("devices/system/cpu")).unwrap();
    std::fs::write(sys.join("devices/system/cpu/online"), "0-1\n").unwrap();
    let all = "mlx4_0,mlx5_1,mlx5_10";
    // The two variables, what they exclude, and a part of the log.
    let cases = [
        ("1", "", all, "NCCL_IB_DISABLE sets"),
        ("1", "mlx5", all, "NCCL_IB_DISABLE sets"),
        ("0", "", "", ""),
        ("true", "", "", "takes 0 or 1"),
        ("0", "mlx5_1", "mlx4_0", "NCCL_IB_HCA sets"),
        ("", "mlx", "", ""),
        ("", "=mlx5_1:1, mlx4_0:2", "mlx5_10", ""),
        ("", "=mlx5_1::0:0,mlx5_10:2", "mlx4_0,mlx5_10", ""),
        ("", "^=mlx5_1,mlx4_0:1", "mlx5_1", ""),
        ("", "^mlx5_1", "mlx5_1,mlx5_10", ""),
        ("", "ib0", all, "admits none of this host's adapters"),
    ];
    for (disable, list, excluded, text) in cases {
        let common = [("NCCL_DEBUG", "INFO"), ("TUTTI_SYSROOT", root.path().to_str().unwrap())];
        let (code, log) = start(&program, &[common, [("NCCL_IB_DISABLE", disable), ("NCCL_IB_HCA", list)]].concat());
        let set = log.lines().find_map(|line| Some(line.split_once("`ofi_exclude` to ")?.1)).unwrap_or_default();
        assert!(code == 0 && set == excluded && log.contains(text), "{disable} and {list}: {code}\n{log}");
    }
}
