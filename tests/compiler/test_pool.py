import contextlib
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import FILL, numbered, python, start_python, wait_until

import jitcache
from jitcache import CompileError, process
from jitcache.compiler import pool
from jitcache.compiler.pool import state

ENDLESS = """
template <int N, class T> struct A { static const int v = A<N - 1, T*>::v + A<N - 1, T const*>::v; };
template <class T> struct A<0, T> { static const int v = 1; };
__global__ void k(int* out) { *out = A<40, int>::v; }
"""
SLOW = "__global__ void k(float* x) {" + "*x = sinf(*x);" * 60 + "}"
GREEDY = "#define A0 1 +\n" + "".join(f"#define A{n + 1} A{n} A{n}\n" for n in range(30))
GREEDY += "#define SAME(x) x\n__global__ void k(int* out) { *out = SAME(A30) 1; }"


def workers_of(pid):
    children = [int(each) for task in Path(f"/proc/{pid}/task").iterdir() for each in read(task / "children").split()]
    return [child for child in children if "libnvrtc" in read(Path(f"/proc/{child}/maps"))]


def read(path):
    try:
        return path.read_text()
    except OSError:
        return ""


@pytest.fixture(autouse=True)
def no_workers():
    pool.stop_idle()
    yield
    pool.stop_idle()


def test_one_worker_serves_many_compiles_even_after_its_thread_ends():
    thread = threading.Thread(target=jitcache.from_source(FILL).compile, args=[80])
    thread.start()
    thread.join()
    first = workers_of(os.getpid())
    jitcache.from_source(FILL).compile(90)
    assert len(first) == 1
    assert workers_of(os.getpid()) == first


def test_a_runaway_compile_is_stopped_at_the_time_limit():
    jitcache.configure(compile_timeout=0.5)
    with pytest.raises(CompileError, match=r"(?s)took over 0.5 s.*JITCACHE_COMPILE_TIMEOUT"):
        jitcache.from_source(ENDLESS).compile(80)
    assert workers_of(os.getpid()) == []


def test_a_runaway_compile_is_stopped_at_the_memory_limit(monkeypatch):
    monkeypatch.setattr(pool, "MEMORY_LIMIT", 250 << 20)
    with pytest.raises(CompileError, match="250 MiB"):
        jitcache.from_source(GREEDY).compile(80)
    assert jitcache.from_source(FILL).compile(80).cubin


def test_a_crash_of_the_compiler_is_an_error_and_the_next_compile_works():
    def crash_every_worker():
        """One that dies before it is given the job is just replaced, so two crashes may not be enough."""
        while not finished.wait(0.01):
            for worker in workers_of(os.getpid()):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(worker, signal.SIGSEGV)

    finished = threading.Event()
    (crasher := threading.Thread(target=crash_every_worker)).start()
    try:
        with pytest.raises(CompileError, match=r"killed NVRTC 12\.9 twice \(Segmentation fault\)"):
            jitcache.from_source(ENDLESS).compile(80)
    finally:
        finished.set()
        crasher.join()
    assert jitcache.from_source(FILL).compile(80).cubin


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_worker_that_is_signalled_in_a_compile_is_replaced(number):
    killer = threading.Thread(target=lambda: os.kill(wait_until(lambda: workers_of(os.getpid()))[0], number))
    killer.start()
    assert jitcache.from_source(SLOW).compile(80).cubin
    killer.join()


def test_the_worker_does_not_outlive_a_killed_parent():
    with start_python(f"jitcache.from_source({ENDLESS!r}).compile(80)") as parent:
        (worker,) = wait_until(lambda: workers_of(parent.pid))
        parent.kill()
    assert wait_until(lambda: not read(Path(f"/proc/{worker}/maps")), seconds=10)


def test_a_forked_child_compiles_with_a_worker_of_its_own():
    code = f"""
        kernel = jitcache.from_source({FILL!r})
        kernel.compile(80)
        child = os.fork()
        targets = [str(kernel.compile(sm).target) for sm in ((86, 89) if child else (90, 120))]
        if not child:
            sys.exit(targets != ["sm_90", "sm_120"])
        print(json.dumps([targets, os.waitpid(child, 0)[1], kernel.compile(75).origin]))
    """
    assert python(code) == [["sm_86", "sm_89"], 0, "compiled"]


def test_running_out_of_file_descriptors_gets_our_error():
    code = """
        import resource
        from jitcache.compiler import pool
        jitcache.from_source("__global__ void first() {}").compile(89)
        pool.stop_idle()
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        try: jitcache.from_source("__global__ void second() {}").compile(89)
        except jitcache.ToolchainError as error: print(json.dumps(str(error)))
    """
    assert "Too many open files" in python(code)


@pytest.mark.parametrize("error", [TimeoutError, ConnectionError])
def test_an_error_from_the_callers_signal_handler_passes_through_a_compile(error):
    def handler(*_):
        raise error("the caller's")

    def signal_in_the_compile():
        """Only once the caller waits: Python drops an error that a handler raises inside a GC callback."""
        caller = threading.main_thread().ident
        wait_until(lambda: sys._current_frames()[caller].f_code is pool.Worker._wait.__code__)
        signal.pthread_kill(caller, signal.SIGUSR1)

    jitcache.from_source(FILL).compile(80)
    before = signal.signal(signal.SIGUSR1, handler)
    threading.Thread(target=signal_in_the_compile).start()
    try:
        with pytest.raises(error, match="the caller's"):
            jitcache.from_source(ENDLESS).compile(80)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not state.compiling


