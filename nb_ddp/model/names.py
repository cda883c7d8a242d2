"""Which global names a piece of code reads and writes, from its bytecode."""

import dis
import re
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

_LOADS = {"LOAD_NAME", "LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"}
_STORES = {"STORE_NAME", "STORE_GLOBAL"}
_DELETES = {"DELETE_NAME", "DELETE_GLOBAL"}
_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_ALWAYS_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}

# Entries that the interpreter or nb_ddp puts into a namespace. They never travel.
HELPER = "__nb_ddp__"
# The last expression's value and `nb_ddp.run`'s call travel as variables of these names.
VALUE, CALL = "_nb_ddp_value", "_nb_ddp_call"
PEEKED, PARTS = "_nb_ddp_peeked", "_nb_ddp_parts"
PART = "_nb_ddp_part"
"""How the variables begin that hold what a handle has given."""
TRAINED = "trained_model"
HOUSEKEEPING = frozenset(
    {HELPER, "__name__", "__doc__", "__package__", "__loader__", "__spec__", "__builtins__"}
    | {"__builtin__", "__annotations__", "__conditional_annotations__", "__annotate__"}
    | {PEEKED, "__warningregistry__", "get_ipython", "exit", "quit"}
)
DYNAMIC_ACCESS = frozenset({"eval", "exec", "globals", "locals", "vars"})
# The variables that tell a cell about its rank. They never come back to the kernel.
RANK_NAMES = frozenset({"rank", "local_rank", "world_size", "device"})
_OF_THE_COMPILER = re.compile(r"__import_\w+|_{2,}[a-z]\w*_\d+(_\w+)?")


def may_travel(name: str) -> bool:
    """Whether a rank's variable is the user's. `torch.compile` adds globals of its own."""
    is_compilers = name.startswith("__") and _OF_THE_COMPILER.fullmatch(name)
    return not (name in HOUSEKEEPING or name in RANK_NAMES or is_compilers)


def root(path: str) -> str:
    """Returns the variable that a path starts from: `parts` for `parts["net"].head`."""
    return path.partition(".")[0].partition("[")[0]


def rescued(path: str) -> str:
    """Returns the variable name for an object rescued from this path on a surviving rank."""
    return path if path.isidentifier() else "_".join(["rescued", *re.findall(r"\w+", path)])


def spelled(path: str) -> str:
    """Returns the path as the user knows it, with `nb_ddp.run`'s arguments called `args`."""
    return path.replace(f"{CALL}[1]", "args")


@dataclass(frozen=True)
class Usage:
    direct: frozenset[str]
    """Globals that the code itself may read before it has assigned them."""
    reads: frozenset[str]
    """The names in `direct`, plus those that nested functions and classes may read or delete."""
    writes: frozenset[str]
    certain: frozenset[str]
    """Names that are assigned on every path that ends without an error."""
    words: frozenset[str]
    """Every name and attribute that the code mentions."""
    strings: frozenset[str]


@lru_cache(maxsize=4096)
def usage(code: CodeType) -> Usage:
    bytecode = dis.Bytecode(code)
    steps = list(bytecode)
    # In a class body, STORE_NAME makes an attribute, which inner functions do not see.
    at_top = code.co_name == "<module>"
    direct: set[str] = set()
    indirect: set[str] = set()
    writes: set[str] = set()
    words = set(code.co_names)
    strings = {constant for constant in code.co_consts if type(constant) is str}
    endings = []
    for index, assigned in _assigned_before(bytecode, steps).items():
        step = steps[index]
        is_global = at_top or step.opname.endswith("GLOBAL")
        if step.opname in _LOADS and step.argval not in assigned:
            direct.add(step.argval)
        elif step.opname in _DELETES and is_global:
            (indirect if step.argval in assigned else direct).add(step.argval)
        elif step.opname in _STORES and is_global:
            writes.add(step.argval)
        elif isinstance(step.argval, CodeType):
            inner = usage(step.argval)
            indirect |= inner.reads - assigned if at_top else inner.reads
            writes |= inner.writes
            words |= inner.words
            strings |= inner.strings
        elif step.opname.startswith("RETURN_") and step.opname in _ENDS:
            endings.append(assigned)
    certain = frozenset.intersection(*endings) if endings else frozenset()
    return Usage(*map(frozenset, (direct, direct | indirect, writes, certain, words, strings)))


def first_assignments(code: CodeType) -> dict[str, int]:
    """The globals that a cell assigns above its first read of them, each with that line."""
    first: dict[str, dis.Instruction] = {}
    for step in dis.get_instructions(code):
        if step.opname in _LOADS | _STORES:
            first.setdefault(step.argval, step)
    stores = {name: it.positions for name, it in first.items() if it.opname in _STORES}
    return {name: (place and place.lineno) or 0 for name, place in stores.items()}


def _assigned_before(
    bytecode: dis.Bytecode, steps: list[dis.Instruction]
) -> dict[int, frozenset[str]]:
    """For each reachable instruction, the names assigned on every path that leads to it."""
    index_at = {step.offset: index for index, step in enumerate(steps)}
    handlers = {
        offset: index_at[entry.target]
        for entry in bytecode.exception_entries  # type: ignore[attr-defined]
        for offset in range(entry.start, entry.end, 2)
    }
    known: dict[int, frozenset[str]] = {}
    todo: list[tuple[int, frozenset[str]]] = [(0, frozenset())]
    while todo:
        index, assigned = todo.pop()
        if index in known:
            if known[index] <= assigned:
                continue
            assigned &= known[index]
        known[index] = assigned
        step = steps[index]
        if step.opname in _STORES:
            assigned |= {step.argval}
        elif step.offset in handlers:  # a store cannot raise, so `with a as b` always assigns
            todo.append((handlers[step.offset], assigned))
        if step.opname in _DELETES:
            assigned -= {step.argval}
        if step.opname not in _ENDS | _ALWAYS_JUMPS and index + 1 < len(steps):
            todo.append((index + 1, assigned))
        if step.opcode in _JUMPS:
            todo.append((index_at[step.argval], assigned))
    return known


NOTHING = usage(compile("", "", "exec"))
