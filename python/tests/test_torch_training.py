"""PyTorch's ways of training in parallel give the weights that one process gets."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch_jobs import calls, group_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def network(seed=0, is_sparse=False):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(20, 4, sparse=is_sparse), nn.Linear(4, 12), nn.ReLU(), nn.Linear(12, 4))


def weights(model):
    return [(it.full_tensor() if isinstance(it, DTensor) else it).detach() for it in model.parameters()]


def trained(model, share=0, shares=1):
    for batch in torch.randint(20, (3, 12), generator=torch.Generator().manual_seed(5)):
        model(batch.chunk(shares)[share]).square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight.add_(weight.grad, alpha=-0.3)
                weight.grad = None
    return weights(model)


@pytest.mark.parametrize("is_sparse", [False, True])
@group_of(3, hosts=2)
def test_data_parallel(rank, is_sparse):
    model = DistributedDataParallel(network(rank, is_sparse), bucket_cap_mb=1e-4)
    before = calls()
    assert_close(trained(model, rank, 3), trained(network()))
    assert calls() > before


@group_of(2)
def test_a_hook_that_chains_collectives(rank):
    model = DistributedDataParallel(network())
    state = PowerSGDState(None, matrix_approximation_rank=1, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(state, powerSGD_hook)
    dist.all_gather_object(both := [None, None], trained(model, rank, 2))
    assert state.total_numel_after_compression < state.total_numel_before_compression
    assert_close(*both, rtol=0, atol=0)


@group_of(4)
def test_tensor_parallel_inside_sharded_data_parallel(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = parallelize_module(network(), mesh["tensor"], {"1": ColwiseParallel(), "3": RowwiseParallel()})
    assert_close(trained(fully_shard(model, mesh=mesh["data"]), rank // 2, 2), trained(network()))


@group_of(2)
def test_pipeline(rank):
    first, last = network()[1:3], network()[3:]
    x, target = torch.randn(2, 8, 4)
    stage = PipelineStage(own := [network()[1:3], network()[3:]][rank], rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 4, nn.functional.mse_loss)
    schedule.step(target=target) if rank else schedule.step(x)
    nn.functional.mse_loss(last(first(x)), target).backward()
    assert_close([it.grad for it in own.parameters()], [it.grad for it in [first, last][rank].parameters()])


@group_of(2)
def test_a_checkpoint_saved_in_the_background(place):
    sharded = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
    checkpoint.async_save(sharded.state_dict(), checkpoint_id=place.folder / "saved").result()
    checkpoint.load((loaded := network(1)).state_dict(), checkpoint_id=place.folder / "saved")
    assert_close(weights(loaded), weights(network()), rtol=0, atol=0)
