"""The command that starts a relay on a host, and what its failure means.

The command is the same for every host and path. Paths follow on its standard input, so that no
shell ever reads them as code.
"""

import hashlib
import json
import os
import re
import sys
from functools import cache
from pathlib import Path

from nb_ddp.base.sources import OWN_FOLDER
from nb_ddp.model.host import Host

GREETING = b"nb_ddp greets "
_NO_PYTHON = "nb_ddp finds no python"
# This script passes through the user's login shell, so it has no single quote, backslash or `!`,
# which csh or fish would interpret differently.
_SHELL = (
    "IFS= read -r first; IFS= read -r second; IFS= read -r code; "
    'for python in "$first" "$second"; do '
    'case $python in "~/"*) python=$HOME/${python#??};; esac; '
    'test -x "$(command -v "$python")" && exec "$python" -c "$code"; '
    f"done; echo {_NO_PYTHON} >&2; exit 127"
)
# Any Python 3 can run this code, and its answer is plain text.
_BOOTSTRAP = f"""
import sys
sys.path[:] = filter(None, sys.path)
import json
facts = dict(python="%d.%d" % sys.version_info[:2], executable=sys.executable)
try:
    from nb_ddp.pool.remote import login, relay
    facts["build"] = login.build()
except Exception as error:
    facts["error"] = "%s: %s" % (type(error).__name__, error)
print("\\n" + {GREETING.decode()!r} + json.dumps(facts), flush=True)
if "build" in facts:
    relay.main()
"""
# srun reads these variables of the job as its own flags. They would limit the relay to one task's
# share of the node's GPUs, or ask one node for the GPUs of all nodes.
_SHARES_OF_GPUS = (
    *("GPUS", "GPUS_PER_TASK", "GPUS_PER_NODE", "GPUS_PER_SOCKET", "GPU_BIND"),
    *("NTASKS_PER_GPU", "NTASKS_PER_TRES", "TRES_PER_TASK", "TRES_BIND"),
)
_SSH_TROUBLES = {
    r"Permission denied.*(password|keyboard-interactive)": (
        "wants a password, which a notebook cannot type. Give it your key: `ssh-copy-id {name}`"
    ),
    r"Permission denied|Too many authentication": (
        "does not accept your key. If the key has a passphrase, add it to ssh-agent"
    ),
    r"HOST IDENTIFICATION HAS CHANGED": "has another host key than ssh knows for it",
    r"Host key verification failed": (
        "has a host key that ssh does not trust. "
        "Run `ssh {name}` in a terminal once, and check its key"
    ),
    r"Could not resolve|connect to host|timed out|Connection (closed|reset)": "is unreachable",
}


def command(host: Host, connect_timeout: float) -> list[str]:
    if host.via == "srun":
        return [
            *("env", *(f"-uSLURM_{name}" for name in _SHARES_OF_GPUS)),
            *("srun", "--nodes=1", "--ntasks=1", f"--nodelist={host.name}", "--job-name=nb_ddp"),
            f"--jobid={host.job}",
            # Use all that the job has on that node, even if the kernel runs in a job step there.
            *("--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL"),
            *[f"--gpus-per-node={host.gpus}"] * bool(host.gpus),
            *("--unbuffered", "--input=all", "--quiet", "sh", "-c", _SHELL),
        ]
    options = (
        *("BatchMode=yes", f"ConnectTimeout={max(1, int(connect_timeout / 2))}"),
        *("ClearAllForwardings=yes", "RemoteCommand=none", "ForwardX11=no"),
    )
    return [
        "ssh",
        "-T",
        *(f"-o{each}" for each in options),
        "--",
        host.name,
        f"exec sh -c '{_SHELL}'",
    ]


def preamble(host: Host) -> bytes:
    """Returns the lines that `command` reads from its standard input before Python starts."""
    lines = [*_pythons(host), f"exec({_BOOTSTRAP!r})"]
    return os.fsencode("\n".join(lines) + "\n")


def _pythons(host: Host) -> tuple[str, str]:
    return (host.python, host.python) if host.python else (sys.executable, "python3")


@cache
def build() -> str:
    """A hash of nb_ddp's source. Both ends need the same, as they unpickle each other's classes."""
    digest = hashlib.sha256()
    for file in sorted(Path(OWN_FOLDER).rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:8]


def objection(greeting: bytes) -> str | None:
    """Returns why the Python that sent this greeting cannot serve this kernel, or None."""
    facts = json.loads(greeting)
    own, python = "{}.{}".format(*sys.version_info), facts["executable"]
    other_python = "name another Python with `%config DDP.remote_python`"
    if facts["python"] != own:
        return (
            f"has Python {facts['python']} ({python}), and the kernel has {own}. Code cannot "
            f"travel between the two: {other_python}"
        )
    if "build" not in facts:
        return f"lacks nb_ddp in {python} ({facts['error']}). Install it there, or {other_python}"
    if facts["build"] != build():
        return (
            f"has another nb_ddp in {python} (build {facts['build']}, and the kernel's is "
            f"{build()}). Install the same one on both"
        )
    return None


def failure(host: Host, status: int, errors: str) -> str:
    """Explains why the command ended before any Python sent a greeting."""
    if _NO_PYTHON in errors:
        tried = " or ".join(dict.fromkeys(_pythons(host)))
        return f"has no Python at {tried}. Name one with `%config DDP.remote_python`"
    said = " ".join(errors.strip().splitlines()[-2:]).rstrip(".") or f"status {status}"
    for pattern, meaning in _SSH_TROUBLES.items() if host.via == "ssh" else ():
        if status == 255 and re.search(pattern, errors):
            return f"{meaning.format(name=host.name)} ({said})"
    return f"did not start Python through {host.via} ({said})"
