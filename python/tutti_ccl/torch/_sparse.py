"""Sums of sparse tensors. The ranks exchange their entries, and each adds them up in the same order."""

import zlib
from contextlib import nullcontext

import torch
from torch import Tensor

from tutti_ccl import _collectives as c
from tutti_ccl import _native
from tutti_ccl._calls import Op
from tutti_ccl._errors import InvalidArgumentError, MismatchError
from tutti_ccl.torch._tensors import as_memory


def allreduce(core: _native.Communicator, tensor: Tensor, op: Op) -> None:
    """It blocks, since what a rank receives depends on how many entries the others have."""
    is_float = tensor.is_floating_point() or tensor.is_complex()
    if op != "sum" and not (op == "average" and is_float):
        raise InvalidArgumentError(f"sparse tensors can be summed, and floats averaged; this is {op} of {tensor.dtype}")
    stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None

    def steps() -> None:
        on_stream = torch.cuda.stream(stream) if stream else nullcontext()
        with torch.inference_mode(tensor.is_inference()), torch.no_grad(), on_stream:
            total = _total(core, tensor.detach().coalesce().cpu(), op)
            tensor.copy_((total / core.size if op == "average" else total).to(tensor.device))

    core.uninterrupted(steps)


def _total(core: _native.Communicator, own: Tensor, op: Op) -> Tensor:
    form = f"{op} of a sparse tensor of {own.dtype} and shape {[*own.shape]} with {own.dense_dim()} dense axes"
    card = torch.tensor([[own._nnz(), zlib.crc32(form.encode())]], device="cpu")
    counts, forms = _gather(core, card, [1] * core.size).T.tolist()
    for rank, other in enumerate(forms):
        if other != forms[core.rank]:
            raise MismatchError(f"rank {core.rank} asks for the {form}, but rank {rank} for something else", rank)

    indices, values = (_gather(core, rows, counts) for rows in (own.indices().T, own.values()))
    total: Tensor = torch.ops.aten._sparse_coo_tensor_unsafe(
        indices.T, values, own.shape, dtype=own.dtype, layout=own.layout, device=own.device
    )
    return total.coalesce()


def _gather(core: _native.Communicator, rows: Tensor, counts: list[int]) -> Tensor:
    everything = rows.new_empty((sum(counts), *rows.shape[1:]))
    blocks = [count * rows.shape[1:].numel() for count in counts]
    core.run(core.collective(c.ALLGATHERV, as_memory(rows.contiguous()), as_memory(everything), None, 0, None, blocks))
    return everything
