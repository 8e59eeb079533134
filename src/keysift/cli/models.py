"""Loading a transformers model for a command."""

from typing import TYPE_CHECKING, Any

from keysift.cli.files import expect_extra
from keysift.cli.terminal import CommandError, describe

if TYPE_CHECKING:
    import torch


def load_model(name: str, device: "torch.device") -> tuple[Any, Any]:
    """The model and its tokenizer. A GPU gets the checkpoint's dtype, and a CPU float32, which it runs fastest."""
    expect_extra("transformers", "hf")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        dtype = "auto" if device.type == "cuda" else "float32"
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot load the model {name}: {describe(error)}") from None
    return model.to(device).eval().requires_grad_(False), tokenizer


def expect_context(model: Any, tokens: int, what: str) -> None:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit is not None and tokens > limit:
        raise CommandError(f"{what} has {tokens} tokens, but the model's context is {limit}")
