"""Each causal model of transformers gives stock's logits, eagerly and from a graph, or is refused by name."""

import re
from pathlib import Path

import pytest
import transformers
from every_model import MODEL_TYPES, outcome, training_outcome

DOCS = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
# By the first words of each row in the docs' table.
KINDS = {
    "Runs, and decodes from a graph": "graph",
    "Runs, and decodes eagerly": "eager",
    "Refused": "refused",
    "Not tested": "not built",
}
LISTED = {
    name: kind
    for start, kind in KINDS.items()
    for row in re.findall(
        rf"^\| {start}[^|]*\|(.*)\|$", DOCS.partition("### Every model type")[2].partition("\n## ")[0], re.MULTILINE
    )
    for name in re.findall(r"`(\S+)`", row)
}
LISTED_VERSION = re.search(r"are for transformers (\d+\.\d+)\.", DOCS)[1]
# On any release.
FROM_A_GRAPH = (
    "llama mistral qwen2 qwen3 qwen3_moe qwen2_moe mixtral gemma2 gemma3 gemma3_text phi phi3 gpt_oss olmo2 olmo3 "
    "granite granitemoehybrid smollm3 ministral3 qwen3_next falcon_h1 deepseek_v32 glm_moe_dsa qwen4_exp_text"
)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_stocks_logits_or_a_refusal(model_type):
    found = outcome(model_type)
    if model_type in FROM_A_GRAPH.split():
        assert found.kind == "graph", found.reason
    if transformers.__version__.startswith(f"{LISTED_VERSION}."):
        assert found.kind == LISTED.get(model_type), found.reason
    if found.kind == "not built":
        pytest.skip(f"the stock model does not run as a tiny one: {found.reason}")


@pytest.mark.parametrize("model_type", ["gemma3n_text", "gpt2", "lfm2", "zaya"])
def test_unusual_layers_train(model_type):
    """Shared keys, masks passed by position or in a dict, and convolutions."""
    assert training_outcome(model_type).kind == "trains"
