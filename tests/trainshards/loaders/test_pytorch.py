import numpy as np
import pytest

import trainshards
from tests.support.inputs import codegeex_lmdb, write_jsonl
from tests.support.jobs import run
from tests.support.questions import write_squad
from tests.support.tokenizers import BERT
from trainshards.errors import UsageError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def loaders():
    from trainshards.loaders import pytorch

    return pytorch


def lists(batch):
    return {name: tensor.tolist() for name, tensor in batch.items()}


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_read_every_format(loaders, tmp_path, start_method):
    from torch.utils.data import ConcatDataset, DataLoader

    formats = ["mindrecord", "megatron", "bin", "parquet", "tfrecord", "lmdb", "jsonl"]
    source = write_jsonl(tmp_path / "in", [{"input_ids": [n, n]} for n in range(8)])
    run("convert", input=source, output=tmp_path / "out", format=",".join(formats), num_shards=2)
    datasets = [loaders.ShardDataset(trainshards.open(tmp_path / "out", format=f)) for f in formats]
    assert all(dataset[0]["input_ids"].tolist() == [0, 0] for dataset in datasets)
    loader = DataLoader(
        ConcatDataset(datasets), 4, num_workers=2, multiprocessing_context=start_method
    )
    assert [row[0] for batch in loader for row in batch["input_ids"].tolist()] == [*range(8)] * 7


def test_positions_and_attention_restart_after_each_eod(loaders):
    rows = [{"input_ids": np.array([5, 9, 6, 7, 9])}, {"input_ids": np.array([1, 2])}]
    batch = lists(loaders.CausalLMCollator(9)(rows))
    assert batch.pop("attention_mask")[0] == [
        [1, 0, 0, 0],
        [1, 1, 0, 0],
        [0, 0, 1, 0],
        [0, 0, 1, 1],
    ]
    assert batch == {
        "input_ids": [[5, 9, 6, 7], [1, 2, 9, 9]],
        "targets": [[9, 6, 7, 9], [2, 9, 9, 9]],
        "position_ids": [[0, 1, 0, 1], [0, 1, 0, 0]],
        "loss_mask": [[1, 0, 1, 1], [1, 0, 0, 0]],
    }
    masked = [rows[0] | {"loss_mask": np.array([0, 0, 1, 1, 1])}]
    assert loaders.CausalLMCollator(9)(masked)["loss_mask"].tolist() == [[0, 0, 1, 1]]


@pytest.mark.parametrize(("reset", "positions"), [(1, [0, 1, 0]), (0, [0, 1, 2])])
def test_the_collator_follows_the_manifest(loaders, tmp_path, reset, positions):
    database = codegeex_lmdb(tmp_path / "db", [[5, 9, 6]])
    run("codegeex", input=database, output=tmp_path / "a", seq_length=3, eod_id=9, eod_reset=reset)
    run("convert", input=tmp_path / "a", output=tmp_path / "b", format="megatron")
    dataset = loaders.ShardDataset(tmp_path / "b")
    assert loaders.collator_for(dataset)([dataset[0]])["position_ids"].tolist() == [positions]


@pytest.mark.parametrize("source", ["list", "lines", "bin", "megatron", "parquet"])
def test_the_ordered_iterator(loaders, tmp_path, caplog, source):
    books = [{"book": "b", "tokens": list(range(n, n + 9)), "num_words": 2} for n in (0, 9, 18)]
    data = path = write_jsonl(tmp_path / "in.jsonl", books)
    if source not in ("list", "lines"):
        run("lm_corpus", input=path, output=(data := tmp_path / "out"), format=source, num_shards=2)
    corpus = list(range(27)) if source == "list" else loaders.Corpus(data)
    assert source not in ("lines", "bin") or corpus.num_words == 6
    iterator = loaders.LMOrderedIterator(corpus, 2, 3, eval_len=2, world_size=2, rank=1)
    assert [[part.tolist() for part in batch] for batch in iterator] == [
        [[[12, 13, 14], [18, 19, 20]], [[13, 14, 15], [19, 20, 21]], [[1, 1, 1]] * 2],
        [[[14, 15, 16], [20, 21, 22]], [[15, 16, 17], [21, 22, 23]], [[0, 1, 1]] * 2],
        [[[16], [22]], [[17], [23]], [[0]] * 2],
    ]
    assert loaders.LMOrderedIterator(corpus, 4, 3).tokens_dropped == 3
    assert "last 3 tokens" in caplog.text
    with pytest.raises(UsageError, match="eval_len 4 is above bptt 3"):
        loaders.LMOrderedIterator(corpus, 2, 3, eval_len=4)


