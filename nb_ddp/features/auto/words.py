"""The names by which code shows that it is distributed already."""

import re
from collections.abc import Collection

MAKE_REPLICAS = re.compile(
    r"DDP|Distributed(DataParallel|Sampler)|FSDP|FullyShardedDataParallel|fully_shard"
    r"|distrib_ctx|notebook_launcher"
)
_COMMUNICATE = re.compile(r"all_reduce|all_gather(_object|_into_tensor)?|broadcast_object_list")


def is_distributed(words: Collection[str]) -> bool:
    """Code for one device often has a helper that communicates only if there is a group."""
    is_guarded = "is_initialized" in words
    return any(
        MAKE_REPLICAS.fullmatch(it) or (_COMMUNICATE.fullmatch(it) and not is_guarded)
        for it in words
    )
