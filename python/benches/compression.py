"""Times a 16 MiB allreduce in each wire format, beside the plain one.

Run it with `benches/hosts.py -- python python/benches/compression.py`. Results are checked.
"""

import statistics
import time

import torch
import tutti_ccl
from tutti_ccl import Compression

BYTES = 16 << 20

torch.set_num_threads(1)
comm = tutti_ccl.Communicator.from_env()
torch.manual_seed(comm.rank)


def seconds(data: torch.Tensor, result: torch.Tensor, compression: Compression) -> float:
    comm.barrier()
    started = time.perf_counter()
    comm.allreduce(data, result, compression=compression)
    return float(comm.allreduce(time.perf_counter() - started, op="max"))


def compare(name: str, data: torch.Tensor, compression: Compression) -> None:
    plain, result = torch.empty_like(data), torch.empty_like(data)
    rounds = [(seconds(data, plain, None), seconds(data, result, compression)) for _ in range(9)]
    if compression == "lossless":
        assert torch.equal(result.view(torch.uint8), plain.view(torch.uint8))
    else:
        assert (result.float() - plain.float()).norm() < 0.02 * plain.float().norm()
    before, after = map(statistics.median, zip(*rounds, strict=True))
    if comm.rank == 0:
        print(f"{name:18}{compression:9} {before * 1e3:7.1f} ms -> {after * 1e3:7.1f} ms {before / after:6.3f}x")


for dtype in torch.bfloat16, torch.float32:
    normal = torch.randn(BYTES // dtype.itemsize).to(dtype)
    compare(f"normal {str(dtype).removeprefix('torch.')}", normal, "lossless")
    compare(f"normal {str(dtype).removeprefix('torch.')}", normal, "int8")
compare("random bits", torch.randint(256, (BYTES,), dtype=torch.uint8).view(torch.bfloat16), "lossless")
