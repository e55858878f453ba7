"""Calls on GPU arrays."""

import json
import shutil
import sys
from pathlib import Path

import gpu_checks
import pytest
import torch
from jobs import BIN, PACKAGE, run
from torch_jobs import group_of


def test_arrays_on_the_stand_in_for_cuda(tmp_path):
    if not shutil.which("cargo"):
        pytest.skip("needs cargo to build the stand-in")
    manifest = PACKAGE.parent / "crates/stand-in/Cargo.toml"
    report = run("cargo", "check", "--manifest-path", manifest, "--message-format", "json").splitlines()
    messages = [json.loads(line) for line in report if line.startswith("{")]
    [folder] = [it["out_dir"] for it in messages if "out_dir" in it and "stand-in" in it["package_id"]]
    job = BIN / "tutti", "run", "-n", 3, sys.executable, PACKAGE / "tests/stand_in_checks.py"
    assert (
        run(*job, LD_LIBRARY_PATH=folder, TUTTI_GPU_MEMORY="1", TUTTI_KERNEL_CACHE=str(tmp_path)).count("passed") == 3
    )


def test_pytorch_on_a_real_gpu():
    output = run(sys.executable, gpu_checks.__file__) if Path("/dev/nvidiactl").exists() else "skipped"
    if output.startswith("skipped"):
        pytest.skip("needs a GPU")
    assert "all passed" in output


@pytest.mark.filterwarnings("ignore")
@group_of(2)
def test_the_checks_for_a_real_gpu_hold_on_the_cpu(rank):
    passed = 0
    for check in gpu_checks.CHECKS:
        try:
            check(gpu_checks.Job(rank, 2, "tutti", torch.device("cpu")))
            passed += 1
        except gpu_checks.Skipped:
            pass
    assert passed == len(gpu_checks.CHECKS) - 2
