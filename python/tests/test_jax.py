"""JAX on Tutti, through the library that takes the place of an MPI."""

import ctypes
import importlib.util
import re
import socket
import sys
from pathlib import Path

import pytest
import tutti_ccl.jax
from jobs import BIN, run

needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
JOB = Path(__file__).with_name("jax_job.py")
VARIABLES = {"JAX_PLATFORMS": "cpu", "GLOO_SOCKET_IFNAME": "lo"}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def losses(size, argument, *prefix):
    output = run(BIN / "tutti", "run", "-n", size, *prefix, sys.executable, JOB, argument, **VARIABLES)
    return re.findall(r"^loss (\S+)$", output, re.MULTILINE)


@needs_jax
@pytest.mark.parametrize(("size", "hosts"), [(2, 1), (4, 2)])
def test_collectives_are_right_and_training_gives_gloos_result(size, hosts):
    on_hosts = "sh", "-c", f'TUTTI_HOST_ID=$((TUTTI_RANK % {hosts})) exec "$@"', "sh"
    ours = losses(size, "tutti", *on_hosts)
    assert len(ours) == size and ours == losses(size, free_address())


@needs_jax
def test_a_job_that_tutti_does_not_see_is_an_error_and_no_wrong_sum():
    program = f"""
import os, subprocess, sys
rank = os.environ.pop("TUTTI_RANK"); del os.environ["TUTTI_WORLD_SIZE"]
import jax
from jax.experimental import multihost_utils
address = "{free_address()}"
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
print(multihost_utils.process_allgather(1))
"""
    chosen = {"JAX_CPU_COLLECTIVES_IMPLEMENTATION": "mpi", "MPITRAMPOLINE_LIB": tutti_ccl.jax.library_path()}
    output = run(BIN / "tutti", "run", "-n", 2, sys.executable, "-c", program, check=False, **VARIABLES, **chosen)
    assert "Tutti finds no other process" in output


@needs_jax
def test_a_call_that_comes_too_late_is_refused():
    output = run(sys.executable, "-c", "import jax, tutti_ccl.jax; tutti_ccl.jax.initialize()", check=False)
    assert "before JAX is imported" in output


def test_a_function_that_xla_does_not_call_fails_by_name():
    library = ctypes.CDLL(tutti_ccl.jax.library_path())
    code = library.MPIABI_Win_fence(0, 0)
    message = ctypes.create_string_buffer(1024)
    library.MPIABI_Error_string(code, message, ctypes.byref(ctypes.c_int()))
    assert code != 0 and message.value.startswith(b"MPI_Win_fence failed: it is not supported")
