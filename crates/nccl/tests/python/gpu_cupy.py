"""CuPy's NCCL bindings on a real GPU: tutti run --as-nccl python gpu_cupy.py"""

import ctypes
import pickle
import time

import cupy
import cupyx
import numpy
from cupy.cuda import nccl
from pair import Rank, main

COUNTS = (1, 1000, 3_000_001)
FLOAT, SUM = nccl.NCCL_FLOAT32, nccl.NCCL_SUM


def values(rank: int, count: int) -> numpy.ndarray:
    return (numpy.arange(count) % 251 + 1000 * rank).astype("f4")


def summed(count: int) -> numpy.ndarray:
    return values(0, count) + values(1, count)


def expect(got: cupy.ndarray, due: numpy.ndarray) -> None:
    numpy.testing.assert_array_equal(got.get(), due)


def checks(rank: Rank) -> None:
    own = rank.number
    identity = pickle.loads(rank.share("id", lambda: pickle.dumps(nccl.get_unique_id())))
    comm = nccl.NcclCommunicator(2, identity, own)
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.use()

    def buffers(count: int, room: int) -> tuple[cupy.ndarray, cupy.ndarray]:
        return cupy.asarray(values(own, count)), cupy.asarray(numpy.full(room, -1, "f4"))

    @rank.check
    def identity_of_the_rank() -> None:
        assert (comm.rank_id(), comm.size(), comm.device_id()) == (own, 2, 0)

    @rank.check
    def send_and_receive() -> None:
        for count in COUNTS:
            given, got = buffers(count, count)
            nccl.groupStart()
            comm.send(given.data.ptr, count, FLOAT, rank.other, stream.ptr)
            comm.recv(got.data.ptr, count, FLOAT, rank.other, stream.ptr)
            nccl.groupEnd()
            expect(got, values(rank.other, count))

    @rank.check
    def collectives() -> None:
        for count in COUNTS:
            given, got = buffers(count, count)
            comm.reduce(given.data.ptr, got.data.ptr, count, FLOAT, SUM, 1, stream.ptr)
            expect(got, summed(count) if own else numpy.full(count, -1))
            comm.broadcast(given.data.ptr, got.data.ptr, count, FLOAT, 1, stream.ptr)
            expect(got, values(1, count))
            comm.allReduce(given.data.ptr, got.data.ptr, count, FLOAT, SUM, stream.ptr)
            expect(got, summed(count))
            comm.bcast(given.data.ptr, count, FLOAT, 0, stream.ptr)
            expect(given, values(0, count))
            given, got = buffers(count, 2 * count)
            comm.allGather(given.data.ptr, got.data.ptr, count, FLOAT, stream.ptr)
            expect(got, numpy.concatenate([values(0, count), values(1, count)]))
            given, got = buffers(2 * count, count)
            comm.reduceScatter(given.data.ptr, got.data.ptr, count, FLOAT, SUM, stream.ptr)
            expect(got, summed(2 * count).reshape(2, count)[own])

    @rank.check
    def pinned_managed_and_ordinary_memory() -> None:
        managed = cupy.ndarray(1000, "f4", cupy.cuda.malloc_managed(4000))
        managed.set(values(own, 1000))
        comm.allReduce(managed.data.ptr, managed.data.ptr, 1000, FLOAT, SUM, stream.ptr)
        expect(managed, summed(1000))
        for host in cupyx.empty_pinned(1000, "f4"), numpy.empty(1000, "f4"):
            host[:] = values(own, 1000)
            comm.allReduce(host.ctypes.data, host.ctypes.data, 1000, FLOAT, SUM, stream.ptr)
            stream.synchronize()
            numpy.testing.assert_array_equal(host, summed(1000))

    @rank.check
    def one_thread_drives_two_ranks() -> None:
        if own == 1:
            return
        pair = nccl.NcclCommunicator.initAll([0, 0])
        streams = [cupy.cuda.Stream(non_blocking=True) for _ in pair]
        data = [cupy.asarray(values(number, COUNTS[-1])) for number in range(2)]
        stream.synchronize()
        nccl.groupStart()
        for each, array, queue in zip(pair, data, streams, strict=True):
            each.allReduce(array.data.ptr, array.data.ptr, array.size, FLOAT, SUM, queue.ptr)
        nccl.groupEnd()
        for array, queue in zip(data, streams, strict=True):
            queue.synchronize()
            expect(array, summed(array.size))
        for each in pair:
            each.destroy()

    @rank.check
    def a_killed_rank() -> str:
        given, got = buffers(1000, 1000)
        comm.allReduce(given.data.ptr, got.data.ptr, 1000, FLOAT, SUM, stream.ptr)
        stream.synchronize()

        def wait_for_error() -> str:
            try:
                comm.allReduce(given.data.ptr, got.data.ptr, 1000, FLOAT, SUM, stream.ptr)
                while not stream.done:
                    comm.check_async_error()
            except nccl.NcclError:
                last_error = ctypes.CDLL(None).ncclGetLastError
                last_error.restype = ctypes.c_char_p
                return last_error(None).decode()
            return "the call succeeded"

        note = rank.survive(wait_for_error)
        start = time.monotonic()
        comm.abort()
        note += f" (the abort took {time.monotonic() - start:.2f} s)"
        expect(given.copy(), values(own, 1000))
        return note


if __name__ == "__main__":
    main(checks)