@pytest.mark.parametrize("is_padded", [False, True])
def test_the_fine_tuning_dataset(loaders, tmp_path, is_padded):
    path = write_jsonl(
        tmp_path / "in", [{"context": [1, n], "completion": [7, 8]} for n in range(5)]
    )
    options = {"max_seq_length": 6, "max_eval_length": 4, "prefix_len": 1, "prefix_cursor": 90}
    if is_padded:
        run(
            "finetune",
            input=path,
            output=(path := tmp_path / "out"),
            format="mindrecord",
            **options,
        )
    dataset = loaders.FineTuneDataset(path, 4, **options)
    assert lists(dataset[3]) == {
        "id": 3,
        "query": [1, 3, 0, 0, 0, 0],
        "query_len": 2,
        "input": [90, 1, 3, 7, 8, 0],
        "target": [1, 3, 7, 8, 0, 0],
        "mask": [0, 0, 1, 1, 0, 0],
        "is_filler": False,
    }
    assert [bool(row["is_filler"]) for row in dataset] == [False] * 5 + [True] * 3
    assert (
        lists(dataset[7])
        == lists(dataset[7])
        == lists(dataset[int(dataset[7]["id"])]) | {"is_filler": True}
    )
    assert [
        [int(row["id"]) for row in dataset.get_item_list(*a)] for a in ((1, 2), (3, 9), (9, 1))
    ] == [[1, 2], [3, 4], [4]]
    with pytest.raises(UsageError):
        loaders.FineTuneDataset(path, 4, 6, 6)


def test_the_squad_dataset_by_model_type_and_in_a_trainer(loaders, tmp_path):
    from transformers import BertConfig, BertForQuestionAnswering, Trainer, TrainingArguments

    flags = {
        "input": write_squad(tmp_path / "in.json"),
        "tokenizer": BERT,
        "max_unknown_fraction": 1,
        "lang_id": 3,
    }
    run("squad", **flags, output=tmp_path / "train", mindspore_names=True)
    run("squad", **flags, output=tmp_path / "dev", mode="dev", version_2_with_negative=True)
    assert list(loaders.SquadDataset(tmp_path / "dev", model_type="roberta")[0]) == [
        "input_ids",
        "attention_mask",
    ]
    xlm = loaders.SquadDataset(tmp_path / "dev", model_type="xlm", is_language_sensitive=True)[0]
    assert list(xlm)[2:] == ["cls_index", "p_mask", "is_impossible", "langs"]
    assert (xlm["langs"].tolist(), xlm["p_mask"].is_floating_point()) == ([3] * 128, True)
    model = BertForQuestionAnswering(
        BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    )
    arguments = TrainingArguments(
        tmp_path / "model", max_steps=2, use_cpu=True, report_to=[], save_strategy="no"
    )
    assert (
        Trainer(model, arguments, train_dataset=loaders.SquadDataset(tmp_path / "train"))
        .train()
        .training_loss
        > 1
    )


def test_the_dialog_collator(loaders):
    names = ("input_ids", "token_types", "attention_mask", "labels")
    rows = [([4, 5], [0, 2], [1, 1], [6]), ([4], [1], [1], [6, 7, 1])]
    assert lists(
        loaders.DialogCollator(9, 3)([dict(zip(names, row, strict=True)) for row in rows])
    ) == {
        "input_ids": [[4, 5], [4, 9]],
        "token_types": [[0, 2], [1, 9]],
        "attention_mask": [[1, 1], [1, 0]],
        "labels": [[6, -100, -100], [6, 7, 1]],
        "decoder_input_ids": [[3, 6, 9], [3, 6, 7]],
    }


def test_the_data_module_resumes_its_order_from_a_checkpoint(tmp_path):
    import lightning
    import torch

    from trainshards.loaders.lightning import DialogDataModule

    turns = write_jsonl(tmp_path / "in", [{"context": "a", "target": f"{n}"} for n in range(11)])
    run(
        "dialog",
        input=turns,
        valid_data_path=write_jsonl(
            tmp_path / "valid", [{"context": "b", "target": f"{n}"} for n in range(11)]
        ),
        output=tmp_path / "out",
        tokenizer=BERT,
    )
    trained, validated = [], []

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            trained.extend(batch["labels"][:, 0].tolist())
            return self.weight.sum()

        def validation_step(self, batch):
            validated.extend(batch["labels"][:, 0].tolist())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(steps, batch_size, checkpoint=None):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        options = {
            "accelerator": "cpu",
            "use_distributed_sampler": False,
            "num_sanity_val_steps": 0,
        }
        trainer = lightning.Trainer(max_steps=steps, **options, **quiet)
        data = DialogDataModule(
            tmp_path / "out", train_batchsize=batch_size, dataloader_num_workers=1
        )
        trainer.fit(Recorder(), data, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "saved.ckpt")

    fit(8, 2)
    fit(14, 3, tmp_path / "saved.ckpt")
    first_labels = trainshards.open(tmp_path / "out")[:]["labels"][:, 0]
    assert trained == first_labels[next(iter(trainshards.TrainSampler(11, 16 + 18)))].tolist()
    assert validated[:11] == first_labels.tolist()
    turns = write_jsonl(tmp_path / "in", [{"context": "c", "target": f"{n}"} for n in range(11)])
    run("dialog", input=turns, output=tmp_path / "out", tokenizer=BERT, overwrite=True)
    with pytest.raises(trainshards.JobError, match="other data"):
        fit(15, 3, tmp_path / "saved.ckpt")
