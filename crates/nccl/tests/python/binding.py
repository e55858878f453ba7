"""Checks that PyTorch's NCCL calls reach the preloaded library, and prints the path of the NCCL that it displaced.

It needs a CUDA build of PyTorch, but no GPU.
"""

import ctypes
import os
import subprocess
from pathlib import Path

import torch

assert torch.distributed.is_nccl_available()
assert torch.cuda.nccl.unique_id().startswith(b"tuttiid")

# PyTorch also opens its own NCCL by path, so a symbol that Tutti lacked would quietly bind to that.
package = Path(torch.__file__).parent
imports = subprocess.check_output(["nm", "-Dju", package / "lib/libtorch_cuda.so"], text=True).split()
names = [name for name in imports if name.startswith("nccl")]
assert "ncclAllReduce" in names
libraries = ctypes.CDLL(os.environ["VLLM_NCCL_SO_PATH"]), ctypes.CDLL(None), ctypes.CDLL("libnccl.so.2")
for name in names:
    assert len({ctypes.cast(library[name], ctypes.c_void_p).value for library in libraries}) == 1, name

print(package.parent / "nvidia/nccl/lib/libnccl.so.2")
