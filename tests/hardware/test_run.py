import os
import sys

import pytest
from support import ROOT, finish, start, wait_until

from hardware import parts, run
from hardware.parts import Part
from hardware.report import Report


def program(code, **more):
    return Part([[sys.executable, "-u", "-c", code]], **more)


@pytest.fixture
def go(tmp_path):
    def go(chosen, seconds=60):
        report = Report(tmp_path / "out", "Title")
        passed = run.run_parts(chosen, run.environment_for(tmp_path), seconds, report)
        verdicts = {name: result["verdict"] for name, result in report.results.items()}
        return passed, verdicts, (tmp_path / "out/report.md").read_text()

    return go


def test_a_failure_keeps_its_first_traceback_and_stops_only_what_needs_it(go, tmp_path):
    noisy = "import traceback\ntry: 1 / 0\nexcept: traceback.print_exc()\nprint('noise\\n' * 9999); [][0]"
    chosen = {"a": program(noisy), "b": program("", needs=["a"]), "c": program("", needs=["b"]), "d": program("")}
    passed, verdicts, report = go(chosen)
    assert not passed
    assert verdicts == {"a": "FAILED", "b": "not run: it needs a", "c": "not run: it needs b", "d": "passed"}
    assert "ZeroDivisionError" in report
    assert "IndexError" in (tmp_path / "out/log.txt").read_text()
    assert len(list((tmp_path / "out").iterdir())) == 3


def test_a_skip_is_reported_as_one(go, write):
    test = write("test_some.py", "import pytest\n@pytest.mark.gpu\ndef test_it(): pytest.skip('no such tool')")
    passed, verdicts, report = go({"a": Part([parts._pytest(test, workers=2)]), "b": Part([], skipped="no tool")})
    assert passed
    assert verdicts == {"a": "skipped", "b": "skipped: no tool"}
    assert "test_it: no such tool" in report


def test_out_of_time_it_keeps_the_results_so_far_and_a_later_run_adds_to_them(go, write, tmp_path):
    test = write(
        "test_some.py",
        "import os, pytest, time\npytestmark = pytest.mark.gpu\ndef test_first(): assert 1 == 2\n"
        f"def test_second(): open({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid())); time.sleep(99)",
    )
    _, verdicts, report = go({"a": Part([parts._pytest(test, workers=1)]), "b": program("")}, seconds=8)
    assert verdicts == {"a": "TIMED OUT", "b": "not run: out of time"}
    assert "assert 1 == 2" in report
    wait_until(lambda: not os.path.exists(f"/proc/{(tmp_path / 'pid').read_text()}"))
    assert go({"b": program("")})[:2] == (True, {"a": "TIMED OUT", "b": "passed"})


def test_it_installs_offline_and_the_emulator_cannot_pass_for_hardware(tmp_path):
    variables = {"JITCACHE_EMULATE": "sm_90", "CUDA_VISIBLE_DEVICES": ""}
    printed = finish(
        start(ROOT / "tests/hardware/run.py", "main", "--out", tmp_path / "out", **variables), status=1
    ).stdout
    assert "NoDeviceError" in printed
    assert "| main | not run: it needs install" in printed
