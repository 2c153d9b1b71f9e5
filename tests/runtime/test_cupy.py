"""Real CuPy, with torch absent. Its arrays are in host memory, under the stand-in driver or the emulator."""

import textwrap

import pytest
from support import SCALE, python

PRELUDE = f"""
sys.modules["torch"] = None
import ctypes, numpy
from support import standin
from jitcache.runtime import fastpath
fastpath.available &= os.environ["LAUNCHER"] == "c"
cupy = standin.import_cupy()
scale = jitcache.from_source({SCALE!r})

def on_host(array):
    return numpy.frombuffer((ctypes.c_char * array.nbytes).from_address(array.data.ptr), array.dtype).reshape(array.shape)
"""


@pytest.fixture(params=["python", "c"])
def run(request, standin_driver, lasting_cache):
    return lambda code, **more: python(
        PRELUDE + textwrap.dedent(code), LAUNCHER=request.param, **standin_driver, **more
    )


def test_operators_take_and_return_cupy_arrays(run):
    code = """
        x, weight, seen = cupy.empty((3, 2, 64), "f2"), cupy.empty(64, "f2"), []
        on_host(x)[:] = [[4], [-2]]
        for value in (1, 2, 3):
            on_host(weight)[:] = value
            y = jitcache.ops.rmsnorm(x[:, 1], weight)
            seen.append([type(y).__module__, y.shape, numpy.unique(on_host(y)).tolist()])
        print(json.dumps(seen))
    """
    assert run(code, JITCACHE_EMULATE="sm_89") == [["cupy", [3, 64], [-value]] for value in (1, 2, 3)]


def test_a_launch_goes_on_cupys_current_stream_and_is_checked(run):
    code = """
        x, streams, errors = cupy.empty(8, "f4"), [], []
        class Foreign:
            def __cuda_stream__(self): return 0, 0x70
        stream = cupy.cuda.Stream.from_external(Foreign())
        for current, explicit in ((cupy.cuda.Stream.null, None), (stream, None), (cupy.cuda.Stream.null, stream), (stream, 0)):
            with current:
                scale[1, 8, explicit](x, x, 2.0, 8)
            streams.append(standin.state().stream)
        for wrong in (x[::2], x.view("i4")):
            try: scale[1, 8](x, wrong, 2.0, 8)
            except jitcache.ArgumentError as error: errors.append(str(error))
        print(json.dumps([streams, errors]))
    """
    streams, (strided, mistyped) = run(code)
    assert streams == [0, 0x70, 0x70, 0x70]  # a bare 0 does not leave the current stream
    assert "not contiguous" in strided
    assert "one of int32" in mistyped


def test_another_stream_is_ordered_with_cupys_current_one(run):
    code = """
        x, waits = cupy.empty(8, "f4"), []
        for stream in (None, None, 0x700000, 0x700000, 0):
            scale[1, 8, stream](x, x, 2.0, 8)
            waits.append(standin.state().waits)
        print(waits)
    """
    assert run(code) == [0, 0, 2, 4, 4]
