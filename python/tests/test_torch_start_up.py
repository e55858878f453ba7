"""Meeting through PyTorch's stores."""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import fork
from torch_jobs import group_of, start
from tutti_ccl import _native


def works():
    dist.all_reduce(x := torch.ones(1))
    assert x == dist.get_world_size()
    dist.destroy_process_group()


def test_a_store_in_python_needs_no_way_to_delete():
    class Plain(dist.Store):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def set(self, key, value):
            self.inner.set(key, value)

        def get(self, key):
            return self.inner.get(key)

        def add(self, key, count):
            return self.inner.add(key, count)

        def wait(self, keys, timeout=None):
            self.inner.wait(keys)

    def body(place):
        start(place, store=(store := Plain(dist.FileStore(str(place.folder / "store")))))
        works()
        del store

    fork(3, body)


@pytest.mark.parametrize("killed", [0, 1])
def test_what_a_killed_job_has_left_in_the_store_does_no_harm(killed):
    def body(place):
        if place.rank == killed:
            if not (earlier := os.fork()):
                start(place)
            time.sleep(1)
            os.kill(earlier, signal.SIGKILL)
            os.waitpid(earlier, 0)
            place.tell("killed")
            time.sleep(0.3)
        place.hear("killed")
        # As after an elastic restart, in which each agent has counted for itself.
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(place.rank)
        start(place)
        works()

    fork(2, body)


def test_any_timeout_is_taken():
    def body(place):
        store = dist.FileStore(str(place.folder / "store"))
        dist.init_process_group("tutti", store=store, rank=place.rank, world_size=2, timeout=timedelta(days=36500))
        works()

    fork(2, body)


@pytest.mark.parametrize("is_far", [False, True])
def test_rank_0_opens_a_port_only_for_a_rank_on_another_host(is_far):
    def body(place):
        if place.rank == 0:
            widen = _native.widen_id
            _native.widen_id = lambda *arguments: (place.tell("opened"), widen(*arguments))[1]
        elif is_far:
            _native.site = lambda: b"far away"
        start(place)
        works()
        assert place.knows("opened") == is_far

    fork(2, body)


@pytest.mark.parametrize(("hosts", "has_secret", "warnings"), [(1, False, 0), (2, True, 0), (2, False, 1)])
def test_a_job_across_hosts_without_a_secret_is_warned_once(capfd, hosts, has_secret, warnings):
    def body(place):
        if not has_secret:
            del os.environ["TUTTI_SECRET"]
        start(place)
        dist.new_group([1, 2])
        dist.new_group()
        works()

    fork(3, body, hosts)
    assert capfd.readouterr().err.count("has no TUTTI_SECRET") == warnings


def listeners():
    rows = map(str.split, Path("/proc/self/net/tcp").read_text().splitlines())
    sockets = {f"socket:[{row[9]}]" for row in rows if row[3] == "0A"}
    return sum(os.path.realpath(path).rpartition("/")[2] in sockets for path in Path("/proc/self/fd").iterdir())


@group_of(4, hosts=2)
def test_subgroups_share_the_listeners_of_the_job(rank):
    for ranks in [0, 3], [1, 2, 3], [0, 1], [0, 1, 2, 3]:
        group = dist.new_group(ranks)
        if rank in ranks:
            dist.all_reduce(total := torch.tensor(rank), group=group)
            assert total == sum(ranks)
    assert listeners() == 1
