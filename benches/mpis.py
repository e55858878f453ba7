#!/usr/bin/env python3
"""Races Tutti against Open MPI, MPICH and Intel MPI, each set in the ways that an expert would try.

    benches/mpis.py shm [ARGUMENT...]     two ranks through shared memory; the arguments go to `tutti compare`
    benches/mpis.py tcp allreduce         the same over TCP on loopback
    benches/mpis.py libfabric allreduce   Tutti and MPICH over the `tcp` provider of one libfabric
    benches/mpis.py preload               Intel's MPI benchmarks, unedited, with and without `tutti run --as-mpi`

Each size counts against the MPI and the setting that came closest. It takes the `tutti` on the PATH, and needs an idle
machine. The first run installs the MPIs under ~/.cache/tutti-mpis, with micromamba and pip.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

HOME = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "tutti-mpis"
Variables = dict[str, str]

OPEN_MPI = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"}
MPICH_OFI = {"MPIR_CVAR_CH4_NETMOD": "ofi", "MPIR_CVAR_NOLOCAL": "1"}
# For each path between the ranks: the MPIs, and the variables of each setting.
RIVALS: dict[str, list[tuple[str, Variables]]] = {
    "shm": [
        ("openmpi", OPEN_MPI),
        ("openmpi", OPEN_MPI | {"OMPI_MCA_coll_sm_priority": "100"}),
        ("openmpi", OPEN_MPI | {"OMPI_MCA_coll_ucc_enable": "1", "OMPI_MCA_coll_ucc_priority": "100"}),
        ("openmpi", {"OMPI_MCA_pml": "ucx", "OMPI_MCA_pml_ucx_tls": "any", "OMPI_MCA_pml_ucx_devices": "any"}),
        ("mpich", {"MPIR_CVAR_CH4_NETMOD": "ofi"}),
        ("mpich", {"MPIR_CVAR_CH4_NETMOD": "ucx"}),
        ("impi", {"I_MPI_FABRICS": "shm"}),
    ],
    "tcp": [
        ("openmpi", OPEN_MPI | {"OMPI_MCA_btl": "self,tcp", "TUTTI_TRANSPORTS": "tcp"}),
        ("mpich", MPICH_OFI | {"TUTTI_TRANSPORTS": "tcp"}),
    ],
    "libfabric": [("mpich", MPICH_OFI | {"TUTTI_TRANSPORTS": "ofi", "TUTTI_OFI_PROVIDER": "tcp"})],
}
COMMON = {
    "TUTTI_INTERFACES": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "UCX_TLS": "self,sm",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    # `tutti compare` binds the ranks itself.
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}
INTEL_BENCHMARKS = [
    *["Allreduce", "Reduce", "Bcast", "Allgather", "Allgatherv", "Gather", "Gatherv", "Scatter", "Scatterv"],
    *["Alltoall", "Alltoallv", "Reduce_scatter", "Reduce_scatter_block"],
]


def installed(mpi: str) -> Path:
    """The folder that holds an MPI's `bin`."""
    prefix = HOME / mpi
    if (prefix / "include/mpi.h").exists():
        return prefix
    if mpi == "impi":
        subprocess.run([sys.executable, "-m", "venv", prefix], check=True)
        subprocess.run([prefix / "bin/pip", "install", "--quiet", "impi-rt", "impi-devel"], check=True)
    else:
        subprocess.run(["micromamba", "create", "--quiet", "--yes", "-p", prefix, "-c", "conda-forge", mpi], check=True)
    return prefix


def output_under(mpi: str, variables: Variables, command: list[str]) -> str:
    prefix = installed(mpi)
    own = {
        "PATH": f"{prefix}/bin:{os.environ['PATH']}",
        "I_MPI_ROOT": str(prefix),
        "TUTTI_OFI_LIBRARY": f"{prefix}/lib/libfabric.so.1",
        "OMPI_CC": "cc",
        "MPICH_CC": "cc",
    }
    environment = os.environ | COMMON | own | variables
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def launcher_flags(mpi: str) -> list[str]:
    return [] if mpi == "openmpi" else ["-hosts", "127.0.0.1"]


def race(path: str, passed: list[str]) -> dict[str, Any]:
    """A report like that of `tutti compare --json`, which has each MPI at its best for each size."""
    best: dict[str, list[dict[str, Any]]] = {}
    for mpi, variables in RIVALS[path]:
        command = ["tutti", "compare", "--json", *passed, "--", *launcher_flags(mpi)]
        report = json.loads(output_under(mpi, variables | {"I_MPI_PIN": "0"}, command))
        [outcome] = report["mpis"]
        pairs = zip(best.get(outcome["name"], outcome["results"]), outcome["results"], strict=True)
        best[outcome["name"]] = [min(pair, key=lambda cell: cell["speedup"]) for pair in pairs]
    return {"ranks": report["ranks"], "mpis": [{"name": name, "results": cells} for name, cells in best.items()]}


def intel_times(wrapper: list[str], sizes: str) -> dict[tuple[str, int], float]:
    """The slowest rank's microseconds, by benchmark and size."""
    command = [*wrapper, "mpiexec", "-n", "2", *launcher_flags("impi"), "IMB-MPI1", "-msglen", sizes, *INTEL_BENCHMARKS]
    variables = {"I_MPI_FABRICS": "shm", "LD_LIBRARY_PATH": f"{installed('impi')}/lib"}
    times: dict[tuple[str, int], float] = {}
    for table in output_under("impi", variables, command).split("# Benchmarking ")[1:]:
        rows = [row for row in map(str.split, table.splitlines()) if len(row) == 5 and row[0].isdigit()]
        times |= {(table.split()[0], int(row[0])): float(row[3]) for row in rows}
    return times


def preload() -> dict[str, Any]:
    ratios = defaultdict(list)
    with tempfile.NamedTemporaryFile("w") as sizes:
        sizes.write("8\n512\n32768\n2097152\n")
        sizes.flush()
        for _ in range(5):
            alone = intel_times([], sizes.name)
            for cell, time in intel_times(["tutti", "run", "--as-mpi"], sizes.name).items():
                ratios[cell].append(alone[cell] / time)
    cells = [{"collective": it[0], "bytes": it[1], "speedup": statistics.median(ratios[it])} for it in ratios]
    return {"ranks": 2, "mpis": [{"name": "Intel MPI", "results": cells}]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", choices=[*RIVALS, "preload"])
    parser.add_argument("--save", type=Path, metavar="FILE", help="also write the figures as JSON, for docs/plot.py")
    arguments, passed = parser.parse_known_args()
    report = preload() if arguments.path == "preload" else race(arguments.path, passed)
    if arguments.save:
        arguments.save.write_text(json.dumps(report))

    speedups = []
    for cells in zip(*(mpi["results"] for mpi in report["mpis"]), strict=True):
        speedup, name = min((cell["speedup"], mpi["name"]) for cell, mpi in zip(cells, report["mpis"], strict=True))
        speedups.append(speedup)
        print(f"{cells[0]['collective']:22}{cells[0]['bytes']:>9} B {speedup:6.2f}x  {name}")
    print(f"Tutti is {statistics.geometric_mean(speedups):.2f}x as fast, and at least {min(speedups):.2f}x.")


if __name__ == "__main__":
    main()
