"""PyTorch's "nccl" backend on a real GPU: tutti run --as-nccl python gpu_torch.py"""

import os
import sys

import torch
import torch.distributed as dist
from pair import Rank, main

# A rank gets its number as its first argument.
GPU = torch.device("cuda", int(sys.argv[1]) % torch.cuda.device_count() if sys.argv[1:] else 0)
COUNTS = (1, 1000, 3_000_001)


def values(rank: int, count: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return (torch.arange(count, device=GPU) % 7 + 1 + 3 * rank).to(dtype)


def summed(count: int) -> torch.Tensor:
    return values(0, count) + values(1, count)


def room(count: int) -> torch.Tensor:
    return torch.full((count,), -1.0, device=GPU)


def expect(got: torch.Tensor, due: torch.Tensor) -> None:
    torch.testing.assert_close(got, due, rtol=0, atol=0)


def join(rank: Rank, name: str, device: torch.device | None) -> None:
    dist.init_process_group("nccl", f"file://{rank.folder / name}", world_size=2, rank=rank.number, device_id=device)


def collectives(rank: Rank) -> None:
    own = rank.number

    @rank.check
    def all_reduce() -> None:
        operations = dist.ReduceOp
        due = {
            operations.SUM: torch.add,
            operations.PRODUCT: torch.mul,
            operations.MIN: torch.minimum,
            operations.MAX: torch.maximum,
        }
        for dtype in torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8:
            for count in COUNTS:
                for operation, combine in due.items():
                    dist.all_reduce(data := values(own, count, dtype), operation)
                    expect(data, combine(values(0, count, dtype), values(1, count, dtype)))
        dist.all_reduce(data := values(own, 1000), operations.AVG)
        expect(data, summed(1000) / 2)

    @rank.check
    def premultiplied_sums() -> None:
        for factor in own + 2.0, torch.tensor([own + 2.0], device=GPU):
            dist.all_reduce(data := values(own, 1000), dist._make_nccl_premul_sum(factor))
            expect(data, 2 * values(0, 1000) + 3 * values(1, 1000))

    @rank.check
    def rooted_collectives() -> None:
        for count in COUNTS:
            both = [values(0, count), values(1, count)]
            dist.broadcast(data := values(own, count), 1)
            expect(data, both[1])
            dist.reduce(data := values(own, count), 1)
            expect(data, summed(count) if own else both[0])
            dist.scatter(data := room(count), both if own else None, 1)
            expect(data, both[own])
            dist.gather(both[own], parts := [room(count), room(count)] if own else None, 1)
            if parts:
                expect(torch.cat(parts), torch.cat(both))

    @rank.check
    def block_collectives() -> None:
        for count in COUNTS:
            dist.all_gather_into_tensor(data := room(2 * count), values(own, count))
            expect(data, torch.cat([values(0, count), values(1, count)]))
            dist.reduce_scatter_tensor(data := room(count), values(own, 2 * count))
            expect(data, summed(2 * count).chunk(2)[own])
            dist.all_to_all_single(data := room(2 * count), values(own, 2 * count))
            expect(data, torch.cat([values(source, 2 * count).chunk(2)[own] for source in range(2)]))

    @rank.check
    def uneven_and_empty_blocks() -> None:
        sizes = [[0, 5], [0, 3]]
        received = [sizes[0][own], sizes[1][own]]
        dist.all_to_all_single(data := room(sum(received)), values(own, sum(sizes[own])), received, sizes[own])
        expect(data, torch.cat([values(source, received[source]) for source in range(2)]))
        dist.all_gather(parts := [room(2), room(9)], values(own, 9 if own else 2))
        expect(torch.cat(parts), torch.cat([values(0, 2), values(1, 9)]))
        dist.all_reduce(room(0))

    @rank.check
    def objects_and_barrier() -> None:
        dist.all_gather_object(got := [None, None], {"rank": own})
        assert got == [{"rank": 0}, {"rank": 1}]
        dist.barrier()


def composition(rank: Rank) -> None:
    own = rank.number

    @rank.check
    def point_to_point() -> None:
        for count in COUNTS:
            data = values(own, count)
            dist.recv(data, 0) if own else dist.send(data, 1)
            expect(data, values(0, count))
            halves = [dist.P2POp(dist.isend, values(own, count), rank.other), dist.P2POp(dist.irecv, data, rank.other)]
            for work in dist.batch_isend_irecv(halves):
                work.wait()
            expect(data, values(rank.other, count))

    @rank.check
    def coalescing() -> None:
        tensors = [values(own, count) for count in range(1, 3000, 29)]
        with dist._coalescing_manager(device=GPU, async_ops=True) as manager:
            for tensor in tensors:
                dist.all_reduce(tensor)
        manager.wait()
        for tensor in tensors:
            expect(tensor, summed(len(tensor)))

    @rank.check
    def subgroups() -> None:
        alone, both = dist.new_group([1]), dist.new_group([0, 1])
        data = values(own, 1000)
        if own == 1:
            dist.all_reduce(data, group=alone)
        dist.all_reduce(data, group=both, async_op=True).wait()
        expect(data, summed(1000))

    @rank.check
    def graph_capture() -> None:
        small, large, gathered, graph = room(1000), room(COUNTS[-1]), room(2000), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(small)
            dist.all_reduce(large)
            dist.all_gather_into_tensor(gathered, small * 2)
        for turn in range(1, 4):
            small.copy_(turn * values(own, 1000))
            large.copy_(turn * values(own, len(large)))
            graph.replay()
            dist.all_reduce(between := values(own, 10))
            expect(gathered, (2 * turn * summed(1000)).repeat(2))
            expect(large, turn * summed(len(large)))
            expect(between, summed(10))


def checks(rank: Rank) -> None:
    # Given a device, PyTorch makes the communicator at once, before this thread has a CUDA context.
    join(rank, "eager", GPU)
    torch.cuda.set_device(GPU)
    collectives(rank)
    composition(rank)
    dist.destroy_process_group()

    # By default PyTorch answers an error by ending the process, which gpu_killed.py checks.
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
    join(rank, "lazy", None)

    @rank.check
    def a_killed_rank() -> str:
        dist.all_reduce(data := values(rank.number, 1000))
        expect(data, summed(1000))

        def wait_for_error() -> str:
            try:
                dist.all_reduce(data, async_op=True).wait()
            except RuntimeError as error:
                return str(error)
            return "the call succeeded"

        note = rank.survive(wait_for_error)
        dist.distributed_c10d._abort_process_group()
        assert values(0, 7).sum().item() == 28
        return note


if __name__ == "__main__":
    main(checks)
