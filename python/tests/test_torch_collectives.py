"""Results of the backend for every form of call and of tensor."""

import gc
import threading
import time
from functools import reduce

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import tutti_ccl
from torch.distributed import ReduceOp
from torch_jobs import data, everyone, gather_flat, group_of, needs_backend_class, same, scatter_flat
from tutti_ccl import InvalidArgumentError, MismatchError

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@group_of(3)
def test_every_reduction_of_every_type(rank):
    arithmetic = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
    bitwise = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
    for dtypes, ops in (FLOATS, arithmetic), (INTEGERS, arithmetic | bitwise), ([torch.cfloat], {"SUM": torch.add}):
        for dtype in dtypes:
            for name, function in ops.items():
                dist.all_reduce(x := data(rank, 20, dtype), getattr(ReduceOp, name))
                same(x, reduce(function, everyone(20, dtype)))
    dist.all_reduce(x := data(rank) * 3, ReduceOp.AVG)
    same(x, sum(everyone()))
    for factor in rank / 2, torch.tensor([rank / 2]):
        dist.all_reduce(x := data(rank), dist._make_nccl_premul_sum(factor))
        same(x, data(1) / 2 + data(2))


def with_gaps(x):
    return x.new_full((*x.shape, 2), 7)[..., 0].copy_(x)


def made_for_inference(x):
    with torch.inference_mode():
        return with_gaps(x)


FORMS = {
    "plain": (torch.float32, 2, torch.clone),
    "empty": (torch.float32, 0, torch.clone),
    "with gaps": (torch.int16, 2, with_gaps),
    "transposed": (torch.bfloat16, 2, lambda x: x.T.contiguous().T),
    "needing gradients": (torch.float32, 2, lambda x: torch.nn.Parameter(with_gaps(x))),
    "made for inference": (torch.float32, 2, made_for_inference),
}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("form", FORMS)
@group_of(3)
def test_every_collective_of_every_form_of_tensor(rank, form, is_async):
    dtype, rows, shaped = FORMS[form]
    # Rank 0 stays plain, so that the ranks' layouts differ.
    shaped = shaped if rank else torch.clone
    inputs = [it.view(3 * rows, 2) for it in everyone(6 * rows, dtype)]
    whole, total, column = inputs[rank], sum(inputs), [it.tensor_split(3)[rank] for it in inputs]
    blocks = whole.tensor_split(3)
    own, diagonal = blocks[rank], [it.tensor_split(3)[at] for at, it in enumerate(inputs)]
    blank = lambda like: shaped(torch.zeros_like(like))

    def check(function, arguments, result, wanted):
        work = function(*arguments, async_op=is_async)
        assert work.wait() if is_async else work is None
        same(result, wanted)

    check(dist.all_reduce, [x := shaped(whole)], x, total)
    check(dist.reduce, [x := shaped(whole), 1], x, total if rank == 1 else whole)
    check(dist.broadcast, [x := shaped(whole), 2], x, inputs[2])
    check(dist.gather, [shaped(own), xs := [*map(blank, blocks)] if rank == 1 else None, 1], xs, xs and diagonal)
    check(dist.scatter, [x := blank(own), [*map(shaped, blocks)] if rank == 1 else None, 1], x, column[1])
    check(dist.all_gather, [xs := [*map(blank, blocks)], shaped(own)], xs, diagonal)
    check(gather_flat, [x := blank(whole), shaped(own)], x, torch.cat(diagonal))
    check(dist.reduce_scatter, [x := blank(own), [*map(shaped, blocks)]], x, sum(column))
    check(scatter_flat, [x := blank(own), shaped(whole)], x, sum(column))
    check(dist.all_to_all, [xs := [*map(blank, blocks)], [*map(shaped, blocks)]], xs, column)
    check(dist.all_to_all_single, [x := blank(whole), shaped(whole)], x, torch.cat(column))
    works = [dist.isend(shaped(whole), (rank + 1) % 3), dist.irecv(x := blank(whole), (rank - 1) % 3)]
    assert all(work.wait() for work in works)
    same(x, inputs[rank - 1])


