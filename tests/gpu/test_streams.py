"""Which device and stream a launch goes to, with real torch and CuPy."""

import struct

import cupy
import pytest
import torch
from support import spy
from support.devices import on
from support.launchers import python_launches

import jitcache

COPY = "__global__ void copy(const float* x, float* out) { out[threadIdx.x] = x[threadIdx.x]; }"


@pytest.fixture(params=["kernel", "operator"])
def copy(request):
    """(x, out), for an x of eight equal, positive values: its RMS norm, weighted by itself, is x again."""
    if request.param == "kernel":
        return jitcache.from_source(COPY)[1, 8]
    return lambda x, out: jitcache.ops.rmsnorm(x, x, 0.0, out)


def arrays(place="cuda"):
    return torch.full((8,), 2.0, device=place), torch.zeros(8, device=place)


def wrapped(stream):
    return cupy.cuda.Stream.from_external(stream)


@on()
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_both_launchers_ask_for_the_current_stream_each_time(device, copy, library):
    streams = [torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.default_stream()]
    given = [each if library == "torch" else cupy.asarray(each) for each in arrays()]
    with spy.launches() as launched, spy.waits() as waited:
        for stream in streams:
            with stream if library == "torch" else wrapped(stream):
                copy(*given)
    assert [each.stream for each in launched] == [each.cuda_stream for each in streams]
    assert (python_launches(), waited) == (1, [])


@on()
def test_both_launchers_go_to_the_tensors_device_and_its_stream(device, copy):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    side = torch.cuda.Stream(1)
    torch.cuda.set_stream(side)
    torch.cuda.set_device(0)
    try:
        with spy.launches() as launched:
            for ordinal in (1, 0, 1, 0):
                copy(*(given := arrays(ordinal)))
                assert given[1].tolist() == [2] * 8
                assert torch.cuda.current_device() == 0
    finally:
        torch.cuda.set_stream(torch.cuda.default_stream(1))
        torch.cuda.set_device(0)
    assert [(each.device, each.stream) for each in launched] == [(1, side.cuda_stream), (0, 0)] * 2
    assert python_launches() == 2
    with pytest.raises(jitcache.ArgumentError, match="is on cuda:1, but an earlier argument is on cuda:0"):
        copy(arrays(0)[0], arrays(1)[1])


@on()
@pytest.mark.parametrize("first", ["torch", "cupy"])
def test_the_other_librarys_stream_is_ordered_by_events_only_when_it_differs(device, copy, first):
    x, out = arrays()
    given = (x, cupy.asarray(out)) if first == "torch" else (cupy.asarray(x), out)
    streams = {"torch": torch.cuda.Stream(), "cupy": torch.cuda.Stream()}
    own, other = (streams[each].cuda_stream for each in (first, "cupy" if first == "torch" else "torch"))
    torch.cuda.synchronize()
    with spy.launches() as launched, spy.waits() as waited:
        copy(*given), copy(*given)
        assert (python_launches(), waited) == (1, [])
        with streams["torch"], wrapped(streams["cupy"]):
            copy(*given)
    torch.cuda.synchronize()
    assert (launched[-1].stream, waited) == (own, [own, other])


@on()
def test_a_named_stream_is_ordered_with_cupys_current_one_but_left_to_the_caller_in_torch(device):
    kernel, tensors, named = jitcache.from_source(COPY), arrays(), torch.cuda.Stream()
    with spy.waits() as waited:
        for _ in range(2):
            kernel[1, 8, named](*tensors)
        assert waited == []
        kernel[1, 8, named](*map(cupy.asarray, tensors))
    assert waited == [named.cuda_stream, 1]


@on()
def test_a_stream_of_torch_accelerator_is_taken(device):
    kernel, side = jitcache.from_source(COPY), torch.cuda.Stream()
    with side:
        named = torch.accelerator.current_stream()
    with spy.launches(run=False) as launched:
        for _ in range(2):
            kernel[1, 8, named](*arrays())
    assert [each.stream for each in launched] == [side.cuda_stream] * 2


@on()
def test_raw_addresses_go_to_their_own_device_on_torchs_current_stream(device):
    kernel, last = jitcache.from_source(COPY), torch.cuda.device_count() - 1
    tensors, side = arrays(last), torch.cuda.Stream(last)
    torch.cuda.synchronize(last)
    with spy.launches(run=False) as launched, side:
        for _ in range(3):
            kernel[1, 8](*(jitcache.pointer(each.data_ptr()) for each in tensors))
    assert [(each.device, each.stream) for each in launched] == [(last, side.cuda_stream)] * 3
    assert python_launches() == 1


@on()
def test_a_bare_zero_is_ordered_with_torchs_current_stream(device):
    kernel, tensors, side = jitcache.from_source(COPY), arrays(), torch.cuda.Stream()
    with spy.launches() as launched, spy.waits() as waited:
        for _ in range(2):
            kernel[1, 8, 0](*tensors)
        assert (python_launches(), waited) == (1, [])
        with side:
            kernel[1, 8, 0](*tensors)
    torch.cuda.synchronize()
    assert (launched[-1].stream, waited) == (side.cuda_stream, [side.cuda_stream, 1])


@on()
def test_both_launchers_follow_a_structs_pointers_or_the_device_that_is_named(device):
    kernel, last = jitcache.from_source("__global__ void k(ulonglong2 pointers) {}"), torch.cuda.device_count() - 1
    (here, _), (there, _) = arrays(0), arrays(last)
    launches = [((0, there), None, last), ((there, here), None, 0), ((0, 0), None, 0), ((0, there), last, last)]
    with spy.launches(run=False) as launched:
        for turn in range(2):
            before = python_launches()
            for tensors, named, expected in launches:
                addresses = [each.data_ptr() if torch.is_tensor(each) else each for each in tensors]
                kernel.launch(1, 1, struct.pack("<2Q", *addresses), device=named)
                assert launched[-1].device == expected
            assert not turn or python_launches() == before
        kernel.launch(1, 1, struct.pack("<2Q", 0, here.data_ptr()), device=last)
    assert launched[-1].device == last


@on()
def test_a_cupy_array_does_not_spoil_torchs_capture(device, copy):
    x, out = arrays()
    copy(x, same := cupy.asarray(out))
    replay = device.capture(lambda: copy(x, same))
    x.fill_(4)
    replay()
    assert out.tolist() == [4] * 8
