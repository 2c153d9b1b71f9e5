"""The `jitcache` command. Exit status: 0 fine, 1 a problem found, 2 wrong usage."""

import contextlib
import io
import pkgutil
import sys
from collections.abc import Iterator

import click

from jitcache import __version__
from jitcache.cli.output import complain
from jitcache.errors import ArgumentError, JitCacheError
from jitcache.wording import printable, suggest

_COMMANDS = {
    "warmup": "warmup:command",
    "list": "listing:command",
    "show": "show:command",
    "stats": "stats:command",
    "verify": "verify:command",
    "prune": "prune:command",
    "export": "bundles:export_command",
    "import": "bundles:import_command",
    "doctor": "doctor:command",
    "selftest": "selftest:command",
    "guard": "guard:command",
    "run": "run:command",
}


@contextlib.contextmanager
def _printable_errors() -> Iterator[None]:
    """Some of click's messages repeat an argument as it was typed."""
    try:
        yield
    except click.ClickException as error:
        vars(error)["message"] = printable(error.message)
        raise


class _Commands(click.Group):
    """Imports a command's module only when it runs, and keeps tracebacks for jitcache's own bugs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in _COMMANDS:
            ctx.fail(f"No such command {cmd_name!r}.{suggest(cmd_name, _COMMANDS)}")
        command: click.Command = pkgutil.resolve_name(f"jitcache.cli.{_COMMANDS[cmd_name]}")
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _printable_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        try:
            with _printable_errors():
                super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except (JitCacheError, OSError) as error:
            complain(error)
            ctx.exit(2 if isinstance(error, ArgumentError) else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="jitcache")
def main() -> None:
    """CUDA kernels compiled for the GPU you have, cached for every rank."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr is, so that any name can be printed
