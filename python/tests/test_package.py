"""What the wheel carries, and the example that needs only NumPy."""

import ctypes
import inspect
import re
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import tutti_ccl
from jobs import BIN, PACKAGE, fork, run
from tutti_ccl import _native


def test_one_wheel_serves_every_python_and_needs_no_pytorch():
    assert re.search(r"Tag: cp311-abi3-", metadata.distribution("tutti-ccl").read_text("WHEEL"))
    assert not re.search("torch|libpython", run("readelf", "--dynamic", _native.__file__))
    program = "import sys; sys.modules['torch'] = None; import tutti_ccl as t; print(t.Communicator.from_env().scan(4))"
    assert run(sys.executable, "-c", program) == "4\n"


def test_the_command_and_the_c_library():
    assert run(BIN / "tutti", "--version").split() == ["tutti", tutti_ccl.__version__]
    library, version = ctypes.CDLL(str(Path(sys.prefix, "lib/tutti/libnccl.so.2"))), ctypes.c_int()
    assert library.ncclGetVersion(ctypes.byref(version)) == 0 and version.value > 20000
    assert "ncclAllReduce" in Path(sys.prefix, "include/tutti/nccl.h").read_text()
    assert "lib/tutti/libnccl.so.2" in run(BIN / "tutti", "run", "-n", 1, "--as-nccl", "printenv", "LD_PRELOAD")
    assert "lib/tutti/libtutti_mpi.so" in run(BIN / "tutti", "run", "--as-mpi", "printenv", "LD_PRELOAD")


def test_the_stub_matches_the_native_module():
    stub = Path(_native.__file__).with_name("_native.pyi")
    assert stub.with_name("py.typed").exists()
    declared = {}
    exec("from __future__ import annotations\n" + stub.read_text(), declared)  # noqa: S102
    public = lambda it: {name for name in dir(it) if not name.startswith("_")}
    for name in public(_native) - {"VERSION"}:
        actual = getattr(_native, name)
        assert public(actual) == public(declared[name])
        for member in public(actual):
            if callable(method := getattr(actual, member)):
                assert [*inspect.signature(method).parameters] == [
                    *inspect.signature(getattr(declared[name], member)).parameters
                ]


def test_everything_public_has_a_docstring():
    items = [
        it for name in tutti_ccl.__all__ if inspect.isclass(it := getattr(tutti_ccl, name)) or inspect.isfunction(it)
    ]
    for kind in tutti_ccl.Communicator, tutti_ccl.Request, type(tutti_ccl.Communicator.from_env().pickled):
        items += [it for name, it in inspect.getmembers(kind, callable) if not name.startswith("_")]
    assert len(items) > 40 and [it for it in items if not it.__doc__] == []


def test_the_solver_finds_the_exact_solution():
    output = run(BIN / "tutti", "run", "-n", 3, sys.executable, PACKAGE / "examples/solver.py")
    assert float(re.search(r"largest error is (\S+),", output)[1]) < 1e-12


def test_a_communicator_from_mpi4py():
    if not (BIN / "mpiexec").exists():
        pytest.skip("needs mpi4py and mpich in this environment")
    program = """if True:
        import tutti_ccl
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        comm = tutti_ccl.Communicator.from_mpi(world.Split(world.rank % 2, -world.rank))
        assert comm.allgather(world.rank) == [[2, 0], [1]][world.rank % 2]
        try:
            tutti_ccl.Communicator.from_mpi(world, interfaces="nonesuch")
        except tutti_ccl.SettingError as error:
            print(f"refused by {error.rank}", flush=True)
    """
    assert run(BIN / "mpiexec", "-n", 3, sys.executable, "-c", program).count("refused by 0") == 3


def test_a_pod_of_an_indexed_job_runs_alone_only_if_told_to():
    program = [sys.executable, "-c", "import tutti_ccl; print('size', tutti_ccl.Communicator.from_env().size)"]
    assert "JOB_COMPLETION_INDEX is set" in run(*program, check=False, JOB_COMPLETION_INDEX="0")
    assert run(*program, JOB_COMPLETION_INDEX="3", TUTTI_WORLD_SIZE="1") == "size 1\n"


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_the_narrow_floats_of_ml_dtypes_are_reduced(name):
    dtype = getattr(pytest.importorskip("ml_dtypes"), name)

    def body(_place):
        comm = tutti_ccl.Communicator.from_env()
        x = np.array([0.5, 1, -2], dtype)
        comm.allreduce(x, x)
        assert x.tolist() == [1, 2, -4]

    fork(2, body)
