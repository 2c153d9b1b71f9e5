import hardware
from support import ROOT, finish, start


def test_parts_run_in_order_until_one_fails_and_the_report_says_so(tmp_path):
    parts = {"selftest": ["-c", "print('fine')"], "operators": ["-c", "1 / 0"], "runtime": ["-c", "print('late')"]}
    assert not hardware.run_parts(parts, "some GPU", tmp_path)
    report = (tmp_path / "hardware.md").read_text()
    assert report.index("selftest: passed") < report.index("operators: FAILED") < report.index("ZeroDivisionError")
    assert "late" not in report


def test_a_part_that_runs_too_long_is_stopped():
    assert hardware.run(["-c", "import time; time.sleep(60)"], limit=0.2)[0] == "TIMED OUT"


def test_the_emulator_cannot_pass_for_hardware():
    assert "needs a GPU" in finish(start(ROOT / "bench/hardware.py", JITCACHE_EMULATE="sm_90"), status=1).stderr
