"""Variables that travel: one object graph, kept equal in the kernel and on the ranks.

    namespace -> graph.Graph -> packing.Packing -> Delta -> unpacking.unpack -> namespace

Every mutable object is a node with a number that the kernel and rank 0 both know. A scan compares
each node with its last snapshot, a delta carries the nodes that differ, and the receiver updates
its own objects in place. So aliases survive, and an optimizer keeps its model. The other ranks keep
no graph: routes.py finds their objects by the path from a variable.

The rest of the package uses only the names below.
"""

from nb_ddp.state.copies import can_travel, duplicate, pack_copy, unpack_copy
from nb_ddp.state.digest import content_digests, tensor_digest
from nb_ddp.state.kernel_state import KernelState
from nb_ddp.state.kinds.base import CannotTravel
from nb_ddp.state.moves import free_storage
from nb_ddp.state.outgoing import Outgoing
from nb_ddp.state.parts import unpack as unpack_part
from nb_ddp.state.placement import move
from nb_ddp.state.process_settings import ProcessSettings
from nb_ddp.state.rank_state import RankState
from nb_ddp.state.reachable import reach
from nb_ddp.state.references import swap, swap_everywhere
from nb_ddp.state.rescue import load_weights
from nb_ddp.state.standalone import unpack as unpack_standalone

__all__ = [
    "CannotTravel",
    "KernelState",
    "Outgoing",
    "ProcessSettings",
    "RankState",
    "can_travel",
    "content_digests",
    "duplicate",
    "free_storage",
    "load_weights",
    "move",
    "pack_copy",
    "reach",
    "swap",
    "swap_everywhere",
    "tensor_digest",
    "unpack_copy",
    "unpack_part",
    "unpack_standalone",
]
