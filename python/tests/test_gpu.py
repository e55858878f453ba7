"""Calls on GPU arrays."""

import json
import os
import shutil
import sys
from pathlib import Path

import gpu_checks
import pytest
import torch
from jobs import BIN, PACKAGE, run
from torch_jobs import group_of


def test_arrays_on_the_mock_driver():
    if not shutil.which("cargo") or "TUTTI_TEST_CUDA" not in os.environ:
        pytest.skip("needs cargo to build the mock driver, and TUTTI_TEST_CUDA")
    manifest = PACKAGE.parent / "testing/mock-cuda/Cargo.toml"
    report = run("cargo", "check", "--manifest-path", manifest, "--message-format", "json").splitlines()
    messages = [json.loads(line) for line in report if line.startswith("{")]
    [folder] = [it["out_dir"] for it in messages if "out_dir" in it and "mock-cuda" in it["package_id"]]
    job = BIN / "tutti", "run", "-n", 3, sys.executable, PACKAGE / "tests/mock_gpu_checks.py"
    # The NVRTC is the one that PyTorch brought, which Tutti must find by itself.
    output = run(*job, LD_LIBRARY_PATH=folder, TUTTI_GPU_MEMORY="1", TUTTI_KERNEL_CACHE=f"{folder}/kernels")
    assert output.count("passed") == 3


def test_pytorch_on_a_real_gpu():
    output = run(sys.executable, gpu_checks.__file__) if Path("/dev/nvidiactl").exists() else "skipped"
    if output.startswith("skipped"):
        pytest.skip("needs a GPU")
    assert "all passed" in output


def test_the_check_of_a_killed_rank_holds_on_the_cpu():
    assert "passed" in run(sys.executable, PACKAGE / "tests/gpu_killed.py", "--device", "cpu")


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
