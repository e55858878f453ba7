"""Maturin's build backend, after building the `tutti` command and the C libraries for the wheel to carry."""

import json
import os
import shutil
import subprocess
import tomllib
from pathlib import Path
from typing import Any

import maturin

# What `tool.maturin.data` names. An installer puts `scripts` in the prefix's bin, and `data` in the prefix.
DATA = Path("target/wheel-data")
# Programs look for the library by its SONAME, and a wheel cannot hold links. Directly in `lib` it would hide NCCL.
PLACES = {
    "tutti": "scripts/tutti",
    "libtutti_nccl.so": "data/lib/tutti/libnccl.so.2",
    "libtutti_mpi.so": "data/lib/tutti/libtutti_mpi.so",
    "nccl.h": "data/include/tutti/nccl.h",
    "tutti.pc": "data/lib/pkgconfig/tutti.pc",
}
FOLDERS = "includedir=${pcfiledir}/../../include/tutti\nlibdir=${pcfiledir}/../tutti\n\n"


def _build_data() -> None:
    command = "cargo build --release --locked -p tutti-cli -p tutti-mpi -p tutti-nccl"
    command += " --message-format json-render-diagnostics"
    try:
        report = subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout
    except FileNotFoundError:
        raise SystemExit("Building Tutti needs Rust, but there is no `cargo` on the PATH") from None
    built = [Path(name) for line in report.splitlines() for name in json.loads(line).get("filenames", [])]
    files = {file.name: file for file in [*built, Path("crates/nccl/include/nccl.h"), Path("crates/nccl/tutti.pc")]}
    shutil.rmtree(DATA, ignore_errors=True)
    for name, place in PLACES.items():
        (DATA / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(files[name], DATA / place)
    version = tomllib.loads(Path("Cargo.toml").read_text())["workspace"]["package"]["version"]
    description = DATA / PLACES["tutti.pc"]
    description.write_text(FOLDERS + description.read_text().replace("@VERSION@", version))


def __getattr__(name: str) -> Any:
    """Each of the hooks that maturin has."""
    hook = getattr(maturin, name)

    def prepared(*arguments: Any, **keywords: Any) -> Any:
        os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"
        DATA.mkdir(parents=True, exist_ok=True)
        if name in ("build_wheel", "build_editable"):
            _build_data()
        return hook(*arguments, **keywords)

    return prepared
