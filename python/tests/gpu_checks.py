"""Checks a torch.distributed backend on CUDA tensors, and with "tutti" the NumPy-style API on GPU arrays.

    python gpu_checks.py [--backend tutti] [--ranks 2] [--device cuda]

The ranks take the visible GPUs in turn, and so share one if there is no other. It prints a line for each check.
"""

import argparse
import faulthandler
import os
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.multiprocessing
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

CHECKS = []
check = lambda function: CHECKS.append(function) or function
gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
scatter_flat = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Skipped(Exception):
    pass


class Job:
    def __init__(self, rank, size, backend, device):
        self.rank, self.size, self.backend, self.device = rank, size, backend, device

    def data(self, rank, count=6, dtype=torch.float32):
        return torch.randint(4, (count,), generator=torch.Generator().manual_seed(rank)).to(self.device, dtype)

    def own(self, *arguments):
        return self.data(self.rank, *arguments)

    def everyone(self, *arguments):
        return [self.data(rank, *arguments) for rank in range(self.size)]

    def needs(self, condition, what):
        if not condition:
            raise Skipped(f"needs {what}")


def same(got, wanted):
    assert_close(got, wanted, rtol=0, atol=0)


@check
def all_reduce(job):
    for dtype in torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.uint8:
        for count in 0, 1, 1000, 1_000_003:
            dist.all_reduce(x := job.own(count, dtype))
            same(x, sum(job.everyone(count, dtype)))
    dist.all_reduce(x := job.own(), dist.ReduceOp.MAX)
    same(x, torch.stack(job.everyone()).amax(0))
    dist.all_reduce(x := job.own() * job.size, dist.ReduceOp.AVG)
    assert_close(x, sum(job.everyone()))
    dist.all_reduce(x := job.own(), dist._make_nccl_premul_sum(0.5))
    same(x, sum(job.everyone()) / 2)


@check
def other_collectives(job):
    inputs, rank, count = job.everyone(300 * job.size), job.rank, 300 * job.size
    own, column, blank = inputs[rank], [it.chunk(job.size)[rank] for it in inputs], torch.zeros_like
    dist.broadcast(x := own.clone(), job.size - 1)
    same(x, inputs[-1])
    dist.reduce(x := own.clone(), 0)
    same(x, own if rank else sum(inputs))
    dist.all_gather(xs := [*map(blank, inputs)], own)
    same(xs, inputs)
    gather_flat(x := own.new_zeros(count * job.size), own)
    same(x, torch.cat(inputs))
    scatter_flat(x := blank(column[0]), own)
    same(x, sum(column))
    dist.all_to_all_single(x := blank(own), own)
    same(x, torch.cat(column))
    dist.gather(own, xs := None if rank else [*map(blank, inputs)])
    same(xs, None if rank else inputs)
    dist.scatter(x := blank(own), None if rank else inputs)
    same(x, own)
    same(functional.all_reduce(own, "sum", dist.group.WORLD) + 0, sum(inputs))
    dist.all_gather_object(objects := [None] * job.size, rank)
    assert objects == [*range(job.size)]
    dist.barrier()


@check
def uneven_blocks(job):
    ranks = range(job.size)
    dist.all_gather(xs := [torch.zeros(rank + 1, device=job.device) for rank in ranks], job.own(job.rank + 1))
    same(xs, [job.data(rank, rank + 1) for rank in ranks])
    dist.reduce_scatter(x := torch.zeros(job.rank + 1, device=job.device), [job.own(rank + 1) for rank in ranks])
    same(x, sum(job.everyone(job.rank + 1)))
    wanted = [job.data(rank, 2 * rank + job.rank) for rank in ranks]
    dist.all_to_all(xs := [*map(torch.zeros_like, wanted)], [job.own(2 * job.rank + rank) for rank in ranks])
    same(xs, wanted)


@check
def strided_tensors(job):
    job.needs(job.backend == "tutti", "the tutti backend")
    for is_async in False, True:
        x, wanted = job.own(1000), job.own(1000)
        work = dist.all_reduce(x[::2], async_op=is_async)
        assert work.wait() if is_async else work is None
        wanted[::2] = sum(job.everyone(1000))[::2]
        same(x, wanted)


@check
def order_on_streams(job):
    job.needs(job.device.type == "cuda", "a GPU")
    count = 1 << 22
    source, wanted = job.own(count), sum(job.everyone(count))
    torch.cuda.synchronize()
    for way in "blocking", "wait", "future":
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros_like(source)
            # The input is late on rank 0, so a call that starts or ends out of turn gives a wrong sum.
            torch.cuda._sleep(0 if job.rank else 100_000_000)
            work = dist.all_reduce(x.copy_(source), async_op=way != "blocking")
            if way == "wait":
                work.wait()
            x = work.get_future().then(lambda it: it.value()[0] + 0).wait() if way == "future" else x + 0
            same(x, wanted)
    # Memory that the program lets go of is not reused while the call needs it.
    torch.cuda._sleep(0 if job.rank else 100_000_000)
    work = gather_flat(gathered := source.new_zeros(count * job.size), source.clone(), async_op=True)
    torch.full_like(source, -1)
    work.wait()
    same(gathered, torch.cat(job.everyone(count)))


