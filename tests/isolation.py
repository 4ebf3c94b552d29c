"""Runs commands and tests where loopback is the only network, and where no process outlives them."""

import fcntl
import functools
import ipaddress
import os
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
_QUIET = ["-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
_INSIDE = "UNMOOR_TEST_ISOLATED"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


@functools.cache
def can_isolate():
    return bool(shutil.which("unshare")) and not subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode


def isolated_command(command):
    """The command in new network and process namespaces, or unchanged where they cannot be made."""
    return [*_UNSHARE, sys.executable, "-P", __file__, *command] if can_isolate() else list(command)


def isolated(test):
    """Runs a test in a pytest of its own inside the namespaces, and skips it where they cannot be made."""
    import pytest

    @functools.wraps(test)
    def rerun(*arguments, **fixtures):
        if _INSIDE in os.environ:
            return test(*arguments, **fixtures)
        if not can_isolate():
            pytest.skip("`unshare` cannot make a network namespace here")
        node = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
        command = isolated_command([sys.executable, "-m", "pytest", *_QUIET, node])
        result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
        if result.returncode:
            pytest.fail(result.stdout + result.stderr, pytrace=False)
        return None

    return rerun


def outside_attempts():
    """How often anything in this namespace has tried to connect or send to an IPv4 address off loopback."""
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(counts[names.index("OutNoRoutes")])


def listeners_off_loopback():
    import psutil

    def is_loopback(text):
        address = ipaddress.ip_address(text)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    return [each for each in psutil.net_connections() if each.laddr and not is_loopback(each.laddr.ip)]


def other_processes():
    """The command lines of everything else that is alive in this namespace."""
    import psutil

    return {
        process.pid: " ".join(process.info["cmdline"])
        for process in psutil.process_iter(["cmdline"])
        if process.info["cmdline"] and process.pid not in (1, os.getpid())
    }


def _be_init(command):
    """Brings loopback up, runs the command, and reaps orphans as a real machine's first process does."""
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    child = subprocess.Popen(command, env=os.environ | {_INSIDE: "1"})
    while (ended := os.wait())[0] != child.pid:
        pass
    sys.exit(os.waitstatus_to_exitcode(ended[1]))


if __name__ == "__main__":
    _be_init(sys.argv[1:])
