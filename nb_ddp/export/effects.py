"""Finds side effects other than binding names. Anything not known to be harmless counts as one."""

import ast
import re
import sys

from nb_ddp.compat.accelerators import runtime
from nb_ddp.export.source import walk_now

Imports = dict[str, str]
"""The dotted path that each imported name stands for."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PLOTTING = ("matplotlib.", "seaborn.", "plotly.", "IPython.display.")
_QUIET_IMPORTS = sys.stdlib_module_names | _words(
    "torch numpy pandas scipy sklearn matplotlib seaborn plotly tqdm IPython nb_ddp"
)
_LOOKS = _words(
    "print display len repr str int float bool type isinstance round abs range format dir help"
)
_ITERATES = _words("list tuple set dict sorted sum min max any all zip enumerate reversed")
_READERS = _words(
    "item tolist numpy detach size numel dim mean std sum min max argmax abs round "
    "reshape view squeeze unsqueeze permute flatten head tail describe info value_counts unique "
    "keys values items parameters named_parameters state_dict format upper lower strip "
    "zeros ones arange linspace tensor array eye sqrt is_available device_count get_device_name "
    "time perf_counter sleep getcwd history"
)
_WRITERS = _words(
    "save savez savez_compressed savetxt savefig save_pretrained save_to_disk save_file dump "
    "to_csv to_parquet to_pickle to_json write_text write_bytes mkdir makedirs rmtree unlink "
    "copyfile copytree extractall unpack_archive urlretrieve download_url "
    "os.remove os.rename os.system shutil.copy shutil.move subprocess.run subprocess.check_call"
)
# Defining a class counts as an effect, since unpickling finds a class by its name.
_ACTIVE = (
    ast.AugAssign,
    ast.Delete,
    ast.ClassDef,
    ast.With,
    ast.AsyncWith,
    ast.AsyncFor,
    ast.Await,
)
_LAUNCHERS = _words("nb_ddp.run nb_ddp.notebook_launcher accelerate.notebook_launcher")


def imported(tree: ast.AST) -> Imports:
    found = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for each in node.names:
                top = each.name.partition(".")[0]
                found[each.asname or top] = each.name if each.asname else top
        elif isinstance(node, ast.ImportFrom):
            found |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    return found


def dotted(node: ast.AST, imports: Imports) -> str:
    """Expands `np.random.rand` to `numpy.random.rand`. Anything that is not a name becomes `?`."""
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value, imports)}.{node.attr}"
    return imports.get(node.id, node.id) if isinstance(node, ast.Name) else "?"


def launches(node: ast.AST, imports: Imports) -> bool:
    return isinstance(node, ast.Call) and dotted(node.func, imports) in _LAUNCHERS


def writes_files(node: ast.AST, imports: Imports) -> bool:
    if not isinstance(node, ast.Call):
        return False
    path = dotted(node.func, imports)
    name = path.rpartition(".")[2]
    keywords = {each.arg: ast.unparse(each.value) for each in node.keywords}
    if name == "open":
        modes = [*map(ast.unparse, node.args[:2]), keywords.get("mode", "")]
        return any(mode.strip("'bt+") in ("w", "a", "x") and mode[0] == "'" for mode in modes)
    return bool({path, name} & _WRITERS) or keywords.get("download", "False") != "False"


def is_plain(node: ast.AST, plain: set[str]) -> bool:
    """Whether indexing or iterating the value runs no code. A data set may draw random numbers."""
    match node:
        case ast.Name(name):
            return name in plain
        case ast.List(items) | ast.Tuple(items) | ast.Set(items) | ast.Dict(values=items):
            return all(is_plain(item, plain) for item in items)
        case ast.Attribute(attr=name):
            return name == "shape"
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)):
            return name in _LOOKS | _READERS - {"values", "items"}
        case ast.BinOp(left, _, right):
            return is_plain(left, plain) and is_plain(right, plain)
        case ast.ListComp(item) | ast.GeneratorExp(item):
            return not isinstance(item, ast.Name) and is_plain(item, plain)
    return isinstance(node, ast.Constant)


def has_effects(tree: ast.Module, imports: Imports, plain: set[str], own: set[str]) -> bool:
    """`own` has the names of the notebook's functions and methods, which may do anything."""
    figures: set[str] = set()

    def is_plotting(node: ast.AST) -> bool:
        while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
            node = node.func if isinstance(node, ast.Call) else node.value
        path = dotted(node, imports)
        return path in figures or f"{path}.".startswith(_PLOTTING)

    def is_harmless(node: ast.AST) -> bool:
        match node:
            case ast.Assign(targets, value) if is_plotting(value):
                stored = [each for target in targets for each in ast.walk(target)]
                figures.update(each.id for each in stored if isinstance(each, ast.Name))
            case ast.Call(function, arguments, keywords):
                name = dotted(function, imports).rpartition(".")[2]
                if name in own or any(each.arg in ("out", "inplace", "key") for each in keywords):
                    return False
                if isinstance(function, ast.Name) and name in _ITERATES:
                    return all(is_plain(each, plain) for each in arguments)
                if is_plotting(function):
                    return name not in ("stripplot", "catplot")  # their jitter is random
                return name in (_READERS if "." in dotted(function, imports) else _LOOKS)
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                return False
            case ast.Subscript(value) | ast.Starred(value) | ast.For(iter=value):
                return is_plain(value, plain) or is_plotting(value)
            case ast.comprehension(iter=value) | ast.Assign([ast.Tuple() | ast.List()], value):
                return is_plain(value, plain)
            case ast.Import(modules):
                return all(each.name.partition(".")[0] in _QUIET_IMPORTS for each in modules)
            case ast.ImportFrom(module, [first, *_]):
                is_quiet = str(module).partition(".")[0] in _QUIET_IMPORTS
                return is_quiet and module != "__future__" and first.name != "*"
            case ast.FunctionDef(decorator_list=decorators):
                return not decorators
        return not isinstance(node, _ACTIVE)

    return not all(map(is_harmless, walk_now(tree)))


def changed_in_place(tree: ast.AST) -> set[str]:
    """The variables that code visibly changes without assigning them."""
    found = set()
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(ast.Name(name), "append" | "extend" | "update" | "add")):
                found.add(name)
            case ast.Call(ast.Attribute(ast.Name(name), "to" | runtime.DEVICE_TYPE)):
                found.add(name)
            case ast.Call(ast.Name("fully_shard"), [ast.Name(name), *_]):
                found.add(name)
            case ast.Subscript(ast.Name(name), _, ast.Store()):
                found.add(name)
            case ast.Attribute(ast.Name(name), _, ast.Store()) if name != "self":
                found.add(name)
    return found


def receivers(tree: ast.AST, imports: Imports) -> set[str]:
    """Returns the names whose methods the code calls or whose parts it sets.

    Calls that only read or plot do not count.
    """
    found = set()
    for node in walk_now(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            path = dotted(node.func, imports)
            is_maths = path.startswith(("torch.", "numpy.")) and not re.search(
                r"\.(set|use)_", path
            )
            if is_maths or path.startswith(_PLOTTING) or node.func.attr in _READERS:
                continue
            node = node.func
        elif isinstance(node, ast.AugAssign):
            node = node.target
        elif isinstance(node, ast.Name) or not isinstance(getattr(node, "ctx", 0), ast.Store):
            continue
        while isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        if isinstance(node, ast.Name):
            found.add(node.id)
    return found
