//! Gives the library NCCL's SONAME, links NCCL's file names to it, and describes it for pkg-config.
//!
//! A program records the SONAME and not the name that it was linked by, so it starts only if a file has that name.

use std::io::ErrorKind;
use std::path::PathBuf;

const SONAME: &str = "libnccl.so.2";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,{SONAME}");

    // Cargo does not tell where the library will go, but that folder holds `build`, which holds `OUT_DIR`.
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets it"));
    let build = out.ancestors().find(|folder| folder.ends_with("build"));
    let Some(folder) = build.and_then(|build| build.parent()) else {
        return println!("cargo::warning=cannot tell where the library goes; link {SONAME} to it yourself");
    };
    let description = include_str!("tutti.pc").replace("@VERSION@", env!("CARGO_PKG_VERSION"));
    let headers = concat!(env!("CARGO_MANIFEST_DIR"), "/include").replace(' ', "\\ ");
    let description = format!("includedir={headers}\nlibdir=${{pcfiledir}}\n\n{description}");
    if let Err(cause) = std::fs::write(folder.join("tutti.pc"), description) {
        println!("cargo::warning=cannot write tutti.pc in {}: {cause}", folder.display());
    }
    for name in [SONAME, "libnccl.so"] {
        match std::os::unix::fs::symlink("libtutti_nccl.so", folder.join(name)) {
            Err(cause) if cause.kind() != ErrorKind::AlreadyExists => {
                println!("cargo::warning=cannot link {name} to the library in {}: {cause}", folder.display());
            }
            _ => {}
        }
    }
}
