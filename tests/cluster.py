"""Three machines in namespaces: a desk for the kernel, and hosts `a` and `b`, which run sshd.

    a ---- desk ---- b      `uplink` on each host; the desk forwards nothing
    '---- fabric ----'

Both hosts also have a `docker0` with one and the same address. Neither sees the desk's folder, and
no machine has a route to anywhere else.
"""

import json
import os
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from notebook_driver import Notebook, survivors

UPLINKS = {"a": "10.1.0", "b": "10.2.0"}
FABRIC = {"a": "10.9.0.1", "b": "10.9.0.2"}
CONTROLLER = "10.0.0.1"  # Slurm's, on the desk
SSH_TOOLS = ("ip", "unshare", "nsenter", "ssh", "ssh-keygen", "sshd")
SLURM_TOOLS = ("munged", "slurmctld", "slurmd", "salloc", "srun", "sbatch")
# The first process of a machine. All others end with it, and it ends with the tests.
_INIT = "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); "
_INIT += "sys.stdin.read()"
_ENVIRONMENT = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}


def obstacle(tools):
    """Why the tests cannot run here, if so."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "making network namespaces needs root on Linux"
    if missing := [tool for tool in tools if not shutil.which(tool, path=_ENVIRONMENT["PATH"])]:
        return f"{', '.join(missing)} must be installed: see .ci/run"
    trial = subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True, text=True)
    return trial.stderr.strip() if trial.returncode else None


def wait_for(condition, within, what):
    end = time.monotonic() + within
    while not condition():
        assert time.monotonic() < end, f"{what} did not happen in {within} s"
        time.sleep(0.05)


class Machine:
    def __init__(self, name, root):
        self.name = name
        self.home = root / f"home-{name}"
        self.home.mkdir()
        own = ["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child"]
        own += [] if name == "desk" else ["--mount-proc"]
        self._holder = subprocess.Popen(
            ["unshare", *own, sys.executable, "-IS", "-c", _INIT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._holder.stdout.readline()
        self.pid = psutil.Process(self._holder.pid).children()[0].pid
        self._daemons = []
        known = {host: f"{net}.2" for host, net in UPLINKS.items()} if name == "desk" else FABRIC
        files = {
            "passwd": f"root:x:0:0::{self.home}:/bin/sh\nsshd:x:101:65534::/run/sshd:/bin/false\n",
            "hosts": "127.0.0.1 localhost\n" + "".join(f"{ip} {it}\n" for it, ip in known.items()),
            "nsswitch.conf": "hosts: files\npasswd: files\ngroup: files\n",
        }
        for file, content in files.items():
            (root / f"{name}.{file}").write_text(content)
            self.run(f"mount --bind {root}/{name}.{file} /etc/{file}")
        self.run(f"hostname {name}; ip link set lo up; mount -t tmpfs run /run; mkdir /run/sshd")

    def enter(self, *, with_pids=True):
        spaces = ["--net", "--mount", "--uts", *["--pid"] * with_pids]
        return ["nsenter", f"--target={self.pid}", *spaces]

    def run(self, script, **variables):
        done = subprocess.run(
            [*self.enter(), "sh", "-ec", script],
            env=_ENVIRONMENT | variables,
            capture_output=True,
            text=True,
            timeout=90,
        )
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout

    def start(self, *command, **variables):
        with open(self.home / "daemons.log", "ab") as log:
            self._daemons.append(
                subprocess.Popen(
                    [*self.enter(), *map(str, command)],
                    env=_ENVIRONMENT | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            )

    def has_all_links_up(self):
        links = json.loads(self.run("ip -json link show type veth"))
        return all(link["operstate"] == "UP" for link in links)

    def reaches(self, host):
        knock = f"import socket; socket.create_connection(({host!r}, 22), 2)"
        command = [*self.enter(), sys.executable, "-ISc", knock]
        return subprocess.run(command, env=_ENVIRONMENT, capture_output=True).returncode == 0

    def pool_processes(self):
        """All that runs here, but for init and the servers."""
        space, found = os.readlink(f"/proc/{self.pid}/ns/pid"), []
        for process in psutil.process_iter(["name", "status"]):
            is_server = process.pid == self.pid or process.info["name"].startswith(
                ("sshd", "slurm")
            )
            if not is_server and process.info["status"] != psutil.STATUS_ZOMBIE:
                try:
                    if os.readlink(f"/proc/{process.pid}/ns/pid") == space:
                        found.append(process)
                except OSError:
                    continue
        return found

    def received(self, interface):
        """The bytes that have come in through it."""
        with open(f"/proc/{self.pid}/net/dev") as table:
            rows = dict(line.strip().split(":") for line in table if ":" in line)
        return int(rows[interface].split()[0])

    def close(self):
        self._holder.stdin.close()
        self._holder.stdout.close()
        for process in (self._holder, *self._daemons):
            process.wait(30)


class Cluster:
    def __init__(self, root):
        self.root = root
        self.folder = root / "desk"
        self.folder.mkdir()
        self.desk = Machine("desk", root)
        self.hosts = {name: Machine(name, root) for name in UPLINKS}
        self.slurm = None
        self._wire()
        self._start_ssh()
        self.python = self.script(
            "python-on-desk",
            f'exec {shlex.join(self.desk.enter(with_pids=False))} --wdns="$PWD" '
            f'{shlex.quote(sys.executable)} "$@"',
        )

    def new_notebook(self, **options):
        folder = Path(tempfile.mkdtemp(dir=self.folder, prefix=""))
        options.setdefault("python", self.python)
        return Notebook(folder, **options)

    def script(self, name, body):
        path = self.root / name
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return str(path)

    def _wire(self):
        a, b = self.hosts.values()
        for name, host in self.hosts.items():
            net = UPLINKS[name]
            host.run(f"mount -t tmpfs nothing {self.folder}")
            host.run("ip link add docker0 type veth peer name docker1; ip link set docker1 up")
            self._cable(self.desk, f"to-{name}", host, "uplink")
            self._raise(self.desk, f"to-{name}", f"{net}.1")
            self._raise(host, "docker0", "172.17.0.1")
            self._raise(host, "uplink", f"{net}.2")
        self._cable(a, "fabric", b, "fabric")
        for name, host in self.hosts.items():
            self._raise(host, "fabric", FABRIC[name])
        self._wait_for_links()

    @staticmethod
    def _cable(one, name, other, other_name):
        ends = f"{name} netns {one.pid} type veth peer name {other_name} netns {other.pid}"
        subprocess.run(["ip", "link", "add", *ends.split()], env=_ENVIRONMENT, check=True)

    @staticmethod
    def _raise(machine, interface, address):
        machine.run(f"ip address add {address}/24 dev {interface}; ip link set {interface} up")

    def cut(self, host, *links):
        self.hosts[host].run("; ".join(f"ip link set {link} down" for link in links))

    def mend(self, host):
        """Returns when its neighbours reach it, which is later than when its links are up.

        Linux asks for a lost neighbour three times. Whoever connects in the second after the last
        of them gets "No route to host", even if the neighbour is back. And both ends of a link
        are still said to be down for up to a second.
        """
        self.hosts[host].run("ip link set uplink up; ip link set fabric up")
        self._route_to_controller(host)
        for machine in (self.desk, *self.hosts.values()):
            wait_for(lambda it=machine: it.reaches(host), 20, f"{machine.name}'s way to {host}")
        self._wait_for_links()

    def _wait_for_links(self):
        for name, host in self.hosts.items():
            wait_for(host.has_all_links_up, 10, f"the rise of {name}'s links")

    def _route_to_controller(self, host):
        """A link that goes down takes its routes along."""
        self.hosts[host].run(f"ip route replace {CONTROLLER} via {UPLINKS[host]}.1")

    def _start_ssh(self):
        root, keys = self.root, self.desk.home / ".ssh"
        keys.mkdir(mode=0o700)
        for key in (keys / "id_ed25519", root / "host_key"):
            subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", key], check=True)
        (keys / "known_hosts").write_text(f"a,b {(root / 'host_key.pub').read_text()}")
        (keys / "config").write_text(
            "Host keyless\n HostName a\n PubkeyAuthentication no\n"
            "Host stranger\n HostName a\n HostKeyAlias stranger\n"
            "Host refusing\n HostName a\n Port 23\n"
            "Host absent\n HostName 10.1.0.99\n"
            "Host a-*\n HostName a\n"
            # The default exchange of keys costs each login a third of a second.
            "Host *\n KexAlgorithms curve25519-sha256\n"
        )
        (root / "sshd_config").write_text(
            f"HostKey {root}/host_key\nAuthorizedKeysFile {keys}/id_ed25519.pub\nStrictModes no\n"
            f"PermitRootLogin yes\nPidFile none\nMaxStartups 50\nSetEnv PYTHONPATH={_checkout()}\n"
        )
        sshd = shutil.which("sshd", path=_ENVIRONMENT["PATH"])
        for host in self.hosts.values():
            host.start(sshd, "-De", "-f", root / "sshd_config")
        for host in self.hosts.values():
            wait_for(lambda host=host: host.run("ss -Htl"), 10, "sshd's start")

    def start_slurm(self):
        """Returns the environment that Slurm's commands need."""
        if self.slurm:
            return self.slurm
        root = self.root
        (root / "munge.key").write_bytes(os.urandom(128))
        (root / "munge.key").chmod(0o600)
        self.desk.run(f"ip address add {CONTROLLER}/32 dev lo")
        for host in self.hosts:
            self._route_to_controller(host)
        (root / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (root / "slurm.conf").write_text(
            f"ClusterName=test\nSlurmctldHost=desk({CONTROLLER})\nSlurmUser=root\n"
            f"AuthInfo=socket={root}/munge.socket\nStateSaveLocation={root}/slurm-state\n"
            f"SlurmdSpoolDir=/run/slurmd\nProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\n"
            "MailProg=/bin/true\nSelectType=select/cons_tres\nSlurmdParameters=config_overrides\n"
            "SchedulerParameters=batch_sched_delay=0\n"
            "GresTypes=gpu\nNodeName=a,b CPUs=2 Gres=gpu:2\n"
            "PartitionName=all Nodes=a,b Default=YES\n"
        )
        # Slurm counts device files, and hands out their numbers. It never opens them.
        for number in range(2):
            os.mknod(root / f"gpu{number}", stat.S_IFCHR, os.makedev(1, 3 + 2 * number))
        (root / "gres.conf").write_text(f"Name=gpu File={root}/gpu[0-1]\n")
        slurm = {"SLURM_CONF": str(root / "slurm.conf")}
        files = ("key-file=munge.key", "socket=munge.socket", "pid-file=munge.pid")
        files += ("seed-file=munge.seed",)
        self.desk.start("munged", "-Ff", *(f"--{it.replace('=', f'={root}/')}" for it in files))
        wait_for((root / "munge.socket").exists, 10, "munged's start")
        self.desk.start("slurmctld", "-D", **slurm)
        wait_for(lambda: self.desk.run("ss -Htl sport = 6817"), 20, "slurmctld's start")
        for host in self.hosts.values():
            host.start("slurmd", "-D", **slurm)
        wait_for(lambda: self.desk.run("sinfo -ho %D/%t", **slurm) == "2/idle\n", 30, "two nodes")
        self.slurm = slurm
        return slurm

    def pool_processes(self):
        return [each for host in self.hosts.values() for each in host.pool_processes()]

    def assert_no_process_is_left(self, within):
        left = self.pool_processes()
        assert not survivors(left, within) and not survivors(self.pool_processes(), 1)

    def close(self):
        for machine in (*self.hosts.values(), self.desk):
            machine.close()


def _checkout():
    return Path(__file__).resolve().parents[1]
