//! Finding an NVRTC that suits the driver and the GPU, and keeping what it compiles.

use std::path::Path;
use std::process::Command;

use tutti_cuda::{Device, Nvrtc};
use tutti_mock_cuda::nvidia_file;
use tutti_runtime::Settings;

const NEW: &str = "cu13/lib/libnvrtc.so.13";
const OLD: &str = "cuda_nvrtc/lib/libnvrtc.so.12";

fn settings(library: &Path, cache: &Path) -> Settings {
    let mut settings = Settings::default();
    settings.set("nvrtc_library", library.to_str().unwrap()).unwrap();
    settings.set("kernel_cache", cache.to_str().unwrap()).unwrap();
    settings
}

fn kernels(cache: &Path) -> Vec<String> {
    let names = cache.read_dir().unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    let mut kernels = Vec::from_iter(names.filter(|name| name.starts_with("kernel")));
    kernels.sort();
    kernels
}

#[test]
fn a_compiler_is_refused_for_an_older_driver_or_a_gpu_that_it_has_dropped() {
    let Some(new) = nvidia_file(NEW) else { return };
    let refusal = |driver, capability| Nvrtc::find(Some(&new), driver, capability).err().unwrap().to_string();
    for (text, cause) in [(refusal(12, 90), "too new for this driver"), (refusal(13, 70), "not compile for sm_70")] {
        assert!(text.contains(cause) && text.contains("pip install nvidia-cuda-nvrtc-cu12"), "{text}");
    }
    let absent = Nvrtc::find(Some("/nowhere/libnvrtc.so".as_ref()), 13, 90).err().unwrap().to_string();
    assert!(absent.contains("/nowhere/libnvrtc.so") && absent.contains("TUTTI_NVRTC_LIBRARY"), "{absent}");
    assert_eq!(Nvrtc::find(Some(&new), 13, 990).unwrap().architecture[..8], *"compute_");
}

#[test]
fn an_old_gpu_is_refused_by_name() {
    let error = tutti_gpu::compile(13, 61, &Settings::default()).unwrap_err().to_string();
    assert!(error.contains("6.1") && error.contains("7.0 or later"), "{error}");
}

/// The test runs itself again, in an environment that has both versions from pip and a driver for CUDA 12.
#[test]
fn pips_compiler_is_found_and_matched_to_the_driver() {
    const NAME: &str = "pips_compiler_is_found_and_matched_to_the_driver";
    let Some(wheels) = nvidia_file("") else { return };
    if std::env::var_os("MOCK_CUDA_VERSION").is_some() {
        let major = |driver, capability| Nvrtc::find(None, driver, capability).unwrap().version[0];
        assert_eq!([major(13, 90), major(12, 90), major(13, 70)], [13, 12, 12]);
        return tutti_gpu::load_kernel(Device::new(0).unwrap(), &Settings::load().unwrap()).unwrap();
    }
    let environment = tempfile::tempdir().unwrap();
    let location = environment.path().join("lib/python3.11/site-packages");
    std::fs::create_dir_all(&location).unwrap();
    std::os::unix::fs::symlink(wheels, location.join("nvidia")).unwrap();
    let cache = environment.path().join("cache");
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args([NAME, "--exact"])
        .env("LD_LIBRARY_PATH", tutti_mock_cuda::DIRECTORY)
        .env("MOCK_CUDA_VERSION", "12040");
    let output = command.env("VIRTUAL_ENV", environment.path()).env("TUTTI_KERNEL_CACHE", &cache).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(kernels(&cache)[0].starts_with("kernel-sm_90-nvrtc12."), "{:?}", kernels(&cache));
}

#[test]
fn version_12_compiles_for_the_oldest_gpu() {
    let Some(old) = nvidia_file(OLD) else { return };
    let image = tutti_gpu::compile(12, 70, &settings(&old, env!("CARGO_TARGET_TMPDIR").as_ref())).unwrap();
    assert!(image.machine_code.starts_with(b"\x7fELF"));
}

#[test]
fn a_kept_kernel_is_used_again_unless_the_driver_refuses_it() {
    let Some([(_, library), (_, shared)]) = tutti_mock_cuda::compiler_settings() else { return };
    let image = tutti_gpu::compile(13, 90, &settings(library.as_ref(), shared.as_ref())).unwrap();
    let name = kernels(shared.as_ref()).into_iter().find(|name| {
        std::fs::read(Path::new(&shared).join(name)).unwrap().starts_with(&[&*image.ptx, &image.machine_code].concat())
    });
    let cache = tempfile::tempdir().unwrap();
    let settings = settings(library.as_ref(), cache.path());

    let nonsense = b"not PTX\0";
    std::fs::write(cache.path().join(name.unwrap()), [nonsense, &blake3::hash(nonsense).as_bytes()[..]].concat())
        .unwrap();
    assert_eq!(tutti_gpu::compile(13, 90, &settings).unwrap().ptx, nonsense);
    tutti_mock_cuda::load();
    tutti_gpu::load_kernel(Device::new(0).unwrap(), &settings).unwrap();
    assert!(tutti_gpu::compile(13, 90, &settings).unwrap() == image);
}
