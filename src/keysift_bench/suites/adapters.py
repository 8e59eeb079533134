"""What `keysift.compat` adds to the operation that it calls."""

from collections.abc import Iterator
from functools import partial

import torch

import keysift
from keysift import compat
from keysift_bench import checks, inputs, peers
from keysift_bench.inputs import LATENT_DIM, PAGE, Batch
from keysift_bench.suites import attention, ranking, selection
from keysift_bench.suites.selection import HISA_BLOCK, decode, label, prefill
from keysift_bench.workload import Call, Case, Ours, Peer, Sizes, Workload, short


def _case(adapter: Call, direct: Ours, convert: Call = lambda result: result) -> Case:
    """`convert` gives the adapter's result the form of the direct call's, for the check."""
    ours = Ours(adapter, lambda result: direct.check(convert(result)))
    return Case(ours, [Peer("keysift directly", lambda: direct.call)])


def _logits(batch: Batch) -> Case:
    x = inputs.fp8_indexer(batch, 64)
    return _case(peers.deep_gemm_scores(x, compat), selection.all_scores(x), lambda result: result[:, None])


def _hisa(batch: Batch, k: int, block_topk: int) -> Case:
    x = inputs.fp8_indexer(batch, 64)
    assert x.keys.scale is not None
    assert x.weights is not None
    tensors = (x.q, x.keys.data[:, 0], x.keys.scale.flatten(), x.weights, torch.zeros_like(x.rows.ends), x.rows.ends)
    call = partial(compat.hisa_indexer, *tensors, k_block_size=HISA_BLOCK, block_topk=block_topk, topk_tokens=k)
    return _case(call, selection.hierarchical(x, k, block_topk), lambda result: result[:, None])


def _topk(rows: int, width: int, k: int, adapter: str) -> Case:
    scores, lengths = torch.randn(rows, width), torch.full((rows,), width, dtype=torch.int32)
    direct = ranking.best_columns(scores, lengths, k)
    if adapter == "top_k_ragged_transform":
        return _case(peers.flashinfer_topk(scores, lengths, k, compat), direct)
    table = torch.arange(width // PAGE, dtype=torch.int32).repeat(rows, 1)  # in order, so that slots are columns
    direct = direct._replace(call=partial(keysift.topk, scores, k, lengths=lengths, page_table=table, page_size=PAGE))
    if adapter == "top_k_page_table_transform":
        return _case(partial(compat.top_k_page_table_transform, scores, table, lengths, k, page_size=PAGE), direct)
    out, offsets = torch.zeros(rows, k, dtype=torch.int32), torch.arange(rows, dtype=torch.int32)
    arguments = (scores, out, offsets, None, lengths, None, table, None, table.shape[1], k, 1)
    return _case(partial(compat.radix_topk_ragged_transform, *arguments), direct, lambda _: out)


def _mla(batch: Batch, k: int) -> Case:
    q, kv, rows, indices, slots, cache = attention.mla_inputs(batch, 64, k)
    direct = Ours(
        partial(keysift.sparse_attention, q, kv, rows, indices, return_lse=True),
        partial(checks.attention, q, kv, rows, indices, None),
    )
    call = partial(peers.flash_mla(q, cache, compat), slots)
    return _case(call, direct, lambda result: result[0].view(len(q), -1, LATENT_DIM))


def _qsa(batch: Batch, k: int, kind: str) -> Case:
    rows, kv = batch.make_rows(), inputs.qwen_cache(batch.sequences * batch.context, PAGE, kind)
    rows.sequences = torch.arange(batch.sequences, dtype=torch.int32)
    q, gate = inputs.normal(2, batch.sequences, 24, 256)
    indices = attention.qwen_selection(batch.sequences, batch.context, k)
    call = peers.flashinfer_qsa(q, kv, rows, indices, gate, False, compat)
    return _case(call, attention.attend(q, kv, rows, indices, gate))


def adapters(sizes: Sizes) -> Iterator[Workload]:
    k, many, decodes = sizes.budget(2048), prefill(sizes, 32768), [decode(sizes, count, 32768) for count in (1, 32)]
    yield Workload(f"fp8_mqa_logits {label(many, 64)}", partial(_logits, many))
    yield Workload(f"flash_mla_sparse_fwd {label(many, 64)}", partial(_mla, many, k))
    yield Workload(f"hisa_indexer {label(many, 64)}", partial(_hisa, many, k, sizes.budget(64)))
    for batch in decodes:
        shape = f"{batch.sequences}x{short(batch.context)}"
        yield Workload(f"fp8_paged_mqa_logits {shape}", partial(_logits, batch))
        yield Workload(f"flash_mla_with_kvcache {shape}", partial(_mla, batch, k))
        for kind in ("bf16", "fp8"):
            yield Workload(f"qsa_sparse_paged_attention {shape}, {kind}", partial(_qsa, batch, k, kind))
        for adapter in ("top_k_ragged_transform", "top_k_page_table_transform", "radix_topk_ragged_transform"):
            yield Workload(f"{adapter} {shape}", partial(_topk, batch.sequences, batch.context, k, adapter))