@check
def point_to_point(job):
    before, after, x = (job.rank - 1) % job.size, (job.rank + 1) % job.size, job.own(1 << 20) * 0
    messages = [dist.P2POp(dist.isend, job.own(1 << 20), after), dist.P2POp(dist.irecv, x, before)]
    for work in dist.batch_isend_irecv(messages):
        work.wait()
    same(x, job.data(before, 1 << 20))


def network(job, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64)).to(job.device)


def trained(job, model, share=0, shares=1):
    for batch in torch.randn(4, 8 * job.size, 64, generator=torch.Generator().manual_seed(1)).to(job.device):
        model(batch.chunk(shares)[share]).square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight.sub_(weight.grad)
                weight.grad = None
    return [getattr(it, "full_tensor", it.detach)().detach() for it in model.parameters()]


@check
def ddp_gives_the_weights_of_one_process(job):
    for options in {"bucket_cap_mb": 0.05}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}:
        model = DistributedDataParallel(network(job, job.rank), **options)
        assert_close(trained(job, model, job.rank, job.size), trained(job, network(job)))


@check
def fsdp2_gives_the_weights_of_one_process(job):
    model, mesh = network(job), init_device_mesh(job.device.type, (job.size,))
    for part in model[0], model[2], model:
        fully_shard(part, mesh=mesh)
    assert_close(trained(job, model, job.rank, job.size), trained(job, network(job)))


class OnlyInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@check
def arrays_on_a_stream(job):
    job.needs(job.backend == "tutti" and job.device.type == "cuda", "the tutti backend and a GPU")
    import tutti_ccl

    dist.broadcast_object_list(id := [None if job.rank else tutti_ccl.generate_id()])
    with tutti_ccl.Communicator.join(id[0], job.rank, job.size) as comm:
        gpu, stream, wanted = comm.attach(job.device.index), torch.cuda.Stream(), sum(job.everyone(1000))
        gpu.on(stream).allreduce(x := job.own(1000), x)
        gpu.on(None).allreduce(OnlyInterface(y := job.own(1000)), OnlyInterface(y))
        gpu.synchronize()
        same([x, y], [wanted, wanted])
        try:
            import cupy
        except ImportError:
            raise Skipped("passed with PyTorch's arrays; the rest needs CuPy") from None
        with cupy.cuda.Device(job.device.index), cupy.cuda.Stream(non_blocking=True) as stream:
            for wrap in lambda it: it, OnlyInterface:
                z = cupy.asarray(job.own(1000).cpu().numpy())
                gpu.on(stream).allreduce(wrap(z), wrap(z))
                same(torch.from_numpy(z.get()), wanted.cpu())
        gpu.synchronize()


def run_rank(rank, arguments, folder):
    warnings.simplefilter("ignore")
    faulthandler.dump_traceback_later(arguments.limit, exit=True)
    os.environ.setdefault("TUTTI_INTERFACES", "lo")
    device = torch.device(arguments.device)
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    store, timeout = dist.FileStore(f"{folder}/store"), timedelta(seconds=arguments.limit / 2)
    dist.init_process_group(arguments.backend, store=store, rank=rank, world_size=arguments.ranks, timeout=timeout)
    job, failures = Job(rank, arguments.ranks, arguments.backend, device), 0
    for function in [it for it in CHECKS if not arguments.only or it.__name__ in arguments.only]:
        started, verdict = time.monotonic(), "ok"
        try:
            function(job)
        except Skipped as reason:
            verdict = f"skipped ({reason})"
        except Exception:  # noqa: BLE001
            verdict = "FAILED"
            print(f"rank {rank}: {traceback.format_exc()}", flush=True)
        store.set(f"{function.__name__}/{rank}", verdict)
        if any(store.get(f"{function.__name__}/{peer}") == b"FAILED" for peer in range(job.size)):
            verdict, failures = "FAILED", failures + 1
        if rank == 0:
            print(f"{function.__name__}: {verdict}, {time.monotonic() - started:.1f} s", flush=True)
    dist.destroy_process_group()
    sys.exit(failures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="tutti")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--only", nargs="+", choices=[it.__name__ for it in CHECKS])
    parser.add_argument("--limit", type=float, default=120, help="seconds after which a rank shows its stack and ends")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        print("skipped: PyTorch sees no GPU")
        sys.exit()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (arguments, folder), arguments.ranks)
    print(f"all passed on {arguments.backend}")
