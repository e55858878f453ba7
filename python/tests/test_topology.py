"""The machine's nodes and GPUs. What needs CUDA is in `stand_in_checks.py`."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tutti_ccl import Error, InvalidArgumentError, SettingError, Topology

GPUS = {"0000:1a:00.0": 0, "0000:9a:00.0": 8, "0000:9b:00.0": 8, "0000:f0:00.0": -1}


def described(root, one, other):
    files = {
        "sys/devices/system/cpu/online": f"{one},{other}",
        "sys/devices/system/node/node0/cpulist": one,
        "sys/devices/system/node/node8/cpulist": other,
        "sys/devices/system/node/node250/cpulist": "",
        "proc/driver/nvidia/gpus/0000:9b:00.0/numa_status": "Node: 250",
    }
    for gpu, node in GPUS.items():
        files |= {f"sys/bus/pci/devices/{gpu}/class": "0x030200", f"sys/bus/pci/devices/{gpu}/numa_node": node}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return Topology(sysroot=root)


def test_gpus_have_their_nodes_and_the_unknown_is_none(tmp_path):
    machine = described(tmp_path, 0, 1)
    assert (machine.numa_nodes, machine.cpus, machine.cpus_on(8), machine.cpus_on(250)) == (
        [0, 8, 250],
        [0, 1],
        [1],
        [],
    )
    assert [(gpu.numa_node, gpu.memory_node) for gpu in machine.gpus] == [(0, None), (8, None), (8, 250), (None, None)]
    assert machine.gpus_on(8) == [machine.gpu("9A:00.0"), machine.gpu("00000000:9B:00.0")]
    assert machine.gpus[1].cpus() == [1] and machine.to_dict()["counts"]["numa_nodes"] == 2
    with pytest.raises(Error, match="does not say which NUMA node"):
        machine.gpus[3].cpus()


def test_wrong_arguments_are_named(tmp_path):
    machine = described(tmp_path, 0, 1)
    for words, call in [
        ("is not a PCI bus id", lambda: machine.gpu("first")),
        ("there is no GPU 0000:02:00.0", lambda: machine.gpu("02:00.0")),
        ("ordinal must be a whole number", lambda: machine.gpu(-1)),
        ("ordinal must be a whole number", lambda: machine.gpu(1.0)),
        ("no NUMA node 1; this machine has 0,8,250", lambda: machine.gpus_on(1)),
        ("node must be a whole number from 0 on, not None", lambda: machine.allocate(machine.gpus[0].memory_node, 1)),
        ("size must be a whole number", lambda: machine.allocate(0, 1 << 70)),
        ("register must be", lambda: machine.allocate(0, 1, register=0)),
    ]:
        with pytest.raises(InvalidArgumentError, match=words):
            call()
    with pytest.raises(SettingError, match="cannot read the topology file /nonesuch"):
        Topology(topology_file="/nonesuch")


def test_binding_takes_one_thread_and_never_widens_a_mask_from_outside(tmp_path):
    everywhere = os.sched_getaffinity(0)
    if len(everywhere) < 2:
        pytest.skip("needs two CPUs")
    one, other = sorted(everywhere)[:2]
    near, far = described(tmp_path, one, other).gpus[:2]

    def bind():
        assert (near.bind_thread(), far.bind_thread(), os.sched_getaffinity(0)) == ([one], [other], {other})
        os.sched_setaffinity(0, {one})
        with pytest.raises(Error, match="stays where it was put"):
            far.bind_thread()
        return os.sched_getaffinity(0)

    with ThreadPoolExecutor() as pool:
        assert (pool.submit(bind).result(), os.sched_getaffinity(0)) == ({one}, everywhere)


def test_memory_is_not_freed_under_an_array():
    machine = Topology()
    assert machine.architecture == platform.machine() and machine.cpus == sorted(os.sched_getaffinity(0))
    if not (nodes := machine.to_dict()["allowed"]["numa_nodes"]):
        pytest.skip("the kernel shows no nodes")
    with machine.allocate(nodes[0], 8000) as memory:
        array = np.frombuffer(memory)
        assert (len(memory), array.ctypes.data, array.tolist()) == (8000, memory.address, [0] * 1000)
        with pytest.raises(BufferError):
            memory.free()
        array[:] = 1
        del array
    memory.free()
    with pytest.raises(InvalidArgumentError, match="has been freed"):
        memoryview(memory)
