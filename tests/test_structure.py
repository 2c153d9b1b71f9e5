"""Rules of docs/architecture.md that import-linter cannot state, and what a user's type checker sees."""

import ast
import re

from support import ROOT, finish, start

PACKAGE = ROOT / "src/jitcache"
SOURCES = sorted(PACKAGE.rglob("*.py"))


def test_only_the_choice_of_platform_knows_of_the_emulator():
    folders = [*(PACKAGE / name for name in ("runtime", "ops", "compat", "integrations")), ROOT / "src/fastpath"]
    files = [path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".c", ".h")]
    knowing = [path.name for path in files if re.search(r"emulat|stand-in|rehears", path.read_text(), re.IGNORECASE)]
    assert knowing == ["platform.py"]


def test_the_lowest_layer_names_nothing_above_it():
    assert "jitcache" not in (PACKAGE / "process.py").read_text()


def test_no_package_uses_anothers_underscored_names():
    defined, used = {}, set()
    for path in SOURCES:
        package = path.relative_to(PACKAGE).parts[0]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined.setdefault(node.name, set()).add(package)
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                defined.setdefault(getattr(node, "id", None) or node.attr, set()).add(package)
            elif isinstance(node, ast.Attribute | ast.alias):
                used.add((getattr(node, "attr", None) or node.name, package))
    private = {
        (name, package) for name, package in used if re.match(r"_[^_]", name) and name in defined and name != "_replace"
    }
    assert len(private) > 100
    assert sorted((name, package) for name, package in private if package not in defined[name]) == []


def test_a_type_checker_knows_the_operators_and_the_classes(write, tmp_path):
    program = """\
import jitcache
from jitcache import Artifact, Kernel, Operator, ops
kernel: Kernel = jitcache.from_source("")
artifact: Artifact = kernel.compile("sm_90")
operator: Operator[..., object] = ops.rmsnorm
ops.rmsnorm(1, 2, eps=0.5)
kernel[1, 1](2)
ops.rmsnrom(1, 2)
ops.rmsnorm(1, 2, epsilon=0.5)
ops.silu_and_mul()
ops.flash_attn_varlen_func(1, 2, 3, 4, 5, 6, causal="yes")
artifact.cubin.upper().encode()
jitcache.gett("rmsnorm")
"""
    command = (
        "-m",
        "mypy",
        "--config-file",
        ROOT / "pyproject.toml",
        "--cache-dir",
        tmp_path,
        write("user.py", program),
    )
    printed = finish(start(*command), status=1).stdout
    assert sorted(set(map(int, re.findall(r"user\.py:(\d+): error", printed)))) == list(range(8, 14))
