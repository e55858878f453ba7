"""One process of a JAX job. It checks every collective and type against NumPy, and prints a training step's result."""

import os
import sys

import numpy as np

if sys.argv[1] == "tutti":
    import tutti_ccl.jax

    tutti_ccl.jax.initialize()

import jax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

if sys.argv[1] != "tutti":
    place = int(os.environ["TUTTI_WORLD_SIZE"]), int(os.environ["TUTTI_RANK"])
    address = sys.argv[1]
    jax.distributed.initialize(address, *place, cluster_detection_method="deactivate", coordinator_bind_address=address)
jax.config.update("jax_enable_x64", True)
rank, size = jax.process_index(), jax.process_count()
devices = np.array(jax.devices())


def place(array, mesh, spec):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), lambda index: array[index])


def own_result(function, rows, mesh):
    """Each process applies `function` to its row."""
    spec = P(mesh.axis_names)
    body = jax.shard_map(lambda x: function(x[0])[None], mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return np.asarray(jax.jit(body)(place(rows, mesh, spec)).addressable_data(0))[0]


def check_collectives():
    line = Mesh(devices, ("i",))
    shift = [(peer, peer + 1) for peer in range(size - 1)]
    numbers = np.arange(size * size * 3).reshape(size, -1) * 5 % 7
    for dtype in ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8", "c8", "c16"] + [jax.numpy.bfloat16]:
        rows = (numbers * (1 + 2j if np.dtype(dtype).kind == "c" else 1)).astype(dtype)
        own = slice(3 * rank, 3 * rank + 3)
        calls = [
            (lambda x: lax.psum(x, "i"), rows.sum(0)),
            (lambda x: lax.psum_scatter(x, "i", tiled=True), rows.sum(0)[own]),
            (lambda x: lax.all_gather(x, "i", tiled=True), rows.ravel()),
            (lambda x: lax.all_to_all(x, "i", 0, 0, tiled=True), rows[:, own].ravel()),
            (lambda x: lax.ppermute(x, "i", shift), rows[rank - 1] * (rank > 0)),
        ]
        if np.dtype(dtype).kind != "c":
            calls += [(lambda x: lax.pmax(x, "i"), rows.max(0)), (lambda x: lax.pmin(x, "i"), rows.min(0))]
        result = own_result(lambda x, calls=calls: jax.numpy.concatenate([call(x) for call, _ in calls]), rows, line)
        assert (result == np.concatenate([expected.astype(dtype) for _, expected in calls])).all(), dtype
    for reduce, rows in (np.prod, numbers + 1j), (np.prod, numbers + 1.0), (np.any, numbers > 5), (np.all, numbers > 0):
        function = jax.jit(lambda x, reduce=reduce: reduce(x, axis=0), out_shardings=NamedSharding(line, P()))
        assert (np.asarray(function(place(rows, line, P("i")))) == reduce(rows, axis=0)).all(), reduce


def check_subgroups():
    grid = Mesh(devices.reshape(2, -1), ("a", "b"))
    rows = 2.0 ** np.arange(size).reshape(size, 1)
    table = rows.reshape(2, -1)
    row, column = divmod(rank, size // 2)
    assert own_result(lambda x: lax.psum(x, "a"), rows, grid) == table[:, column].sum()
    assert own_result(lambda x: lax.psum(x, "b"), rows, grid) == table[row].sum()


def train():
    """The batch is sharded along one axis, and the weights along the other."""
    grid = Mesh(devices.reshape(2, -1), ("data", "model"))
    random = np.random.default_rng(0)
    inputs = place(random.normal(size=(16, 8)), grid, P("data"))
    first = place(random.normal(size=(8, 12)), grid, P(None, "model"))
    second = place(random.normal(size=(12, 8)), grid, P("model"))

    @jax.jit
    def step(weights, x):
        loss, slopes = jax.value_and_grad(lambda w: ((jax.numpy.tanh(x @ w[0]) @ w[1] - x) ** 2).mean())(weights)
        return loss, jax.tree.map(lambda weight, slope: weight - 0.1 * slope, weights, slopes)

    weights = first, second
    for _ in range(5):
        loss, weights = step(weights, inputs)
    print(f"loss {float(loss):.12g}\n", end="")


if sys.argv[1] == "tutti":
    check_collectives()
    check_subgroups()
train()
