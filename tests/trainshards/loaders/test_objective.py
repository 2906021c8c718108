"""Every loader gives a model the loss of the sequences one by one, or stops."""

import pickle

import numpy as np
import pytest

import trainshards
import transforms
from tests.support import tiny_mindspore
from tests.support.chats import chat, chat_tokenizer, said
from tests.support.corpora import corpus
from tests.support.inputs import codegeex_lmdb, write_jsonl
from tests.support.jobs import new_pipeline, run
from trainshards.errors import JobError, UsageError

pytestmark = pytest.mark.slow

EOD = 99
DOCUMENTS = [[*np.random.default_rng(n).integers(1, EOD, 2 + n).tolist(), EOD] for n in range(12)]
CHATS = [said("Hi?", "Ho. " * n, "And?", "So.") for n in range(1, 6)] + [said("A?", "B.")] * 2
CHAT_LAYOUTS = [
    (None, "none"),
    (None, "pad"),
    (None, "pack"),
    ("megatron_bridge", "pack"),
    ("mindspeed", "none"),
    ("mindspeed", "pack"),
    ("mindformers", "pad"),
    ("mindformers", "pack"),
    ("mindformers_legacy", "pad"),
]


@pytest.fixture(scope="module")
def loaders():
    from trainshards.loaders import pytorch

    return pytorch


def tiny(kind="gpt2", vocab_size=EOD + 1, **more):
    """Its weights are large, or leaked attention would hardly move its loss."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    if kind == "gpt2":
        sizes["activation_function"] = "relu"
    else:
        sizes["intermediate_size"] = 8
    settings = {"vocab_size": vocab_size, "initializer_range": 0.5} | sizes | more
    config = transformers.AutoConfig.for_model(kind, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def loss_alone(model, sequences, labels=None):
    """The right loss, for which no collator is used."""
    import torch

    total = count = 0
    for ids, own in zip(sequences, labels or sequences, strict=True):
        logits = model(torch.tensor(ids)[None].long(), use_cache=False).logits[0, :-1]
        targets = torch.tensor(own[1:]).long()
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
        count += (targets != -100).sum().item()
    return pytest.approx(total / count, rel=1e-5)


def loss_from_targets(model, batch):
    import torch

    assert "labels" not in batch
    mask = torch.where(batch["attention_mask"][:, None], 0.0, -1e9)
    output = model(batch["input_ids"], attention_mask=mask, position_ids=batch["position_ids"])
    trains = batch["loss_mask"] == 1
    return torch.nn.functional.cross_entropy(output.logits[trains], batch["targets"][trains]).item()


def whole_batch(loaders, path, **options):
    dataset = loaders.ShardDataset(path)
    # A spawned worker gets the collator by pickle.
    return pickle.loads(pickle.dumps(loaders.collator_for(dataset, **options)))(list(dataset))


def loss_in_mindspore(mindspore, model, path):
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    return mindspore.call(tiny_mindspore.loss_on, path, weights)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return corpus(tmp_path_factory.mktemp("packed") / "out", DOCUMENTS, seq_length=31, eod_id=EOD)


@pytest.mark.parametrize(
    "flags",
    [
        {"format": "mindrecord"},
        {"format": "mindrecord", "trainer": "mindspore"},
        {"format": "arrow", "trainer": "transformers"},
        {"with_labels": True},
        {"fit": "pad"},
    ],
    ids=str,
)
def test_documents_give_one_loss_in_pytorch_and_mindspore(loaders, mindspore, tmp_path, flags):
    documents = DOCUMENTS
    if "trainer" not in flags and "fit" not in flags:  # seq_lengths tells that this is one document
        documents = [*DOCUMENTS, [5, 6, EOD, 7, 8, EOD]]
    out, model = corpus(tmp_path / "out", documents, seq_length=31, eod_id=EOD, **flags), tiny()
    right = loss_alone(model, documents)
    assert model(**whole_batch(loaders, out, model=model)).loss.item() == right
    assert loss_from_targets(model, whole_batch(loaders, out)) == right
    by_names = loaders.CausalLMCollator(EOD)(list(loaders.ShardDataset(out)))
    assert loss_from_targets(model, by_names) == right
    assert loss_in_mindspore(mindspore, model, out) == right


def test_eod_reset_0_lets_documents_see_each_other(loaders, mindspore, tmp_path):
    database = codegeex_lmdb(tmp_path / "db", DOCUMENTS[:4])
    out, model = tmp_path / "out", tiny()
    run("codegeex", input=database, output=out, seq_length=31, fit="pack", eod_id=EOD, eod_reset=0)
    ids = trainshards.open(out)[0]["input_ids"]
    right = loss_alone(model, [ids], [np.where(np.roll(ids, 1) == EOD, -100, ids)])
    assert model(**whole_batch(loaders, out, model=model)).loss.item() == right
    assert loss_from_targets(model, whole_batch(loaders, out)) == right
    assert loss_in_mindspore(mindspore, model, out) == right
    apart = loss_from_targets(model, whole_batch(loaders, out, eod_reset=True))
    assert apart != right
    assert apart == loss_alone(model, DOCUMENTS[:4])


@pytest.mark.parametrize("with_labels", [False, True])
def test_a_users_own_pipeline_gives_that_loss(loaders, tmp_path, with_labels):
    source = write_jsonl(tmp_path / "in.jsonl", [{"input_ids": ids} for ids in DOCUMENTS])
    plain, out, model = tmp_path / "plain", tmp_path / "out", tiny()
    run("convert", input=source, output=plain, format="parquet")
    with new_pipeline() as p:
        fit = transforms.FitToSeqLen(32, eod_id=EOD, method="pack", with_labels=with_labels)
        p | transforms.ReadShards(str(plain)) | fit | transforms.WriteToShards(str(out), "parquet")
    right = loss_alone(model, DOCUMENTS)
    for path in (plain, out):
        assert model(**whole_batch(loaders, path, model=model)).loss.item() == right
    options = {} if with_labels else {"eod_id": EOD}
    assert loss_from_targets(model, whole_batch(loaders, out, **options)) == right


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Gives the folder of each layout, a model, and its loss on the conversations one by one."""
    folders = {}
    for trainer, fit in CHAT_LAYOUTS:
        flags = {"tokenizer": chat_tokenizer("pieces"), "fit": fit, "max_length": 128}
        flags |= {"trainer": trainer} if trainer else {}
        folders[trainer, fit] = chat(tmp_path_factory.mktemp("chats"), CHATS, **flags)
    plain = trainshards.open(folders[None, "none"])
    assert 1 < len(trainshards.open(folders[None, "pack"])) < len(plain) == len(CHATS)
    model = tiny(vocab_size=plain.tokenizer["vocab_size"])
    return folders, model, loss_alone(model, plain[:]["input_ids"], plain[:]["labels"])