def test_no_step_of_handing_a_job_to_a_worker_swallows_the_callers_timeout():
    """A signal's handler can run after any C call, so raise after each in turn, up to the one that sends the job."""
    code = """
        from jitcache.compiler.pool import state

        def alarm(frame, event, function):
            if event == "c_return" and state.compiling:
                calls.append(function.__name__)
                if len(calls) == step + 1: raise TimeoutError("the caller's")

        swallowed = []
        for step in range(100):
            kernel, calls = jitcache.from_source("__global__ void k(int* out) { *out = %d; }" % step), []
            kernel.compile(80)  # leaves an idle worker
            sys.setprofile(alarm)
            try: kernel.compile(86)
            except TimeoutError: pass
            else: swallowed.append(calls[step])
            if calls[step] == "send": break
        print(json.dumps([swallowed, calls[step]]))
    """
    assert python(code) == [[], "send"]


def test_workers_that_died_while_idle_are_passed_over():
    jitcache.from_source(FILL).compile(80)
    ((toolchain, idle),) = state.idle_workers.items()
    (alive,) = idle
    for _ in range(2):
        idle.append(pool.Worker(toolchain))
        idle[-1].process.kill()
        os.waitid(os.P_PID, idle[-1].process.pid, os.WEXITED | os.WNOWAIT)
    assert jitcache.from_source(FILL).compile(90).origin == "compiled"
    assert idle == [alive]


def test_many_threads_that_miss_share_a_few_workers(monkeypatch):
    monkeypatch.setattr(process, "MAX_WORKERS", 2)
    barrier = threading.Barrier(10)

    def work(kernel):
        barrier.wait()
        return kernel.compile(80).origin

    with ThreadPoolExecutor(10) as threads:
        assert list(threads.map(work, map(numbered, range(10)))) == ["compiled"] * 10
        assert len(workers_of(os.getpid())) <= 2


def test_an_explicit_number_of_jobs_gets_that_many_workers_and_ctrl_c_stops_them_all(write, cache):
    code = f"""
        import signal
        from jitcache import cli, process
        signal.signal(signal.SIGINT, signal.default_int_handler)
        process.MAX_WORKERS = 1
        cli.main(["warmup", {str(write("k.cu", ENDLESS))!r}, "--arch", "80,86,89,90", "-j3"])
    """
    with killed_at_last(start_python(code)) as parent:
        wait_until(lambda: len(workers_of(parent.pid)) == len(list(cache.rglob("*.lock"))) == 3)
        workers = workers_of(parent.pid)
        parent.send_signal(signal.SIGINT)
        assert parent.communicate(timeout=30)[1].strip() == "Aborted!"
    assert not any(Path(f"/proc/{worker}").exists() for worker in workers)
    assert list(cache.rglob("*.lock")) == []


def test_an_interrupted_warmup_leaves_nothing_running_in_a_process_that_goes_on(cache):
    code = f"""
        import signal
        from jitcache.aot import warmup
        signal.signal(signal.SIGINT, signal.default_int_handler)
        warmup.default_workers = lambda: 2
        try:
            jitcache.warmup(jitcache.from_source({ENDLESS!r}), arch=[80, 86, 89])
        except KeyboardInterrupt:
            print(flush=True)
        input()
        print(json.dumps(jitcache.from_source({FILL!r}).compile(80).origin))
    """
    with killed_at_last(start_python(code)) as parent:
        wait_until(lambda: len(list(cache.rglob("*.lock"))) == 2)
        parent.send_signal(signal.SIGINT)
        parent.stdout.readline()
        wait_until(lambda: not workers_of(parent.pid) and not list(cache.rglob("*.lock")), seconds=10)
        assert parent.communicate("\n", timeout=30) == ('"compiled"\n', "")


@contextlib.contextmanager
def killed_at_last(child):
    with child:
        try:
            yield child
        finally:
            child.kill()


@pytest.mark.parametrize("executable", ["/bin/false", "", None])
def test_an_embedded_interpreter_compiles_with_the_python_that_it_was_built_from(monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    assert jitcache.from_source(FILL).compile(80).cubin


@pytest.mark.parametrize("script", ["exit 2", "echo usage: server [options]", "exec sleep 60", None])
def test_without_any_python_the_error_names_the_executable(monkeypatch, write, tmp_path, script):
    (host := write("server", f"#!/bin/sh\n{script}\n")).chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(host))
    monkeypatch.setattr(sys, "frozen", script is None, raising=False)
    monkeypatch.setattr(sys, "base_exec_prefix", str(tmp_path))
    monkeypatch.setattr(pool, "_START_SECONDS", 0.3)
    with pytest.raises(jitcache.ToolchainError, match=r"needs a Python interpreter, and sys\.executable is .*server"):
        jitcache.from_source(FILL).compile(80)
