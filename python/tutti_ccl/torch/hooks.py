"""A communication hook with which `DistributedDataParallel` sends gradients between hosts in int8."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import GradBucket

from tutti_ccl._errors import UsageError
from tutti_ccl.torch import _backend_of

__all__ = ["Int8State", "int8_hook"]


class Int8State:
    """What `int8_hook` keeps between steps. It serves one model, which trains on `group` or else the default group.

    With `error_feedback`, each rank keeps what its quantisations have lost, and adds that to the next step's gradients.
    That takes four bytes for each parameter.
    """

    def __init__(self, group: dist.ProcessGroup | None = None, error_feedback: bool = True) -> None:
        _backend_of(group)
        self._group = None if group is dist.group.WORLD else group
        self._error_feedback = error_feedback
        self._residuals: dict[int, tuple[list[int], Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts without residuals, since its model's parameters lie elsewhere."""
        if self._group is not None:
            raise UsageError("an Int8State can be copied or pickled only if it is for the default group")
        return vars(self) | {"_residuals": {}}

    def _residual(self, bucket: GradBucket) -> Tensor | None:
        if not self._error_feedback:
            return None
        # DDP deals the parameters into buckets anew after the first step.
        parameters = [parameter.data_ptr() for parameter in bucket.parameters()]
        known = self._residuals.get(bucket.index())
        if known is None or known[0] != parameters:
            known = parameters, torch.zeros(bucket.buffer().numel(), dtype=torch.float32, device="cpu")
            self._residuals[bucket.index()] = known
        return known[1]


def int8_hook(state: Int8State, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    """Averages a bucket of gradients. Register it with `model.register_comm_hook(Int8State(), int8_hook)`."""
    gradients, backend = bucket.buffer(), _backend_of(state._group)
    if gradients.is_sparse:
        work = backend.allreduce([gradients / backend.size()], dist.AllreduceOptions())
    else:
        work = backend._average_in_int8([gradients], state._residual(bucket))
    future: torch.futures.Future[list[Tensor]] = work.get_future()
    return future.then(lambda done: done.value()[0])
