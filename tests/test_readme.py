"""The README's code blocks, run as they are written. An emulated GPU stands in for the reader's."""

import os
import re
import subprocess
import sys

from support import ROOT, clone

README = (ROOT / "README.md").read_text()
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", README, re.MULTILINE | re.DOTALL)
TEST_COMMAND = "make test\n"


def run(language, code, cwd, **variables):
    interpreter = {"sh": ["bash", "-e"], "python": ["python"]}[language]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    finished = subprocess.run([*interpreter, "-c", code], cwd=cwd, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def test_each_block_runs_in_a_new_environment_and_prints_what_it_says(tmp_path):
    checkout, environment = clone(tmp_path / "jitcache"), tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    variables = {"PATH": f"{environment}/bin:{os.environ['PATH']}", "PYTHONPATH": ""}
    for language, code in BLOCKS:
        if code != TEST_COMMAND:
            # pip's settings are in the real home. The Python blocks must need no variable.
            own = {"JITCACHE_EMULATE": "L4"} if "pip" in code else {"HOME": tmp_path}
            printed = run(language, code, checkout, **variables, **own)
            assert language != "python" or printed.splitlines() == re.findall(r"print\(.*# (.*)", code)
    assert list((tmp_path / "kernels").rglob("*.entry"))


def test_the_test_command_is_on_the_first_screen_and_is_the_one_that_ci_runs():
    assert README[: README.index(TEST_COMMAND)].count("\n") < 30
    assert TEST_COMMAND.strip() in (ROOT / ".ci/run").read_text()
    one_test = "-n 0 tests/test_docs.py -k operators.md"
    assert "1 passed" in run("sh", TEST_COMMAND, ROOT, ARGS=one_test, MAKEFLAGS="")
