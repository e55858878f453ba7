"""Sums and broadcasts of sparse tensors. The ranks exchange their entries, and each adds them up in rank order."""

import zlib

import torch
from torch import Tensor

from tutti_ccl import _collectives as c
from tutti_ccl import _native
from tutti_ccl._calls import Op
from tutti_ccl._errors import InvalidArgumentError, MismatchError
from tutti_ccl.torch._tensors import memory


def combine(core: _native.Communicator, tensor: Tensor, op: Op, source: int | None, target: int | None) -> None:
    """Replaces `tensor` on rank `target` with the reduction of that of rank `source`, where None stands for all.

    It blocks, since what a rank receives depends on how many entries the others have.
    """
    if op not in ("sum", "average") or (op == "average" and not (tensor.is_floating_point() or tensor.is_complex())):
        raise InvalidArgumentError(
            f"sparse tensors can be summed, and floats averaged, but this is {op} of {tensor.dtype}"
        )
    if not all(0 <= root < core.size for root in (source, target) if root is not None):
        raise InvalidArgumentError(f"root is {source or target}, but there are {core.size} ranks")
    own = tensor.detach().to_sparse_coo().coalesce().cpu()
    entries = own._nnz() if source in (None, core.rank) else 0
    form = f"{op} of a {tensor.layout} tensor of {own.dtype} and shape {[*own.shape]} with {own.dense_dim()} dense axes"
    card = torch.tensor([entries, zlib.crc32(f"{form} {source} {target}".encode())], device="cpu")
    counts, forms = _gather(core, card[None], [1] * core.size).T.tolist()
    for rank, other in enumerate(forms):
        if other != forms[core.rank]:
            raise MismatchError(f"rank {core.rank} asks for the {form}, but rank {rank} for something else", rank)

    indices, values = (_gather(core, rows[:entries], counts) for rows in (own.indices().T, own.values()))
    if target not in (None, core.rank):
        return
    total = torch.sparse_coo_tensor(indices.T, values, own.shape, device="cpu", check_invariants=False).coalesce()
    total = (total / core.size if op == "average" else total).to(tensor.device)
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if not tensor.is_sparse:
            is_blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
            total = total.to_sparse(layout=tensor.layout, blocksize=tensor.values().shape[1:3] if is_blocked else None)
            tensor.resize_as_sparse_(total)
        tensor.copy_(total)


def _gather(core: _native.Communicator, rows: Tensor, counts: list[int]) -> Tensor:
    everything = rows.new_empty((sum(counts), *rows.shape[1:]))
    blocks = [count * rows.shape[1:].numel() for count in counts]
    core.run(core.collective(c.ALLGATHERV, memory(rows.contiguous()), memory(everything), None, 0, None, blocks))
    return everything
