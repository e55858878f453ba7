//! The library in NCCL's place: its symbols, `tutti run --as-nccl`, and PyTorch.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use tutti_test_support::built;

use crate::{CRATE, MANUAL, isolated, succeed};

const LIBRARY: &str = "libtutti_nccl.so";

fn exports(library: &Path) -> BTreeSet<String> {
    let symbols = succeed(Command::new("nm").args(["-D", "--defined-only"]).arg(library));
    symbols.lines().filter_map(|line| line.split(' ').next_back()).map(str::to_owned).collect()
}

#[test]
fn the_manual_lists_every_export_and_the_header_declares_those_offered() {
    let listed = |heading: &str| -> BTreeSet<_> {
        let section = MANUAL.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
        let cells =
            section.lines().filter(|line| line.starts_with('|')).skip(2).filter_map(|row| row.split('|').nth(2));
        cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).map(|name| format!("nccl{name}")).collect()
    };
    let header = include_str!("../../include/nccl.h").lines();
    let declarations =
        header.filter_map(|line| line.strip_prefix("ncclResult_t ").or(line.strip_prefix("const char *")));
    let declared: BTreeSet<_> = declarations.filter_map(|rest| rest.split('(').next()).map(str::to_owned).collect();
    assert_eq!(declared, listed("Functions"));
    assert_eq!(&declared | &listed("Outside Tutti's scope"), exports(&built().join(LIBRARY)));
}

#[test]
fn the_command_finds_the_library_and_preloads_it() {
    let root = tempfile::tempdir_in(built()).unwrap();
    let install = |file: &str, place: &str| {
        let place = root.path().join(place);
        std::fs::create_dir_all(place.parent().unwrap()).unwrap();
        std::fs::hard_link(built().join(file), &place).unwrap();
        place
    };
    let script = r#"grep -qF "$VLLM_NCCL_SO_PATH" /proc/$$/maps && echo "$TUTTI_RANK|$LD_PRELOAD|$VLLM_NCCL_SO_PATH""#;
    let run = |tutti: &Path, options: &[&str]| {
        let mut command = isolated(tutti);
        command.args(["run", "--as-nccl"]).args(options).args(["sh", "-c", script]).env("LD_PRELOAD", "libm.so.6");
        command
    };
    let refusal = |tutti: &Path| {
        let output = run(tutti, &[]).output().unwrap();
        assert!(output.status.code() == Some(1) && output.stdout.is_empty());
        String::from_utf8(output.stderr).unwrap()
    };

    let tutti = install("tutti", "bin/tutti");
    assert!(refusal(&tutti).contains("needs the C library"));
    for (place, options, rank) in [("lib/tutti/libnccl.so.2", &[][..], ""), ("bin/libtutti_nccl.so", &["-n", "1"], "0")]
    {
        let library = install(LIBRARY, place).canonicalize().unwrap();
        assert_eq!(succeed(&mut run(&tutti, options)), format!("{rank}|libm.so.6:{0}|{0}\n", library.display()));
    }
    install(LIBRARY, "two words/libtutti_nccl.so");
    assert!(refusal(&install("tutti", "two words/tutti")).contains("has a space"));
}

#[test]
fn pytorch_binds_to_the_preloaded_library_which_has_all_of_nccls_symbols() {
    let cache = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or(std::env::home_dir().map(|home| home.join(".cache")));
    let python = cache.map(|cache| cache.join("tutti-python/current/bin/python"));
    let Some(python) = python.filter(|python| python.exists()) else {
        return tutti_test_support::skip("it needs the PyTorch that `.ci/python install` provides");
    };
    let mut command = isolated(built().join("tutti"));
    let nccl = succeed(command.args(["run", "--as-nccl"]).arg(python).arg(format!("{CRATE}/tests/python/binding.py")));
    let theirs = exports(nccl.trim().as_ref());
    let ours = exports(&built().join(LIBRARY));
    let missing: Vec<_> = theirs.difference(&ours).filter(|name| name.starts_with("nccl")).collect();
    assert!(theirs.contains("ncclAllReduce") && missing.is_empty(), "{missing:?}");
}
