"""The numbers by which the native module knows the collectives."""

from tutti_ccl import _native

_number = _native.collectives().index

ALLREDUCE = _number("allreduce")
REDUCE = _number("reduce")
BROADCAST = _number("broadcast")
ALLGATHER = _number("allgather")
REDUCE_SCATTER = _number("reduce_scatter")
ALLTOALL = _number("alltoall")
GATHER = _number("gather")
SCATTER = _number("scatter")
ALLGATHERV = _number("allgatherv")
REDUCE_SCATTERV = _number("reduce_scatterv")
ALLTOALLV = _number("alltoallv")
GATHERV = _number("gatherv")
SCATTERV = _number("scatterv")
SCAN = _number("scan")
EXCLUSIVE_SCAN = _number("exclusive_scan")
BARRIER = _number("barrier")
