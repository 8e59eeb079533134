"""Compiles the kernels that real calls would launch on a named GPU, with no GPU here, and prints their resources.

python tests/compile_only.py TARGET [CALL ...]
"""

import json
import os
import sys
import warnings

os.environ.pop("TRITON_INTERPRET", None)
os.environ["KEYSIFT_EXPERIMENTAL"] = "1"

import torch

import keysift as ks
from absent_gpu import GPUS, absent_gpu
from keysift.runtime import loader

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16


def paged_rows(count, sequences, length=16384):
    table = torch.zeros(sequences, length // 64, dtype=torch.int32)
    ends = torch.zeros(count, dtype=torch.int32)
    return ks.Rows(ends, sequences=ends, page_table=table)


def store(heads, dim, dtype, groups=0, page_size=64):
    data = torch.empty(4, page_size, heads, dim, dtype=dtype)
    scale_dtype = torch.float32 if dtype == FP8 else torch.float16
    return ks.Store(data, torch.empty(4, page_size, heads, groups, dtype=scale_dtype) if groups else None)


def queries(count, heads, dim, dtype=BF16):
    return torch.empty(count, heads, dim, dtype=dtype)


def indices(count):
    return torch.zeros(count, 1, 2048, dtype=torch.int32)


def writes():
    ks.append(store(2, 256, torch.int8, 4), queries(4, 2, 256), paged_rows(4, 4))
    ks.quantize(queries(4, 2, 96), FP8, group=48, pow2_scale=True)
    ks.pool_keys(store(1, 128, FP8, 1), paged_rows(4, 4), out=store(1, 128, FP8, 1, page_size=1))


def scans():
    ks.cumsum(torch.empty(1 << 20))
    for rows in (4, 100):
        ks.topk(torch.empty(rows, 131072, dtype=BF16), 512, return_scores=True)


def deepseek_selection():
    q, keys, weights = queries(64, 64, 128, FP8), store(1, 128, FP8, 1), torch.empty(64, 64)
    ks.index_scores(q, keys, paged_rows(64, 1), weights=weights)
    ks.hisa_select(q, keys, paged_rows(64, 64), 2048, weights=weights)


def long_prefill_selection():
    ks.select(queries(512, 64, 128, FP8), store(1, 128, FP8, 1), paged_rows(512, 1, 65536), 2048)


def qwen_selection():
    ks.qsa_select(queries(64, 4, 128), store(1, 128, BF16, page_size=16), paged_rows(64, 1))


def mass_selection():
    for heads, dim, bits, draft_rows in ((8, 128, 2, 1), (8, 128, 2, 4), (2, 80, 4, 1)):
        scale = torch.empty(4, 64, heads, 1, dtype=torch.float16)
        keys = ks.Store(torch.empty(4, 64, heads, dim * bits // 8, dtype=torch.uint8), scale, bits=bits)
        ks.append(keys, queries(8, heads, dim), paged_rows(8, 8))
        ks.mass_select(queries(8, 4 * heads, dim), keys, paged_rows(8, 8 // draft_rows), 3072)


def packed_scores():
    rows, small = paged_rows(64, 64, 8192), {"max_scratch_bytes": 1 << 20}
    ks.select(queries(64, 64, 128, FP8), store(1, 128, FP8, 1), rows, 2048, **small)
    codes, scale = torch.empty(4, 64, 1, 32, dtype=torch.uint8), torch.empty(4, 64, 1, 1, dtype=torch.float16)
    ks.mass_select(queries(64, 4, 128), ks.Store(codes, scale, bits=2), rows, 2048, **small)


def minimax_selection():
    ks.msa_select(queries(512, 4, 128, FP8), store(1, 128, FP8), paged_rows(512, 1))
    ks.msa_select(queries(2, 4, 128), store(1, 128, BF16), paged_rows(2, 2))


def widest_scores():
    ks.index_scores(queries(8, 16, 512, torch.float32), store(1, 512, torch.float32), paged_rows(8, 1), fill=False)


def sparse_gqa():
    kv = ks.KVCache(store(2, 256, torch.int8, 4), store(2, 256, torch.int8, 4))
    ks.sparse_attention(queries(2, 24, 256), kv, paged_rows(2, 2), indices(2), gate=queries(2, 24, 256))


def narrow_gqa_in_clusters():
    kv = ks.KVCache(store(8, 128, BF16), store(8, 128, BF16))
    ks.sparse_attention(queries(8, 32, 128), kv, paged_rows(8, 8), indices(8))
    kv = ks.KVCache(store(3, 64, BF16), store(3, 64, BF16))
    ks.sparse_attention(queries(1, 9, 64), kv, paged_rows(1, 1), indices(1))


def sparse_mla():
    kv = ks.KVCache(store(1, 512, FP8, 4), rope=store(1, 64, BF16))
    ks.sparse_attention(queries(2, 64, 576), kv, paged_rows(2, 2), indices(2))
    for invariant in (False, True):
        ks.sparse_attention(queries(1, 64, 576), kv, paged_rows(1, 1), indices(1), batch_invariant=invariant)
    ks.paged_attention(queries(8, 16, 576), kv, paged_rows(8, 2), batch_invariant=True)
    ks.sparse_attention(queries(40, 64, 576), kv, paged_rows(40, 40), indices(40), batch_invariant=True)
    for rows in (1, 99):
        ks.sparse_attention(queries(rows, 16, 576), kv, paged_rows(rows, rows), indices(rows), batch_invariant=True)


def mla_prefill():
    kv = ks.KVCache(store(1, 512, FP8, 4), rope=store(1, 64, BF16))
    for heads in (8, 32):
        ks.sparse_attention(queries(264, heads, 576), kv, paged_rows(264, 264), indices(264))
    for precision in (None, "fp8"):
        ks.sparse_attention(queries(512, 64, 576), kv, paged_rows(512, 1), indices(512), precision=precision)
    pool = [x[:1].expand(9000, -1, -1, -1) for x in (kv.k.data, kv.k.scale, kv.rope.data)]
    kv = ks.KVCache(ks.Store(*pool[:2]), rope=pool[2])
    ks.sparse_attention(queries(512, 64, 576), kv, paged_rows(512, 16), indices(512))


def two_caches():
    scale = torch.empty(4, 64, 1, 8, dtype=torch.float8_e8m0fnu)[..., :7]
    latents = ks.Store(store(1, 448, FP8).data, scale)
    kv = ks.KVCache(latents, rope=store(1, 64, BF16), rope_in_values=True)
    ks.append(latents, queries(4, 1, 448), paged_rows(4, 4))
    ks.sparse_attention(queries(64, 64, 512), kv, paged_rows(64, 64), indices(64), extra=(kv, paged_rows(64, 64)))
    for count, heads in ((2, 64), (40, 32), (200, 16)):
        rows = paged_rows(count, count)
        ks.sparse_attention(
            queries(count, heads, 512), kv, rows, indices(count), extra=(kv, rows), batch_invariant=True
        )
    kv = ks.KVCache(store(1, 512, BF16), rope=store(1, 64, BF16))
    ks.sparse_attention(queries(64, 64, 576), kv, paged_rows(64, 64), indices(64), extra=(kv, paged_rows(64, 64)))


def ragged_decode():
    kv = ks.KVCache(store(8, 128, BF16), store(8, 128, BF16))
    for heads in (32, 64, 128):
        ks.paged_attention(queries(16, heads, 128), kv, paged_rows(16, 4))
    latents = ks.KVCache(store(1, 512, BF16), rope=store(1, 64, BF16))
    ks.paged_attention(queries(16, 16, 576), latents, paged_rows(16, 4))


def small_latents():
    for dim, rope in ((128, 32), (256, 64)):
        kv = ks.KVCache(store(1, dim, BF16), rope=store(1, rope, BF16))
        ks.sparse_attention(queries(512, 32, dim + rope), kv, paged_rows(512, 1), indices(512))


def widest_latents():
    kv = ks.KVCache(store(1, 1024, BF16), rope=store(1, 64, BF16))
    ks.paged_attention(queries(2, 64, 1088), kv, paged_rows(2, 2))
    ks.paged_attention(queries(512, 64, 1088), kv, paged_rows(512, 1))


def dense_prefill():
    kv = ks.KVCache(store(2, 128, BF16), store(2, 128, BF16))
    ks.paged_attention(queries(8192, 8, 128), kv, paged_rows(8192, 1))


def sparse_prefill():
    kv = ks.KVCache(store(2, 128, FP8, 2), store(2, 128, FP8, 2))
    ks.sparse_attention(queries(1024, 32, 128), kv, paged_rows(1024, 1), indices(1024)[..., :16], block_size=128)
    kv, q = ks.KVCache(store(2, 256, BF16), store(2, 256, BF16)), queries(1024, 24, 256)
    ks.sparse_attention(q, kv, paged_rows(1024, 1), indices(1024), gate=q)


def masked_decode():
    kv = ks.KVCache(store(2, 80, FP8, 1), store(2, 80, FP8, 1))
    options = {"mask": torch.empty(16384), "sink": torch.empty(6), "softcap": 30.0, "return_lse": True}
    ks.paged_attention(queries(2, 6, 80, torch.float32), kv, paged_rows(2, 2), **options)


def learnt(count, heads, dim, dtype=BF16):
    return queries(count, heads, dim, dtype).requires_grad_()


def packed_rows(count, documents=2):
    ends = torch.zeros(count, dtype=torch.int32)
    return ks.Rows(ends, sequences=ends, offsets=torch.zeros(documents, dtype=torch.int32))


def mla_backward(count=512, documents=2):
    kv = ks.KVCache(learnt(count, 1, 512), rope=learnt(count, 1, 64))
    ks.sparse_attention(learnt(count, 64, 576), kv, packed_rows(count, documents), indices(count)).sum().backward()


def gqa_backward(count=512, documents=2):
    kv = ks.KVCache(learnt(count, 2, 256), learnt(count, 2, 256))
    ks.sparse_attention(learnt(count, 24, 256), kv, packed_rows(count, documents), indices(count)).sum().backward()


def indexer_losses(count=512, documents=2):
    teacher = (queries(count, 128, 576), ks.KVCache(queries(count, 1, 512), rope=queries(count, 1, 64)))
    inputs = (learnt(count, 64, 128), learnt(count, 1, 128), *teacher, packed_rows(count, documents))
    weights, lse = torch.empty(count, 64, requires_grad=True), torch.empty(count, 128)
    for chosen in (indices(count), None):
        ks.indexer_loss(*inputs, chosen, weights=weights, lse=lse).sum().backward()


def another_packed_shape():
    """After the three above, it must build nothing."""
    functions = loader.loader(torch.device("cpu")).functions
    before = set(functions)
    for call in (mla_backward, gqa_backward, indexer_losses):
        call(777, 5)
    assert set(functions) == before, [build.name for build in functions.keys() - before]


TRAINING_CALLS = [mla_backward, gqa_backward, indexer_losses, another_packed_shape]  # compiled only by name
CALLS = [
    writes,
    scans,
    deepseek_selection,
    long_prefill_selection,
    qwen_selection,
    mass_selection,
    packed_scores,
    minimax_selection,
    widest_scores,
    sparse_gqa,
    narrow_gqa_in_clusters,
    sparse_mla,
    mla_prefill,
    two_caches,
    ragged_decode,
    small_latents,
    widest_latents,
    dense_prefill,
    sparse_prefill,
    masked_decode,
]


def main(target, *names):
    """`target` is a compute capability, or one of AMD's architectures."""

    def report(kernel, config, parameters):
        launched.append(kernel)
        print(json.dumps({"call": call.__name__, "kernel": kernel, "shared": config[6]}))

    warnings.filterwarnings("error", loader.FALLBACK_WARNING)
    gpu = GPUS[int(target) if target.isdigit() else target]
    for barred in [["cuda"]] if gpu.amd else [["cuda"], []]:
        with absent_gpu(gpu, barred, report):
            calls = CALLS + TRAINING_CALLS if names else CALLS
            for call in [each for each in calls if not names or each.__name__ in names]:
                launched = []
                call()
                assert launched, f"{call.__name__} launched no kernel"


if __name__ == "__main__":
    main(*sys.argv[1:])
