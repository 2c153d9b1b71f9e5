"""`jitcache guard` hides host code from NVRTC, hides nothing else, and changes nothing for nvcc."""

import codecs
import os
import re
import resource
import subprocess
import textwrap

import pytest
import torch
from click.testing import CliRunner
from support import ROOT, cli, finish, start
from support.devices import on
from support.ptx import pinned_nvcc

import jitcache
from jitcache.cli import main
from jitcache.compiler import guards

OPEN, CLOSE = "#ifndef __CUDACC_RTC__", "#endif"
KERNEL = "__global__ void k(float* x) { *x = 1; }\n"
LAUNCH = "void launch(float* x) { k<<<1, 1>>>(x); }\n"

# A line of `[` or `]` marks where a guard opens or closes. The command is given each text without those lines.
CASES = {
    "includes": """
        #include <cuda_runtime.h>
        [
        #include <arpa/inet.h>
        #include <variant>  // a remark
        ]
        #include <stdint.h>
        #ifdef ELSEWHERE
        [
        #include <iostream>
        ]
        #endif
    """,
    "callers, instantiations and comments": """
        template <class T> __global__ void fill(T* x) {}

        [
        // Starts it.
        template <class T, int N = (2 > 1)>
        void start(T* x) { fill<<<1, N>>>(x); }
        template void start<float>(float*);
        /* Two
           lines. */
        extern int again(float* x) try { return start(x), 0; } catch (...) { return 1; }
        ]
        constexpr int twice(int n) { return 2 * n; }
    """,
    "a launcher with its kernel's name": """
        namespace ops { extern "C++" {
        __global__ void norm(float* x) {}
        [
        void norm(float* x, cudaStream_t stream) { norm<<<1, 1, 0, stream>>>(x); }
        ]
        } }
    """,
    "members": """
        [
        #include <vector>
        ]
        struct Params {
          float* data;
          int size{0};
        [
          explicit Params(std::vector<float>& host) : data{host.data()}, size(host.size()) {}
          ~Params() { cudaFree(data); }
          static constexpr std::vector<int>* kNone = nullptr;
        ]
         public:
          __device__ float first() const { return data[0]; }
        };
        __global__ void read(const Params* p, float* x) { *x = p->first(); }
    """,
    "types and variables": """
        [
        #include <sys/time.h>
        #include <string>
        typedef struct { timeval started; } Timer;
        struct Profile { Timer timer; };
        static std::string name = "a } b";
        namespace fs = std::literals;
        using namespace std::literals;
        ]
        struct Plain { int x; };
        [
        class Pool {
          std::mutex lock;
          Pool& operator=(const Pool&) = delete;
        };
        ]
    """,
    "macros": """
        #define HD __host__ __device__
        #define CHECK(x) if (!(x)) throw 1
        #define BEGIN namespace lib {
        #define END }
        #define LAUNCHER(name) void name(float* x) { k<<<1, 1>>>(x); }
        BEGIN
        HD float half_of(float x) { return x / 2; }
        [
        LAUNCHER(first)
        LAUNCHER(second);
        void checked(int x) { CHECK(x); }
        ]
        END
    """,
    "a macro that a host function defines": """
        [
        void launch(float* x) {
        #define BLOCKS 4
        ]
        #if 1
        #define WIDTH 32
        #endif
        [
          k<<<BLOCKS, WIDTH>>>(x);
        }
        ]
        __global__ void later(int* x) {
        #ifdef WIDTH
          *x = 1;
        #endif
        }
    """,
    "branches that each open the function": """
        #if 0
        it's not { code
        #endif
        #ifdef WIDE
        [
        void launch(double* x) {
        ]
        #else
        [
        void launch(float* x) {
        ]
        #endif
        [
          k<<<1, 1>>>(x);
        }
        ]
        __device__ int after;
    """,
    "branches that each close the namespace, or the function": """
        namespace lib {
        #ifdef OLD
        }
        #else
        __global__ void fast() {}
        }
        [
        void launch(float* x) {
        ]
        #ifdef TWICE
        [
          k<<<2, 1>>>(x); }
        ]
        #else
        [
          k<<<1, 1>>>(x); }
        ]
        #endif
        #endif
    """,
    "a device lambda": """
        template <class F> __global__ void each(F f) { f(); }
        [
        void run() { each<<<1, 1>>>([] __device__() {}); }
        ]
    """,
    "a registry of launchers": """
        template <int N> struct Traits { static constexpr int kThreads = N; };
        template <class Config> __global__ void run(int* x) { *x = Config::kThreads; }
        [
        using Launcher = std::function<void(int*)>;
        extern Launcher registered;
        ]
        template <int N> struct Registrar {
        [
          Registrar(Launcher launcher) { registered = launcher; }
        ]
        };
        #define REGISTER(N) void run_##N(int* x) { run<Traits<N>><<<1, N>>>(x); } static Registrar<N> at_##N(run_##N)
        [
        REGISTER(32);
        ]
    """,
    "helpers that are written for NVRTC alone": """
        float exit(float x) { return x; }
        float leave(float x) { return exit(x); }
        [
        int main() { k<<<1, 1>>>(0); }
        ]
    """,
}


