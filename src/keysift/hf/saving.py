"""`save_cache` and `load_cache`: a patched model's cache in a file. transformers is imported on the first call."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from keysift.arguments import expect_int, expect_tensor, listed
from keysift.cache import PagedCache, snapshot
from keysift.cache.file import FileFormat, FilePath, Part, Reader, reading, write
from keysift.hf import versions
from keysift.hf.api import patch_of

if TYPE_CHECKING:
    from keysift.hf.history import History

FORMAT = FileFormat("keysift-model-cache", "1", "keysift.hf.save_cache")

# Settings of a config that have no bearing on what is cached, or that the weights show better.
_INCIDENTAL = frozenset(
    {"architectures", "transformers_version", "id2label", "label2id", "bos_token_id", "eos_token_id", "pad_token_id"}
    | {"quantization_config", "return_dict", "use_cache"}
)


def save_cache(cache: Any, path: FilePath) -> None:
    """Replaces `path`, whole or not at all, with a safetensors file of a cache that a patched model has filled."""
    write(path, FORMAT, *pack(cache))


def load_cache(model: nn.Module, path: FilePath) -> Any:
    """The cache that `save_cache` wrote, on the devices of a patched model, to pass as its `past_key_values`.

    It raises `ValueError` for a file that is damaged, or that is for another model, dtype, `kv_dtype` or selector.
    """
    versions.expect_transformers()
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a loaded transformers model")
    # Outside inference mode, so that the cache can be continued both inside and outside it.
    with reading(path, FORMAT) as file, torch.inference_mode(False):
        cache = _sample_cache(model)
        with file.parsing():
            saved = {topic: dict(file.contents[topic]) for topic in ("config", "weights", "options", "shapes")}
        _expect_same(file.path, saved, _describe(cache))
        _fill(cache, file)
    return cache


@torch.no_grad()
def _sample_cache(model: nn.Module) -> Any:
    """The cache of one token. Only a call shows which stores and states a model makes, and on which devices."""
    if (patched := patch_of(model)) is None:
        raise ValueError("model is not patched; call keysift.hf.patch on it, with the options that filled the cache")
    token = torch.zeros((1, 1), dtype=torch.int64, device=patched.decoder.device)
    return versions.pop_cache(dict(patched.decoder(input_ids=token, use_cache=True, return_dict=True)))


def pack(cache: Any) -> tuple[dict[str, Any], dict[str, Part]]:
    """The contents and the tensors of a cache's file."""
    history = _history(cache)
    windows, parts = [], {"real": Part(history.real)}
    for window, pages in history.pages.items():
        of_pages, tensors = snapshot.pack(pages._snapshot(), _prefix(window))
        windows.append({"window": window, "batch": history.sequences[window], "pages": of_pages})
        parts |= tensors
    contents = _describe(cache) | {"earliest": history.earliest, "windows": windows}
    return contents, parts | {name: Part(state) for name, state, _, _ in _states(cache)}


def _history(cache: Any) -> "History":
    versions.expect_transformers()
    from keysift.hf.cache_layers import history_of

    history = history_of(cache)
    if history is None:
        raise ValueError(f"cache is a {type(cache).__name__} that no patched model has filled")
    if history.is_half_written:
        raise ValueError("the cache was left half written by a call that failed, so it cannot be saved")
    if not history.columns:
        raise ValueError("the cache has no tokens")
    return history


def _prefix(window: int | None) -> str:
    return "full." if window is None else f"window{window}."


def _states(cache: Any) -> Iterator[tuple[str, Tensor, dict[int, Tensor], int]]:
    """Each state of a recurrent layer: its name, its value, and the dict and key that hold it."""
    from keysift.hf.cache_layers import recurrent_layers

    for layer in recurrent_layers(cache):
        for kind in ("conv_states", "recurrent_states"):
            for key, state in getattr(layer, kind).items():
                if state is None:
                    continue
                if kind == "conv_states":  # while it records the past, a layer keeps more or fewer columns
                    state = nn.functional.pad(state, (layer.conv_kernel_size[key] - state.shape[-1], 0))
                yield f"layers.{cache.layers.index(layer)}.{kind}.{key}", state, getattr(layer, kind), key


