"""Lets a shrunk backend make its own process group.

`shrink_group` would register it as Gloo's or NCCL's, and DistributedDataParallel would then cast it to that class and
crash. In older versions it also accepts only a backend written in C++.
"""

from functools import cache
from typing import Any

from torch.distributed import distributed_c10d


@cache
def intercept() -> None:
    """Wraps the function of PyTorch's that makes the group. Other backends are passed through."""
    module: Any = distributed_c10d
    original = module._create_shrunk_process_group

    def create(backend: Any, ranks: list[int], metadata: dict[str, Any], is_default: bool) -> Any:
        if not hasattr(backend, "_tutti_group"):
            return original(backend, ranks, metadata, is_default)
        name = metadata["new_group_name"]
        group = backend._tutti_group(module.PrefixStore(f"{name}/", metadata["store"]))
        group._set_group_name(name)
        group._set_group_desc("default:shrunken" if is_default else f"{metadata['original_group_name']}:shrunk")
        backend._set_name(name, group.group_desc)
        return group

    module._create_shrunk_process_group = create
