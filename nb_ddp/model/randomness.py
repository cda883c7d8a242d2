"""What the names in some code tell about its use of random numbers."""

import dis
from types import CodeType

from nb_ddp.model import names

SHUFFLES = frozenset({"randperm", "shuffle", "permutation", "permuted"})
_SPLITS_A_MODEL = {"parallelize_module", "distribute_module", "tp_plan", "context_parallel"}
_SPLITS_A_MODEL |= {"distribute_tensor", "PipelineStage", "build_stage", "tensor_model_parallel"}
_EXCHANGES = {"all_reduce", "all_gather", "all_gather_into_tensor", "reduce_scatter_tensor"}
_EXCHANGES |= {"send", "recv", "isend", "irecv"}
_SEEDING_METHODS = {"seed", "manual_seed", "setstate", "set_state"}


def _inside(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if type(each) is CodeType]


def splits_a_model(code: CodeType) -> bool:
    """Whether the code splits a model, as in tensor or pipeline parallelism, on shared data."""
    used = names.usage(code)
    is_by_hand = code.co_name == "forward" and not _EXCHANGES.isdisjoint(used.words)
    is_named = not _SPLITS_A_MODEL.isdisjoint(used.words | used.strings)
    return is_by_hand or is_named or any(map(splits_a_model, _inside(code)))


def seeds_a_generator(code: CodeType) -> bool:
    """Whether the code calls a method such as `rng.seed`. Reading `config.seed` does not count."""
    steps = (it for it in dis.get_instructions(code) if it.opname.startswith("LOAD_"))
    methods = {it.argval for it in steps if it.opname == "LOAD_METHOD" or "|self" in it.argrepr}
    is_seeding = "bit_generator" in code.co_names or not _SEEDING_METHODS.isdisjoint(methods)
    return is_seeding or any(map(seeds_a_generator, _inside(code)))
