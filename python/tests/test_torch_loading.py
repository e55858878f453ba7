"""How PyTorch finds the backend, under its own name and under Gloo's."""

import gc
import os
import sys
import threading
from datetime import timedelta

import _tutti_ccl_torch_hook as hook
import pytest
import torch
import torch.distributed as dist
import tutti_ccl
from jobs import BIN, fork, run
from torch_jobs import calls, data, everyone, needs_backend_class, same, start
from tutti_ccl.torch import _backend

JOB = """
import os, sys, torch, torch.distributed as dist
print("loaded by torch:", "tutti_ccl" in sys.modules)
for backend in sys.argv[1:]:
    dist.init_process_group(backend)
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    threads = [open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task")]
    carriers = [name for name in ("gloo", "tutti") if any(name in thread for thread in threads)]
    print(f"{backend} gives {future.wait()[0].item()} by {carriers}\\n", end="")
    if backend != sys.argv[-1]:
        dist.destroy_process_group()
"""


def torchrun(*backends, **variables):
    launcher = BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--no-python"
    return run(*launcher, sys.executable, "-c", JOB, *backends, **variables)


def test_one_word_and_no_import():
    output = torchrun("tutti")
    assert output.count("tutti gives 2.0 by ['tutti']") == 2
    assert "loaded by torch: True" not in output and "Traceback" not in output


def test_gloo_is_untouched():
    def body(place):
        start(place, "gloo")
        assert isinstance(dist.group.WORLD._get_backend(torch.device("cpu")), dist.ProcessGroupGloo)
        ours = dist.new_group(backend="tutti")
        dist.all_reduce(x := data(place.rank))
        same(x, sum(everyone()))
        assert calls(ours) == 0
        dist.barrier()

    fork(2, body)


def test_in_place_of_gloo():
    assert torchrun("gloo", TUTTI_AS_GLOO="1").count("gloo gives 2.0 by ['tutti']") == 2


@pytest.mark.parametrize("as_gloo", ["no", "yes"])
@pytest.mark.parametrize("backend", ["gloo", "tutti"])
def test_pytorchs_detailed_debugging_works(backend, as_gloo):
    def body(place):
        os.environ["TUTTI_AS_GLOO"] = as_gloo
        hook.register()
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        start(place, backend)
        group = dist.new_group()
        gc.collect()
        dist.all_reduce(x := data(place.rank), group=group)
        same(x, data(0) + data(1))
        dist.destroy_process_group()

    fork(2, body)


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo", None])
def test_every_way_of_asking_for_gloo(backend):
    if backend is None and torch.accelerator.current_accelerator():
        pytest.skip("this build of PyTorch defaults to an accelerator's backend")

    def body(place):
        os.environ["TUTTI_AS_GLOO"] = "yes"
        hook.register()
        start(place, backend)
        for group in None, dist.new_group(backend="gloo"):
            dist.all_reduce(x := data(place.rank), group=group)
            same(x, sum(everyone()))
            assert calls(group) == 1
        dist.monitored_barrier()

    fork(2, body)


def test_a_bad_value_does_not_fall_back_to_gloo():
    def body(place):
        os.environ["TUTTI_AS_GLOO"] = "please"
        hook.autoload()
        with pytest.raises(tutti_ccl.SettingError, match="TUTTI_AS_GLOO"):
            start(place, "gloo")

    fork(1, body)


@needs_backend_class
@pytest.mark.parametrize("other", ["gloo", "nccl"])
def test_as_one_half_of_a_mixed_group(other):
    if other == "nccl" and not torch.cuda.is_available():
        pytest.skip("NCCL needs a GPU")

    def body(place):
        start(place, f"cpu:tutti,cuda:{other}")
        dist.all_reduce(x := data(place.rank))
        same(x, sum(everyone()))
        assert calls() == 1
        assert dist.group.WORLD._get_backend(torch.device("cuda")).name().startswith(other)

    fork(2, body)


def test_a_mixed_group_is_refused_where_it_cannot_work():
    if _backend.is_available():
        pytest.skip("it works in this PyTorch")

    def body(place):
        with pytest.raises(tutti_ccl.UsageError, match="newer PyTorch"):
            start(place, "cpu:tutti,cuda:gloo")

    fork(1, body)


def test_a_store_serves_one_job_after_another_and_keeps_no_id():
    def body(place):
        store = dist.FileStore(str(place.folder / "store"))
        for _ in range(5):
            start(place, store=store)
            dist.all_reduce(x := data(place.rank))
            same(x, sum(everyone()))
            dist.destroy_process_group()
        # Only counters stay.
        assert all(store.get(key).isdigit() for key in store.list_keys() if "tutti" in key)

    fork(3, body)


def test_all_ranks_hear_why_rank_0_cannot_start():
    def body(place):
        if place.rank == 0:
            os.environ["TUTTI_INTERFACES"] = "nonesuch"
        with pytest.raises(tutti_ccl.SettingError, match="nonesuch"):
            start(place, store=(store := dist.FileStore(str(place.folder / "store"))))
        place.meet("refused")
        del store

    fork(2, body)


def test_a_rank_without_the_secret_cannot_read_the_id():
    def body(place):
        store = dist.FileStore(str(place.folder / "store"))
        if place.rank == 0:
            threading.Thread(target=start, args=[place, "tutti", store], daemon=True).start()
        else:
            del os.environ["TUTTI_SECRET"]
            with pytest.raises(tutti_ccl.SettingError, match="TUTTI_SECRET differs"):
                start(place, store=store)
        place.meet("refused")

    fork(2, body)


def test_an_older_pytorch_gets_a_clear_message():
    def body(place):
        torch.__version__ = "2.10.0+cpu"
        del sys.modules["tutti_ccl.torch"]
        with pytest.raises(ImportError, match=r"needs PyTorch 2.11 or newer, but this is PyTorch 2.10.0"):
            start(place)

    fork(1, body)


@pytest.mark.parametrize("module", [dist, dist.distributed_c10d])
def test_a_group_that_is_built_directly_as_gloos_is_tuttis(module):
    def body(place):
        os.environ["TUTTI_AS_GLOO"] = "yes"
        hook.register()
        store = dist.FileStore(str(place.folder / "store"))
        backend = module.ProcessGroupGloo(store, place.rank, 2, timeout=timedelta(minutes=1))
        backend.allreduce([x := data(place.rank)]).wait()
        same(x, data(0) + data(1))

        group = dist.ProcessGroup(store, place.rank, 2)
        group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        backend._set_sequence_number_for_group()
        backend.options.global_ranks_in_group = [0, 1]
        group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
        group._set_group_name("by hand")
        dist.all_reduce(x := data(place.rank), group=group)
        same(x, data(0) + data(1))
        assert (calls(group), group.group_name) == (2, "by hand") and isinstance(backend, module.ProcessGroupGloo)
        if _backend.is_available():
            start(place, store=dist.PrefixStore("job", store))
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 1), process_group=group)
            model(data(place.rank)).backward()
            same(model.module.weight.grad[0], (data(0) + data(1)) / 2)
        group.shutdown()

    fork(2, body)
