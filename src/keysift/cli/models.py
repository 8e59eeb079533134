"""Loading a transformers model for a command, and fitting a text to its context."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from keysift.arguments import MAX_LENGTH
from keysift.cli.files import expect_extra
from keysift.cli.terminal import CommandError, describe

MAX_CHARACTERS = 1 << 25  # some eight million tokens
_FIRST_PREFIX = 1 << 18
_MARGIN = 1024  # cutting a text may change the tokens just before the cut, so this many are dropped


@contextlib.contextmanager
def _loading(name: str) -> Iterator[Any]:
    expect_extra("transformers", "hf")
    import transformers
    from safetensors import SafetensorError

    is_path = name.startswith((".", "/")) or Path(name).exists()
    if is_path and not Path(name, "config.json").is_file():
        raise CommandError(f"cannot load the model {name}: it is not a folder with a config.json")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError, SafetensorError) as error:
        raise CommandError(f"cannot load the model {name}: {describe(error)}") from None


def load_skeleton(name: str) -> tuple[Any, Any]:
    """The model with no weights, and its tokenizer: enough to check a command before the weights are fetched."""
    with _loading(name) as hf:
        tokenizer = hf.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # A PEFT adapter on the hub has no config of its own.
        if (
            hf.utils.is_peft_available()
            and not Path(name).exists()
            and (file := hf.utils.find_adapter_config_file(name))
        ):
            name = json.loads(Path(file).read_bytes())["base_model_name_or_path"]
        config = hf.AutoConfig.from_pretrained(name, trust_remote_code=False)
        with torch.device("meta"):
            return hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False), tokenizer


def load_model(name: str, device: torch.device) -> Any:
    """A GPU gets the checkpoint's dtype, and a CPU float32, which it runs fastest."""
    with _loading(name) as hf:
        model, report = hf.AutoModelForCausalLM.from_pretrained(
            name,
            dtype="auto" if device.type == "cuda" else "float32",
            trust_remote_code=False,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):  # transformers fills them with random numbers
        raise CommandError(f"cannot load the model {name}: it lacks {len(missing)} weights, such as {missing[0]}")
    return model.to(device).eval().requires_grad_(False)


class Turn(NamedTuple):
    """How a user's text reaches a model: between the two halves of its chat template, if it has one."""

    opening: list[int]
    encode: Callable[[str], list[int]]  # what looks like one of the model's special tokens stays ordinary text
    closing: list[int]

    @classmethod
    def of(cls, tokenizer: Any) -> "Turn":
        def encode(text: str, is_users: bool = True) -> list[int]:
            return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=is_users)

        if not tokenizer.chat_template:
            start = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]
            return cls(start, encode, encode("\n"))
        turn = [{"role": "user", "content": "\0"}]
        before, _, after = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True).partition(
            "\0"
        )
        return cls(encode(before, False), encode, encode(after, False))


def context_of(model: Any) -> int:
    """The most tokens that the model takes."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or MAX_LENGTH


def tokenize(
    model: Any, encode: Callable[[str], list[int]], text: str, what: str, most: int | None = None
) -> list[int]:
    """`encode(text)[:most]`, which must fit the model's context.

    A tokenizer takes over 100 bytes for each character, so it gets doubling prefixes until one settles the matter.
    """
    context = context_of(model)
    size = _FIRST_PREFIX
    while size <= MAX_CHARACTERS:
        is_cut = size < len(text)
        ids = encode(text[:size])[: -_MARGIN if is_cut else None][:most]
        if len(ids) > context:
            count = f"at least {len(ids)}" if is_cut else len(ids)
            raise CommandError(f"{what} has {count} tokens, but the model's context is {context}")
        if not ids and not is_cut:
            raise CommandError(f"{what} has no tokens in this model's vocabulary")
        if not is_cut or len(ids) == most:
            return ids
        size *= 2
    raise CommandError(f"{what} has over {MAX_CHARACTERS:,} characters")