@group_of(2)
def test_inputs_with_a_pending_conjugation_or_negation(rank):
    for view in lambda x: x.conj().resolve_conj().conj(), lambda x: torch._neg_view(-x):
        outputs = [torch.zeros(6, dtype=torch.cfloat) for _ in range(2)]
        options = dist.GatherOptions()
        options.rootRank = 0
        dist.group.WORLD.gather([] if rank else [outputs], [view(data(rank, 6, torch.cfloat))], options).wait()
        if rank == 0:
            same(outputs, everyone(6, torch.cfloat))


@group_of(2)
def test_types_that_can_only_be_moved(rank):
    for dtype in torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.uint64, torch.complex128:
        dist.all_gather(outputs := [torch.empty(6, dtype=dtype) for _ in range(2)], data(rank, 6, dtype))
        same([it.view(torch.uint8) for it in outputs], [it.view(torch.uint8) for it in everyone(6, dtype)])


@group_of(3)
def test_aliased_tensors(rank):
    for start in range(7):
        x = data(rank, 9)
        gather_flat(x, x[start : start + 3])
        same(x, torch.cat([it[start : start + 3] for it in everyone(9)]))
        x = data(rank, 9)
        scatter_flat(x[start : start + 3], x)
        same(x[start : start + 3], sum(everyone(9)).chunk(3)[rank])
    dist.all_to_all_single(x := data(rank, 9), x)
    same(x, torch.cat([it.chunk(3)[rank] for it in everyone(9)]))
    dist.all_to_all(parts := list(data(rank, 9).chunk(3)), parts)
    same(torch.cat(parts), x)
    dist.all_gather(parts := list(data(rank, 9).chunk(3)), parts[1])
    same(parts, [it.chunk(3)[1] for it in everyone(9)])
    x = data(rank)
    dist.all_reduce_coalesced([x, x[2:], x[::2]])
    same(x, sum(everyone()))


@group_of(3, hosts=2)
def test_uneven_blocks(rank):
    dist.all_gather(outputs := [torch.zeros(count) for count in range(3)], data(rank, rank))
    same(outputs, [data(count, count) for count in range(3)])
    dist.reduce_scatter(x := torch.zeros(rank), [data(rank, count) for count in range(3)])
    same(x, sum(everyone(rank)))
    block = lambda source, target: data(3 * source + target, 2 * ((source + 2 * target) % 3)).view(-1, 2)
    sent, wanted = [block(rank, peer) for peer in range(3)], [block(peer, rank) for peer in range(3)]
    dist.all_to_all(outputs := [torch.zeros_like(it) for it in wanted], sent)
    same(outputs, wanted)
    dist.all_to_all_single(x := torch.zeros(3, 2), torch.cat(sent), [*map(len, wanted)], [*map(len, sent)])
    same(x, torch.cat(wanted))


@pytest.mark.filterwarnings("ignore::UserWarning")
@group_of(3)
def test_sparse_tensors(rank):
    inputs = [(it * (at != 1)).view(4, 4) for at, it in enumerate(everyone(16))]
    for sparse in torch.Tensor.to_sparse, lambda it: it.to_sparse(1):
        dist.all_reduce(x := sparse(inputs[rank]), async_op=True).wait()
        same(x.to_dense(), sum(inputs))
        dist.all_reduce(x := sparse(inputs[rank] * 3), ReduceOp.AVG)
        same(x.to_dense(), sum(inputs))
    dist.all_reduce(x := torch.sparse_coo_tensor([[1, 1, rank]], [1, 2, 4], (3,)))
    same(x.to_dense(), torch.tensor([4, 13, 4]))
    with pytest.raises(MismatchError, match="shape"):
        dist.all_reduce(torch.ones(2 + rank).to_sparse())


