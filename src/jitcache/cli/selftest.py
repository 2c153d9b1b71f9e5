"""`jitcache selftest`"""

import click

from jitcache import counters, lookup, selftest, settings
from jitcache.cli.output import json_option, print_json, say
from jitcache.errors import ArgumentError, NoDeviceError
from jitcache.log import progress
from jitcache.runtime import devices
from jitcache.wording import indented, plural, suggest

_STAND_IN = "sm_90"


@click.command("selftest")
@click.argument("names", metavar="[OPERATOR]...", nargs=-1)
@json_option
def command(names: tuple[str, ...], as_json: bool) -> None:
    """Compile, launch and check each operator on each device."""
    operators = lookup.builtins()
    for name in set(names) - set(operators):
        raise ArgumentError(f"there is no operator {name!r}.{suggest(name, operators)}")
    try:
        host = devices.host()
    except NoDeviceError as error:
        reason = error.args[0].partition("\n")[0]
        say(f"No GPU: {reason}", err=as_json)
        say(f"Using the emulator ({_STAND_IN}), which proves no hardware or driver.", err=as_json)
        settings.configure(emulate=_STAND_IN)
        host = devices.host()
    work = [(operators[name], device) for device in host.devices for name in names or operators]
    outcomes: list[selftest.Outcome] = []
    with progress("testing", len(work)) as advance:
        for operator, device in work:
            outcomes += selftest.run(operator, device)
            advance()
    failures, compiles = sum(bool(each.problem) for each in outcomes), counters.snapshot()["compiles"]
    if as_json:
        checks = [each._asdict() for each in outcomes]
        print_json(
            {"ok": not failures, "emulated": bool(host.settings.emulate), "compiles": compiles, "checks": checks}
        )
    else:
        _print(outcomes)
        compiled = plural(compiles, "compile")
        say(f"{len(outcomes) - failures} of {plural(len(outcomes), 'check')} passed, after {compiled}.")
    raise SystemExit(1 if failures else 0)


def _print(outcomes: list[selftest.Outcome]) -> None:
    for device in dict.fromkeys(each.device for each in outcomes):
        say(device)
        for name in dict.fromkeys(each.operator for each in outcomes):
            own = [each for each in outcomes if (each.device, each.operator) == (device, name)]
            if passed := [each.dtype for each in own if not each.problem]:
                say(f"  ok    {name} ({', '.join(passed)})")
            for each in own:
                if each.problem:
                    say(f"  FAIL  {name} ({each.dtype})\n{indented(indented(each.problem))}")
