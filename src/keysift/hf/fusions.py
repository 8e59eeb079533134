"""One kernel each for the usual RMSNorm, RoPE and projections. They round where PyTorch does."""

import functools
import importlib.util
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.models.llama import modeling_llama

from keysift.hf.overrides import Override
from keysift.hf.step import RUNNING

_ROPE = "apply_rotary_pos_emb"
_HALVES = (torch.float16, torch.bfloat16)
_WIDEST = 16384
_MOST_TOKENS = 4  # of a fused projection, which uses no tensor cores. All must fit in `_WIDEST`.
_GROUPS = (("q", "k", "v"), ("o",), ("gate", "up"), ("down",))

_is_broken = importlib.util.find_spec("triton") is None or torch.version.hip is not None


def _fusible(x: Tensor, *others: Tensor) -> bool:
    step = RUNNING.get()  # the kernels have no backward
    if _is_broken or step is None or step.trains or not x.is_cuda or x.dtype not in _HALVES:
        return False
    device = torch.cuda.current_device()
    return 0 < x.shape[-1] <= _WIDEST and all(
        type(each) in (Tensor, nn.Parameter)
        and each.dtype == x.dtype
        and each.get_device() == device
        and each.stride(-1) == 1
        for each in (x, *others)
    )


def _launched(name: str, *arguments: Any) -> Any:
    """None if the kernel cannot be built. Triton's launcher needs a C compiler, and bfloat16 a recent GPU."""
    global _is_broken
    try:
        from keysift.hf import triton_layers

        return getattr(triton_layers, name)(*arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _is_broken = True
        warnings.warn(
            f"keysift is falling back to the model's own RMSNorm, RoPE and projections: {error}", stacklevel=2
        )
        return None


def _code(function: Any) -> Any:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


def is_rms_norm(module: nn.Module) -> bool:
    """transformers gives each model its own copy of the class, so the code tells and the name does not."""
    return _code(type(module).forward) == _code(modeling_llama.LlamaRMSNorm.forward)


def rms_norm(module: Any, stock: Callable[..., Tensor], hidden_states: Tensor) -> Tensor:
    weight, out = module.weight, None
    if _fusible(hidden_states, weight) and weight.shape == hidden_states.shape[-1:]:
        out = _launched("rms_norm", hidden_states, weight, module.variance_epsilon)
    return stock(hidden_states) if out is None else out


def projections(module: nn.Module) -> list[list[nn.Linear]]:
    """Its plain linear layers, in groups that take the same input."""
    groups = [[getattr(module, f"{name}_proj", None) for name in names] for names in _GROUPS]
    return [cast(list[nn.Linear], group) for group in groups if all(type(layer) is nn.Linear for layer in group)]


def project(layer: nn.Linear, group: list[nn.Linear], stock: Callable[..., Tensor], input: Tensor) -> Tensor:
    """For a few tokens, the first of a group computes all. cuBLAS takes two kernels for each, too small for a GPU."""
    step = RUNNING.get()
    most = min(_MOST_TOKENS * layer.in_features, _WIDEST)
    is_few = input.shape[-1:] == (layer.in_features,) and 0 < input.numel() <= most
    if step is None or not is_few or torch.is_autocast_enabled():
        return stock(input)
    if layer is group[0]:
        weights, biases = [each.weight for each in group], [each.bias for each in group]
        is_plain = _fusible(input, *weights, *[bias for bias in biases if bias is not None])
        if is_plain and all(weight.stride(0) == weight.shape[1] == layer.in_features for weight in weights):
            results = _launched("project", input, weights, biases) or ()
            step.projected = {each: (input, result) for each, result in zip(group, results, strict=False)}
    given, result = step.projected.pop(layer, (None, input))
    return result if given is input else stock(input)


def _rotate(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    out = None
    if len(args) == 4 and not kwargs and _fusible(*args):
        q, k, cos, sin = args
        if q.ndim == k.ndim == 4 and q.shape[3] % 2 == 0:
            batch, _, columns, dim = q.shape
            fits = cos.shape == sin.shape and cos.shape in ((1, columns, dim), (batch, columns, dim))
            if fits and k.shape == (batch, k.shape[1], columns, dim):
                out = _launched("rotate", q, k, cos, sin)
    return stock(*args, **kwargs) if out is None else out


@functools.cache
def _rotates_halves(function: Callable[..., Any]) -> bool:
    """Whether it gives the bits of Llama's RoPE. Under that name, others pair neighbours or work in float32."""
    generator = torch.Generator().manual_seed(0)
    q, k, cos, sin = torch.randn((4, 2, 3, 3, 16), generator=generator, device="cpu", dtype=torch.bfloat16)
    cos, sin = cos[:, 0], sin[:, 0]
    expected = [x * cos[:, None] + torch.cat([-x[..., 8:], x[..., :8]], 3) * sin[:, None] for x in (q, k)]
    try:
        found = function(q, k, cos, sin)
        return type(found) is tuple and all(
            a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(found, expected, strict=True)
        )
    except Exception:  # it takes other arguments
        return False


def rope_sources(attention_modules: Iterable[nn.Module]) -> list[str]:
    """The Python modules in which these look up the usual RoPE."""
    names = {inspect.unwrap(type(module).forward).__module__ for module in attention_modules}
    functions = {name: getattr(sys.modules.get(name), _ROPE, None) for name in names}
    return [name for name, function in functions.items() if function is not None and _rotates_halves(function)]


def rope_overrides(sources: Iterable[str]) -> list[Override]:
    modules = [sys.modules[name] for name in sources]
    found = [(module, getattr(module, _ROPE)) for module in modules]
    return [(module, _ROPE, x if _is_ours(x) else functools.partial(_rotate, x)) for module, x in found]


def _is_ours(function: Any) -> bool:
    return isinstance(function, functools.partial) and function.func is _rotate
