"""What the tests of LLaMA-Factory and axolotl share: data, a tiny model, and the right answers."""

import functools
import random
import re

import pytest
import torch
import transformers
import yaml

from tests.support.chats import WORDS, chat, chat_tokenizer, random_chat
from tests.support.inputs import write_jsonl
from tests.support.jobs import run
from tests.support.outputs import rows_of
from tests.trainers.running import printed_settings, run_script

LENGTH = 100  # no multiple of 8, to which LLaMA-Factory pads
_CHANCE = random.Random(0)
CHATS = [random_chat(_CHANCE, 1) for _ in range(20)]
TEXTS = [" ".join(_CHANCE.choices(WORDS[:8], k=words)) for words in (70, *range(2, 13))]


def tokenizer():
    return chat_tokenizer("pieces")


@functools.cache
def model():
    """Its large weights make the loss move if a token sees another sequence."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=512,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.5,
    )
    return transformers.LlamaForCausalLM(config).eval()


def chats(folder, name, records=CHATS, **flags):
    return chat(folder, records, tokenizer=tokenizer(), output=folder / name, **flags)


def text(folder, name, **flags):
    source = write_jsonl(folder / "text.jsonl", [{"text": one} for one in TEXTS])
    run("lm_corpus", input=source, output=folder / name, tokenizer=tokenizer(), **flags)
    return folder / name


def pasted(settings, example):
    """Does to an example what the settings' comments say, and appends the settings."""
    comments = " ".join(line for line in settings.splitlines() if line.startswith("# Remove"))
    assert "entries for the keys below" in comments
    gone = {*yaml.safe_load(settings), *re.findall(r"\w+", comments)}
    return yaml.safe_dump({key: example[key] for key in example if key not in gone}) + settings


def trained(trainer, outputs, example_for, folder):
    """Trains on each output in one process. Gives what the model got, by the outputs' names."""
    model().save_pretrained(folder / "model")
    transformers.AutoTokenizer.from_pretrained(tokenizer()).save_pretrained(folder / "model")
    configs = {name: folder / f"{name}.yaml" for name in outputs}
    for name, output in outputs.items():
        configs[name].write_text(pasted(printed_settings(trainer, output), example_for(name)))
    return run_script(trainer, "fine_tuners.py", {"trainer": trainer, "configs": configs}, folder)


def conversations_in(output, split="train"):
    """Each as its ids and its targets, from an output that is laid out for no trainer."""
    return sorted((row["input_ids"], row["labels"][1:]) for row in rows_of(output, split=split))


def pieces_of_text():
    """The same for the documents, from the tokenizer alone. A long one is cut."""
    encoder = transformers.AutoTokenizer.from_pretrained(tokenizer())
    documents = [[*encoder(one)["input_ids"], encoder.eos_token_id] for one in TEXTS]
    assert len(documents[0]) > LENGTH
    pieces = [ids[n : n + LENGTH] for ids in documents for n in range(0, len(ids), LENGTH)]
    return sorted((ids, ids[1:]) for ids in pieces)


def sequences_in(batches, expected):
    """Cuts the rows where their positions start anew, and takes the padding off."""
    found = []
    for batch in batches:
        for number, (ids, labels) in enumerate(
            zip(batch["input_ids"], batch["labels"], strict=True)
        ):
            positions = batch["position_ids"][number] if "position_ids" in batch else [0]
            starts = [place for place, position in enumerate(positions) if position == 0]
            for start, end in zip(starts, [*starts[1:], len(ids)], strict=True):
                assert labels[start] == -100
                found.append((ids[start:end], labels[start + 1 : end]))
    return sorted(_unpadded(*one, expected) for one in found if set(one[1]) - {-100})


def _unpadded(ids, targets, expected):
    length = max((len(one) for one, _ in expected if ids[: len(one)] == one), default=len(ids))
    assert set(targets[length - 1 :]) <= {-100}
    return ids[:length], targets[: length - 1]


@torch.no_grad()
def total_loss(sequences):
    """Of each sequence alone, with no mask and no padding."""
    total = 0
    for ids, targets in sequences:
        scores = model()(torch.tensor([ids])).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(scores, torch.tensor(targets), reduction="sum")
    return float(total)


def assert_taught(batches, expected):
    """The model got these sequences once each, and scored them as if each had been alone."""
    assert sequences_in(batches, expected) == expected
    assert sum(one["total"] for one in batches) == pytest.approx(total_loss(expected), rel=1e-5)


def mean_loss(sequences):
    return total_loss(sequences) / sum(one != -100 for _, targets in sequences for one in targets)
