//! What NVIDIA's assembler makes of the kernel's data loops, on the A100, the H100 and the B200.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use tutti_mock_cuda::{compiler_settings, nvidia_file};
use tutti_runtime::Settings;

fn run(tool: &Path, arguments: &[&str], folder: &Path) -> String {
    let output = Command::new(tool).args(arguments).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

/// The lines of each function that moves data, by its mangled name.
fn data_functions(listing: &str) -> BTreeMap<&str, Vec<&str>> {
    let mut functions: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let mut current = "";
    for line in listing.lines() {
        if line.ends_with(':') && !line.starts_with(['.', ' ', '\t']) {
            current = line;
        }
        functions.entry(current).or_default().push(line);
    }
    functions.retain(|name, _| name.contains("fold_as") || name.contains("4copy"));
    functions
}

fn is_vector(line: &str, operation: &str) -> bool {
    line.split_whitespace().any(|word| word.starts_with(operation) && word.contains(".128"))
}

/// The most 128-bit loads that are issued before any instruction names a register that one of them fills.
fn loads_in_flight(lines: &[&str]) -> usize {
    let registers = |line: &str| {
        let words = line.split(|character: char| !character.is_ascii_alphanumeric());
        Vec::from_iter(words.filter_map(|word| word.strip_prefix('R')?.parse::<u32>().ok()))
    };
    let mut awaited = Vec::new();
    let mut most = 0;
    for line in lines {
        let named = registers(line);
        let is_used = |&first: &u32| named.iter().any(|register| (first..first + 4).contains(register));
        if is_vector(line, "LD") {
            awaited.push(named[0]);
            most = most.max(awaited.len());
        } else if awaited.iter().any(is_used) {
            awaited.clear();
        }
    }
    most
}

fn check(capability: u32) {
    let (Some(pairs), Some(tools)) = (compiler_settings(), nvidia_file("cu13/bin")) else { return };
    let mut settings = Settings::default();
    pairs.iter().for_each(|(name, value)| settings.set(name, value).unwrap());
    let image = tutti_gpu::compile(13, capability, &settings).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    std::fs::write(folder.join("kernel.ptx"), image.ptx.strip_suffix(b"\0").unwrap()).unwrap();
    std::fs::write(folder.join("nvrtc.cubin"), image.machine_code).unwrap();

    let architecture = format!("-arch=sm_{capability}");
    let report =
        run(&tools.join("ptxas"), &["-v", "--fmad=false", &architecture, "kernel.ptx", "-o", "ptxas.cubin"], folder);
    let spills = Vec::from_iter(report.lines().filter(|line| line.contains("spill")));
    assert!(spills.len() > 10 && spills.iter().all(|line| line.contains(" 0 bytes spill stores, 0 bytes")), "{report}");

    // A GPU gets the first, or makes the second of the PTX.
    for file in ["nvrtc.cubin", "ptxas.cubin"] {
        let listing = run(&tools.join("nvdisasm"), &["--print-code", file], folder);
        assert!(!listing.contains(" LDL") && !listing.contains(" STL"), "{file} uses local memory");
        let functions = data_functions(&listing);
        assert_eq!(functions.len(), 11, "{:?}", functions.keys());
        for (name, lines) in functions {
            let loads = loads_in_flight(&lines);
            let stores = lines.iter().filter(|line| is_vector(line, "ST")).count();
            assert!(
                loads >= 8 && stores >= 2,
                "{file}: {name} has {loads} vector loads in flight, and {stores} stores"
            );
        }
    }
}

#[test]
fn sm_80_spills_nothing_and_keeps_eight_vector_loads_in_flight() {
    check(80);
}

#[test]
fn sm_90_spills_nothing_and_keeps_eight_vector_loads_in_flight() {
    check(90);
}

#[test]
fn sm_100_spills_nothing_and_keeps_eight_vector_loads_in_flight() {
    check(100);
}