def forms(case):
    """The text without its guards, and with them."""
    lines = (KERNEL + textwrap.dedent(case)).splitlines(keepends=True)
    marks = {"[\n": f"{OPEN}\n", "]\n": f"{CLOSE}\n"}
    return "".join(line for line in lines if line not in marks), "".join(marks.get(line, line) for line in lines)


def guard(*arguments, status=0):
    result = CliRunner().invoke(main, ["guard", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.mark.parametrize("case", CASES)
def test_the_guards_are_just_these_and_a_second_run_adds_none(case, write):
    before, after = forms(CASES[case])
    path = write("k.cu", before)
    guard("--write", path)
    assert path.read_text() == after
    assert jitcache.get(path, entry="k").compile(80).cubin
    assert guard(path).stdout == ""


@pytest.mark.downloads
def test_nvcc_compiles_the_results(write, tmp_path):
    """Each is in a namespace of its own, after the includes of all."""
    texts = [forms(case)[1].replace("int main", "int start") for name, case in CASES.items() if name != "includes"]
    includes = "".join(f"#include <{name}>\n" for name in ("functional", "mutex", "vector", "string", "sys/time.h"))
    path = write("all.cu", includes + "".join(f"namespace case{n} {{\n{text}}}\n" for n, text in enumerate(texts)))
    subprocess.run([pinned_nvcc(12), "-arch=sm_80", "-ptx", "--extended-lambda", "-w", path], cwd=tmp_path, check=True)


def test_the_diff_covers_each_header_and_applies_and_no_file_changes_without_write(write, tmp_path, monkeypatch):
    files = {
        write("my include/timer.h", "#pragma once\n#include <chrono>\nstruct Timer { std::chrono::seconds t; };"),
        write("my include/clean.h", "#if 0\n#include <vector>\n#endif\n"),
        write("util.h", '#include "timer.h"\n#include "clean.h"\nint measure(Timer* timer);\n'),
        write("a.cu", f'#include "util.h"\n{KERNEL}{LAUNCH}'),
        write("b.cu", f'#include "util.h"\n{KERNEL}int twice() {{ return 2 * measure(0); }}'),
    }
    before = {path: path.read_bytes() for path in files}
    monkeypatch.chdir(tmp_path)
    diff = cli("guard", "a.cu", "b.cu", "-I", "my include").stdout
    assert {path: path.read_bytes() for path in files} == before
    subprocess.run(["git", "apply"], input=diff, text=True, check=True)
    assert {path.name for path in files if path.read_bytes() != before[path]} == {"timer.h", "util.h", "a.cu", "b.cu"}
    assert guard("a.cu", "b.cu", "-I", "my include").stderr == "No guard is needed.\n"


@on(89)
def test_an_extension_keeps_its_specialisation_and_its_sum(device, write):
    path = write("total.cu", """
        #include <torch/extension.h>
        using torch::Tensor;
        template <class T> struct Wide { using type = T; };
        template <> struct Wide<c10::Half> {
          using type = float;
          static constexpr at::ScalarType kType = at::kFloat;
        };
        template <class T> __global__ void total(float* out, const T* x, int n) {
          typename Wide<T>::type sum = 0;
          for (int i = 0; i < n; ++i) sum += x[i];
          *out = sum;
        }
        void run(Tensor out, Tensor x) { total<<<1, 1>>>(out.data_ptr<float>(), x.data_ptr<at::Half>(), x.numel()); }
        TORCH_LIBRARY(lib, m) { m.def("run", &run); }
    """)  # fmt: skip
    guard("--write", path)
    out, x = device.put(torch.zeros(1)), device.put(torch.full((9,), 511, dtype=torch.float16))
    jitcache.get(path, entry="total<c10::Half>")[1, 1](out, x, 9)
    assert out.item() == 9 * 511  # float16 cannot hold it


# Each has an error in something that a kernel can reach. Hidden, it would leave the kernel to another definition.
REACHABLE = {
    "a specialisation": """
        template <class T> struct Wide { T sum; };
        template <> struct Wide<short> { float sum; oops_t more; };
        template <class T> __global__ void use() { Wide<T> wide; }""",
    "a specialisation behind a macro": """
        template <class T> struct Wide {};
        template <> struct Wide<short> : oops {};
        #define SUM(T) Wide<T>
        template <class T> __global__ void use() { SUM(T) wide; }""",
    "a specialisation that only a launcher's traits name": """
        template <class T> constexpr int kWidth = 1;
        template <> constexpr int kWidth<short> = oops;
        template <class T> struct Traits { static constexpr int kItems = kWidth<T>; };
        template <class Config> __global__ void use(int* x) { *x = Config::kItems; }
        [
        void launch() { use<Traits<short>><<<1, 1>>>(0); }
        ]""",
    "a specialisation that a macro declares": """
        template <class T> struct Wide {};
        #define WIDEN(T) template <> struct Wide<T> { oops sum; };
        WIDEN(short)
        template <class T> __global__ void use() { Wide<T> wide; }""",
    "a specialisation of a library's template": """
        #include <cuda/std/limits>
        struct Fixed {};
        template <> class cuda::std::numeric_limits<Fixed> : oops {};""",
    "an overload": """
        float pick(float x) { return x; }
        float pick(int x) { return oops; }
        template <class T> __global__ void use(T* x) { *x = pick(*x); }""",
    "an operator": """
        struct Fixed { operator float() const; };
        float operator+(Fixed, Fixed) { return oops; }""",
    "a field": """
        struct Params { oops_t handle; int size; };
        __global__ void use(Params p) {}""",
    "a virtual function": """
        struct Params { virtual void run() { oops(); } int size; };
        __global__ void use(Params* p) {}""",
    "a constant that shadows another": """
        constexpr int kWidth = 1;
        namespace inner {
        constexpr int kWidth = oops();
        __global__ void use(int* x) { *x = kWidth; }
        }""",
    "a function that a library's macro marks": """
        #include <cuda/std/cstddef>
        _CCCL_DEVICE int helper() { return oops; }""",
    "a header that was not found": '#include "oops.h"',
}


@pytest.mark.parametrize("case", REACHABLE)
def test_what_device_code_can_depend_on_is_reported_and_not_guarded(case, write):
    before, after = forms(REACHABLE[case] + "\n")
    path = write("k.cu", before)
    assert "oops" in guard("--write", path, status=1).stderr
    assert path.read_text() == after


@pytest.mark.parametrize(
    "host",
    [
        "__host__ int size() { return 1; }",
        'extern "C" { void make(void** p) { cudaMalloc(p, 4); } }',
        "int elsewhere(); int size = elsewhere();",
        "int elsewhere(); int here() { return elsewhere(); }",
        "#include <memory.h>",
        "#include <thrust/device_vector.h>",
    ],
)
def test_after_one_run_a_kernel_compiles_with_the_layout_of_its_struct(host, write):
    path = write("k.cu", f"struct Params {{ float* x; }};\n__global__ void k(Params p) {{ *p.x = 1; }}\n{host}\n")
    guard("--write", path)
    assert jitcache.get(path).compile(80).cubin


def test_a_header_of_the_users_with_a_host_headers_name_is_kept(write):
    write("memory.h", "#define WIDTH 32\n")
    before, after = forms(f'#include "memory.h"\n[\n{LAUNCH}]\n')
    guard("--write", path := write("k.cu", before))
    assert path.read_text() == after


def test_installed_headers_are_not_edited(write):
    header = write("site-packages/lib/include/lib.h", "#include <vector>\n")
    path = write("k.cu", f"#include <lib.h>\n{KERNEL}")
    assert "lib.h:1" in guard("--write", path, "-I", header.parent, status=1).stderr
    assert header.read_text() == "#include <vector>\n"
    folder = write("include/torch/extension.h", "#include <vector>").parents[1]
    assert f"Drop {folder} from include_dirs" in guard(path, "-I", folder, status=1).stderr


def test_code_that_shares_a_line_is_put_on_its_own(write):
    path = write("k.cu", f"{KERNEL.strip()} {LAUNCH.strip()} __device__ int after; /* a\nb */")
    guard("--write", path)
    assert path.read_text() == f"{KERNEL.strip()} \n{OPEN}\n{LAUNCH}{CLOSE}\n __device__ int after; /* a\nb */"


def test_defines_and_the_architecture_choose_the_branches(write):
    path = write("k.cu", f"{KERNEL}#if WIDTH == 3 && __CUDA_ARCH__ == 900\nhost_t value;\n#endif\n")
    assert OPEN not in guard(path, "-DWIDTH=3").stdout
    assert OPEN in guard(path, "-DWIDTH=3", "--arch", "H100").stdout


SAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "Latin-1": lambda text: text.encode("latin-1"),
    "GBK": lambda text: text.replace("é", "乗").encode("gbk"),  # its second byte is a backslash's
    "UTF-16": lambda text: codecs.BOM_UTF16_BE + text.replace("\n", "\r\n").encode("utf-16-be"),
    "no last newline": lambda text: text.rstrip().encode(),
    "mixed endings": lambda text: text.replace("1; }\n", "1; }\r\n").replace("é\n", "é\r\n").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_stays_as_it_was_saved(form, tmp_path):
    text = "{0}#include <vector>\n{1}// café\n" + KERNEL.replace("{", "{{").replace("}", "}}") + "\f\n{0}{2}{1}"
    (path := tmp_path / "k.cu").write_bytes(SAVED[form](text.format("", "", LAUNCH)))
    guard("--write", path)
    assert path.read_bytes() == SAVED[form](text.format(f"{OPEN}\n", f"{CLOSE}\n", LAUNCH))


def test_a_file_that_is_cut_short_is_refused(write):
    assert "cut short" in guard(write("k.cu", (KERNEL + LAUNCH).encode("utf-16")[:-1]), status=1).stderr


def test_a_link_stays_a_link_and_its_file_keeps_its_mode_and_owner(write, tmp_path):
    path = write("real/k.cu", KERNEL + LAUNCH)
    path.chmod(0o750)
    owner = (4321, 4321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    (link := tmp_path / "link.cu").symlink_to(path)
    guard("--write", link, path)
    assert link.is_symlink()
    assert path.read_text().count(OPEN) == 1
    assert (path.stat().st_mode & 0o777, path.stat().st_uid, path.stat().st_gid) == (0o750, *owner)


@pytest.mark.parametrize("trouble", ["read-only", "changed meanwhile", "File too large"])
def test_if_one_file_cannot_be_written_none_is(trouble, write, monkeypatch):
    first, second = write("src/a.cu", KERNEL + LAUNCH), write("src/b.cu", KERNEL + LAUNCH + "\n" * 5000)
    find, limits = guards.guard, resource.getrlimit(resource.RLIMIT_FSIZE)

    def find_and_make_trouble(*arguments):
        outcome = find(*arguments)
        if trouble == "read-only":
            second.chmod(0o444)
        elif trouble == "changed meanwhile":
            second.write_text("// an edit")
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        return outcome

    monkeypatch.setattr(guards, "guard", find_and_make_trouble)
    try:
        message = guard("--write", first, second, status=1).stderr
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert trouble in message
    assert OPEN not in first.read_text() + second.read_text()
    assert sorted(first.parent.iterdir()) == [first, second]


def test_the_porting_guide_runs_as_written(write, tmp_path, monkeypatch):
    guide = (ROOT / "docs/porting.md").read_text()
    (source, block), (command, *_), (*package, _, _, tests) = (
        re.findall(rf"```{language}\n(.*?)```", guide, re.DOTALL) for language in ("cuda", "sh", "python")
    )
    monkeypatch.chdir(tmp_path)
    path = write("mylib/kernels/square.cu", source)
    guard(*command.split()[2:])
    path.write_text(block + path.read_text())
    write("mylib/__init__.py", "\n".join(package))
    at_half = "\n    assert mylib.square(torch.tensor([3.0], dtype=torch.float16, device=device)).item() == 9"
    assert "3 passed" in finish(start("-m", "pytest", "-q", write("test_square.py", tests + at_half))).stdout
