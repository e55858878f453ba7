"""Maturin's build backend, after building the `tutti` command and the C library for the wheel to carry."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin

# What `tool.maturin.data` names. An installer puts `scripts` in the prefix's bin, and `data` in the prefix.
DATA = Path("target/wheel-data")
PLACES = {"tutti": "scripts", "libtutti_nccl.so": "data/lib", "nccl.h": "data/include/tutti"}


def _build_data() -> None:
    command = "cargo build --release --locked -p tutti-cli -p tutti-nccl --message-format json-render-diagnostics"
    try:
        report = subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout
    except FileNotFoundError:
        raise SystemExit("Building Tutti needs Rust, but there is no `cargo` on the PATH") from None
    built = [Path(name) for line in report.splitlines() for name in json.loads(line).get("filenames", [])]
    files = {file.name: file for file in [*built, Path("crates/nccl/include/nccl.h")]}
    shutil.rmtree(DATA, ignore_errors=True)
    for name, place in PLACES.items():
        (DATA / place).mkdir(parents=True, exist_ok=True)
        shutil.copy(files[name], DATA / place)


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
