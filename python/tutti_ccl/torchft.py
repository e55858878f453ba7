"""A process group for torchft's `Manager`, in place of its `ProcessGroupGloo`."""

from datetime import timedelta

import torch
from torch._C._distributed_c10d import ProcessGroup, Store
from torchft.process_group import ProcessGroupWrapper

from tutti_ccl.torch import create_group

__all__ = ["ProcessGroupTutti"]


class ProcessGroupTutti(ProcessGroupWrapper):  # type: ignore[misc]
    """It makes a new group of Tutti's for each quorum. `timeout` limits how long a call may go without progress."""

    def _create_pg(self, store: Store, rank: int, world_size: int) -> ProcessGroup:
        return create_group(store, rank, world_size, self._timeout, "torchft replicas")

    def getBackendName(self) -> str:
        return "torchft-tutti"

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if self._pg is not None:
            self._pg._get_backend(torch.device("cpu")).set_timeout(timeout)
