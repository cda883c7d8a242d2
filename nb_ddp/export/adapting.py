"""Rewrites code that works only in a kernel or in the pool, or else adds a note about it."""

import ast
import builtins
import re

from nb_ddp.base import text
from nb_ddp.compat.accelerators import nccl, runtime
from nb_ddp.compat.environment import is_launch_variable
from nb_ddp.export import effects
from nb_ddp.export.reading import Cell
from nb_ddp.export.source import compiled, last_line, walk_now
from nb_ddp.model import names

_KERNEL_ONLY = ("IPython", "ipywidgets", "google.colab", "tqdm.notebook", "tqdm.tqdm_notebook")
_GENERATORS = ("numpy.random.default_rng", "numpy.random.RandomState", "random.Random")
_VOLATILE = re.compile(
    r"time\.(time|time_ns|strftime)|datetime\.\w+\.(now|utcnow|today)|uuid\.uuid[14]|secrets\.\w+"
    r"|os\.(urandom|getpid)|tempfile\.(mk|\w*Temporary)\w+|torch\.seed|random\.SystemRandom"
)
_LIGHTNING = re.compile(r"(lightning|pytorch_lightning|lightning_fabric)\.(.*\.)?(Trainer|Fabric)")
_PROVIDED = {*vars(builtins), *names.RANK_NAMES, "__file__", "__annotations__"}
_PROVIDED |= {"display", "nb_ddp", "os", "write_file"}
_OWN_COPY = (
    "In the notebook, this cell read rank 0's {}, unwrapped and on the kernel's device. "
    "In the script, each rank reads its own value, as the %%ddp cell left it."
)


def adapt(cells: list[Cell]) -> list[str]:
    """Adapts the cells. Returns their `__future__` features, which a script must import first."""
    features: list[str] = []
    on_ranks: set[str] = set()
    defined = _PROVIDED.union(*(cell.usage.writes for cell in cells))
    has_star = False
    for index, cell in enumerate(cells):
        now = set(walk_now(cell.source.tree))
        for node in ast.walk(cell.source.tree):
            if isinstance(node, ast.ImportFrom) and node.module == "__future__":
                features += [each.name for each in node.names]
                cell.source.remove(node)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                has_star |= node.names[0].name == "*"
                _adapt_import(cell, node)
            elif isinstance(node, ast.Call):
                _adapt_call(cell, node, node in now)
            elif isinstance(node, ast.expr):
                _note_expression(cell, node)
        _adapt_await(cell)
        for name in () if has_star else sorted(cell.usage.reads - defined):
            cell.note(_line_of(cell, {name}), f"No exported cell defines `{name}`.")
        if cell.options:
            _note_flags(cell, on_ranks, any(each.uses_ranks for each in cells[:index]))
            on_ranks |= cell.usage.writes | effects.changed_in_place(cell.source.tree)
            on_ranks -= cell.imports.keys() | names.RANK_NAMES
        else:
            _adapt_ordinary(cell, on_ranks, cells[:index])
            on_ranks -= cell.usage.certain
    return sorted(set(features))


def _line_of(cell: Cell, wanted: set[str]) -> int:
    nodes = ast.walk(cell.source.tree)
    return min((n.lineno for n in nodes if isinstance(n, ast.Name) and n.id in wanted), default=1)


