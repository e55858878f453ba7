"""A rank of `test_gpu.py`'s job, which finds the mock of CUDA's driver on its library path."""

import ctypes
import time

import numpy as np
import pytest
import tutti_ccl
from numpy.testing import assert_array_equal as same
from tutti_ccl import InvalidArgumentError

cuda = ctypes.CDLL("libcuda.so.1")
comm = tutti_ccl.Communicator.from_env()
rank, gpu = comm.rank, comm.attach(comm.rank)


def made(function, *arguments):
    result = ctypes.c_void_p()
    assert function(ctypes.byref(result), *arguments) == 0
    return result


assert cuda.cuCtxSetCurrent(made(cuda.cuDevicePrimaryCtxRetain, rank)) == 0
stream, producer = made(cuda.cuStreamCreate, 1), made(cuda.cuStreamCreate, 1)
queue = gpu.on(stream.value)


class DeviceArray:
    """Its values are copied in on a stream of their own."""

    def __init__(self, values, **changes):
        self.values = np.array(values)
        self.size = ctypes.c_size_t(self.values.nbytes)
        self.address = made(cuda.cuMemAlloc_v2, ctypes.c_size_t(self.values.nbytes + 1))
        assert cuda.cuMemcpyAsync(self.address, ctypes.c_void_p(self.values.ctypes.data), self.size, producer) == 0
        self.__cuda_array_interface__ = self.values.__array_interface__ | {"data": (self.address.value, False)}
        self.__cuda_array_interface__ |= {"stream": producer.value} | changes
        everything.append(self)

    def get(self):
        gpu.synchronize()
        result = np.empty_like(self.values)
        assert cuda.cuMemcpyAsync(ctypes.c_void_p(result.ctypes.data), self.address, self.size, producer) == 0
        assert cuda.cuStreamSynchronize(producer) == 0
        return result


everything = []
inputs = [np.arange(3000, dtype="f4") * (peer + 1j) for peer in range(3)]
queue.allreduce(x := DeviceArray(inputs[rank]), x)
same(x.get(), sum(inputs))
gpu.on(None).scan(DeviceArray([rank + 1]), x := DeviceArray([0]))
same(x.get(), [1, 3, 6][rank])
queue.sendrecv(DeviceArray([rank]), [1, 2, None][rank], x := DeviceArray([-1]), [None, 0, 1][rank])
same(x.get(), rank - 1)

counts = [2, 0, 3]
parts = [inputs[peer][1 : count + 1] for peer, count in enumerate(counts)]
whole, own = np.concatenate(parts), parts[rank]
queue.allgatherv(DeviceArray(own), x := DeviceArray(0 * whole), counts)
same(x.get(), whole)
queue.gatherv(DeviceArray(own), x := DeviceArray(0 * whole), [range(3, 5), range(0), range(3)], root=2)
same(x.get(), np.roll(whole, 3) if rank == 2 else 0)
queue.scatterv(DeviceArray(whole) if rank == 2 else None, x := DeviceArray(0 * own), counts, root=2)
same(x.get(), own)
queue.reduce_scatterv(DeviceArray(whole), x := DeviceArray(0 * own), counts)
same(x.get(), 3 * own)
lengths = [rank + peer for peer in range(3)]
sent = np.repeat(10 * rank + np.arange(3), lengths)
queue.alltoallv(DeviceArray(sent), lengths, x := DeviceArray(0 * sent), lengths)
same(x.get(), np.repeat(10 * np.arange(3) + rank, lengths))

swapped, shifted = DeviceArray(sent), DeviceArray(np.zeros(1))
with queue.group() as calls:
    calls.receive(shifted, (rank + 2) % 3)
    calls.alltoallv(swapped, lengths, swapped, lengths)
    calls.send(kept := DeviceArray(np.full(1, float(rank))), (rank + 1) % 3)
same(swapped.get(), np.repeat(10 * np.arange(3) + rank, lengths))
same(shifted.get(), (rank + 2) % 3)

x = DeviceArray(np.ones(4))
for words, call in [
    ("needs a stream", lambda: comm.allreduce(x, x)),
    ("in host memory", lambda: queue.allreduce(np.ones(4), x)),
    ("not contiguous", lambda: queue.allreduce(x, DeviceArray(np.ones(4), strides=(16,)))),
    ("read-only", lambda: queue.allreduce(x, DeviceArray(np.ones(4), data=(x.address.value, True)))),
    ("no tags", lambda: queue.send(x, 0, tag=1)),
    ("not a CUDA stream", lambda: gpu.on("default")),
]:
    with pytest.raises(InvalidArgumentError, match=words):
        call()

machine = tutti_ccl.Topology()
assert machine.gpu() == machine.gpu(f"cuda:{rank}") == machine.visible_gpus()[rank] and machine.gpu().ordinal() == rank
assert (machine.gpu(np.int8(3)).bus_id, machine.gpu(3).memory_node) == ("beef:a3:00.0", 250)
for node in machine.to_dict()["allowed"]["numa_nodes"][:1]:
    with machine.allocate(node, 4096, register=True) as memory:
        kind, address = ctypes.c_int(), ctypes.c_void_p(memory.address)
        ask = lambda: cuda.cuPointerGetAttributes(1, (ctypes.c_int * 1)(2), ctypes.byref(ctypes.pointer(kind)), address)  # noqa: B023
        assert (ask(), kind.value) == (0, 1)
    assert (ask(), kind.value) == (0, 0)

NOT_READY = 600
for ask in "synchronize", "close", "abort", "recover":
    doomed = comm.split(0)
    its_gpu = doomed.attach(rank)
    if rank == 0:
        its_gpu.on(stream.value).allreduce(x, x)
    comm.barrier()
    if rank > 0:
        doomed.abort()
        doomed.close()
        continue
    while not doomed.error():
        time.sleep(0.01)
    time.sleep(0.1)
    assert cuda.cuStreamQuery(stream) == NOT_READY
    if ask in ("abort", "recover"):
        getattr(doomed, ask)()
    else:
        with pytest.raises(tutti_ccl.PeerLostError, match="aborted"):
            its_gpu.synchronize() if ask == "synchronize" else doomed.close()
    assert cuda.cuStreamSynchronize(stream) == 0
    doomed.close()

comm.barrier()
with pytest.raises(tutti_ccl.Error, match="allreduce|rank"):
    queue.allreduce(x, x, "max" if rank else "sum")
    gpu.synchronize()
print(f"rank {rank} passed", flush=True)