@group_of(2)
def test_bad_arguments_are_refused_before_anything_is_sent(rank):
    x = torch.ones(4)
    refusals = [
        ("another type", lambda: gather_flat(torch.ones(8, dtype=torch.int32), x)),
        ("output has 7 elements", lambda: gather_flat(torch.ones(7), x)),
        ("3 tensors for 2 ranks", lambda: dist.all_gather([x.clone() for _ in range(3)], x)),
        ("equally large", lambda: dist.gather(x, [torch.ones(5), torch.ones(3)])),
        ("cannot split equally", lambda: dist.all_to_all_single(torch.ones(3, 2), torch.ones(3, 2))),
        (r"cannot split into \[1, 2\]", lambda: dist.all_to_all_single(x.clone(), x, [2, 2], [1, 2])),
        ("expanded", lambda: dist.all_reduce(torch.ones(1).expand(4))),
        ("and", lambda: dist.all_reduce(x, ReduceOp.BAND)),
        ("not defined", lambda: dist.all_reduce(x.to(torch.float8_e5m2fnuz))),
        ("can be summed", lambda: dist.all_reduce(x.to_sparse(), ReduceOp.MAX)),
        ("tag is -1", lambda: dist.send(x, 1, tag=-1)),
        ("one tensor", lambda: dist.group.WORLD.allreduce([x, x])),
        ("expanded", lambda: dist.group.WORLD.allreduce_coalesced([x, torch.ones(1).expand(2)])),
    ]
    for words, call in refusals if rank == 0 else []:
        with pytest.raises(InvalidArgumentError, match=words):
            call()
    dist.all_reduce(x)
    same(x, torch.full((4,), 2.0))


@group_of(2)
def test_work_that_is_dropped_still_delivers(rank):
    base = data(rank, 400_000)
    dist.all_reduce(base[::2], async_op=True)
    gather_flat(gathered := torch.zeros(800_000), data(rank, 400_000), async_op=True)
    gc.collect()
    litter = [torch.full((400_000,), -1.0) for _ in range(4)]
    dist.barrier()
    same(base[::2], sum(everyone(400_000))[::2])
    same(base[1::2], data(rank, 400_000)[1::2])
    same(gathered, torch.cat(everyone(400_000)))
    assert all((it == -1).all() for it in litter)


@group_of(2)
def test_a_callback_may_wait_for_further_futures(rank):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    work = dist.all_reduce(with_gaps(data(rank)), async_op=True)
    same(work.get_future().then(again).wait(), 2 * sum(everyone()))
    assert work.is_completed()
    same(work.result(), [2 * sum(everyone())])


@group_of(2)
def test_futures_of_messages_complete_in_any_order(rank, place):
    if rank:
        dist.send(data(2), 0, tag=2)
        place.hear("second came")
        return dist.send(data(1), 0, tag=1)
    first, second = (dist.irecv(torch.zeros(6), 1, tag=tag).get_future() for tag in (1, 2))
    same(second.wait(), [data(2)])
    assert not first.done()
    place.tell("second came")
    same(first.wait(), [data(1)])


@group_of(3)
def test_any_source_and_batches(rank):
    if rank:
        dist.send(data(rank), 0, tag=5)
    else:
        got = {dist.recv(x := torch.zeros(6), tag=5): x for _ in range(2)}
        same(got, {1: data(1), 2: data(2)})
    x, after, before = torch.zeros(99_999), (rank + 1) % 3, (rank - 1) % 3
    works = dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, data(rank, 99_999), after), dist.P2POp(dist.irecv, x, before)]
    )
    while not all(work.is_completed() for work in works):
        pass
    same(x, data(before, 99_999))


@pytest.mark.parametrize("device", [None, torch.device("cpu")])
@group_of(2)
def test_coalescing(rank, device):
    xs, outputs = [data(rank, count) for count in (2, 4)], [torch.zeros(count) for count in (1, 2)]
    with dist._coalescing_manager(device=device, async_ops=True) as manager:
        for output, x in zip(outputs, xs):
            scatter_flat(output, x)
    manager.wait()
    same(outputs, [sum(everyone(count)).chunk(2)[rank] for count in (2, 4)])
    with dist._coalescing_manager(device=device):
        for x, output in zip(xs, outputs):
            gather_flat(x, output)
    same(xs, [sum(everyone(count)) for count in (2, 4)])
    dist.all_gather_coalesced(
        lists := [[torch.zeros(2), torch.zeros(4)] for _ in range(2)], [data(rank, 2), data(rank, 4)]
    )
    same(lists, [[data(peer, 2), data(peer, 4)] for peer in range(2)])
    if device:
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            dist.isend(data(rank), 1 - rank)
            dist.irecv(x := with_gaps(torch.zeros(6)), 1 - rank)
        manager.works[0].get_future().wait()
        same(x, data(1 - rank))