@pytest.mark.parametrize(("trainer", "fit"), CHAT_LAYOUTS)
def test_conversations_give_one_loss_in_every_layout(loaders, mindspore, chats, trainer, fit):
    folders, model, right = chats
    out = folders[trainer, fit]
    assert model(**whole_batch(loaders, out, model=model)).loss.item() == right
    batch = whole_batch(loaders, out)
    if fit == "pack" or trainer == "mindformers":
        assert loss_from_targets(model, batch) == right
        assert loss_in_mindspore(mindspore, model, out) == right
    else:
        assert model(**batch).loss.item() == right


@pytest.mark.parametrize(
    "layout", [("megatron_bridge", "pack"), ("mindspeed", "pack"), ("mindformers", "pad")], ids=str
)
def test_collators_without_a_manifest_refuse_other_trainers_rows(loaders, chats, layout):
    out = chats[0][layout]
    for rows in (list(loaders.ShardDataset(out)), list(trainshards.open(out))):
        collators = [
            loaders.PackedCollator(trust_model=True, one_per_row=True),
            loaders.CausalLMCollator(EOD),
        ]
        if "labels" in rows[0]:
            collators.append(loaders.PadCollator())
        for collator in collators:
            with pytest.raises(JobError, match="laid out for another trainer"):
                collator(rows)


def test_shifted_labels_are_targets_in_every_loader(loaders, chats):
    from trainshards.loaders.tensorflow import load

    out = chats[0]["mindformers", "pack"]
    stored = trainshards.open(out)[:1]["labels"].tolist()
    in_pytorch = loaders.PadCollator()([loaders.ShardDataset(out)[0]])
    for batch in (in_pytorch, next(iter(load(out, 1, shuffle=False)))):
        assert "labels" not in batch
        assert batch["targets"].numpy().tolist() == stored


def test_packed_rows_are_not_taken_whole(loaders, chats):
    out = chats[0][None, "pack"]
    dataset = loaders.ShardDataset(out)
    with pytest.raises(JobError, match="attend to each other"):
        loaders.PadCollator()(list(dataset))
    with pytest.raises(JobError, match="remove_unused_columns=False"):
        loaders.collator_for(dataset)([{n: dataset[0][n] for n in ("input_ids", "labels")}])
    with pytest.raises(JobError, match="do not tell where each ends"):
        loaders.collator_for(trainshards.open(out, columns=["input_ids", "labels"]))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [0, 1, 2], "attention_mask": [0, 1, 1]}, "Pad rows on the right"),
        ({"input_ids": [0, 1, 2], "labels": [1]}, "not one for each id"),
    ],
)
def test_rows_that_would_be_misread_are_refused(loaders, row, message):
    with pytest.raises(JobError, match=message):
        loaders.PackedCollator(trust_model=True, one_per_row=True)([row])


