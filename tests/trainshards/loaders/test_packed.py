"""The collator for transformers, and mixtures in every loader."""

import os
import subprocess
import sys

import pytest

import trainshards
from tests.support.corpora import EOD, corpus, documents
from tests.support.mindspore_batches import batches as batches_of
from tests.support.servers import LOOPBACK, free_port

pytestmark = pytest.mark.slow

DOCUMENTS = documents(12)
ENDED = [[*ids, EOD] for ids in DOCUMENTS]

# Prints the number of tokens that reach the metrics, for four rows and then for five.
EVALUATION = """
import sys, torch, transformers
from trainshards.errors import UsageError
from trainshards.loaders.pytorch import PackedCollator, ShardDataset

class Model(torch.nn.Linear):
    def forward(self, input_ids, labels, **rest):
        return {"loss": self.weight.sum(), "logits": input_ids}

arguments = transformers.TrainingArguments(
    "run", per_device_eval_batch_size=2, remove_unused_columns=False, use_cpu=True,
    ddp_backend="gloo", report_to="none", disable_tqdm=True,
)
trainer = transformers.Trainer(Model(1, 1), arguments, PackedCollator(trust_model=True))
for count in (4, 5):
    rows = torch.utils.data.Subset(ShardDataset(sys.argv[1]), range(count))
    assert "eval_loss" in trainer.evaluate(rows)
    try:
        print("tokens:", (trainer.predict(rows).predictions != -100).sum())
    except UsageError as error:
        print("refused:", error)
torch.distributed.destroy_process_group()
"""


def collated(folder, **options):
    from trainshards.loaders.pytorch import PackedCollator, ShardDataset

    return PackedCollator(trust_model=True, **options)(list(ShardDataset(folder)))


def test_it_gives_what_transformers_own_collator_gives(tmp_path):
    from transformers import DataCollatorWithFlattening

    theirs = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(
        [{"input_ids": i} for i in ENDED]
    )
    padded = {"seq_length": 40, "fit": "pad", "with_labels": True}
    for number, flags in enumerate([{"append_eod": True}, padded]):
        ours = collated(corpus(tmp_path / f"{number}", DOCUMENTS, **flags), one_per_row=True)
        assert ours.pop("use_cache") is False
        assert repr(sorted(ours.items())) == repr(sorted(theirs.items()))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["pretrained gpt2", "llama"])
def test_the_loss_is_that_of_the_documents_one_by_one(tmp_path, kind, attention):
    import torch
    import transformers

    if kind == "llama":
        sizes = {
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        }
        config = transformers.LlamaConfig(vocab_size=EOD + 1, initializer_range=0.5, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            "distilbert/distilgpt2", attn_implementation=attention
        )
    batch = collated(corpus(tmp_path / "out", DOCUMENTS, seq_length=63))
    with torch.no_grad():
        model.eval()
        alone = [
            model(one := torch.tensor([ids]), labels=one).loss * (len(ids) - 1) for ids in ENDED
        ]
        expected = float(sum(alone)) / sum(len(ids) - 1 for ids in ENDED)
        assert float(model(**batch).loss) == pytest.approx(expected, rel=1e-5)
        seeing_all = model(**batch, attention_mask=torch.ones_like(batch["input_ids"])).loss
        assert float(seeing_all) != pytest.approx(expected, rel=1e-4)


def test_stored_labels_and_masks_are_kept():
    from trainshards.loaders.pytorch import PackedCollator

    row = {"input_ids": [1, 2, 3, 4, 5, 0], "seq_lengths": [3, 2]}
    for more in ({"labels": [1, -100, 3, 4, 5, -100]}, {"loss_mask": [1, 0, 1, 1, 1, 0]}):
        batch = PackedCollator(trust_model=True)([row | more])
        assert batch["labels"].tolist() == [[-100, -100, 3, -100, 5]]
        assert batch["input_ids"].tolist() == [[1, 2, 3, 4, 5]]


def test_lost_boundaries_are_an_error():
    from trainshards.loaders.pytorch import PackedCollator

    with pytest.raises(trainshards.JobError, match="remove_unused_columns=False"):
        PackedCollator(trust_model=True)([{"input_ids": [1, 2]}])
    with pytest.raises(trainshards.JobError, match="must not be cut"):
        PackedCollator(trust_model=True)([{"input_ids": [1, 2], "seq_lengths": [3]}])


def mixture_in(tmp_path):
    flags = {"seq_length": 15, "format": "mindrecord,tfrecord"}
    weights = {str(corpus(tmp_path / f"{n}", documents(20, n), **flags)): n for n in (30, 70)}
    mixture = trainshards.mix(weights, rows=24)
    return mixture, mixture[:]["input_ids"].tolist()


def test_a_mixture_in_pytorch(tmp_path):
    from torch.utils.data import DataLoader

    from trainshards.loaders.pytorch import Corpus, ShardDataset, collator_for

    mixture, rows = mixture_in(tmp_path)
    dataset = ShardDataset(mixture)
    sampler = trainshards.TrainSampler(dataset, 4)
    loader = DataLoader(
        dataset, batch_sampler=sampler, collate_fn=collator_for(dataset), num_workers=2
    )
    assert [ids for batch in loader for ids in batch["targets"].tolist()] == [
        ids[1:] for ids in rows
    ]
    assert Corpus(mixture).tokens.tolist() == [id for ids in rows for id in ids]


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_mixture_in_mindspore_and_tensorflow(tmp_path, mindspore, shuffle):
    from trainshards.loaders.tensorflow import load

    mixture, rows = mixture_in(tmp_path)
    found = mindspore.call(batches_of, mixture, 4, shuffle=shuffle)
    assert [ids for batch in found for ids in batch["targets"]] == [ids[1:] for ids in rows]
    batches = load(mixture, 4, shuffle=shuffle)
    assert [ids for batch in batches for ids in batch["input_ids"].numpy().tolist()] == rows


def test_predictions_of_packed_rows_on_two_ranks_are_exact_or_refused(tmp_path):
    output = corpus(
        tmp_path / "out", DOCUMENTS, seq_length=32, trainer="transformers", format="arrow"
    )
    place = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", EVALUATION, output],
            env=os.environ | place | {"WORLD_SIZE": "2", "RANK": rank, "LOCAL_RANK": rank},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        printed = [rank.communicate(timeout=240)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    tokens = sum(len(row["input_ids"]) for row in trainshards.open(output).rows(range(4)))
    for own in printed:
        assert f"tokens: {tokens}\n" in own
        assert "refused: Trainer repeats rows" in own
