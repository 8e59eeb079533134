"""Each adapter against the library that it stands in for, on the same tensors."""

import inspect

import adapter_cases as cases
import pytest
import torch
from adapter_cases import FP8, assert_rows_close, i32

from keysift import compat

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("originals")]
DEVICE, K = "cuda", 2048


def both(name):
    """keysift's adapters, and the original."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the originals need Hopper")
    return compat, pytest.importorskip(name)


# What the engines' own copies take after the originals' parameters. test_engine_calls.py binds their calls.
FURTHER = {
    "fp8_mqa_logits": ["cu_seq_len_k_start", "cu_seq_len_k_end"],
    "fp8_fp4_mqa_logits": ["schedule_meta"],
    "fp8_fp4_paged_mqa_logits": ["max_model_len"],
    "flash_mla_with_kvcache": ["out"],
    "flash_mla_sparse_fwd": ["out"],
}
# A builtin with no signature, a class that the original does not export, and planners that take any arguments.
UNCOMPARED = ("get_num_sms", "FlashMLASchedMeta", "get_mla_metadata", "get_mla_decoding_metadata")


@pytest.mark.parametrize("name", ["deep_gemm", "flash_mla", "flashinfer"])
def test_parameters_have_the_same_names_and_order(name):
    _, original = both(name)
    functions = [getattr(compat, function) for function in compat.__all__ if function not in UNCOMPARED]
    for function in (each for each in functions if each.__module__ == f"keysift.compat.{name}"):
        theirs = inspect.signature(getattr(original, function.__name__)).parameters
        assert list(inspect.signature(function).parameters) == [*theirs, *FURTHER.get(function.__name__, [])]


def test_fp8_mqa_logits():
    (q, weights), kv = cases.index_queries(128, DEVICE), cases.index_keys(4096, DEVICE)
    ks, ke = i32(torch.arange(128) // 64 * 1000, DEVICE), i32(torch.arange(3000, 3128), DEVICE)
    ours, theirs = (library.fp8_mqa_logits(q, kv, weights, ks, ke, clean_logits=False) for library in both("deep_gemm"))
    column = torch.arange(4096, device=DEVICE)
    seen = (column >= ks[:, None]) & (column < ke[:, None])
    assert torch.equal(ours.where(seen, 0), theirs.where(seen, 0))


def test_fp8_paged_mqa_logits():
    (q, weights), cache = cases.index_queries(4, DEVICE), cases.index_pages(*cases.index_keys(16384, DEVICE))
    table, lengths = i32(torch.randperm(256).view(4, 64), DEVICE), i32([[4096], [1], [65], [3001]], DEVICE)
    results, seen = [], torch.arange(4096, device=DEVICE) < lengths
    for library in both("deep_gemm"):
        plan = library.get_paged_mqa_logits_metadata(lengths, 64, library.get_num_sms())
        scores = library.fp8_paged_mqa_logits(q[:, None], cache, weights, lengths, table, plan, 4096)
        results.append((scores.where(seen, 0), torch.zeros_like(plan)))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_flash_mla_sparse_fwd():
    q, kv = (torch.randn(shape).to(DEVICE, torch.bfloat16) for shape in ((6, 64, 576), (4096, 1, 576)))
    options = {"attn_sink": torch.randn(64, device=DEVICE), "topk_length": i32([K, K, 700, K, 1, K], DEVICE)}
    arguments = (q, kv, cases.picks(6, 4200, K, DEVICE)[:, None], 0.05)
    ours, theirs = (each.flash_mla_sparse_fwd(*arguments, **options, use_legacy=True) for each in both("flash_mla"))
    assert_rows_close(ours[0], theirs[0])
    torch.testing.assert_close(ours[2], theirs[2], atol=0.01, rtol=0)


def test_flash_mla_with_kvcache():
    arguments = (torch.randn(3, 2, 64, 576).to(DEVICE, torch.bfloat16), cases.mla_pages(64, DEVICE)[0], None, None, 512)
    options = {"indices": cases.picks(6, 4096, K, DEVICE).view(3, 2, K), "is_fp8_kvcache": True, "use_legacy": True}
    ours, theirs = (
        library.flash_mla_with_kvcache(*arguments, *library.get_mla_metadata(), **options)
        for library in both("flash_mla")
    )
    assert_rows_close(ours[0], theirs[0])
    torch.testing.assert_close(ours[1], theirs[1], atol=0.01, rtol=0)


def test_flash_mla_with_kvcache_on_v4s_two_caches():
    q, (window, _) = torch.randn(3, 2, 64, 512).to(DEVICE, torch.bfloat16), cases.v4_pages(4, 256, DEVICE)
    options = {
        "indices": cases.picks(6, 1024, 128, DEVICE).view(3, 2, 128),
        "attn_sink": torch.randn(64, device=DEVICE),
        "extra_k_cache": cases.v4_pages(64, 64, DEVICE)[0],
        "extra_indices_in_kvcache": cases.picks(6, 4096, 512, DEVICE).view(3, 2, 512),
        "extra_topk_length": i32([512, 70, 0], DEVICE),
        "use_legacy": True,
    }
    ours, theirs = (
        library.flash_mla_with_kvcache(q, window, None, None, 512, *library.get_mla_metadata(), **options)
        for library in both("flash_mla")
    )
    assert_rows_close(ours[0], theirs[0])
    torch.testing.assert_close(ours[1], theirs[1], atol=0.01, rtol=0)


def test_top_k_transforms():
    scores, table = cases.distinct_scores(4, 8192, DEVICE), i32(torch.randperm(4 * 8192).view(4, -1), DEVICE)
    lengths, starts, owners = (i32(x, DEVICE) for x in ([8000, 100, 0, 3000], [3, 50, 7, 4096], [3, 3, 0, 1]))
    results = [
        [
            library.top_k_ragged_transform(scores, owners * 9000, lengths, K, row_starts=starts).sort().values,
            library.top_k_page_table_transform(scores, table, lengths, K, owners, page_size=64).sort().values,
            library.top_k_page_table_transform(scores, table, lengths, K, row_starts=starts).sort().values,
        ]
        for library in both("flashinfer")
    ]
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_qsa_sparse_paged_attention(dtype):
    arguments, options = cases.qsa_arguments(dtype, DEVICE)
    assert_rows_close(*(library.qsa_sparse_paged_attention(*arguments, **options) for library in both("flashinfer")))
