"""Collectives that compress between hosts, and the hook for DDP."""

import copy

import numpy as np
import pytest
import torch
import tutti_ccl
from jobs import ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch_jobs import group_of
from tutti_ccl.torch.hooks import Int8State, int8_hook


def noise(rank, count=6000):
    return np.random.default_rng(rank).uniform(-1, 1, count).astype(np.float32)


@ranks(3, hosts=2)
def test_each_collective_takes_both_formats(comm):
    data = noise(comm.rank)
    counts = [1000, 3000, 2000]
    calls = [
        (6000, lambda output, **how: comm.allreduce(data, output, **how)),
        (6000, lambda output, **how: comm.broadcast(data, output, 2, **how)),
        (18000, lambda output, **how: comm.allgather(data, output, **how)),
        (2000, lambda output, **how: comm.reduce_scatter(data, output, **how)),
        (6000, lambda output, **how: comm.alltoall(data, output, **how)),
        (6000, lambda output, **how: comm.allgatherv(data[: counts[comm.rank]], output, counts, **how)),
        (counts[comm.rank], lambda output, **how: comm.reduce_scatterv(data, output, counts, **how)),
    ]
    for count, call in calls:
        plain, lossless, int8 = np.zeros((3, count), np.float32)
        call(plain)
        call(lossless, compression="lossless")
        call(int8, compression="int8")
        assert lossless.tobytes() == plain.tobytes()
        assert 0 < abs(int8 - plain).max() <= 6 / 250


@ranks(2, hosts=2)
def test_a_root_with_a_strided_array_keeps_what_the_others_get(comm):
    data = noise(comm.rank)[::2]
    comm.broadcast(data, data, compression="int8")
    assert len(set(comm.pickled.allgather(data.tobytes()))) == 1


@ranks(2, hosts=2)
def test_a_residual_makes_up_for_earlier_calls(comm):
    data, (result, residual, total) = noise(comm.rank), np.zeros((3, 6000), np.float32)
    for _ in range(30):
        comm.start.allreduce(data, result, compression="int8", residual=residual).wait()
        total += result
    assert abs(total - 30 * (noise(0) + noise(1))).max() <= 4 / 245


@ranks(1)
def test_wrong_arguments_name_the_cause(comm):
    data = noise(0)
    for how, cause in [
        ({"compression": "fp8"}, "compression is 'fp8', but must be 'lossless', 'int8' or None"),
        ({"compression": True}, "compression is True"),
        ({"residual": data.copy()}, "only for an allreduce with int8"),
        ({"compression": "int8", "residual": np.zeros(5, np.float32)}, "residual has 5 elements"),
        ({"compression": "int8", "residual": np.zeros(6000)}, "must hold float32"),
        ({"compression": "int8", "residual": np.zeros(12000, np.float32)[::2]}, "must be contiguous"),
        ({"compression": "int8", "residual": data}, "overlaps"),
    ]:
        with pytest.raises(tutti_ccl.InvalidArgumentError, match=cause):
            comm.allreduce(data, data, **how)
    with pytest.raises(tutti_ccl.InvalidArgumentError, match="compression is for arrays"):
        comm.allreduce(1.5, compression="int8")


@pytest.mark.parametrize("is_sparse", [False, True])
@group_of(3, hosts=2)
def test_the_hook_averages_and_its_error_does_not_add_up(rank, is_sparse):
    def total_gradient(hook):
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Embedding(20, 40, sparse=is_sparse), nn.Linear(40, 90), nn.Tanh(), nn.Linear(90, 8))
        model = DistributedDataParallel(layers, bucket_cap_mb=0.004)
        if hook:
            model.register_comm_hook(hook, int8_hook)
        assert copy.deepcopy(model).module[1].weight.equal(layers[1].weight)
        total = 0
        for _ in range(40):
            model.zero_grad()
            model(torch.arange(5) + 5 * rank).square().mean().backward()
            total += torch.cat([weight.grad.to_dense().flatten() for weight in model.parameters()])
        return total

    exact = total_gradient(None)
    with_feedback, without = (total_gradient(Int8State(error_feedback=it)) - exact for it in (True, False))
    assert 0 < 10 * with_feedback.norm() < without.norm() < 0.02 * exact.norm()
