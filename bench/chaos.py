"""Ranks on every tier, under SIGKILL, SIGSTOP, damage, a full disk, pruning, and outages of Redis and S3.

Two nodes have two ranks each, and a small disk for their local and shared tiers. One uses Redis. The other uses S3
and signed entries. Each answer is compared with a known one. The seed fixes what is done, though not how processes
interleave. The disks are tmpfs, so this needs root.
"""

import argparse
import contextlib
import json
import logging
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from support import fill, servers

import jitcache
import jitcache.cache.store

RANKS = 4
HANG_SECONDS = 60
SETTINGS = {
    "JITCACHE_LOCK_TIMEOUT": "0.5",
    "JITCACHE_MAX_SIZE": "200KiB",
    "JITCACHE_EMULATE": "sm_89",
    "TRITON_CACHE_MANAGER": "jitcache.compat.triton:CacheManager",
}


def serve(seed: int, journal: Path) -> None:
    """A rank. Its memory tier is tiny, so that most requests go further. Without a seed it asks for each thing once."""
    from chaos_requests import REQUESTS, answer

    logging.disable()
    jitcache.cache.store.MEMORY_BYTES = 20_000
    generator = random.Random(seed)
    numbers = iter(lambda: generator.randrange(len(REQUESTS)), None) if seed else range(len(REQUESTS))
    with journal.open("ab", buffering=0) as lines:
        for number in numbers:
            before, started = jitcache.stats(), time.monotonic()
            try:
                outcome = answer(number)
            except Exception as error:
                outcome = f"failed: {error!r}"
            counted = [name for name, count in jitcache.stats().items() if count != before[name]]
            record = [number, REQUESTS[number][0].__name__, outcome, counted, time.monotonic() - started]
            lines.write(json.dumps(record).encode() + b"\n")


@contextlib.contextmanager
def small_disk(folder: Path) -> Iterator[Path]:
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


class Node:
    def __init__(self, disk: Path, server: Any, variables: dict[str, str]) -> None:
        self.disk, self.server = disk, server
        places = {"JITCACHE_DIR": str(disk / "shared"), "JITCACHE_LOCAL_DIR": str(disk / "local")}
        self.environment = variables | server.variables | places

    def command(self, *arguments: str) -> None:
        command = [sys.executable, "-m", "jitcache", *arguments]
        subprocess.run(command, env=self.environment, check=True, capture_output=True, timeout=HANG_SECONDS)

    def stale_files(self) -> list[str]:
        paths = [path for path in (self.disk / "shared").rglob("*") if path.is_file()]
        paths = [path for path in paths if path.name not in ("usage", "max-size")]
        return [path.name for path in paths if path.suffix != ".entry"] + [
            name for name in self.server.names() if "lock" in name
        ]


class Run:
    def __init__(self, folder: Path, nodes: list[Node], seed: int) -> None:
        self.folder, self.nodes, self.random = folder, nodes, random.Random(seed)
        self.ranks = [self.spawn(slot) for slot in range(RANKS)]
        self.faults: Counter[str] = Counter()

    def spawn(self, slot: int) -> subprocess.Popen[bytes]:
        return start_rank(
            self.folder / f"journal-{slot}", self.random.getrandbits(32), self.nodes[slot % 2].environment
        )

    def kill(self, node: Node) -> None:
        slot = self.nodes.index(node) + 2 * self.random.randrange(2)
        self.ranks[slot].kill()
        if self.ranks[slot].wait() != -signal.SIGKILL:
            self.faults["died"] += 1
        self.ranks[slot] = self.spawn(slot)

    def stop(self, node: Node) -> None:
        self.pause(self.ranks[self.nodes.index(node) + 2 * self.random.randrange(2)])

    def damage(self, node: Node) -> None:
        chosen = random.Random(self.random.random())
        for path in [*node.disk.rglob("*.entry"), *node.disk.rglob("cache.db")]:
            if chosen.random() < (0.3 if path.suffix == ".entry" else 1):
                with contextlib.suppress(OSError), path.open("r+b", buffering=0) as file:
                    file.seek(chosen.randrange(max(path.stat().st_size, 1)))
                    file.truncate() if chosen.random() < 0.5 else file.write(chosen.randbytes(4))
        for name in node.server.names():
            if "lock" not in name and chosen.random() < 0.15:
                node.server.damage(name)

    def fill_disk(self, node: Node) -> None:
        self.damage(node)  # so that there is something to write
        filler = fill(node.disk)
        time.sleep(0.3)
        filler.unlink(missing_ok=True)

    def prune(self, node: Node) -> None:
        shutil.rmtree(node.disk / "local", ignore_errors=True)  # as a cleaner of temporary files would
        node.command("prune", "--max-size", f"{self.random.randrange(100)}KB")

    def outage(self, node: Node) -> None:
        if self.random.random() < 0.3:
            self.pause(node.server.process)
            return
        node.server.stop()
        shutil.rmtree(node.disk / "local", ignore_errors=True)
        time.sleep(self.random.uniform(0.2, 1.5))
        node.server.start()

    def pause(self, process: subprocess.Popen[bytes]) -> None:
        process.send_signal(signal.SIGSTOP)
        time.sleep(self.random.uniform(0.1, 0.8))
        process.send_signal(signal.SIGCONT)

    def sizes(self) -> list[int]:
        return [len(read_journal(self.folder / f"journal-{slot}")) for slot in range(RANKS)]

    def hung(self) -> int:
        """Left in peace, every rank must go on."""
        before, deadline = self.sizes(), time.monotonic() + HANG_SECONDS
        while stuck := sum(now == then for now, then in zip(self.sizes(), before, strict=True)):
            if time.monotonic() > deadline:
                break
            time.sleep(0.2)
        return stuck

    def go_on(self, requests: int) -> int:
        """Returns the number of ranks that hung."""
        try:
            while not (hung := self.hung()) and (not self.faults or sum(self.sizes()) < requests):
                faults = [self.kill, self.stop, self.damage, self.fill_disk, self.prune, self.outage]
                for fault in self.random.sample(faults, len(faults)):
                    fault(self.random.choice(self.nodes))
                    self.faults[fault.__name__] += 1
                    time.sleep(self.random.uniform(0, 0.1))
        finally:
            for rank in self.ranks:
                rank.kill()
                rank.wait()
        return hung


