"""Times JAX's collectives between two CPU processes, on Tutti beside Gloo.

Run it with `python jax_calls.py`. The libraries take turns, and results are checked.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import tutti_ccl.jax

ROUNDS = 3
SIZES = 64, 4 << 10, 256 << 10, 16 << 20


def take_part(coordinator: str) -> None:
    """One process of a job. Rank 0 prints its median seconds for each call and size."""
    if coordinator == "tutti":
        tutti_ccl.jax.initialize()
    import jax

    if coordinator != "tutti":
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": coordinator}
        jax.distributed.initialize(coordinator, 2, int(os.environ["TUTTI_RANK"]), **options)
    rank, lax = jax.process_index(), jax.lax
    mesh, spec = jax.sharding.Mesh(np.array(jax.devices()), ("i",)), jax.sharding.PartitionSpec("i")
    # Each call, and the last element of its result when rank r gives r + 1.
    calls: dict[str, tuple[Any, int]] = {
        "psum": (lambda x: lax.psum(x, "i"), 3),
        "all_gather": (lambda x: lax.all_gather(x, "i", tiled=True), 2),
        "psum_scatter": (lambda x: lax.psum_scatter(x, "i", tiled=True), 3),
        "all_to_all": (lambda x: lax.all_to_all(x, "i", 0, 0, tiled=True), 2),
        "ppermute": (lambda x: lax.ppermute(x, "i", [(0, 1), (1, 0)]), 2 - rank),
    }
    medians = {}
    for name, (call, expected) in calls.items():
        compiled = jax.jit(jax.shard_map(call, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
        for size in SIZES:
            own = np.full(size // 4, rank + 1, np.float32)
            data = jax.make_array_from_process_local_data(jax.sharding.NamedSharding(mesh, spec), own)
            assert np.asarray(compiled(data).addressable_data(0))[-1] == expected, f"a wrong {name}"
            times = []
            for _ in range(max(9, min(50, (1 << 24) // size))):
                started = time.perf_counter()
                compiled(data).block_until_ready()
                times.append(time.perf_counter() - started)
            medians[f"{name:13}{size:>9} B"] = statistics.median(times)
    if rank == 0:
        print(json.dumps(medians))


def job(coordinator: str) -> Any:
    command = [str(Path(sys.executable).with_name("tutti")), "run", "-n", "2", sys.executable, __file__, coordinator]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output[output.index("{") : output.rindex("}") + 1])


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def main() -> None:
    rounds = [(job(free_address()), job("tutti")) for _ in range(ROUNDS)]
    speedups = []
    for cell in rounds[0][0]:
        gloo, tutti = (statistics.median(times[side][cell] for times in rounds) * 1e6 for side in (0, 1))
        speedups.append(gloo / tutti)
        print(f"{cell}  gloo {gloo:>9.1f} us  tutti {tutti:>8.1f} us  {gloo / tutti:>6.1f}x")
    print(f"Tutti is {statistics.geometric_mean(speedups):.1f}x as fast as Gloo, and at least {min(speedups):.1f}x.")


if __name__ == "__main__":
    take_part(sys.argv[1]) if len(sys.argv) > 1 else main()