def _adapt_import(cell: Cell, node: ast.Import | ast.ImportFrom) -> None:
    """`nb_ddp` is the preamble's stand-in, so importing from it becomes an assignment."""
    module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
    if module == "tqdm.notebook.":
        aliases = ", ".join(map(ast.unparse, node.names))
        cell.source.replace(node, f"from tqdm.auto import {aliases}")
        return
    others, assignments = [], []
    for each in node.names:
        path, name = module + each.name, each.asname or each.name
        if path == "accelerate.notebook_launcher":
            path = "nb_ddp.notebook_launcher"
        if path == "IPython.display.display":
            assignments.append(f"{name} = print")
        elif path.partition(".")[0] != "nb_ddp":
            others.append(each)
            if path.startswith(_KERNEL_ONLY):
                cell.note(node.lineno, f"`{path}` is made for a notebook, and may fail here.")
        elif name == "*":
            cell.note(node.lineno, "`from nb_ddp import *` is not exported. Import by name.")
        elif name != path:
            assignments.append(f"{name} = {path}")
    if len(others) < len(node.names):
        start = f"from {module[:-1]} import " if module else "import "
        rest = [start + ", ".join(map(ast.unparse, others))] if others else []
        if rest or assignments:
            cell.source.replace(node, "; ".join(rest + assignments))
        else:
            cell.source.remove(node)


def _adapt_call(cell: Cell, call: ast.Call, runs_now: bool) -> None:
    path, line = effects.dotted(call.func, cell.imports), call.lineno
    is_ordinary = cell.options is None
    is_bare = not call.keywords and all(ast.unparse(each) == "None" for each in call.args)
    if path == "accelerate.notebook_launcher" and isinstance(call.func, ast.Attribute):
        cell.source.replace(call.func, "nb_ddp.notebook_launcher")
    elif _LIGHTNING.fullmatch(path):
        _adapt_lightning(cell, call, is_ordinary and runs_now)
    elif path in _GENERATORS and is_bare and is_ordinary and runs_now:
        cell.source.replace_around(call, call.func, "", "(shared_seeds.getrandbits(32))")
    elif is_ordinary and (
        (path in (*_GENERATORS, "random.seed", "numpy.random.seed") and is_bare)
        or (runs_now and _VOLATILE.fullmatch(path))
    ):
        cell.note(line, f"`{path}()` differs between ranks. In the notebook it ran only once.")
    elif path in ("sys.exit", "exit", "quit"):
        cell.note(line, f"`{path}` ends the whole script, not only this cell.")
    elif path in ("input", "breakpoint", "getpass.getpass", "pdb.set_trace"):
        cell.note(line, f"`{path}` needs a terminal, which the ranks of a job do not have.")
    elif path.endswith("multiprocessing.spawn"):
        cell.note(line, "Every rank would spawn processes here. torchrun starts the ranks.")


def _adapt_lightning(cell: Cell, call: ast.Call, is_in_kernel: bool) -> None:
    """Gives Lightning the job's size, as the pool does. Otherwise each rank trains its own copy."""
    given = {each.arg: each.value for each in call.keywords}
    if is_in_kernel or None in given or call.args:
        cell.note(call.lineno, "Under torchrun, Lightning needs the job's devices= and num_nodes=.")
        return
    wanted = {"devices": "RANKS_PER_NODE", "num_nodes": "NODES"}
    for name, value in given.items():
        spelling = ast.unparse(value)
        if name in wanted:
            cell.source.replace(value, wanted.pop(name))
        elif name == "accelerator" and spelling in ("'gpu'", repr(runtime.DEVICE_TYPE)):
            cell.source.replace(value, '"auto"')
        elif name == "strategy" and re.match(r"'ddp_(notebook|fork|spawn)", spelling):
            cell.source.replace(value, re.sub("_(notebook|fork|spawn)", "", spelling))
    added = ", ".join(f"{name}={value}" for name, value in wanted.items())
    if added and call.keywords:
        cell.source.insert(call.keywords[0].lineno, call.keywords[0].col_offset, f"{added}, ")
    elif added:
        cell.source.insert(last_line(call), (call.end_col_offset or 0) - 1, added)


def _is_numbered_gpu(name: str) -> bool:
    return ":" in name and runtime.names_a_gpu(name)


