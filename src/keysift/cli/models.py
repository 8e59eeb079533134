"""Loading a transformers model for a command."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from keysift.cli.files import expect_extra
from keysift.cli.terminal import CommandError, describe

if TYPE_CHECKING:
    import torch


def load_model(name: str, device: "torch.device") -> tuple[Any, Any]:
    """The model and its tokenizer. A GPU gets the checkpoint's dtype, and a CPU float32, which it runs fastest."""
    expect_extra("transformers", "hf")
    import transformers
    from safetensors import SafetensorError

    is_path = name.startswith((".", "/")) or Path(name).exists()
    if is_path and not Path(name, "config.json").is_file():
        raise CommandError(f"cannot load the model {name}: it is not a folder with a config.json")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        dtype = "auto" if device.type == "cuda" else "float32"
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise CommandError(f"cannot load the model {name}: {describe(error)}") from None
    model, missing = loaded[0], sorted(loaded[1]["missing_keys"])
    if missing:  # transformers fills them with random numbers
        raise CommandError(f"cannot load the model {name}: it lacks {len(missing)} weights, such as {missing[0]}")
    return model.to(device).eval().requires_grad_(False), tokenizer


def expect_context(model: Any, tokens: int, what: str) -> None:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit is not None and tokens > limit:
        raise CommandError(f"{what} has {tokens} tokens, but the model's context is {limit}")
