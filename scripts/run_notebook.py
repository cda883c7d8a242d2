"""Runs a notebook without a browser, and prints its output as it comes."""

import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from traitlets.config import Config


class PrintingClient(NotebookClient):
    def output(self, outs, msg, display_id, cell_index):
        content = msg["content"]
        if "data" in content:
            print(content["data"].get("text/plain", ""), flush=True)
        else:
            print(content.get("text", ""), end="", flush=True)
        return super().output(outs, msg, display_id, cell_index)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    try:
        with tempfile.TemporaryDirectory() as sockets:  # a TCP port may be taken before its use
            config = Config(KernelManager={"transport": "ipc", "ip": f"{sockets}/kernel"})
            PrintingClient(nbformat.read(path, as_version=4), config=config).execute(
                cwd=path.parent
            )
    except CellExecutionError as error:
        sys.exit(f"{error.ename}: {error.evalue}")
