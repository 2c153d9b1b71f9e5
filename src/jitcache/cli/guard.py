"""`jitcache guard`"""

import contextlib
import difflib
import io
import os
import stat
import sys
from collections.abc import Mapping

import click

from jitcache.cache import files
from jitcache.cli.output import as_usage, complain, say
from jitcache.compiler import choice, guards
from jitcache.compiler.target import Target
from jitcache.errors import JitCacheError
from jitcache.templates import finder, text
from jitcache.templates.options import normalise
from jitcache.wording import plural


@click.command("guard")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False))
@click.option("--write", is_flag=True, help="Change the files, as well as printing the diff.")
@click.option("-I", "--include-dir", "folders", multiple=True, metavar="DIR", help="Look for headers here too.")
@click.option("-D", "--define", "defines", multiple=True, metavar="NAME[=VALUE]", help="Define a macro.")
@click.option("--options", default="", metavar="TEXT", help="Other options for NVRTC, such as -std=c++20.")
@click.option("--arch", default="sm_80", show_default=True, metavar="A", help="The GPU to compile for. None is needed.")
def command(
    paths: tuple[str, ...], write: bool, folders: tuple[str, ...], defines: tuple[str, ...], options: str, arch: str
) -> None:
    """Print the guards that hide host code from NVRTC, as a unified diff.

    It covers each FILE and the headers that it includes, and nvcc still compiles the result.
    Exits with 1 if a FILE does not compile even with the guards.
    """
    with as_usage():
        include_dirs, all_options = finder.directories(folders), normalise(options, defines)
    compiler = choice.choose(target := Target.parse(arch), None, f"for {target}")
    edits, failures = guards.guard(
        list(dict.fromkeys(map(os.path.abspath, paths))), include_dirs, all_options, compiler
    )
    if write:
        _write(edits)
    for path, edit in edits.items():
        diff = _diff(os.path.relpath(path), edit)
        if sys.stdout.isatty():
            say(text.decode(diff).removesuffix("\n"))
        else:  # byte for byte, so that `patch` takes it
            click.echo(diff, nl=False)
    if edits:
        count = plural(len(edits), "file")
        say(f"Wrote guards to {count}." if write else f"--write adds these guards to {count}.", err=True)
    elif not failures:
        say("No guard is needed.", err=True)
    for failure in failures:
        complain(f"even with {'these ' * bool(edits)}guards, {failure}")
    raise SystemExit(1 if failures else 0)


def _diff(name: str, edit: guards.Edit) -> bytes:
    sides = (text.encode(text.decode(data)) if data.startswith(text.UTF16_MARKS) else data for data in edit)
    before, after = (io.BytesIO(data).readlines() for data in sides)
    # The tab ends a name that has spaces.
    old, new = (os.fsencode(f"{side}/{name}" + "\t" * (" " in name)) for side in "ab")
    lines = difflib.diff_bytes(difflib.unified_diff, before, after, old, new)
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _write(edits: Mapping[str, guards.Edit]) -> None:
    """Write every new file beside its original, with its owner and mode, before any takes the original's place."""
    with contextlib.ExitStack() as renames:
        for path, edit in edits.items():
            with open(path, "rb") as original:
                status, is_unchanged = os.fstat(original.fileno()), original.read() == edit.before
            if not is_unchanged:
                raise JitCacheError(f"{path} changed meanwhile, so nothing was written. Run this again.")
            if not status.st_mode & 0o222 or not os.access(path, os.W_OK):
                raise JitCacheError(f"{path} is read-only, so nothing was written.")
            file = renames.enter_context(files.replacing(path, readers=()))
            file.write(edit.after)
            file.flush()
            for owner in (-1, status.st_uid):  # only root may give a file away
                with contextlib.suppress(PermissionError):
                    os.fchown(file.fileno(), owner, status.st_gid)
            os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode))
