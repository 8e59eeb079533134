"""Prefix sums and top-k."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import keysift
from keysift_bench import checks, peers, sglang
from keysift_bench.workload import Case, Ours, Peer, Sizes, Work, Workload, short

_SHAPES = ((1, 131072), (32, 65536), (128, 131072), (4096, 8192), (4096, 32768), (4096, 131072))

# Each turns normal scores into ones that upset some way of selecting.
_HOSTILE: dict[str, Callable[[Tensor], Tensor]] = {
    "all equal": torch.ones_like,
    "ascending": lambda x: torch.arange(x.shape[1]).float().repeat(len(x), 1),
    "one crowded bin": lambda x: 1 + torch.rand_like(x) / 4096,
    "half zeros": torch.relu,
    "half zeros, on top": lambda x: x.clamp(max=0),
    "periodic": lambda x: x[:, :64].repeat(1, x.shape[1] // 64),
}


def scan_case(length: int) -> Case:
    x = torch.randn(length)
    out = torch.empty_like(x)
    ours = Ours(lambda: keysift.cumsum(x, out=out), partial(checks.cumsum, x))
    peer = Peer("torch.cumsum", lambda: partial(torch.cumsum, x, 0, out=out))
    return Case(ours, [peer], Work(copied_bytes=2 * x.nbytes))


def scan(sizes: Sizes) -> Iterator[Workload]:
    for power in range(10, 13 if sizes.small else 29):
        yield Workload(f"f32 2^{power}", partial(scan_case, 1 << power))


def best_columns(scores: Tensor, lengths: Tensor, k: int) -> Ours:
    offsets = torch.zeros_like(lengths)
    call = partial(keysift.topk, scores, k, lengths=lengths, offsets=offsets)
    return Ours(call, partial(checks.topk, scores, lengths))


def topk_peers(scores: Tensor, lengths: Tensor, k: int) -> list[Peer]:
    calls = {"FlashInfer": partial(peers.flashinfer_topk, scores, lengths, k)}
    if k <= sglang.MOST_K:
        calls["FlashInfer deterministic"] = partial(calls["FlashInfer"], deterministic=True, tie_break=1)
    if k <= sglang.MOST_K and scores.dtype == torch.float32:
        few = len(scores) <= sglang.MOST_CLUSTERED_ROWS
        calls["SGLang"] = partial(sglang.decode_topk if few else sglang.prefill_topk, lambda: scores, lengths, k)
        calls["SGLang deterministic"] = partial(calls["SGLang"], mode=2)
        if few:
            calls["SGLang prefill"] = partial(sglang.prefill_topk, lambda: scores, lengths, k)
    return [Peer(name, prepare, checks.same_selection) for name, prepare in calls.items()]


def topk_case(rows: int, width: int, k: int, dtype: torch.dtype = torch.float32, longest: int | None = None) -> Case:
    """With `longest`, lengths are spread evenly up to that."""
    scores, lengths = torch.randn(rows, width, dtype=dtype), torch.full((rows,), width, dtype=torch.int32)
    if longest:
        lengths.random_(1, longest + 1)
    others = topk_peers(scores, lengths, k)
    if dtype == torch.bfloat16 and not longest:
        others.append(Peer("DeepSelect", partial(sglang.deep_select, scores, k), checks.same_selection))
    if not longest:
        others.append(Peer("torch.topk", lambda: partial(scores.topk, k, sorted=False)))
    return Case(
        best_columns(scores, lengths, k), others, Work(read_bytes=int(lengths.sum()) * dtype.itemsize + rows * k * 4)
    )


def _hostile_case(rows: int, width: int, k: int, kind: str) -> Case:
    normal, lengths = torch.randn(rows, width), torch.full((rows,), width, dtype=torch.int32)
    baseline = Peer("keysift on normal rows", lambda: best_columns(normal, lengths, k).call)
    return Case(
        best_columns(_HOSTILE[kind](normal), lengths, k), [baseline], Work(read_bytes=normal.nbytes + rows * k * 4)
    )


def topk(sizes: Sizes) -> Iterator[Workload]:
    shapes = [(sizes.rows(rows), sizes.tokens(width)) for rows, width in _SHAPES]
    for label, dtype, k in (("f32", torch.float32, 2048), ("f32", torch.float32, 512), ("bf16", torch.bfloat16, 2048)):
        group = f"{label} k={sizes.budget(k)}"
        for rows, width in shapes:
            yield Workload(
                f"{group} {rows}x{short(width)}", partial(topk_case, rows, width, sizes.budget(k), dtype), group
            )
    k = sizes.budget(2048)
    for rows, width, longest in ((32, 1 << 20, 16384), (4096, 131072, 8192)):
        rows, width, longest = sizes.rows(rows), sizes.tokens(width), sizes.tokens(longest)
        name = f"ragged {rows}x{short(width)}, lengths to {short(longest)}"
        yield Workload(name, partial(topk_case, rows, width, k, longest=longest))
    for rows, width in shapes[::2]:
        for kind in _HOSTILE:
            yield Workload(f"hostile {rows}x{short(width)}, {kind}", partial(_hostile_case, rows, width, k, kind))
