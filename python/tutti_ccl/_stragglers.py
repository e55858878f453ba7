"""How long ranks have kept others waiting."""

from typing import NamedTuple

from tutti_ccl import _native


class Straggler(NamedTuple):
    """How long one rank has kept others waiting."""

    rank: int
    delayed_others_s: float
    """The seconds during which some other rank waited for it, while it was not waiting itself."""
    recent_cost: float
    """The share of the recent time that it has cost the others beyond what the median rank has, from 0 to 1."""
    is_slow: bool
    """Whether that cost is too steady to be chance."""


def ranking(core: _native.Communicator) -> list[Straggler]:
    return [Straggler(*fields) for fields in core.stragglers()]
