"""Before the first request: checks that graphs can hold keysift's calls, and builds their kernels."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

import keysift
from keysift.engines.vllm.options import read_options
from keysift.engines.vllm.step import Step, made_up_step


def decode_width(config: Any) -> int:
    """The rows of a sequence in a decode step: its last token and any drafts."""
    return 1 + config.num_speculative_tokens


def is_ours(layer: Any) -> bool:
    return hasattr(getattr(layer, "impl", layer), "rehearse")


def _unlike_layers(config: Any, names: Iterable[str]) -> Iterator[tuple[Any, Any]]:
    """One of keysift's layers of each kind, with the object that runs it."""
    seen = set()
    for name in names:
        layer = config.compilation_config.static_forward_context[name]
        runner = getattr(layer, "impl", layer)
        facts = ("num_heads", "num_kv_heads", "head_size", "sliding_window", "kv_cache_dtype")
        kind = (type(runner), *(getattr(layer, fact, None) for fact in facts))
        if is_ours(layer) and kind not in seen:
            seen.add(kind)
            yield layer, runner


def expect_capturable(config: Any, layer_names: list[str], spec: Any, device: torch.device) -> None:
    """A call that runs in plain PyTorch waits for the GPU, which would end a capture with an obscure error."""
    if not config.compilation_config.cudagraph_mode:
        return
    heads, page_size = spec.num_kv_heads, spec.block_size
    cache = torch.zeros(spec.real_page_size_bytes, dtype=torch.uint8, device=device).view(1, heads, page_size, -1)
    step = made_up_step(1, 1, page_size, config.model_config.max_model_len, device)
    for layer, runner in _unlike_layers(config, layer_names):
        with keysift.explain() as calls:
            runner.rehearse(layer, cache, step)
        for call in calls:
            if call.backend == "torch":
                raise RuntimeError(
                    f"with {runner.options}, keysift's {call.name} runs in plain PyTorch, because {call.reason}. "
                    "A CUDA graph cannot hold that: remove the cause, or pass --enforce-eager"
                )


def _made_up_steps(config: Any, page_size: int, device: torch.device) -> Iterator[Step]:
    """Decodes and prefills in powers of two. vLLM itself runs each batch that gets a graph, before capturing it."""
    scheduler, width = config.scheduler_config, decode_width(config)
    most = scheduler.max_num_batched_tokens
    make = functools.partial(
        made_up_step, page_size=page_size, max_length=config.model_config.max_model_len, device=device
    )
    for count in sorted({most, *(1 << exponent for exponent in range(most.bit_length()))}):
        if count <= min(scheduler.max_num_seqs, most // width):
            yield make(count, width)
        # Planning a whole prefill's selection at every length takes minutes, and is seldom needed.
        yield make(1, count, selects=read_options(config).sparse_prefill)
    if scheduler.max_num_seqs > 1 and most > 1:
        yield make(2, most // 2, selects=False)  # several prompts convert their latents with kernels of their own


def warm_up(config: Any) -> None:
    with torch.inference_mode(), keysift.warm_up():
        for layer, runner in _unlike_layers(config, config.compilation_config.static_forward_context):
            cache = layer.kv_cache
            for step in _made_up_steps(config, cache.shape[-2], cache.device):
                runner.rehearse(layer, cache, step)
