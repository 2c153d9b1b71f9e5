"""Pack dist/jitcache-gpu-kit.tar.xz: this checkout, and what a machine with no network could not fetch or build."""

import argparse
import io
import shutil
import subprocess
import sys
import tarfile
import zlib
from pathlib import Path

from support.variants import every_setting

import jitcache
from hardware.parts import CARRIED, DECOMPRESSORS, ROOT
from jitcache import ops
from jitcache.cache.entry import KERNEL, Key, unpack
from jitcache.compiler import discovery
from jitcache.compiler.target import Target

NAME = "jitcache-gpu-kit"
MAX_BYTES = 50_000_000
OLDER_SMS = (60, 61, 70, 75, 80, 89)
CARRIED_PACKAGES = ("diskcache", "tomlkit")  # the dependencies that hosts lack
HOSTS_PYTHON = "3.12"


def fetch() -> None:
    CARRIED.mkdir(parents=True, exist_ok=True)
    for wheel in CARRIED.glob("*.whl"):  # the run installs them all, and pip refuses two releases of one package
        wheel.unlink()
    download = ["download", "--quiet", "--no-deps", "--dest", CARRIED, *CARRIED_PACKAGES]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    shutil.rmtree(folder := CARRIED / "decompressors", ignore_errors=True)
    download = ["download", "--quiet", "--no-deps", "--python-version", HOSTS_PYTHON, "--dest", folder, *DECOMPRESSORS]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    save = "from support import models; models.save_norms()"
    subprocess.run([sys.executable, "-c", save], cwd=ROOT / "tests", check=True)


def prebuild(sms: list[int]) -> None:
    """A cache for each SM, from NVRTC 12.9: torch's own NVRTC 13 cannot build for Pascal."""
    library = next(each.library for each in discovery.discover().toolchains if each.release == (12, 9))
    for folder in CARRIED.glob("sm_*"):
        if int(folder.name.removeprefix("sm_")) not in sms:
            shutil.rmtree(folder)
    for sm in sms:
        jitcache.configure(nvrtc=library, dir=CARRIED / f"sm_{sm}", local_dir="off")
        # The frozen tests try every setting, and not only the usual ones.
        wanted = {each.key for name in ops.__all__ for each in jitcache.warmup(name, arch=sm, **every_setting(name))}
        for path in (CARRIED / f"sm_{sm}").rglob("*.entry"):
            if path.stem not in wanted:  # built from an earlier state of the checkout
                path.unlink()
        print(f"sm_{sm}: {len(wanted)} kernels", flush=True)


def only_ptx(path: Path) -> bytes:
    """An older SM's entry without its cubin and sources. Its PTX is left for the archive to compress with the rest."""
    entry = unpack(path.read_bytes(), Key.parse(path.stem, KERNEL))
    ptx = zlib.compress(zlib.decompress(entry.blobs[1]), level=0)
    return entry._replace(blobs=(b"", ptx, zlib.compress(b"[]"))).pack()


def pack(archive: Path, own: int) -> None:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listing, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split("\0")[:-1]
    archive.parent.mkdir(exist_ok=True)
    with tarfile.open(archive, "w:xz", preset=2) as tar:
        for path in filter(Path.exists, [*(ROOT / name for name in names), *sorted(CARRIED.rglob("*"))]):
            name = NAME / path.relative_to(ROOT)
            if path.suffix == ".entry" and path.is_relative_to(CARRIED) and f"sm_{own}" not in path.parts:
                member, data = tar.gettarinfo(path, name), only_ptx(path)
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
            else:
                tar.add(path, name, recursive=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="H100", help="the GPU that the kit is for")
    own = Target.parse(parser.parse_args().arch).sm
    fetch()
    prebuild([*(sm for sm in OLDER_SMS if sm < own), own])
    pack(archive := ROOT / "dist" / f"{NAME}.tar.xz", own)
    size = archive.stat().st_size
    print(f"Wrote {archive.relative_to(ROOT)}, {size / 1e6:.1f} MB")
    if size > MAX_BYTES:
        sys.exit(f"That is over the kit's limit of {MAX_BYTES / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
