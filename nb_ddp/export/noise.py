"""Wraps training steps and sampling in `own_noise()`, which gives each rank its own randomness."""

import ast
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

from nb_ddp.export.reading import Cell
from nb_ddp.export.source import compiled, first_line, inside_strings, last_line, walk_now
from nb_ddp.model import mutations, randomness

_SEEDS = re.compile(r"(manual_|set_)?seed|seed_everything|set_rng_state")
_SAMPLES = re.compile(r"generate|pipe|\w*pipeline")
_NO_GRADIENTS = {"no_grad", "inference_mode"}
_MUST_AGREE = randomness.SHUFFLES | {"grad", "weight", "bias", "init", "named_parameters"}
_LOOPS = (ast.For, ast.While)


class Noise:
    def __init__(self, cells: list[Cell]) -> None:
        self._definitions: dict[str, list[ast.stmt]] = defaultdict(list)
        for node in (each for cell in cells for each in ast.walk(cell.source.tree)):
            if isinstance(node, ast.FunctionDef):
                self._definitions[node.name] += node.body
        on_ranks = [cell.source.tree for cell in cells if cell.uses_ranks]
        reached = {name for tree in on_ranks for name in self._reached(tree)}
        is_split = any(randomness.splits_a_model(compiled(it.source.tree)) for it in cells)
        self.is_own = not (is_split or any(map(_SEEDS.fullmatch, reached)))
        """If false, the script draws random numbers like any other script under torchrun."""

    def _reached(self, tree: ast.AST) -> set[str]:
        """Returns the names that the code calls, directly or in the functions that it mentions."""
        found, seen, todo = set[str](), set[str](), [tree]
        while todo:
            found.update(_calls(ast.walk(node := todo.pop())))
            seen |= (new := mutations.words(node) - seen)
            todo += (each for name in new for each in self._definitions.get(name, ()))
        return found

    def _trains(self, node: ast.AST, callers: frozenset[str] = frozenset()) -> bool:
        """Whether the node runs a backward pass, other than inside a nested loop."""
        if isinstance(node, (*_LOOPS, ast.FunctionDef, ast.ClassDef)):
            return False
        for name in set(_calls([node])) - callers:
            inside = self._definitions.get(name, ())
            if name == "backward" or any(self._trains(it, callers | {name}) for it in inside):
                return True
        return any(self._trains(each, callers) for each in ast.iter_child_nodes(node))

    def separated(self, code: str) -> str:
        tree = ast.parse(code)
        lines, quoted = code.split("\n"), inside_strings(tree)
        # Work from the end, so that the numbers of the earlier lines stay valid.
        for run in reversed(list(self._runs(tree)) if self.is_own else []):
            start, end = first_line(run[0]) - 1, last_line(run[-1])
            margin = re.match(r"[ \t]*", lines[start])[0]  # type: ignore[index]
            if isinstance(run[0], ast.FunctionDef):
                lines.insert(start, f"{margin}@own_noise()")
                continue
            header = lines[start].encode()[: run[0].col_offset].decode()
            step = "\t" if "\t" in margin else "    "
            block = [
                line if number in quoted or not line else step + line
                for number, line in enumerate(lines[start:end], start + 1)
            ]
            if header.strip():  # as in `for x in data: learn(x)`
                block[0] = margin + 2 * step + lines[start].removeprefix(header)
                lines[start:end] = [header.rstrip(), f"{margin}{step}with own_noise():", *block]
            else:
                lines[start:end] = [f"{margin}with own_noise():", *block]
        return "\n".join(lines)

    def _runs(self, holder: ast.AST) -> Iterator[list[ast.stmt]]:
        """Yields, in order, the runs of statements whose random numbers should differ per rank."""
        for field, block in ast.iter_fields(holder):
            if not isinstance(block, list):
                continue
            rows = _by_line([it for it in block if isinstance(it, ast.stmt | ast.ExceptHandler)])
            is_loop = isinstance(holder, _LOOPS) and field == "body"
            trained = [n for n, row in enumerate(rows) if is_loop and any(map(self._trains, row))]
            is_step = [bool(trained) and n <= trained[-1] for n in range(len(rows))]
            kinds = [_kind(*pair) for pair in zip(rows, is_step, strict=True)]
            for kind, group in itertools.groupby(zip(kinds, rows, strict=True), lambda it: it[0]):
                run = [each for _, row in group for each in row]
                if kind == "own":
                    yield run
                elif kind == "function":
                    yield from ([each] for each in run)
                else:
                    yield from (inner for each in run for inner in self._runs(each))


def _by_line(block: list[ast.stmt | ast.ExceptHandler]) -> list[list[ast.stmt]]:
    """Groups statements by line, so that those joined by semicolons stay together."""
    rows: list[list[ast.stmt]] = []
    for each in block:
        if rows and each.lineno == last_line(rows[-1][-1]):
            rows[-1].append(each)  # type: ignore[arg-type]
        else:
            rows.append([each])  # type: ignore[list-item]
    return rows


def _kind(row: list[ast.stmt], is_in_a_step: bool) -> str:
    if any(not _MUST_AGREE.isdisjoint(mutations.words(each)) for each in row):
        return "shared"
    match row[0]:
        case ast.FunctionDef(decorator_list=decorators):
            is_inference = any(_NO_GRADIENTS & mutations.words(each) for each in decorators)
            return "function" if is_inference else "shared"
        case ast.With(items) if any(_NO_GRADIENTS & mutations.words(each) for each in items):
            return "own"
        case ast.Assign() | ast.Expr() | ast.Return():
            if any(_SAMPLES.fullmatch(name) for it in row for name in _calls(walk_now(it))):
                return "own"
    return "own" if is_in_a_step else "shared"


def _calls(nodes: Iterator[ast.AST] | list[ast.AST]) -> Iterator[str]:
    called = (each.func for each in nodes if isinstance(each, ast.Call))
    return (getattr(each, "attr", None) or getattr(each, "id", "") for each in called)