def start_rank(journal: Path, seed: int, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen([sys.executable, __file__, "--serve", journal, "--seed", str(seed)], env=environment)


def read_journal(path: Path) -> list[bytes]:
    return path.read_bytes().split(b"\n")[:-1] if path.exists() else []


def run(requests: int, seed: int) -> dict[str, object]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        private, public = servers.write_keys(folder)
        signed = {"JITCACHE_SIGNING_KEY": str(private), "JITCACHE_TRUSTED_KEYS": str(public)}
        variables = os.environ | SETTINGS | dict.fromkeys(("TMPDIR", "TRITON_HOME"), str(folder))

        # The right answers come from an undisturbed rank. A few of its entries then make the prebuilt tier.
        prebuilt = {"JITCACHE_DIR": str(folder / "prebuilt"), "JITCACHE_MAX_SIZE": "1GB"}
        start_rank(folder / "right", 0, variables | signed | prebuilt).wait()
        right = [json.loads(line)[2] for line in read_journal(folder / "right")]
        for path in sorted((folder / "prebuilt").rglob("*.entry"))[3:]:
            path.unlink()
        variables["JITCACHE_PREBUILT"] = prebuilt["JITCACHE_DIR"]

        redis, minio = (stack.enter_context(each(folder / each.__name__)) for each in (servers.Redis, servers.Minio))
        disks = [stack.enter_context(small_disk(folder / f"disk-{number}")) for number in range(2)]
        nodes = [Node(disks[0], redis, variables), Node(disks[1], minio, variables | signed)]
        chaos = Run(folder, nodes, seed)
        hung = chaos.go_on(requests)
        time.sleep(3.1)  # Redis's leases lapse by themselves
        for node in nodes:
            node.command("prune")
        served = [json.loads(line) for path in folder.glob("journal-*") for line in read_journal(path)]
        failed = [outcome for _, _, outcome, *_ in served if outcome.startswith("failed")]
        return {
            "requests": len(served),
            "kinds": dict(Counter(kind for _, kind, *_ in served)),
            "counted": dict(Counter(name for *_, counted, _ in served for name in counted)),
            "faults": dict(chaos.faults),
            "longest_seconds": round(max(seconds for *_, seconds in served), 1),
            "wrong": sum(outcome != right[number] for number, _, outcome, *_ in served) - len(failed),
            "failed": sorted(set(failed)) + ["died"] * chaos.faults["died"],
            "hung": hung,
            "litter": [name for node in nodes for name in node.stale_files()],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.seed, options.serve)
        return
    if os.geteuid():
        sys.exit("Mounting the small disks needs root.")
    report = run(options.requests, options.seed)
    print(json.dumps(report))
    sys.exit(any(report[name] for name in ("wrong", "failed", "hung", "litter")))


if __name__ == "__main__":
    main()
