"""What sparse decoding costs a model with no indexer: KL from dense attention, and passkey retrieval.

    python benchmarks/model_quality.py [--model NAME] [--tokens N] [--k K] [--block-size B] [FILE ...]

The tokens that are judged go through the model in one call with `sparse_prefill=True`, which gives what decoding them
one by one would. Modes with the same cache format share one dense prefill.
"""

import argparse
import random
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import keysift

JUDGED = 256
PASSKEYS = 20


def default_texts():
    return {
        "manual (Python's `specialnames` topic)": topics["specialnames"],
        "law (GPL 3)": Path("/usr/share/common-licenses/GPL-3").read_text(),
        "code (`argparse.py`)": Path(argparse.__file__).read_text(),
    }


def modes(hisa, tokens):
    """Each can continue a cache that was filled with the options `hisa`."""
    return {"dense": {"k": 2 * tokens}, "exact": {"k": hisa["k"]}, "hisa": hisa}


def run(model, ids, cache, keep=1, **options):
    """The last `keep` log-probabilities."""
    keysift.hf.patch(model, **options)
    logits = model(torch.tensor([ids]), past_key_values=cache, logits_to_keep=keep).logits
    return logits[0].float().log_softmax(-1)


def divergences(model, name, ids, hisa):
    dense = None
    for kv_dtype in (None, "int8"):
        cache = DynamicCache()
        run(model, ids[:-JUDGED], cache, kv_dtype=kv_dtype, **hisa)
        for mode, options in modes(hisa, len(ids)).items():
            ours = run(model, ids[-JUDGED:], cache, JUDGED, kv_dtype=kv_dtype, sparse_prefill=True, **options)
            cache.crop(-JUDGED)
            if dense is None:
                dense = ours
                continue
            kl = (dense.exp() * (dense - ours)).sum(-1).mean()
            agreement = (dense.argmax(-1) == ours.argmax(-1)).float().mean()
            print(f"| {name} | {mode} | {kv_dtype or 'float32'} | {kl:.4f} | {agreement:.1%} |", flush=True)


def passkeys(model, tokenizer, haystack, hisa):
    """The document is dense. The question and the answer are sparse, and every digit must be the top token."""

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    message = [{"role": "user", "content": "\0\n\nWhat is the pass key?"}]
    opening, question = tokenizer.apply_chat_template(message, tokenize=False, add_generation_prompt=True).split("\0")
    document, question = encode(opening) + haystack, encode(question + "The pass key is")
    cache, numbers, found = DynamicCache(), random.Random(0), {}
    run(model, document, cache, **hisa)
    # From the deepest up, so that the text before each needle is already in the cache.
    for index in reversed(range(PASSKEYS)):
        depth = len(document) - int(len(haystack) * (1 - (index + 0.5) / PASSKEYS))
        key = numbers.randrange(10**4, 10**5)
        needle, answer = (
            encode(f"\n\nThe pass key is {key}. Remember it. {key} is the pass key.\n\n"),
            encode(f" {key}"),
        )
        cache.crop(depth - cache.get_seq_length())
        run(model, needle + document[depth:], cache)
        asked = question + answer[:-1]
        for mode, options in modes(hisa, len(document)).items():
            top = run(model, asked, cache, len(answer), sparse_prefill=True, **options).argmax(-1)
            cache.crop(-len(asked))
            found.setdefault(mode, []).append(top.tolist() == answer)
        print(f"passkey at token {depth}:", {mode: hits[-1] for mode, hits in found.items()}, flush=True)
    for mode, hits in found.items():
        missed = sum(dense and not hit for dense, hit in zip(found["dense"], hits, strict=True))
        print(f"{mode}: found {sum(hits)} of {PASSKEYS}; missed {missed} that dense finds")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="texts to use; the first also hides the passkeys")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=6400)
    parser.add_argument("--k", type=int, default=1024)
    parser.add_argument("--block-size", type=int, help="HISA's; by default that of keysift.hf.patch")
    arguments = parser.parse_args()
    hisa = {"selector": "hisa", "k": arguments.k, "block_size": arguments.block_size}

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    texts = {file.name: file.read_text(encoding="utf-8-sig") for file in arguments.files} or default_texts()
    ids = {name: tokenizer.encode(text, verbose=False)[: arguments.tokens] for name, text in texts.items()}
    for name, tokens in ids.items():
        if not JUDGED < len(tokens) == arguments.tokens:
            parser.error(f"{name} gives {len(tokens)} tokens; it must give --tokens, which must be above {JUDGED}")

    print("| Text | Selector | Cache | KL from dense | Same top token |\n| --- | --- | --- | --- | --- |")
    for name, tokens in ids.items():
        divergences(model, name, tokens, hisa)
    passkeys(model, tokenizer, next(iter(ids.values())), hisa)


if __name__ == "__main__":
    main()
