"""Machines made of namespaces: each has its own address, processes, name and home. A bridge here joins them.

Nothing has a name outside this process's own namespaces, so all of it goes when the process ends.
"""

import os
import shutil
import socket
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import psutil

from support.nodes import lives
from support.scripted import wait_until

BRIDGE_IP = "10.77.0.1"  # The clients, PostgreSQL and Redis are here.
ADDRESSES = {"head": "10.77.0.10", "one": "10.77.0.11", "other": "10.77.0.12"}
CUT_OFF = """
table inet cut {
    chain input { type filter hook input priority 0; iifname "eth0" drop; }
    chain output { type filter hook output priority 0; oifname "eth0" drop; }
}
"""
_boots = count()


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


def make_bridge():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Use `make test-cluster`, which has its own network."
    ip("link set lo up")
    ip("link add bridge0 address 02:00:00:00:00:01 type bridge")  # Else its address would change with its ports.
    ip(f"address add {BRIDGE_IP}/24 dev bridge0")
    ip("link set bridge0 up")


class Host:
    """One boot of a machine, with a fresh home that is a copy of `folder/skeleton`."""

    def __init__(self, name, folder, variables):
        self.name = name
        self.ip = ADDRESSES[name]
        boot = next(_boots)
        self.disk = folder / f"{name}-{boot}"
        self._cable = f"cable{boot}"
        self._home = folder / "home"  # The same path on every host, as Ray expects of its temporary folder.
        self._variables = variables | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(self._home),
            "RAY_TMPDIR": str(self._home),
            "NODE_IP": self.ip,
        }
        self._home.mkdir(exist_ok=True)
        shutil.copytree(folder / "skeleton", self.disk)
        names = {"localhost": "127.0.0.1"} | ADDRESSES
        (self.disk / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
        self._boot()

    def run(self, script):
        """The output of a shell script. Daemons that it starts keep that open, so it goes to a file."""
        enter = ["nsenter", f"--target={self._init.pid}", "--net", "--pid", "--uts", "--mount"]
        with open(self.disk / "shell.log", "a+") as log:
            start = log.tell()
            command = [*enter, "bash", "-euc", f"cd\n{script}"]
            result = subprocess.run(
                command, env=self._variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=300
            )
            log.seek(start)
            output = log.read()
        assert result.returncode == 0, output
        return output

    def cut_off(self):
        """Its packets vanish, and no connection is closed."""
        self._say("is cut off")
        self.run(f"nft --file - <<'END'{CUT_OFF}END")

    def reconnect(self):
        self._say("is connected again")
        self.run("nft delete table inet cut")

    def kill(self):
        if self._unshare.poll() is None:
            self._say("is killed")
            self._unshare.kill()  # The kernel then kills process 1, and with it the rest of its namespace.
            self._unshare.wait()
            wait_until(lambda: not lives(self._init.pid))
            subprocess.run(["ip", "link", "delete", self._cable], capture_output=True)  # It may have gone already.

    def _say(self, news):
        print(f"{time.strftime('%X')} {self.name} {news}", flush=True)

    def _boot(self):
        self._say("boots")
        namespaces = ["--net", "--pid", "--uts", "--mount-proc", "--fork", "--kill-child"]
        init = "echo; sleep infinity & wait"  # A shell, since process 1 must reap orphans.
        self._unshare = subprocess.Popen(["unshare", *namespaces, "bash", "-c", init], stdout=subprocess.PIPE)
        with self._unshare.stdout as started:
            started.readline()
        (self._init,) = psutil.Process(self._unshare.pid).children()
        mac = f"02:00:00:00:00:{self.ip.rpartition('.')[2]}"  # As before a reboot, so that ARP caches stay right.
        ip(f"link add {self._cable} type veth peer name eth0 address {mac} netns {self._init.pid}")
        ip(f"link set {self._cable} master bridge0 up")
        self.run(
            f"hostname {self.name}\n"
            f"mount --bind {self.disk} {self._home}\n"
            f"mount --bind {self.disk}/hosts /etc/hosts\n"
            f"ip link set lo up; ip address add {self.ip}/24 dev eth0; ip link set eth0 up"
        )
