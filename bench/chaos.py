"""Readers, writers and pruning on one cache, under SIGKILL, SIGSTOP, damaged files and a full disk.

Every request goes through the public interface and real NVRTC, and its cubin is compared with a known
one. The seed fixes what is done, though not how processes interleave. The full disk is a small
tmpfs, so this needs root.
"""

import argparse
import contextlib
import hashlib
import json
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import jitcache
from jitcache.process import state

VARIANTS = 16
WORKERS = 4
HANG_SECONDS = 60
SETTINGS = {"JITCACHE_LOCK_TIMEOUT": "0.5", "JITCACHE_MAX_SIZE": "100KiB"}


def request(variant: int) -> tuple[str, str]:
    artifact = jitcache.from_source(f"__global__ void k(int* out) {{ *out = {variant}; }}").compile("sm_89")
    return artifact.origin, hashlib.sha256(artifact.cubin).hexdigest()


def serve(seed: int, journal: Path) -> None:
    """A rank. It forgets its memory tier each time, so that every request goes to the disk."""
    logging.disable()
    generator = random.Random(seed)
    with journal.open("ab", buffering=0) as lines:
        while True:
            variant = generator.randrange(VARIANTS)
            state.stores.clear()
            try:
                outcome = request(variant)
            except Exception as error:
                outcome = ("failed", repr(error))
            lines.write(json.dumps([variant, *outcome]).encode() + b"\n")
            time.sleep(0.005)


@contextlib.contextmanager
def small_disk(folder: Path, size: str) -> Iterator[Path]:
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk: Path) -> Path:
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    return disk / "filler"


class Run:
    def __init__(self, folder: Path, disk: Path, seed: int) -> None:
        self.folder, self.disk, self.random = folder, disk, random.Random(seed)
        self.environment = os.environ | SETTINGS | {"JITCACHE_DIR": str(disk / "cache")}
        self.workers = [self.spawn(slot) for slot in range(WORKERS)]
        self.faults: Counter[str] = Counter()

    def spawn(self, slot: int) -> subprocess.Popen[bytes]:
        arguments = ["--serve", str(self.folder / f"journal-{slot}"), "--seed", str(self.random.getrandbits(32))]
        return subprocess.Popen([sys.executable, __file__, *arguments], env=self.environment)

    def command(self, *arguments: str) -> None:
        command = [sys.executable, "-m", "jitcache", *arguments]
        subprocess.run(command, env=self.environment, check=True, stdout=subprocess.DEVNULL, timeout=HANG_SECONDS)

    def kill(self) -> None:
        slot = self.random.randrange(WORKERS)
        self.workers[slot].kill()
        if self.workers[slot].wait() != -signal.SIGKILL:
            self.faults["died"] += 1
        self.workers[slot] = self.spawn(slot)

    def stop(self) -> None:
        worker = self.random.choice(self.workers)
        worker.send_signal(signal.SIGSTOP)
        time.sleep(self.random.uniform(0.1, 0.8))
        worker.send_signal(signal.SIGCONT)

    def damage(self) -> None:
        chosen = random.Random(self.random.random())
        for path in list(self.disk.rglob("*.entry")):
            if chosen.random() < 0.3:
                with contextlib.suppress(OSError), path.open("r+b", buffering=0) as file:
                    file.seek(chosen.randrange(max(path.stat().st_size, 1)))
                    file.truncate() if chosen.random() < 0.5 else file.write(chosen.randbytes(4))

    def fill_disk(self) -> None:
        self.damage()  # so that there is something to write
        filler = fill(self.disk)
        time.sleep(0.3)
        filler.unlink()

    def prune(self) -> None:
        self.command("prune", "--max-size", f"{self.random.randrange(100)}KB")

    def journals(self) -> list[list[bytes]]:
        paths = [self.folder / f"journal-{slot}" for slot in range(WORKERS)]
        return [path.read_bytes().split(b"\n")[:-1] if path.exists() else [] for path in paths]

    def hung(self) -> int:
        """Left in peace, every worker must go on."""
        before, deadline = list(map(len, self.journals())), time.monotonic() + HANG_SECONDS
        while (stuck := sum(len(now) == then for now, then in zip(self.journals(), before, strict=True))) and (
            time.monotonic() < deadline
        ):
            time.sleep(0.05)
        return stuck


def run(requests: int, seed: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as name, small_disk(Path(name, "disk"), "1m") as disk:
        jitcache.configure(dir=Path(name, "reference"))
        right = [request(variant)[1] for variant in range(VARIANTS)]
        chaos, hung = Run(Path(name), disk, seed), 0
        try:
            while sum(map(len, chaos.journals())) < requests and not hung:
                for fault in chaos.random.sample(
                    [chaos.kill, chaos.stop, chaos.damage, chaos.fill_disk, chaos.prune], 5
                ):
                    fault()
                    chaos.faults[fault.__name__] += 1
                    time.sleep(chaos.random.uniform(0, 0.1))
                hung = chaos.hung()
        finally:
            for worker in chaos.workers:
                worker.kill()
                worker.wait()
        chaos.command("prune")
        served = [json.loads(line) for journal in chaos.journals() for line in journal]
        return {
            "requests": len(served),
            "origins": dict(Counter(origin for _, origin, _ in served)),
            "faults": dict(chaos.faults),
            "wrong": sum(origin != "failed" and digest != right[variant] for variant, origin, digest in served),
            "failed": [why for _, origin, why in served if origin == "failed"] + ["died"] * chaos.faults["died"],
            "hung": hung,
            "litter": [p.name for p in disk.rglob("*") if p.is_file() and p.suffix != ".entry" and p.name != "usage"],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.seed, options.serve)
    if os.geteuid():
        sys.exit("Mounting the small disk needs root.")
    report = run(options.requests, options.seed)
    print(json.dumps(report))
    sys.exit(any(report[name] for name in ("wrong", "failed", "hung", "litter")))


if __name__ == "__main__":
    main()
