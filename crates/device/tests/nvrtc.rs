//! The kernel compiles with the real NVRTC, which `TUTTI_TEST_NVRTC` names. That needs no GPU.

use std::io::Write;

use tutti_runtime::Settings;

fn settings(library: &str, cache: &tempfile::TempDir) -> Settings {
    let mut settings = Settings::default();
    settings.set("nvrtc_library", library).unwrap();
    settings.set("kernel_cache", cache.path().to_str().unwrap()).unwrap();
    settings
}

#[test]
fn the_kernel_compiles_once_and_a_damaged_copy_is_not_used() {
    let Ok(library) = std::env::var("TUTTI_TEST_NVRTC") else {
        return writeln!(std::io::stderr().lock(), "skipped compiling the kernel: TUTTI_TEST_NVRTC is unset").unwrap();
    };
    let cache = tempfile::tempdir().unwrap();
    let image = tutti_device::compile(90, &settings(&library, &cache)).unwrap();
    assert!(image.starts_with(b"\x7fELF") && image.windows(9).any(|name| name == b"tutti_run"));

    let without_compiler = settings("/nowhere/libnvrtc.so", &cache);
    assert_eq!(tutti_device::compile(90, &without_compiler).unwrap(), image);
    for file in cache.path().read_dir().unwrap() {
        std::fs::write(file.unwrap().path(), &image[..1000]).unwrap();
    }
    let error = tutti_device::compile(90, &without_compiler).unwrap_err().to_string();
    assert!(error.contains("/nowhere/libnvrtc.so") && error.contains("TUTTI_NVRTC_LIBRARY"), "{error}");
}

#[test]
fn an_old_gpu_is_refused_by_name() {
    let error = tutti_device::compile(61, &Settings::default()).unwrap_err().to_string();
    assert!(error.contains("6.1") && error.contains("7.0 or later"), "{error}");
}
