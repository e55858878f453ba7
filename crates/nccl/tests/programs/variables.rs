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
        ("NCCL_ALGO", "NVLS", 5, "Tutti has Ring, Tree and PAT"),
        ("NCCL_ALGO", "allgather:tree", 5, "for AllGather Tutti has Ring and PAT"),
        ("NCCL_ALGO", "allreduce:tree;ring", 5, "only the first entry"),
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
