"""`jitcache show`"""

import click

from jitcache.artifacts.artifact import Artifact, entry_of, metadata_of, sources
from jitcache.cli import entries
from jitcache.cli.output import json_option, print_json, say, table
from jitcache.compiler.target import parse_list
from jitcache.errors import JitCacheError
from jitcache.wording import suggest


@click.command("show")
@click.argument("wanted", metavar="KEY_OR_NAME")
@click.option("--arch", multiple=True, metavar="A", help="Only the entries for this target.")
@click.option("--source", is_flag=True, help="Also print the source and headers, as the compiler saw them.")
@click.option("--ptx", is_flag=True, help="Also print the PTX.")
@json_option
def command(wanted: str, arch: tuple[str, ...], source: bool, ptx: bool, as_json: bool) -> None:
    """Describe cache entries. Give the start of a key, or a kernel's name."""
    found = _matching(wanted, [target.sm for target in parse_list(arch)] if arch else [])
    if as_json:
        print_json([entries.summary(a) | {"source": sources(entry_of(a)), "ptx": a.ptx} for a in found])
        return
    for artifact in found:
        summary = entries.summary(artifact)
        say(summary.pop("entry"))
        summary |= {"signature": artifact.signature, "options": " ".join(summary["options"])}
        del summary["params"]
        table([[name.replace("_", " "), value] for name, value in summary.items() if value not in (None, "")])
        if source:
            for name, text in sources(entry_of(artifact)).items():
                say(f"\n// ---- {name}\n{text}")
        say(f"\n{artifact.ptx}" if ptx else "")
    if not (source or ptx):
        say("--source and --ptx print the code.")


def _matching(wanted: str, sms: list[int]) -> list[Artifact]:
    found, names = [], set()
    for artifact in entries.stored():
        metadata = metadata_of(artifact)
        names.add(metadata.name)
        named = wanted in (metadata.name, metadata.entry) or artifact.key.startswith(wanted.lower())
        if named and (not sms or artifact.target.sm in sms):
            found.append(artifact)
    if not found:
        hint = " for that target." if wanted in names else f".{suggest(wanted, names)}"
        raise JitCacheError(f"the cache has no entry {wanted!r}{hint} `jitcache list` shows what it has.")
    return found
