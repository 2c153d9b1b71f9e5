"""Where the cache lives when nobody says, and what kind of place a path is."""

import contextlib
import os
import stat

from jitcache.cache import files
from jitcache.cache.entry import UntrustedError

_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")

# Any FUSE mount counts: most are network stores, and the others lose little by it.
_NETWORK = ("nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "panfs", "afs", "9p", "fuse")


def home_directory() -> str | None:
    """`jitcache` under the XDG cache directory; None for a user with no home."""
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.cache")
    return os.path.join(base, "jitcache") if os.path.isabs(base) else None


def claim(path: str) -> bool:
    """Make sure that `path` is a directory that we can write, private if it is new."""
    try:
        files.make_directories(os.path.dirname(path))
        os.makedirs(path, mode=0o700, exist_ok=True)
    except OSError:
        return False
    return os.access(path, os.W_OK | os.X_OK)


def private_temporary(name: str) -> str | None:
    """A directory of this user's under the temporary directory, which nobody else can have prepared."""
    for base in filter(os.path.isabs, (os.environ.get("TMPDIR", ""), *_TEMPORARY)):
        path = os.path.join(base, f"{name}-{os.geteuid()}")
        if os.path.isdir(base) and claim(path):
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077:
                return path
    return None


def check_writers(path: str, status: os.stat_result, cache: str) -> None:
    """Raise UntrustedError if any user of this machine may have written the file at `path`, inside `cache`."""
    is_foreign = status.st_uid not in (0, os.geteuid())
    if not (is_foreign or status.st_mode & stat.S_IWOTH):
        return
    owned = f"it belongs to user {status.st_uid}, and anyone may write to"
    folder = os.path.realpath(cache)
    while is_foreign and folder != "/":
        folder = os.path.dirname(folder)
        if os.stat(folder).st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:  # so the cache can be swapped
            raise UntrustedError(f"{owned} {folder} (if you trust what it holds, `chmod +t` it)")
    folder = cache
    for name in os.path.relpath(path, cache).split("/"):
        mode = os.stat(folder).st_mode
        if not mode & stat.S_IXOTH:
            return
        if is_foreign and mode & stat.S_IWOTH:
            raise UntrustedError(f"{owned} {folder} (if you trust what it holds, `chmod -R o-w` it)")
        folder = os.path.join(folder, name)
    if status.st_mode & stat.S_IWOTH:
        raise UntrustedError(f"anyone may write to it (if you trust what is there, run `chmod -R o-w {cache}`)")


def file_system(path: str) -> str:
    path, kind, longest = os.path.realpath(path), "", -1
    with contextlib.suppress(OSError), open("/proc/self/mounts", errors="surrogateescape") as mounts:
        for line in mounts:
            _, point, its_kind, *_ = line.split(" ")
            point = point.replace("\\040", " ").rstrip("/")
            if f"{path}/".startswith(f"{point}/") and len(point) >= longest:
                kind, longest = its_kind, len(point)
    return kind


def network_file_system(path: str) -> str | None:
    """The type of the file system that holds `path`, if that is not a local one."""
    kind = file_system(path)
    return kind if kind.partition(".")[0] in _NETWORK and "overlay" not in kind else None
