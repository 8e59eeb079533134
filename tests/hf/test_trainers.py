"""Patched models with `Trainer`, LoRA and DDP."""

import datetime
import os
import sys

import pytest
import torch
import torch.distributed as dist
from gradients import assert_same_gradients, checkpointed, gradients, gradients_of, packed, padded
from tiny_models import assert_close, prompts, tiny_model
from transformers import DataCollatorWithFlattening, Trainer, TrainingArguments

from keysift.hf import patch


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM", **options
    )
    return peft.get_peft_model(model, config).train()


@pytest.mark.parametrize("name", ["deepseek", "llama"])
def test_lora_has_stocks_gradients_whichever_comes_first(name):
    batch = padded(50, 31)
    expected = gradients(with_lora(tiny_model(name)), batch)
    assert_same_gradients(gradients(patch(with_lora(tiny_model(name))), batch), expected)
    assert_same_gradients(gradients(with_lora(checkpointed(patch(tiny_model(name)))), batch), expected)


def trained(model, documents, folder, batch_size, accumulated=1, **options):
    """How two steps change each weight, and the loss on the same documents."""
    before = {name: x.detach().clone() for name, x in model.named_parameters() if x.requires_grad}
    arguments = TrainingArguments(
        folder,
        max_steps=2,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=accumulated,
        optim="sgd",
        learning_rate=0.05,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    data = [{"input_ids": x[0].tolist(), "labels": x[0].tolist()} for x in documents]
    trainer = Trainer(model, arguments, DataCollatorWithFlattening(), data, data)
    trainer.train()
    changes = {name: x.detach() - before[name] for name, x in model.named_parameters() if x.requires_grad}
    return changes, trainer.evaluate()["eval_loss"]


def assert_same_changes(actual, expected):
    """The weights are of about 1 at most, so rounding them is all that may differ."""
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=5e-7)


@pytest.mark.parametrize("name", ["deepseek", "llama"])
def test_trainer_takes_stocks_steps_on_packed_batches(name, tmp_path):
    documents = [prompts(length)[0] for length in (40, 23, 31, 9)]
    # Stock gets one document at a time.
    expected, loss = trained(tiny_model(name), documents, tmp_path, 1, 4, per_device_eval_batch_size=1)
    options = {"gradient_checkpointing": True, "per_device_eval_batch_size": 1}
    found, found_loss = trained(patch(tiny_model(name)), documents, tmp_path, 4, **options)
    assert_same_changes(found, expected)
    assert_close(found_loss, loss)


def test_accumulating_gradients_does_not_change_the_weight_of_the_indexers_loss(tmp_path):
    documents = [prompts(30)[0] for _ in range(4)]
    whole, halves = (
        trained(with_lora(patch(tiny_model("deepseek"), indexer_loss=1.0)), documents, tmp_path, 4 // parts, parts)[0]
        for parts in (1, 2)
    )
    assert_same_changes(halves, whole)
    assert all(x.any() for name, x in whole.items() if "indexer" in name)


def check_ddp(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=90), 2, rank)
    for name, options in [("glm", {}), ("deepseek", {"indexer_loss": 0.1}), ("qwen4", {})]:
        model = checkpointed(patch(tiny_model(name).train(), **options))
        batches = [packed([30, 20])[0], packed([5, 4, 6])[0]]  # the second is too short to select
        expected = gradients_of(model, sum(model(**batch).loss for batch in batches) / 2)
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(2):  # it is the second step that finds a parameter with no gradient
            found = gradients_of(model, parallel(**batches[rank]).loss)
            assert_same_gradients(found | {"loss": expected["loss"]}, expected)
    dist.destroy_process_group()


def test_ddp_averages_the_gradients_and_misses_none(tmp_path):
    torch.multiprocessing.spawn(check_ddp, (tmp_path / "store",), nprocs=2)