@pytest.mark.parametrize("kind", ["llama", "bloom", "mpt", "mamba"])
def test_a_model_that_leaks_gets_padded_rows(loaders, packed, caplog, kind):
    model, rows, leaks = tiny(kind), list(loaders.ShardDataset(packed)), kind != "llama"
    right = loss_alone(model, DOCUMENTS)
    untried = loaders.PackedCollator(trust_model=True)(rows)
    assert (model(**untried).loss.item() != right) == leaks
    for batch in (loaders.PackedCollator(model)(rows), whole_batch(loaders, packed, model=model)):
        assert len(batch["input_ids"]) == (len(DOCUMENTS) if leaks else 1)
        assert model(**batch).loss.item() == right
    assert ("see each other" in caplog.text) == leaks


@pytest.mark.parametrize(("kind", "rows"), [("gpt2", 1), ("mamba", len(DOCUMENTS))])
def test_the_trial_sees_a_faint_leak_and_changes_nothing(loaders, packed, kind, rows):
    import torch

    model = tiny(kind, initializer_range=0.02).bfloat16().requires_grad_().train()
    model.lm_head.eval()
    modes, chance = [module.training for module in model.modules()], torch.get_rng_state()
    with torch.inference_mode():
        assert len(whole_batch(loaders, packed, model=model)["input_ids"]) == rows
    assert [module.training for module in model.modules()] == modes
    assert all(weight.grad is None for weight in model.parameters())
    assert not model.get_input_embeddings()._forward_hooks
    assert torch.equal(torch.get_rng_state(), chance)


@pytest.mark.parametrize("habit", ["fails on packed sequences", "other logits"])
def test_a_model_that_mistakes_packed_rows_gets_padded_ones(loaders, packed, caplog, habit):
    def before(_model, _arguments, named):
        if "position_ids" in named and habit == "other logits":
            named["position_ids"] += 1
        elif "position_ids" in named:
            raise RuntimeError("no kernel")

    model = tiny()
    model.register_forward_pre_hook(before, with_kwargs=True)
    batch = whole_batch(loaders, packed, model=model)
    assert model(**batch).loss.item() == loss_alone(model, DOCUMENTS)
    assert habit in caplog.text


def test_a_model_that_cannot_be_vouched_for_is_refused(loaders):
    with pytest.raises(UsageError, match=r"PackedCollator\(model\)"):
        loaders.PackedCollator()
    with pytest.raises(JobError, match="could not be tried"):
        loaders.PackedCollator(tiny().to("meta"))
    with pytest.raises(JobError, match="does not shift its labels"):
        loaders.PackedCollator(tiny("bart", decoder_layers=1, decoder_attention_heads=1))


def test_a_model_with_virtual_tokens_and_wrapped_embeddings_is_taken(loaders, packed):
    """As PEFT's prompt tuning and its LoRA on the embeddings make them."""
    import torch

    class Prompted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = tiny()

        def get_input_embeddings(self):
            wrapper = torch.nn.Identity()
            wrapper.weight = self.model.get_input_embeddings().weight
            return wrapper

        def forward(self, input_ids, labels, **_):
            pad = torch.nn.functional.pad
            return self.model(pad(input_ids, (2, 0)), labels=pad(labels, (2, 0), value=-100))

    dataset = loaders.ShardDataset(packed)
    batch = loaders.collator_for(dataset, model=Prompted())(list(dataset))
    assert len(batch["input_ids"]) == sum(len(row["seq_lengths"]) for row in dataset)


def test_predictions_hold_every_sequence_of_the_last_batch(loaders, packed, tmp_path):
    import torch
    import transformers

    dataset, model = loaders.ShardDataset(packed), tiny("bloom")
    collator = loaders.collator_for(torch.utils.data.Subset(dataset, [0]), model=model)
    settings = {"per_device_eval_batch_size": len(dataset) - 1, "remove_unused_columns": False}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none", **settings)
    trainer = transformers.Trainer(model, arguments, data_collator=collator)
    rows = loaders.ShardDataset(packed)
    assert len(trainer.predict(rows).label_ids) == sum(len(row["seq_lengths"]) for row in dataset)
    assert len(dataset[-1]["seq_lengths"]) > 1
    with pytest.raises(UsageError, match="needs a manifest"):
        loaders.collator_for(dataset + rows)
