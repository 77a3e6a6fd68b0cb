"""Hugging Face's models, data sets and collators, as they are. The models are tiny and start at random."""

import math

import pytest
import torch
from structured import plain_round, sentences

import fedkeel
from support import assert_same_bits

pytestmark = pytest.mark.slow

PAD, MASK, WORDS = 0, 7, 9
BERT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": WORDS}
BERT |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.5}


@pytest.fixture(scope="module")
def hf():
    for extra in ("datasets", "peft"):
        pytest.importorskip(extra)
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def tokenizer(hf):
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({str(i): i for i in range(WORDS)}, "8"))
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token=str(PAD), mask_token=str(MASK))


def dataset(count, seed, labels=None):
    from datasets import Dataset

    rows = [{"input_ids": t.tolist()} | ({"labels": labels(t, y)} if labels else {}) for t, y in sentences(count, seed)]
    return Dataset.from_list(rows)


def gpt2(hf, adapter, dtype=torch.float32):
    import peft

    sizes = {"vocab_size": WORDS, "n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
    config = hf.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, initializer_range=0.5)
    adapters = {
        "lora": peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }
    return peft.get_peft_model(hf.GPT2LMHeadModel(config).to(dtype), adapters[adapter])


def trained_as_in_pytorch(model, collate, labels=None, tolerance=1e-4):
    """The final scores, the model's outputs for the whole test set as one batch, and that batch's labels."""
    clients, test = [dataset(6, 0, labels), dataset(4, 1, labels)], dataset(15, 2, labels)
    result = fedkeel.fit(model, clients, rounds=1, test=test, collate=collate, local_lr=0.1, local_batch_size=6)
    expected = plain_round(model, clients, 0.1, 1, lambda own, rows: own(**collate([*rows])).loss)
    found = torch.cat([p.flatten() for p in result.model.parameters() if p.requires_grad])
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    assert result.summary["warnings"] == []
    batch = collate([*test])
    with torch.no_grad():
        outputs = result.model(**batch)
    assert result.final["test_loss"] == pytest.approx(outputs.loss.item(), rel=tolerance)
    return result, outputs, batch["labels"]


@pytest.mark.parametrize(("adapter", "dtype"), [("prompt", torch.float32), ("lora", torch.bfloat16)])
def test_a_causal_models_perplexity_is_its_own(hf, tokenizer, adapter, dtype):
    torch.manual_seed(0)
    collate, tolerance = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False), 20 * torch.finfo(dtype).eps ** 1.5
    result, outputs, _ = trained_as_in_pytorch(gpt2(hf, adapter, dtype), collate, tolerance=max(tolerance, 1e-4))
    assert math.log(result.final["test_perplexity"]) == pytest.approx(outputs.loss.item(), rel=max(tolerance, 1e-5))
    assert {(p.requires_grad, p.dtype) for p in result.model.parameters()} == {(False, dtype), (True, torch.float32)}


def test_t5s_perplexity_is_its_own(hf, tokenizer):
    torch.manual_seed(0)
    sizes = {"vocab_size": WORDS, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = hf.T5ForConditionalGeneration(hf.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=PAD))
    result, outputs, _ = trained_as_in_pytorch(model, hf.DataCollatorForSeq2Seq(tokenizer), lambda t, y: t[1:].tolist())
    assert result.final["test_perplexity"] == pytest.approx(outputs.loss.exp().item(), rel=1e-4)


@pytest.mark.parametrize("task", ["Sequence", "Token"])
def test_bert_classifiers_have_an_accuracy_and_no_perplexity(hf, tokenizer, task):
    torch.manual_seed(0)
    model = getattr(hf, f"BertFor{task}Classification")(hf.BertConfig(**BERT))
    collator = hf.DataCollatorWithPadding if task == "Sequence" else hf.DataCollatorForTokenClassification
    labels = (lambda t, y: y) if task == "Sequence" else lambda t, y: (t % 2).tolist()
    result, outputs, labels = trained_as_in_pytorch(model, collator(tokenizer), labels)
    right = (outputs.logits.argmax(-1) == labels)[labels >= 0]
    assert result.final["test_accuracy"] == pytest.approx(right.double().mean().item())
    assert "test_perplexity" not in result.final


def test_masked_language_modelling_repeats_and_survives_batches_without_a_mask(hf, tokenizer):
    torch.manual_seed(0)
    model = hf.BertForMaskedLM(hf.BertConfig(**BERT | {"attention_probs_dropout_prob": 0.1}))
    clients, collate = [dataset(9, 0), dataset(5, 1)], hf.DataCollatorForLanguageModeling(tokenizer, seed=3)
    settings = {"rounds": 1, "test": dataset(15, 2), "collate": collate, "local_batch_size": 2}
    one, other = (fedkeel.fit(model, clients, **settings, engine_workers=workers) for workers in (1, 2))
    assert_same_bits(one.weights, other.weights)
    assert one.final == other.final
    assert one.final["test_perplexity"] == pytest.approx(math.exp(one.final["test_loss"]), rel=1e-5)
    assert one.summary["warnings"] == []
