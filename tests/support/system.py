"""Mounts, servers and other users, for the tests that need the real thing."""

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from support import ROOT


def need(program=None, root=False):
    if program and not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    if root and os.geteuid():
        pytest.skip("this needs root")


@contextlib.contextmanager
def mounted(point, *command):
    need(command[0], root=True)
    point.mkdir()
    if (finished := subprocess.run([*command, point], capture_output=True, text=True)).returncode:
        pytest.skip(f"cannot mount here: {finished.stderr}")
    try:
        yield point
    finally:
        subprocess.run(["umount", "--lazy", point], check=True)


def tmpfs(point, options):
    return mounted(point, "mount", "-t", "tmpfs", "-o", options, "tmpfs")


def as_a_node_sees(folder, point):
    """Two of these do not see each other's flocks, and each remembers "no such file" for a minute."""
    return mounted(point, "bindfs", "-o", "negative_timeout=60", folder)


class Users:
    """Run jitcache as uids that have no account. They may not be able to read this checkout, so it is mounted."""

    def __init__(self, stack):
        need(root=True)
        self.python = f"/usr/bin/python3.{sys.version_info.minor}"
        need(self.python)
        self.home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.home.chmod(0o755)
        self.checkout = stack.enter_context(mounted(self.home / "checkout", "mount", "--bind", "-r", ROOT))
        packages = stack.enter_context(
            mounted(self.home / "packages", "mount", "--bind", "-r", sysconfig.get_path("purelib"))
        )
        self.path = f"{self.checkout}/src:{packages}"

    def folder(self, name, uid=0, gid=0, mode=0o755):
        (path := self.home / name).mkdir()
        os.chown(path, uid, gid)
        path.chmod(mode)
        return path

    def run(self, uid, *arguments, status=0, umask=0o022, groups=(), **variables):
        environment = {"PYTHONPATH": self.path, **{name: str(value) for name, value in variables.items()}}
        identity = {"user": uid, "group": uid, "extra_groups": groups, "umask": umask}
        finished = subprocess.run(
            [self.python, *arguments], env=environment, cwd="/", capture_output=True, text=True, **identity
        )
        assert finished.returncode == status, finished.stdout + finished.stderr
        return finished
