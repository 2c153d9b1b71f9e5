import os
import pty
import subprocess
import sys

import pytest
from support import FILL, SCALE, cli, cli_json

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_warmup_builds_without_a_gpu_and_then_finds_everything_cached():
    arguments = ("warmup", "rmsnorm", "--arch", "P100;8.9", "--arch", "RTX 5090", "--set", "dtype=bf16")
    assert "6 kernels: 6 compiled, 0 cached" in cli(*arguments).stdout
    report = cli_json(*arguments)
    assert (report["compiled"], report["cached"]) == (0, 6)
    assert {each["target"] for each in report["artifacts"]} == {"sm_60", "sm_89", "sm_120"}


def test_warmup_sets_a_templates_parameters(write):
    report = cli_json("warmup", write("scale.cu", SCALE), "--arch=80", "--set", "T=int", "--set", "Unroll=2,4")
    assert [each["entry"] for each in report["artifacts"]] == ["scale<int, 2>", "scale<int, 4>"]


def test_warmup_without_arch_builds_for_each_kind_of_gpu_here(write):
    report = cli_json("warmup", write("fill.cu", FILL), JITCACHE_EMULATE="sm_86,sm_120,sm_86")
    assert [each["target"] for each in report["artifacts"]] == ["sm_86", "sm_120"]


def test_warmup_without_arch_or_gpu_says_what_to_do():
    assert "warmup --arch" in cli("warmup", status=1, **NO_GPU).stderr


def test_a_broken_template_is_reported_once_and_the_rest_is_built(write):
    broken = write("broken.cu", SCALE.replace("factor *", "fuctor *"))
    finished = cli("warmup", broken, write("fill.cu", FILL), "--arch", "80", status=1)
    assert finished.stderr.count('"fuctor" is undefined') == 1
    assert "1 compiled, 0 cached, 3 failed" in finished.stdout


def test_warmup_shows_a_bar_on_a_terminal_only(write):
    command = ("warmup", str(write("scale.cu", SCALE)), "--arch", "80")
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run([sys.executable, "-m", "jitcache", *command], stderr=theirs, env=environment, check=True)
    assert b"3/3" in os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert cli(*command).stderr == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["warmup", "rmsnrom", "--arch", "80"], "Did you mean 'rmsnorm'"),
        (["warmup", "--arch", "voodoo"], "neither a target nor a GPU"),
        (["warmup", "--arch", "80", "--set", "dtype"], "not KEY=VALUE"),
        (["warmup", "--arch", "80", "--set", "dtype=int4"], "dtype cannot be 'int4'"),
        (["selftest", "rms"], "no operator 'rms'"),
        (["wramup"], "Did you mean 'warmup'"),
    ],
)
def test_wrong_usage_exits_with_2(arguments, message):
    assert message in cli(*arguments, status=2).stderr


def test_list_and_show_describe_an_entry(write):
    path = write("scale.cu", SCALE)
    assert "The cache is empty" in cli("list").stdout
    cli("warmup", path, "--arch", "L4", "--set", "T=float")
    listed = cli_json("list", JITCACHE_PATH=path.parent)
    assert "rmsnorm" in listed["operators"]
    assert listed["templates"] == [{"name": "scale", "path": str(path)}]
    (entry,) = listed["entries"]
    shown = cli("show", entry["key"][:8], "--source", "--ptx").stdout
    for part in ("sm_89", "(float* out, const float* x, float factor, long long n)", "registers", SCALE, ".entry"):
        assert part in shown
    (described,) = cli_json("show", "scale")
    assert described["registers"] > 0
    assert described["source"] == {"scale.cu": SCALE}
    assert "Did you mean 'scale'" in cli("show", "scal", status=1).stderr


def test_users_text_stays_text_on_the_terminal(write):
    cli("warmup", write("[red]\x1b[2J 名.cu", FILL + "// \x1b]0;title\x07"), "--arch", "80")
    for encoding, name in (("utf-8", "名"), ("latin-1", "\\u540d")):
        printed = cli("list", PYTHONIOENCODING=encoding).stdout + cli("show", "fill", "--source").stdout
        assert f"[2J {name}" in printed
        assert "[red]\\x1b[2J" in printed
        assert "\x1b" not in printed


def test_selftest_without_a_gpu_says_so_and_uses_the_emulator():
    printed = cli("selftest", "rmsnorm", **NO_GPU).stdout
    for part in ("No GPU", "Using the emulator", "3 of 3 checks passed"):
        assert part in printed


def test_selftest_checks_each_device_and_exits_with_1_if_one_fails():
    report = cli_json("selftest", "rmsnorm", status=1, JITCACHE_EMULATE="sm_52,sm_61")
    assert [bool(each["problem"]) for each in report["checks"]] == [True] * 3 + [False] * 3


@pytest.mark.parametrize("before", [["stats", "x"], ["stats", "--"], ["--"], [""], ["warmup", "-j"], ["stats", "-"]])
def test_a_usage_error_cannot_drive_the_terminal(before):
    printed = cli(*before[:-1], before[-1] + "\x1b]0;title\x07", status=2).stderr
    assert "\\x1b" in printed
    assert not {"\x1b", "\x07"} & set(printed)