def _note_expression(cell: Cell, node: ast.expr) -> None:
    path = effects.dotted(node, cell.imports)
    match node:
        case ast.Constant("spawn" | "forkserver" as method):
            cell.note(node.lineno, f"A {method!r} worker runs this whole script again. Use 'fork'.")
        case ast.Constant(str(name)) if cell.options is None and _is_numbered_gpu(name):
            if not re.match(r"\s*device\s*=", cell.source.lines[node.lineno - 1]):
                cell.note(node.lineno, f"Every rank would use {name}. Use `device`.")
        case ast.Subscript(value, ast.Constant(str(name)), ast.Store()):
            is_early = is_launch_variable(name) or name.startswith((*nccl.PREFIXES, "OMP_"))
            if is_early and effects.dotted(value, cell.imports) == "os.environ":
                cell.note(node.lineno, f"{name} is read before this line runs. Set it at launch.")
        case _ if path == "nb_ddp.log":
            cell.note(
                node.lineno, "`nb_ddp.log` records nothing here. Put your logger in its place."
            )
        case _ if path == "nb_ddp.history":
            cell.note(node.lineno, "`nb_ddp.history` returns no rows here.")
        case _ if re.fullmatch(r"nb_ddp\.(?!(run|gather|notebook_launcher)$)\w+", path):
            cell.note(node.lineno, f"`{path}` is not exported.")


def _adapt_await(cell: Cell) -> None:
    source = cell.source
    for statement in source.tree.body:
        nodes = list(walk_now(statement))
        awaits = [node for node in nodes if isinstance(node, ast.Await)]
        is_nested = any(isinstance(n, ast.Await) for a in awaits for n in ast.walk(a.value))
        if is_nested or any(
            isinstance(node, ast.AsyncFor | ast.AsyncWith) or getattr(node, "is_async", False)
            for node in nodes
        ):
            source.comment_out(statement)
            cell.note(statement.lineno, "This is not exported. Move it into an `async def`.")
            continue
        for node in awaits:
            source.replace_around(node, node.value, "event_loop.run_until_complete(", ")")


def _note_flags(cell: Cell, on_ranks: set[str], has_pool: bool) -> None:
    asked = cell.options
    assert asked is not None
    if asked.timeout:
        cell.note(1, "`--timeout` is not exported.")
    if asked.fresh and has_pool:
        cell.note(1, "`--fresh` is not exported: each rank keeps its variables.")
    if sent := sorted(on_ranks.intersection(asked.send)):
        cell.note(1, f"`--in` is not exported: a rank that lacks {_quoted(sent)} does not get it.")
    if "prepare" in cell.usage.words and "Accelerator" in cell.usage.words and has_pool:
        cell.note(1, "Outside the pool, accelerate cannot prepare the same object twice.")


def _adapt_ordinary(cell: Cell, on_ranks: set[str], earlier: list[Cell]) -> None:
    """Adapts an ordinary cell, which ran once in the kernel but will run on every rank."""
    read = set(cell.usage.direct)
    for each in reversed(earlier):
        for name, reads in reversed(each.functions):
            if name in read and not cell.launches:
                read |= reads
    if shared := sorted(read & on_ranks):
        cell.note(_line_of(cell, set(shared)), _OWN_COPY.format(_quoted(shared)))
    for statement in cell.file_writers:
        cell.source.nest(statement, "with one_rank_at_a_time():")
        cell.note(statement.lineno, "This writes files. It ran once, and now runs on each rank.")
    for statement in cell.source.tree.body:
        if isinstance(statement, ast.ImportFrom):
            continue
        if "device" in names.usage(compiled(ast.Module([statement], []))).writes:
            cell.source.add_below(statement, "device = own_device(device)")
        for node in statement.targets if isinstance(statement, ast.Delete) else ():
            if isinstance(node, ast.Name) and node.id in names.RANK_NAMES:
                cell.source.add_below(statement, f"{node.id} = {node.id.upper()}")


def _quoted(variables: list[str]) -> str:
    return text.listing(f"`{name}`" for name in variables)