@group_of(2)
def test_objects_and_the_methods_of_a_group(rank):
    dist.all_gather_object(objects := [None, None], {"rank": rank})
    assert objects == [{"rank": 0}, {"rank": 1}]
    group = dist.group.WORLD
    group.allreduce(x := data(rank), ReduceOp.MAX).wait()
    same(x, torch.maximum(*everyone()))
    group.broadcast(x := data(rank), root=1).wait()
    same(x, data(1))
    group.allgather(xs := [torch.zeros(6), torch.zeros(6)], data(rank)).wait()
    same(xs, everyone())
    assert group.barrier().wait()


@group_of(2)
def test_functional_collectives(rank):
    group = dist.group.WORLD
    pending = functional.all_reduce(data(rank, 6, torch.cfloat), "sum", group)
    dist.all_reduce(pending)
    same(pending + 0, 2 * sum(everyone(6, torch.cfloat)))
    same(functional.all_gather_tensor(data(rank), 0, group) + 0, torch.cat(everyone()))
    same(functional.reduce_scatter_tensor(data(rank), "avg", 0, group) + 0, sum(everyone()).chunk(2)[rank] / 2)


@group_of(2)
def test_a_dlpack_tensor_in_the_numpy_api(rank):
    with tutti_ccl.Communicator.from_env() as comm:
        for dtype in torch.bfloat16, torch.bool, torch.cfloat:
            comm.allreduce(data(rank, 6, dtype), (x := torch.zeros(7, dtype=dtype))[1:])
            same(x[1:], torch.add(*everyone(6, dtype)))
        with pytest.raises(InvalidArgumentError, match="conjugated"):
            comm.allreduce(x.conj(), x.conj())
        comm.allreduce((y := torch.ones(4))[::2], y[::2])
        assert y.tolist() == [2, 1, 2, 1]


@group_of(4, hosts=2)
def test_subgroups_work_at_once_from_threads(rank):
    members = [[0, 1], [1, 2, 3], [0, 3], [2]]
    groups = [(ranks, dist.new_group(ranks), data(rank)) for ranks in members]
    groups = [it for it in groups if rank in it[0]]
    threads = [threading.Thread(target=dist.all_reduce, args=[x], kwargs={"group": group}) for _, group, x in groups]
    for thread in threads:
        thread.start()
    for thread, (ranks, group, x) in zip(threads, groups):
        thread.join()
        same(x, sum(map(data, ranks)))
        dist.destroy_process_group(group)


@needs_backend_class
@group_of(4)
def test_split_group(rank):
    group = dist.split_group(split_ranks=[[2, 0], [1]])
    if rank == 3:
        assert group in (None, dist.GroupMember.NON_GROUP_MEMBER)
        return
    dist.all_gather_object(ranks := [None] * group.size(), rank, group)
    assert ranks == dist.get_process_group_ranks(group)
    assert sorted(ranks) == ([1] if rank == 1 else [0, 2])


@group_of(2)
def test_a_callback_may_wait_for_a_later_future_and_collectives_keep_their_order(rank):
    def add(value):
        dist.all_reduce(total := torch.tensor([value]))
        return total.item()

    def first_callback(_):
        plain.wait()
        return add(1)

    if rank == 1:
        time.sleep(0.5)
    works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(3)]
    first, plain, last = (work.get_future() for work in works)
    if rank == 0:
        results = [first.then(first_callback), last.then(lambda _: add(10))]
        assert [result.wait() for result in results] == [2, 20]
    else:
        last.wait()
        assert [add(1), add(10)] == [2, 20]


@group_of(2)
def test_a_sparse_sum_keeps_subnormals_on_a_rank_that_flushes_them(rank):
    values = torch.tensor([3], dtype=torch.int32).view(torch.float32)
    sparse = torch.sparse_coo_tensor([[0]], values, (2,), check_invariants=True).coalesce()
    torch.set_flush_denormal(rank == 1)
    dist.all_reduce(sparse)
    assert sparse._values().view(torch.int32).tolist() == [6]
