"""The file of `keysift generate --cache`: a document's cache, under a digest of all that it depends on."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import keysift
from keysift.cache.file import reading, write
from keysift.cli.files import expect_destination
from keysift.cli.generator import mix
from keysift.cli.terminal import CommandError, describe, errors, plain
from keysift.hf import saving

_WORDS = 1 << 18  # of eight bytes, summed at a time


def _plain_tensors(tensor: Any) -> Iterator[Tensor]:
    """A quantised weight may wrap several."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain_tensors(getattr(tensor, name))
    else:
        yield tensor


def _weight_sums(model: Any) -> list[int]:
    """Sums of the bits of every weight, each times a number of its own. A hash would need them all on the host."""
    factors, sums = mix(torch.arange(_WORDS, device=model.device), 0) * 2 + 1, []
    for weight in [*model.parameters(), *model.buffers()]:
        for tensor in _plain_tensors(weight):
            for piece in tensor.detach().contiguous().view(-1).view(torch.uint8).split(8 * _WORDS):
                if len(piece) % 8 or piece.storage_offset() % 8:
                    piece = torch.cat([piece, piece.new_zeros(-len(piece) % 8)])
                words = piece.view(torch.int64).to(factors.device)
                sums.append((words * factors[: len(words)]).sum())
    return torch.stack(sums).tolist()


def digests(model: Any, tokens: list[int], options: dict[str, Any]) -> dict[str, str]:
    import transformers

    config = {name: value for name, value in model.config.to_dict().items() if name != "_name_or_path"}
    facts = {
        "model": [config, _weight_sums(model)],
        "document": tokens,
        "options": [options, model.device.type, model.dtype],
        "software": [keysift.__version__, transformers.__version__],
    }
    return {name: hashlib.sha256(json.dumps(fact, default=str).encode()).hexdigest() for name, fact in facts.items()}


def saved_digests(path: Path) -> dict[str, str] | None:
    """None if there is no file yet. It refuses any file that this command did not write, and so must not replace."""
    if not path.exists():
        expect_destination(path)
        return None
    try:
        with reading(path, saving.FORMAT) as file:
            found = file.contents.get("generate")
    except ValueError as error:
        raise CommandError(f"--cache {describe(error)}; remove it or name another file") from None
    if not isinstance(found, dict):
        raise CommandError(f"--cache {path} was not written by keysift generate; remove it or name another file")
    return found


def load(path: Path, model: Any, wanted: dict[str, str]) -> Any:
    """The cache in `path`, or None if the document must be read again."""
    if (found := saved_digests(path)) is None:
        return None
    if changed := [name for name in wanted if found.get(name) != wanted[name]]:
        reason = f"the {' and the '.join(changed)} changed since {path} was written"
    else:
        try:
            return saving.load_cache(model, path)
        except ValueError as error:
            reason = describe(error)
    expect_destination(path)
    errors.print(plain(f"{reason}; reading the document again"), soft_wrap=True)
    return None


def save(path: Path, cache: Any, wanted: dict[str, str]) -> None:
    saved_digests(path)  # another file may have come there during the prefill
    contents, parts = saving.pack(cache)
    write(path, saving.FORMAT, contents | {"generate": wanted}, parts)
