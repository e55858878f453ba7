"""Where GPUs, CPUs and memory are, and putting threads and memory beside them."""

import json
import operator
import re
from dataclasses import dataclass, field
from typing import Any

from tutti_ccl import _native
from tutti_ccl._communicator import _spelled
from tutti_ccl._errors import InvalidArgumentError
from tutti_ccl._native import NodeMemory


@dataclass(frozen=True)
class GpuSite:
    """Where a GPU is. `Topology.gpu` finds one."""

    bus_id: str
    """Its PCI address, such as "0000:3b:00.0", which is the same in every process."""
    numa_node: int | None
    """The node of the CPUs that it is attached to, if the machine says."""
    memory_node: int | None
    """The node that its own memory is, on machines such as Grace Hopper where it is one."""
    _core: _native.Detector = field(repr=False, compare=False)

    def ordinal(self) -> int | None:
        """CUDA's number for it, unless it is hidden from this process. It starts CUDA."""
        return self._core.ordinal(self.bus_id)

    def cpus(self) -> list[int]:
        """Those of `Topology.cpus` that are beside it. It fails if the machine has several nodes and does not say."""
        return self._core.cpus_beside(self.bus_id)

    def bind_thread(self) -> list[int]:
        """Binds the calling thread to the CPUs beside it, and returns them.

        A mask that was set from outside is never widened: if it has none of those CPUs, this fails and changes nothing.
        """
        return self._core.bind_beside(self.bus_id)


class Topology:
    """This machine's NUMA nodes and GPUs, as they were when it was made. What the machine does not say is `None`.

    It needs no communicator, and only the methods that say so start CUDA. The settings that it reads are
    `topology_file` and `sysroot`.
    """

    architecture: str | None
    """Such as "x86_64", "aarch64" or "ppc64"."""
    numa_nodes: list[int]
    """The ids of the NUMA nodes, those without CPUs too. They may have gaps."""
    cpus: list[int]
    """The CPUs that cpusets and affinity leave to the process."""
    gpus: list[GpuSite]
    """All GPUs, by bus id."""

    def __init__(self, **settings: object) -> None:
        self._core = _native.Detector(_spelled(settings))
        machine = self.to_dict()
        self.architecture, self.cpus = machine["architecture"], machine["allowed"]["cpus"]
        self.numa_nodes = [node["id"] for node in machine["numa_nodes"]]
        self.gpus = [self.gpu(gpu["bus_id"]) for gpu in machine["gpus"]]

    def to_dict(self) -> dict[str, Any]:
        """All that is known, as `tutti topo --json` has it, but for what CUDA adds."""
        machine: dict[str, Any] = json.loads(self._core.json())
        return machine

    def gpu(self, name: object = None) -> GpuSite:
        """The GPU with a bus id, an ordinal, or a name such as "cuda:1" or a `torch.device`; without any, the calling
        thread's. All but a bus id start CUDA.
        """
        if device := re.fullmatch(r"cuda(?::(\d+))?", str(name).strip().lower()):
            name = int(device[1]) if device[1] else None
        if isinstance(name, str):
            return GpuSite(*self._core.gpu(name, None), self._core)
        return GpuSite(*self._core.gpu(None, None if name is None else _whole("a GPU's ordinal", name)), self._core)

    def visible_gpus(self) -> list[GpuSite]:
        """The GPUs that CUDA shows this process, by ordinal. It starts CUDA."""
        return [GpuSite(*site, self._core) for site in self._core.visible_gpus()]

    def gpus_on(self, node: int) -> list[GpuSite]:
        """Those of `gpus` that are known to be attached to `node`."""
        return [GpuSite(*site, self._core) for site in self._core.gpus_on(_whole("node", node))]

    def cpus_on(self, node: int) -> list[int]:
        """Those of `cpus` that are on `node`."""
        return self._core.cpus_on(_whole("node", node))

    def allocate(self, node: int, size: int, *, register: bool | GpuSite = False) -> NodeMemory:
        """`size` zeroed bytes on `node` and no other.

        With `register` they are page-locked for all GPUs, in the context of that GPU or, for `True`, the current one.
        """
        if not isinstance(register, bool | GpuSite):
            raise InvalidArgumentError(f"register must be True, False or a GpuSite, not {register!r}")
        gpu = register if isinstance(register, GpuSite) else self.gpu() if register else None
        return self._core.allocate(_whole("node", node), _whole("size", size), gpu.bus_id if gpu else None)


def _whole(what: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 0 <= operator.index(value) < 1 << 63:
        raise InvalidArgumentError(f"{what} must be a whole number from 0 on, not {value!r}")
    return operator.index(value)
