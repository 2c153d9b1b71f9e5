import os
import pty
import shutil
import subprocess
import sys
import zipfile

import pytest
from click.testing import CliRunner
from support import cli, cli_json, entry_files, origins
from support.binaries import container, library, windows_library

from jitcache.cli import doctor
from jitcache.runtime import fastpath


def verdicts(report):
    return {os.path.basename(each["path"]): each["verdict"] for each in report["binaries"]}


def on_path(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


@pytest.fixture
def site(tmp_path, write):
    library(tmp_path / "site/vllm/_C.abi3.so", "75 80 90 100", "90a")
    library(tmp_path / "site/vllm/_moe_C.abi3.so", "80 ptx90")
    library(tmp_path / "site/vllm/plain.so")
    write("site/vllm/__init__.py", "raise SystemExit('imported')")
    return tmp_path / "site"


def test_the_text_leads_with_the_conclusion_and_says_what_run_replaces(site):
    printed = cli("doctor", "vllm", "--arch", "RTX 5090", status=1, PYTHONPATH=on_path(site)).stdout
    assert printed.startswith("1 of 2 CUDA binaries is needed and cannot run on sm_120.\n- vllm (_C.abi3.so)")
    for part in ("replaces its norms", "does not replace quantised", "NVRTC 12.9 built a cubin for sm_120"):
        assert part in " ".join(printed.split())
    assert str(site) not in printed
    printed = cli("doctor", site, "--arch", "A100", "--all").stdout
    assert printed.startswith("Nothing is missing for sm_80")
    assert f"{site}/vllm/_C.abi3.so" in printed
    assert "1 of 2 units are specialised" in printed


@pytest.mark.parametrize("is_built", [True, False])
def test_a_missing_c_extension_is_named(site, monkeypatch, is_built):
    monkeypatch.setattr(fastpath, "available", is_built)
    result = CliRunner().invoke(doctor.command, [str(site), "--arch=80"])
    assert result.exit_code == 0
    assert ("Reinstall jitcache with a C compiler" in result.output) != is_built


def test_a_terminal_gets_colour(site):
    ours, theirs = pty.openpty()
    variables = {**os.environ, "TERM": "xterm", "NO_COLOR": "", "PYTHONIOENCODING": "utf-8"}
    subprocess.run([sys.executable, "-m", "jitcache", "doctor", site, "--arch=120"], stdout=theirs, env=variables)
    printed = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert printed.startswith("\x1b[31m")
    assert "\x1b[31m\x1b[1mfails" in printed


def test_a_driver_newer_than_the_table_raises_no_alarm(write):
    path = write("k/libk.so", container("ptx80", ptx=(9, 7)))
    assert cli_json("doctor", path, "--arch=120", "--driver=640.1")["driver_is_lower_bound"]
    assert cli_json("doctor", path, "--arch=120", "--driver=616.64", status=1)["driver"] == "13.4"


def test_windows_wheels_and_programs_are_read(site, tmp_path):
    (tmp_path / "bin").mkdir()
    with zipfile.ZipFile(tmp_path / "bin/engine-1-py3-none-win_amd64.whl", "w") as archive:
        archive.writestr("engine/engine.dll", windows_library("75 86"))
        archive.write(site / "vllm/_C.abi3.so", "engine/tool")
    shutil.copy(site / "vllm/_C.abi3.so", tmp_path / "bin/server-1.2")
    (tmp_path / "bin/LICENSE").write_text("MZ is not enough")
    report = cli_json("doctor", tmp_path / "bin", "--arch=120", status=1)
    assert verdicts(report) == dict.fromkeys(["engine.dll", "tool", "server-1.2"], "missing")
    assert not report["skipped"]


def test_a_wheel_gives_the_same_as_its_folder(site, tmp_path):
    with zipfile.ZipFile(wheel := tmp_path / "vllm-1-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in site.rglob("*.*"):
            archive.write(path, path.relative_to(site))
    for wanted in (wheel, site):
        report = cli_json("doctor", wanted, "--arch", "120", status=1)
        assert verdicts(report) == {"_C.abi3.so": "missing", "_moe_C.abi3.so": "ptx"}
        assert [(each["sass"], each["ptx"]) for each in report["binaries"] if "_moe" in each["path"]] == [
            (["sm_80"], ["sm_90"])
        ]


def test_the_environment_includes_other_libraries_jit_caches_and_is_judged_for_its_gpus(site, tmp_path):
    library(tmp_path / "home/.cache/flashinfer/90a/cached_ops/norm/norm.so", "80")
    library(tmp_path / "extensions/fused/fused.so", "90")
    variables = {
        "HOME": tmp_path / "home",
        "TORCH_EXTENSIONS_DIR": tmp_path / "extensions",
        "JITCACHE_EMULATE": "sm_90",
    }
    report = cli_json("doctor", status=1, PYTHONPATH=on_path(site), **variables)
    assert {"_C.abi3.so": "ok", "norm.so": "missing", "fused.so": "ok"}.items() <= verdicts(report).items()
    assert "sm_90" in report["gpus"][0]


def test_where_torch_lacks_the_gpu_it_says_which_build_would(tmp_path):
    path = library(tmp_path / "torch/lib/libtorch_cuda.so", "75 80 90")
    assert "cannot fix that. Install its cu126" in " ".join(
        cli("doctor", path, "--arch", "P100", status=1).stdout.split()
    )


@pytest.mark.parametrize(
    ("cuda", "status", "used"), [("12.8", 0, "libbnb_cuda128.so"), ("11.8", 1, "libbnb_cuda118.so")]
)
def test_of_one_library_for_each_cuda_version_torchs_is_judged(tmp_path, write, cuda, status, used):
    write("site/torch/version.py", f"cuda: Optional[str] = '{cuda}'")
    for version, units in (("118", "80 90"), ("128", "80 120"), ("130", "80 90")):
        library(tmp_path / f"site/bnb/libbnb_cuda{version}.so", units)
    report = cli_json("doctor", "bnb", "--arch", "120", status=status, PYTHONPATH=on_path(tmp_path / "site"))
    assert (list(verdicts(report)), len(report["unused"])) == ([used], 2)


def test_a_truncated_or_foreign_file_is_named_and_an_unread_input_is_no_all_clear(site, write):
    wrong = [
        write("site/vllm/cut.so", (site / "vllm/_C.abi3.so").read_bytes()[:5000]),
        write("site/vllm/empty.so", ""),
        write("notes.txt", "text"),
        write("a.whl", "no zip"),
    ]
    assert "Not read, and so not judged: cut.so, empty.so" in cli("doctor", site, "--arch", "90").stdout
    inputs = [*wrong[2:], write("sources/k.cu", "").parent]
    report = cli_json("doctor", site, *inputs, "--arch", "90", status=1)
    assert [each["input"] for each in report["unread"]] == list(map(str, inputs))
    assert sorted(each["path"] for each in report["skipped"]) == sorted(map(str, wrong))
    assert len(report["binaries"]) == 2


def test_it_reports_damage_in_the_cache_and_a_missing_compiler(site, cache, tmp_path):
    origins(1)
    os.truncate(entry_files(cache)[0], 9)
    printed = cli("doctor", site, "--arch", "90", JITCACHE_NVRTC=tmp_path / "none").stdout
    assert "1 damaged" in printed
    assert "pip install nvidia-cuda-nvrtc-cu12" in printed


def test_wrong_usage_and_no_gpu(site):
    assert "nor an installed package" in cli("doctor", "no-such-thing", "--arch", "90", status=2).stderr
    assert "--driver takes" in cli("doctor", site, "--arch", "90", "--driver", "new", status=2).stderr
    assert "--arch" in cli("doctor", site, status=1, CUDA_VISIBLE_DEVICES="").stdout.splitlines()[0]
