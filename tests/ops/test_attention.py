import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import references, spy
from support.devices import SMS, emulate, on
from support.numerics import HALVES, exact, normal
from support.samples import SAMPLES, ints
from support.views import Views

import jitcache
from jitcache import ArgumentError
from jitcache.ops import attention
from jitcache.ops.attention_splits import Division
from jitcache.runtime import devices

attend = jitcache.get("flash_attn_varlen_func")
ALL_SMS = sorted({*SMS, 70})
FP8 = torch.float8_e4m3fn


class Batch:
    """Sequences of (query, key) lengths. In a paged cache every slot that is not in use holds NaN."""

    def __init__(self, device, lengths, heads, kv_heads, size, dtype=torch.float16, page=0, view=None, fp8=False):
        self.device, self.page = device, page
        seeds = itertools.count()
        view = view or (lambda *shape, dtype=dtype: device.put(normal(*shape, dtype=dtype, seed=next(seeds))))
        queries, keys = zip(*lengths, strict=True)
        self.per_sequence = -(-max(keys) // page) + 1 if page else 0
        shape = (len(lengths) * self.per_sequence, page) if page else (sum(keys) + 1,)
        self.q, self.out = (view(sum(queries), heads, size) for _ in range(2))
        self.k, self.v = (view(*shape, kv_heads, size, dtype=FP8 if fp8 else dtype) for _ in range(2))
        self.ends_q, self.ends_k = (ints(device, [0] * (len(lengths) + 1)) for _ in range(2))
        self.used, self.table = ints(device, keys), ints(device, torch.zeros(len(lengths), self.per_sequence))
        self.longest = max(queries), max(keys)
        self.arrange(lengths, seed=0)

    def arrange(self, lengths, seed):
        """Change the lengths and the pages in place."""
        self.lengths, (queries, keys) = lengths, zip(*lengths, strict=True)
        for ends, each in ((self.ends_q, queries), (self.ends_k, keys)):
            ends.copy_(torch.tensor([0, *each]).cumsum(0))
        self.used.copy_(torch.tensor(keys))
        self.places = [(torch.arange(count) + start,) for start, count in zip(self.ends_k.tolist(), keys, strict=False)]
        if self.page:
            table = torch.randperm(len(self.k), generator=torch.Generator().manual_seed(seed)).view(self.table.shape)
            self.places = [
                (row[torch.arange(n) // self.page], torch.arange(n) % self.page)
                for row, n in zip(table, keys, strict=True)
            ]
            self.table.copy_(
                table.masked_fill(torch.arange(table.shape[1]) * self.page >= torch.tensor(keys)[:, None], 2**30)
            )
            for cache in (self.k, self.v):
                cache.fill_(torch.nan)
                for place in self.places:
                    values = normal(*cache[place].shape, dtype=cache.dtype, seed=(seed := seed + 1))
                    cache[place] = values.to(cache.device)

    def run(self, max_seqlen_k=None, **options):
        keys = {"seqused_k": self.used, "block_table": self.table} if self.page else {"cu_seqlens_k": self.ends_k}
        longest = max_seqlen_k or self.longest[1]
        _, self.lse = attend(
            self.q,
            self.k,
            self.v,
            self.longest[0],
            self.ends_q,
            longest,
            **keys,
            **options,
            return_softmax_lse=True,
            out=self.out,
        )

    def check(
        self,
        softmax_scale=None,
        causal=False,
        window_size=None,
        softcap=0.0,
        alibi_slopes=None,
        k_descale=None,
        v_descale=None,
        sinks=None,
    ):
        sinks = None if sinks is None else exact(sinks)
        for index, (start, end) in enumerate(itertools.pairwise(self.ends_q.tolist())):
            slopes = None if alibi_slopes is None else exact(alibi_slopes).expand(len(self.lengths), -1)[index]
            k, v = (
                exact(cache[self.places[index]]) * self.of_heads(descale, index)
                for cache, descale in ((self.k, k_descale), (self.v, v_descale))
            )
            out, lse = references.attention(
                exact(self.q[start:end]), k, v, softmax_scale, causal, window_size or (-1, -1), softcap, slopes, sinks
            )
            tolerance = 2 * torch.finfo(self.q.dtype).eps
            torch.testing.assert_close(exact(self.out[start:end]), out, atol=tolerance, rtol=tolerance / 2)
            torch.testing.assert_close(exact(self.lse[:, start:end]), lse, atol=1e-4, rtol=1e-4)

    def of_heads(self, descale, sequence):
        return 1 if descale is None else exact(descale).expand(len(self.lengths), self.k.shape[-2])[sequence, :, None]


def sinks_of(device, heads, dtype):
    kinds = st.sampled_from([None, dtype, torch.float32])
    return kinds.map(lambda kind: kind and device.put((3 * normal(heads, seed=9)).to(kind)))


@on(*ALL_SMS)
@settings(max_examples=20)
@given(
    st.data(),
    st.sampled_from(HALVES),
    st.sampled_from([8, 40, 64, 72, 128]),
    st.integers(1, 2),
    st.sampled_from([1, 3, 4]),
    st.sampled_from([0, 16, 48]),
)
def test_any_shapes_strides_and_options(device, data, dtype, size, kv_heads, group, page):
    queries = st.integers(0, data.draw(st.sampled_from([1, 4, 40])))
    lengths = data.draw(st.lists(st.tuples(queries, st.integers(0, 150)), min_size=1, max_size=3))
    heads, side = kv_heads * group, st.sampled_from([-1, 0, 5, 70])
    slopes = data.draw(st.sampled_from([None, (heads,), (len(lengths), heads)]))
    options = {
        "causal": data.draw(st.booleans()),
        "window_size": data.draw(st.none() | st.tuples(side, side)),
        "softcap": data.draw(st.sampled_from([0.0, 1.5])),
        "softmax_scale": data.draw(st.sampled_from([None, 0.3])),
        "alibi_slopes": slopes and device.put(normal(*slopes).abs() / 10),
        "sinks": data.draw(sinks_of(device, heads, dtype)),
    }
    batch = Batch(device, lengths, heads, kv_heads, size, dtype, page, Views(device, data, dtype))
    batch.run(data.draw(st.sampled_from([None, 1, 700])), **options)
    batch.check(**options)


@on(*ALL_SMS)
@settings(max_examples=5)
@given(st.data(), st.sampled_from([1, 2, 3, 7]), st.sampled_from([0, 16, 48]), st.sampled_from([24, 56, 64]))
def test_an_fp8_cache_in_a_padded_graph(device, data, group, page, size):
    """The graph is captured with a far bound on the keys, and replayed with fewer tokens and an empty sequence."""
    dtype = torch.bfloat16 if device.sm in (60, 80, 120) else torch.float16
    queries = data.draw(st.sampled_from([1, 3, 12]))
    batch = Batch(device, [(queries, 100)] * 3, 2 * group, 2, size, dtype, page, fp8=True)
    descales = st.sampled_from([(), (1,), (2,), (3, 1), (3, 2)]).map(
        lambda shape: normal(*shape, seed=3).abs() / 2 + 0.3
    )
    k_descale, v_descale = device.put(data.draw(descales)), device.put(data.draw(descales)).expand(3, 2)
    options = {
        "causal": True,
        "window_size": data.draw(st.sampled_from([None, (37, 0)])),
        "softcap": data.draw(st.sampled_from([0.0, 1.5])),
        "sinks": data.draw(sinks_of(device, 2 * group, dtype)),
        "k_descale": data.draw(st.sampled_from([k_descale, None])),
        "v_descale": v_descale,
    }
    batch.arrange([(0, 0)] * 3, seed=0)
    batch.run(40_960, **options)  # which loads the kernels
    replay = device.capture(lambda: batch.run(40_960, **options))
    lengths = [data.draw(st.tuples(st.integers(0, queries), st.integers(0, 100))), (queries, 99), (0, 0)]
    batch.arrange(lengths, seed=5)
    batch.out.fill_(7)
    replay()
    batch.check(**options)
    assert (batch.out[lengths[0][0] + queries :] == 7).all()


@pytest.mark.parametrize(
    ("gpu", "dtype", "queries"),
    [
        ("P40", torch.float16, 1),
        ("P40", torch.float16, 40),
        ("V100", torch.float16, 40),
        ("A100", torch.bfloat16, 1),
        ("L4", torch.float16, 1),
    ],
)
def test_every_fp8_value_is_read_exactly_and_nan_stays_nan(gpu, dtype, queries, lasting_cache):
    """Each KV head has one key, so the output is its value."""
    emulate(gpu)
    v = torch.arange(256, dtype=torch.uint8).view(FP8).view(1, 4, 64)
    q, k = torch.ones(queries, 4, 64, dtype=dtype), torch.zeros(1, 4, 64).to(FP8)
    ends = torch.tensor([0, queries]).int(), torch.tensor([0, 1]).int()
    out = attend(q, k, v, queries, ends[0], 1, ends[1])
    torch.testing.assert_close(out, v.to(dtype).expand(queries, -1, -1), atol=0, rtol=0, equal_nan=True)
    has_nan = attend(q, v, k, queries, ends[0], 1, ends[1]).isnan().all(-1)
    assert has_nan.tolist() == [[False, True, False, True]] * queries


@on(61, 80)
@pytest.mark.parametrize("queries", [1, 20])
def test_a_sink_counts_once_however_the_keys_are_split(device, queries):
    batch = Batch(device, [(queries, 700), (1, 0)], 4, 1, 64)
    sinks = device.put(torch.tensor([7.0, -torch.inf, 200.0, -200.0]))
    batch.run(sinks=sinks)
    batch.check(sinks=sinks)


@on(61, 80)
@pytest.mark.parametrize("softcap", [30.0, 1e9])
def test_a_large_soft_cap_costs_no_precision(device, softcap):
    batch = Batch(device, [(5, 40)], 2, 1, 64)
    batch.run(softcap=softcap)
    batch.check(softcap=softcap)


@on(80)
def test_more_splits_than_the_merge_has_lanes_and_a_head_that_leaves_some_idle(device):
    devices.host().device().multiprocessors = 132
    batch = Batch(device, [(1, 2300), (1, 3)], 2, 1, 40)
    batch.run()
    batch.check()


@on(80)
def test_a_size_that_its_kernel_cannot_hold_is_refused(device):
    batch = Batch(device, [(1, 3)], 2, 1, 64, page=16)
    batch.k = batch.v = batch.k[:, :1].expand(-1, 2**32 + 16, -1, -1)
    with pytest.raises(ArgumentError, match="too large for the 32 bits"):
        batch.run()


@on(*SMS)
@pytest.mark.parametrize("size", [128, 64], ids=["Qwen3-4B", "Llama-3.2-1B"])
def test_real_models_shapes_in_a_mixed_batch_and_in_decode(device, size):
    for lengths in ([(1, 70), (20, 37)], [(1, 270), (1, 9)]):
        batch = Batch(device, lengths, 32, 8, size, torch.bfloat16, page=16)
        batch.run(causal=True)
        batch.check(causal=True)


@on(61, 70, 75, 120)
@pytest.mark.parametrize("size", [136, 256])
def test_large_heads_fit_each_devices_shared_memory(device, size):
    for lengths in ([(40, 50)], [(1, 300)]):
        batch = Batch(device, lengths, 2, 1, size)
        batch.run(causal=True)
        batch.check(causal=True)


@on(61, 70, 75, 120)
def test_the_two_parts_of_a_wide_head_share_their_scores(device):
    size, fp8 = {70: (264, True), 75: (456, False), 120: (512, True)}.get(device.sm, (512, False))
    options = {"causal": True, "sinks": device.put(normal(8))}
    for lengths in ([(9, 50), (1, 3)], [(1, 300)]):
        batch = Batch(device, lengths, 8, 1, size, page=16, fp8=fp8)
        batch.run(**options)
        batch.check(**options)


@on(90)
@pytest.mark.parametrize("lengths", [[(1, 1328), (5, 18), (129, 463)], [(1, 523), (1, 37), (1, 2011)]])
def test_vllms_lengths(device, lengths):
    batch = Batch(device, lengths, 4, 2, 80, page=32)
    batch.run(causal=True)
    batch.check(causal=True)


@on(61, 90)
@pytest.mark.parametrize("queries", [1, 20])
def test_a_graph_is_replayed_after_the_lengths_and_the_pages_change(device, queries):
    batch = Batch(device, [(queries, 600), (queries, 3), (queries, 40)], 4, 2, 64, page=16)
    batch.run(300, causal=True)
    replay = device.capture(lambda: batch.run(300, causal=True))
    batch.arrange([(1, 17), (queries, 590), (0, 0)], seed=5)
    batch.out.fill_(7)
    replay()
    batch.check(causal=True)
    assert (batch.out[1 + queries :] == 7).all()


@on(61, 90)
def test_pages_that_a_window_has_left_behind_are_never_read(device):
    batch = Batch(device, [(1, 100)], 2, 1, 64, page=16)
    batch.table[0, :5] = -(2**30)
    batch.run(causal=True, window_size=(19, 0))
    batch.check(causal=True, window_size=(19, 0))


@on(61)
@pytest.mark.parametrize(("group", "size"), [(7, 64), (16, 64), (3, 136), (9, 136)])
def test_decode_on_cuda_cores_takes_any_rows_in_tiles(device, group, size):
    batch = Batch(device, [(1, 43), (1, 2)], group, 1, size, page=16)
    batch.run(causal=True, window_size=(37, 0))
    batch.check(causal=True, window_size=(37, 0))


@on(61)
@pytest.mark.parametrize(("group", "size"), [(3, 64), (7, 136), (8, 512)])
def test_decode_on_cuda_cores_is_right_with_any_warps_and_splits(device, group, size, monkeypatch):
    batch, sinks = Batch(device, [(1, 110), (1, 5)], group, 1, size, page=16), device.put(normal(group))
    for index, splits in ((0, 1), (1, 40), (2, 3), (-1, 1)):
        monkeypatch.setattr(attention, "divide", lambda gpu, blocks, *rest, i=index, n=splits: Division(n, blocks[i]))
        batch.out.fill_(7)
        batch.run(1000 * splits + 100 * index, sinks=sinks)  # another bound, so that C has no plan to replay
        batch.check(sinks=sinks)


@on(61, 70, 80)
@pytest.mark.parametrize("queries", [1, 20])
def test_a_maximum_that_keeps_rising_is_followed(device, queries):
    """Each head's scores climb at its own rate: by more than float16 holds, or by too little to rescale."""
    batch = Batch(device, [(queries, 200)], 4, 1, 64)
    batch.q[:, :, 0] = torch.tensor([1.0, 0.3, 0.1, -1.0])
    batch.k[:, 0, 0] = torch.arange(len(batch.k))
    batch.run()
    batch.check()


@on(61, 80)
@pytest.mark.parametrize("max_seqlen_k", [1, 600], ids=["unsplit", "split"])
def test_equal_huge_logits_give_the_mean_of_the_values(device, max_seqlen_k):
    batch = Batch(device, [(1, 600)], 1, 1, 64)
    batch.q.fill_(2500), batch.k.fill_(2500)  # 2500 * 2500 * 64 / 8 = 5e7
    batch.run(max_seqlen_k)
    torch.testing.assert_close(exact(batch.out[0]), exact(batch.v[:600]).mean(0), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("gpu", "dtype", "tensor_cores"),
    [
        ("V100", torch.float16, True),
        ("T4", torch.float16, True),
        ("T4", torch.bfloat16, False),
        ("GTX 1660 Ti", torch.float16, False),
    ],
)
def test_prefill_takes_the_tensor_cores_that_there_are_without_bank_conflicts(gpu, dtype, tensor_cores, lasting_cache):
    q, k, v = (normal(tokens, 1, 128, dtype=dtype, seed=seed) for seed, tokens in enumerate((17, 40, 40)))
    with emulate(gpu).profiling() as launches:
        out = attend(q, k, v, 17, torch.tensor([0, 17]).int(), 40, torch.tensor([0, 40]).int())
    (launch,) = launches
    assert (bool(launch.opcodes["mma"]), launch.bank_conflicts) == (tensor_cores, 0)
    expected, _ = references.attention(*map(exact, (q, k, v)), None, False, (-1, -1), 0.0, None)
    assert references.relative_error(out, expected) < torch.finfo(dtype).eps


@pytest.mark.parametrize(("gpu", "tensor_cores"), [("P40", False), ("A100", True)])
def test_a_split_decode_reads_each_kv_byte_once(gpu, tensor_cores, lasting_cache):
    q, k, v = (normal(tokens, heads, 128, dtype=torch.float16) for tokens, heads in ((1, 8), (900, 2), (900, 2)))
    with emulate(gpu).profiling() as launches:
        attend(q, k, v, 1, torch.tensor([0, 1]).int(), 900, torch.tensor([0, 900]).int())
    split, _ = launches
    assert split.moved(k.data_ptr()) == split.moved(v.data_ptr()) == k.nbytes
    assert all(bool(split.opcodes[name]) == tensor_cores for name in ("mma", "ldmatrix", "cp"))


def planned_grid(gpu, multiprocessors, queries, keys, heads=(32, 8), size=128):
    """The attention kernel's grid and warps, by default at Qwen3-4B's sizes."""
    emulate(gpu)
    devices.host().device().multiprocessors = multiprocessors
    q, k = (torch.empty(*shape, size, dtype=torch.float16) for shape in ((sum(queries), heads[0]), (1, 16, heads[1])))
    ends, table = torch.empty(len(queries) + 1).int(), torch.empty(len(queries), keys // 16).int()
    with spy.planned() as planned:
        attend(q, k, k, max(queries), ends, keys, seqused_k=ends[1:], block_table=table, causal=True)
    config = planned[0].config
    return *config.grid[:2], math.prod(config.block) // 32


@pytest.mark.parametrize(("gpu", "multiprocessors"), [("P100", 56), ("V100", 80), ("H100", 132)])
def test_the_grid_fills_the_gpu_and_is_in_proportion_to_the_work(gpu, multiprocessors, lasting_cache):
    for queries in (1, 8):  # a decode, and a check of drafted tokens
        assert math.prod(planned_grid(gpu, multiprocessors, [queries], 32768)) >= 3 * multiprocessors
    assert planned_grid(gpu, multiprocessors, [50, 1, 1, 1, 1], 32768)[1] > 1  # a short prompt joins long decodes
    blocks, splits, _ = planned_grid(gpu, multiprocessors, [2048] + [1] * 127, 2048)
    with_work = 8 * (2048 * 4 // 64 + 127)
    assert with_work <= blocks * splits <= 2 * with_work


def test_no_two_candidates_share_a_label():
    for each in attend.combinations({"head_size": [64, 128, 256, 512], "fp8_cache": [False, True]}):
        labels = [variant.label for variant in attend.candidates(**each)[0]]
        assert len(set(labels)) == len(labels)


@pytest.mark.parametrize("size", [64, 128])
def test_an_h100_keeps_the_splits_that_were_timed_on_it(size, lasting_cache):
    timed = {(1, 32768): 64, (16, 4096): 8, (128, 1024): 1}
    assert {case: planned_grid("H100", 132, [1] * case[0], case[1], size=size)[1] for case in timed} == timed


@on(80)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"q": a["q"][..., :60]}, "q has a head size of 60"),
        (lambda a: {"q": a["q"][0]}, "q has the shape"),
        (lambda a: {"q": a["q"][:, :3]}, "k has 2 heads, which do not divide q's 3"),
        (lambda a: {"v": a["v"][:9]}, "v must have the shape"),
        (lambda a: {"cu_seqlens_k": None}, "cu_seqlens_k is needed for this call"),
        (lambda a: {"cu_seqlens_q": a["cu_seqlens_q"].view(torch.float32)}, "cu_seqlens_q must be int32"),
        (
            lambda a: {"k": a["k"][None], "v": a["v"][None], "block_table": a["cu_seqlens_q"][None]},
            "k has pages of 300",
        ),
        (lambda a: {"k": a["k"].to(FP8)}, "v must be float8_e4m3fn"),
        (lambda a: {"k_descale": torch.ones(1)}, "k_descale is only for a float8_e4m3fn cache"),
        (lambda a: {"k": a["k"].to(FP8), "v": a["v"].to(FP8), "v_descale": torch.ones(3)}, "does not broadcast to"),
        (lambda a: {"k": a["k"].to(FP8), "v": a["v"].to(FP8), "v_descale": 0.5}, "v_descale must be a torch tensor"),
        (lambda a: {"sinks": a["q"][0, 0]}, "sinks must have the shape"),
        (lambda a: {"window_size": 5}, "window_size must be"),
        (lambda a: {"window_size": (-2, 0)}, "window_size must be at least -1"),
        (lambda a: {"softcap": -1.0}, "softcap cannot be"),
        (lambda a: {"max_seqlen_q": 0}, "max_seqlen_q must be at least 1"),
        (lambda a: {"max_seqlen_k": None}, "max_seqlen_q and max_seqlen_k must be integers"),
        (lambda a: {"max_seqlen_q": a["cu_seqlens_q"]}, "The order is vLLM's"),
        (lambda a: {"out": a["q"]}, "out overlaps q"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(device, change, message):
    names = ("q", "k", "v", "max_seqlen_q", "cu_seqlens_q", "max_seqlen_k", "cu_seqlens_k")
    arguments = dict(zip(names, SAMPLES["flash_attn_varlen_func"](device)[0], strict=True))
    with pytest.raises(ArgumentError, match=message):
        attend(**arguments | change(arguments))