def _describe(cache: Any) -> dict[str, Any]:
    """What a cache has in common with every other of the same model and options, as it reads back from JSON."""
    history = _history(cache)
    assert history.origin is not None
    config, samples = history.origin
    tensors = {name: state for name, state, _, _ in _states(cache)}
    for window, pages in history.pages.items():
        for name, store in pages._snapshot().stores.items():
            tensors[f"{_prefix(window)}{name}"] = store.data
            if store.scale is not None:
                tensors[f"{_prefix(window)}{name}.scale"] = store.scale
    description = {
        "config": {
            name: value
            for name, value in config.items()
            if name not in _INCIDENTAL and not name.startswith(("_", "output_"))
        },
        "weights": {name: sample.tolist() for name, sample in samples.items()},
        "options": {
            "kv_dtype": listed([history.options.kv_dtype]),
            "selector": history.options.selector,
            "block_size": history.pooled_size,
        },
        "shapes": {name: x.shape[1:] for name, x in tensors.items()},  # their dtypes depend on autocast
    }
    return json.loads(json.dumps(description, default=str))


def _expect_same(path: Path, saved: dict[str, Any], own: dict[str, Any]) -> None:
    def first_difference(topic: str, names: Any) -> str | None:
        for name in names:
            theirs, ours = (json.dumps(side[topic].get(name), sort_keys=True) for side in (saved, own))  # NaN is equal
            if theirs != ours:
                return f"its {name} is {theirs}, and the model's is {ours}"
        return None

    # Releases of transformers add and drop settings, and a weight that is offloaded has no sample.
    settings, weights = ([name for name in own[topic] if name in saved[topic]] for topic in ("config", "weights"))
    if reason := first_difference("config", ["model_type", *settings]):
        raise ValueError(f"{path} is for another model: {reason}")
    if reason := first_difference("options", own["options"]):
        raise ValueError(f"{path} is for other options of patch: {reason}")
    if reason := first_difference("shapes", own["shapes"] | saved["shapes"]):
        raise ValueError(f"{path} is for another geometry: {reason}")
    for name in weights:
        if first_difference("weights", [name]):
            raise ValueError(f"{path} is for another model: it was filled with other weights in {name}")


def _fill(cache: Any, file: Reader) -> None:
    """Replaces the one token that `cache` has with those of the file."""
    from keysift.hf.cache_layers import recurrent_layers

    history = _history(cache)
    with file.parsing():
        history.real, history.earliest = file.read("real"), file.contents["earliest"]
        expect_tensor("real", history.real, [torch.bool], ("batch", "columns"))
        expect_int("earliest", history.earliest, 0, history.columns)
        windows = {each["window"]: each for each in file.contents["windows"]}
        saved = {window: (windows[window]["pages"], list(windows[window]["batch"])) for window in history.pages}
        for name, like, holder, key in _states(cache):
            holder[key] = file.read(name, like.device)
            expect_tensor(name, holder[key], [holder[key].dtype], (len(history.real), *like.shape[1:]))
    for window, (contents, batch) in saved.items():
        sample = history.pages[window]._snapshot()
        devices = {name: store.data.device for name, store in sample.stores.items()}
        pages = PagedCache._from_snapshot(
            snapshot.unpack(file, contents, _prefix(window), device=sample.device, store_devices=devices)
        )
        with file.parsing():
            if list(map(pages.length, batch)) != history.real.sum(1).tolist():
                raise ValueError("its sequences are not as long as its mask says")
        history.pages[window], history.sequences[window] = pages, batch
    for layer in recurrent_layers(cache):
        # Later releases count a layer's columns, and have counted one.
        if (count := vars(layer).get("cumulative_length_linear")) is not None:
            count.mul_(history.columns)
