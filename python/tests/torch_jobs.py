"""Runs tests on the ranks of a process group."""

import contextlib
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from jobs import on_ranks
from tutti_ccl.torch import _backend

needs_backend_class = pytest.mark.skipif(
    not _backend.is_available(), reason=f"PyTorch {torch.__version__} has no Backend class for Python"
)
gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
scatter_flat = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def start(place, backend="tutti", store=None):
    store = store or dist.FileStore(str(place.folder / "store"))
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=timedelta(minutes=2))


def group_of(size, hosts=1):
    """Runs a test on each `rank` of the default group."""

    @contextlib.contextmanager
    def joined(place):
        start(place)
        yield [place.rank]
        if dist.is_initialized():
            dist.destroy_process_group()

    return on_ranks(size, hosts, joined, ["rank"])


def data(rank, count=6, dtype=torch.float32):
    """Small integers, whose sums are exact in every type."""
    numbers = torch.randint(4, (2, count), generator=torch.Generator().manual_seed(rank))
    if dtype == torch.bool:
        return numbers[0] > 1
    return (numbers[0] + 1j * numbers[1] if dtype.is_complex else numbers[0]).to(dtype)


def everyone(*arguments):
    return [data(rank, *arguments) for rank in range(dist.get_world_size())]


def same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def calls(group=None):
    """How many calls Tutti's runtime has carried for a group."""
    return (group or dist.group.WORLD)._get_backend(torch.device("cpu"))._core.calls
