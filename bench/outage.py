"""How soon a frozen rank hits again after its remote restarts, and how long a look-up waits meanwhile."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
from support import servers

import jitcache

OUTAGE_SECONDS = (0.5, 1.0, 1.5, 2.0, 2.5)  # so that the restarts fall all over the interval between probes
GIVE_UP_SECONDS = 30


def look_up(source: Path) -> bool:
    try:
        jitcache.get(source).compile("sm_89")
    except jitcache.NotWarmedError:
        return False
    return True


def outage(server: servers.Server, source: Path, seconds: float) -> tuple[float, float]:
    """The longest look-up while the server is down, and the time from its return to the first hit."""
    server.stop()
    longest, ends = 0.0, time.monotonic() + seconds
    while (started := time.monotonic()) < ends:
        if look_up(source):
            raise SystemExit("A hit did not come from the remote.")
        longest = max(longest, time.monotonic() - started)
        time.sleep(0.02)
    server.start()
    returned = time.monotonic()
    while not look_up(source):
        if time.monotonic() > returned + GIVE_UP_SECONDS:
            raise SystemExit("Hits did not resume.")
        time.sleep(0.02)
    return longest, time.monotonic() - returned


def measure(server: servers.Server, folder: Path) -> list[str]:
    """Each outage has its own kernel, which only the remote holds."""
    outages = {folder / f"k{number}.cu": seconds for number, seconds in enumerate(OUTAGE_SECONDS)}
    for source in outages:
        source.write_text(f"__global__ void {source.stem}(int* out) {{ *out = 1; }}")
    os.environ.update(server.variables, JITCACHE_LOCAL_DIR="off", JITCACHE_DIR=str(folder / "builder"))
    subprocess.run(
        [sys.executable, "-m", "jitcache", "warmup", "--arch=89", *outages], check=True, stdout=subprocess.PIPE
    )
    jitcache.configure(dir=folder / "rank", remote=server.url, on_miss="error")
    waits, resumes = zip(*(outage(server, *each) for each in outages.items()), strict=True)
    return [f"{max(waits):.2f}", f"{min(resumes):.1f} to {max(resumes):.1f}"]


def main() -> None:
    jitcache.configure(log="error")
    rows = []
    for name, start in {"Redis": servers.Redis, "MinIO": servers.Minio}.items():
        with tempfile.TemporaryDirectory() as folder, start(Path(folder, "server")) as server:
            rows.append([name, *measure(server, Path(folder))])
    harness.table(["", "Longest look-up while down (s)", "Restart to first hit (s)"], rows)


if __name__ == "__main__":
    main()
