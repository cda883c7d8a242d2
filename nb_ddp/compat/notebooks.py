"""Which notebook a kernel belongs to. A notebook can get its name after its kernel has started."""

import contextlib
import json
import os
import sys
import urllib.request
from pathlib import Path

_SERVER_MAY_TAKE = 2.0


def at_start() -> str:
    """The front end's name for the notebook, else the script, else the kernel's first directory."""
    scope = vars(sys.modules["__main__"])
    name = scope.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME")
    return str(name or scope.get("__file__") or first_folder())


def first_folder() -> str:
    """Jupyter starts a kernel in its notebook's folder."""
    return os.path.realpath(str(vars(sys.modules["__main__"]).get("_dh", ["."])[0]))


def current() -> str:
    """The notebook's current path, from the Jupyter server that started this kernel, if any did."""
    with contextlib.suppress(OSError, ValueError, KeyError, RuntimeError, StopIteration):
        connection = Path(sys.modules["ipykernel"].get_connection_file())
        runtime = connection.with_name(f"jpserver-{os.environ['JPY_PARENT_PID']}.json")
        server = json.loads(runtime.read_bytes())
        token = {"Authorization": f"token {server['token']}"}
        request = urllib.request.Request(f"{server['url']}api/sessions", headers=token)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=_SERVER_MAY_TAKE) as reply:
            own = (it for it in json.load(reply) if it["kernel"]["id"] in connection.name)
            path = next(it["path"] for it in own if it["path"].endswith(".ipynb"))
        return str(Path(server["root_dir"], path))
    return at_start()


def renamed(path: str, cell: str) -> str:
    """Finds a notebook that may have been renamed, from its old path and the text of a cell."""
    known = Path(path)
    is_lasting = known.exists() and not known.name.startswith("Untitled")
    if is_lasting or known.suffix != ".ipynb" or not cell.strip():
        return path
    candidates = [known, *sorted(known.parent.glob("*.ipynb"))]
    return str(next((each for each in candidates if has_cell(each, cell.strip())), path))


def has_cell(notebook: Path, text: str) -> bool:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        cells = json.loads(notebook.read_bytes())["cells"]
        return any(text in "".join(each["source"]) for each in cells)
    return False
