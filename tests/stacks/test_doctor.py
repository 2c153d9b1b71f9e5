"""The doctor on real wheels and whole environments, from Pascal to Blackwell. `make stacks` fetches and runs them."""

import functools
import json
import os
import subprocess
import zipfile

import pytest
from click.testing import CliRunner
from stacks.doctor_expected import DOWNLOADS, ENVIRONMENTS, GPUS, WHEELS
from support import ROOT

from jitcache.cli import main
from jitcache.doctor import scanner

SCREEN_LINES = 24
each_input = pytest.mark.parametrize(
    "expected", [*WHEELS, *ENVIRONMENTS], ids=lambda each: f"{each.name}-{each.platform}-{each.driver}"
)


@pytest.fixture
def doctor(monkeypatch, tmp_path):
    """The command, which reads its input once for all the GPUs, and does not see this interpreter's torch."""
    scan = functools.cache(scanner.scan)
    monkeypatch.setattr(scanner, "scan", scan)
    monkeypatch.setenv("JITCACHE_DIR", str(tmp_path))
    monkeypatch.setattr("jitcache.doctor.findings.sys", type("NoPath", (), {"path": []}))
    monkeypatch.setattr("jitcache.doctor.system.trial_compile", trial_compile)

    def run(expected, gpu, *options):
        driver = ["--driver", expected.driver] if expected.driver else []
        arguments = ["doctor", str(expected.path), "--arch", gpu, *driver, *options]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    return run


def trial_compile(where):
    return {"target": str(where.target), "chosen": "no compiler", "built": "nothing", "problem": None}


@each_input
def test_each_gpu_gets_the_expected_status_and_conclusion(doctor, expected):
    results = {gpu: doctor(expected, gpu) for gpu in GPUS}
    assert {gpu: each.exit_code for gpu, each in results.items()} == {gpu: int(gpu in expected.fails) for gpu in GPUS}
    for gpu, words in expected.named:
        assert words in " ".join(results[gpu].stdout.split("\n\n")[0].split())
    assert max(len(each.stdout.splitlines()) for each in results.values()) <= SCREEN_LINES
    report = json.loads(doctor(expected, "H100", "--json").stdout)
    assert report["binaries"]
    assert (report["skipped"], report["unread"]) == ([], [])


@pytest.mark.parametrize(
    "expected", [each for each in (*WHEELS, *ENVIRONMENTS) if each.guards], ids=lambda each: each.name
)
def test_the_guards_are_in_the_packages_source(expected):
    root = expected.path if expected.path.is_dir() else zipfile.Path(expected.path)
    for name, words in expected.guards:
        assert words in (root / name).read_text(encoding="utf-8")


@pytest.mark.parametrize(("gpu", "status"), [("H100", 0), ("RTX 5090", 1)])
def test_with_no_argument_it_reads_vllms_whole_environment(tmp_path, gpu, status):
    variables = {**os.environ, "PYTHONPATH": str(ROOT / "src"), "HOME": str(tmp_path), "JITCACHE_DIR": str(tmp_path)}
    command = [DOWNLOADS / "vllm/bin/python", "-m", "jitcache", "doctor", "--arch", gpu, "--driver=580", "--json"]
    finished = subprocess.run(command, env=variables, capture_output=True)
    assert finished.returncode == status
    assert {"torch", "vllm", "cuDNN"} <= {each["project"] for each in json.loads(finished.stdout)["binaries"]}
