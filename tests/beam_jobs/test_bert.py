"""The bert job: its rows one by one, their statistics, its flags, and a model that learns."""

import functools
import hashlib
import itertools
import json
import random
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import trainshards
from benchmarks.peers.bert_rows import Flags, Maker
from tests.support.examples import read_tfrecord
from tests.support.inputs import write_jsonl
from tests.support.jobs import command, run, written
from tests.support.memory import capped
from tests.support.outputs import manifest_of, reasons_by_position, rows_of, shard_paths
from tests.support.tokenizers import BERT, GPT2
from trainshards.errors import JobError, UsageError
from transforms import MakeBertFeatures, ReadDocuments

pytestmark = pytest.mark.slow

# The word w7 has the id 7, so a text of numbered words shows where each token came from.
PAD, UNK, CLS, SEP, MASK, ING, ED = range(7)
FIRST_WORD, VOCABULARY_SIZE = 7, 20_000
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##ing", "##ed"]
PIECES += [f"w{id}" for id in range(FIRST_WORD, VOCABULARY_SIZE)]


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    path = tmp_path_factory.mktemp("bert") / "numbered-vocab.txt"
    path.write_text("\n".join(PIECES) + "\n")
    return path


@pytest.fixture
def make(tmp_path, vocabulary):
    """Runs the job on a text or a path, into a new folder."""
    numbers = itertools.count()

    def make(source, **flags):
        if isinstance(source, str):
            (tmp_path / "text.txt").write_text(source)
            source = tmp_path / "text.txt"
        flags = {"tokenizer": vocabulary, "output": tmp_path / f"out{next(numbers)}"} | flags
        return run("bert", input=source, **flags).output

    return make


def numbered_documents(count, seed=0, sentences=(1, 14), words=(1, 30)):
    chance, ids = random.Random(seed), itertools.count(FIRST_WORD)
    return [
        [
            list(itertools.islice(ids, chance.randint(*words)))
            for _ in range(chance.randint(*sentences))
        ]
        for _ in range(count)
    ]


def text_of(documents, endings=("",)):
    def line(ids):
        return " ".join(f"w{id}{endings[id % len(endings)]}" for id in ids) + "\n"

    return "\n".join("".join(map(line, document)) for document in documents)


def owners_in(documents):
    return {id: n for n, document in enumerate(documents) for ids in document for id in ids}


def unmasked(row):
    ids, count = list(row["input_ids"]), int(sum(row["masked_lm_weights"]))
    for place, id in zip(row["masked_lm_positions"][:count], row["masked_lm_ids"], strict=False):
        ids[place] = id
    return ids[: sum(row["input_mask"])]


def segments(row):
    ids, in_b = unmasked(row), sum(row["segment_ids"])
    return ids[1 : -in_b - 1], ids[-in_b:-1]


def in_order(output):
    """The ids of each A and each true B, which without a shuffle follow the text."""
    taken = []
    for row in rows_of(output):
        a, b = segments(row)
        taken += a if row["next_sentence_labels"] == [1] else a + b
    return taken


def xquad_text(real_data, language="en"):
    articles = json.loads((real_data / f"squad/xquad.{language}.json").read_bytes())["data"]
    texts = (" ".join(one["context"] for one in article["paragraphs"]) for article in articles)
    return "\n\n".join(re.sub(r"(?<=[.!?]) ", "\n", " ".join(text.split())) for text in texts)


@functools.cache
def real_vocabulary():
    return Path(hf_hub_download(BERT, "vocab.txt"))


@pytest.mark.parametrize(
    ("length", "predictions", "share"), [(128, 20, 0.15), (32, 3, 0.3), (5, 8, 0), (300, 400, 1)]
)
def test_every_row_is_two_real_runs_with_true_labels(make, length, predictions, share):
    documents = numbered_documents(40)
    flags = {"max_seq_length": length, "max_predictions_per_seq": predictions}
    rows = rows_of(make(text_of(documents), **flags, masked_lm_prob=share, dupe_factor=3))
    owners = owners_in(documents)
    starts, ends = ({ids[end] for one in documents for ids in one} for end in (0, -1))
    for row in rows:
        a, b = segments(row)
        padding = [0] * (length - len(a) - len(b) - 3)
        assert unmasked(row) == [CLS, *a, SEP, *b, SEP]
        assert row["input_ids"][len(a) + len(b) + 3 :] == padding
        assert row["input_mask"] == [1] * (len(a) + len(b) + 3) + padding
        assert row["segment_ids"] == [0] * (len(a) + 2) + [1] * (len(b) + 1) + padding
        for ids in (a, b):
            assert ids == list(range(ids[0], ids[-1] + 1))
            assert owners[ids[0]] == owners[ids[-1]]
            assert not padding or (ids[0] in starts and ids[-1] in ends)
        assert row["next_sentence_labels"] == [int(owners[a[0]] != owners[b[0]])]
        if row["next_sentence_labels"] == [0]:
            assert b[0] == a[-1] + 1 if padding else b[0] > a[-1]

        count = min(predictions, max(1, round((len(a) + len(b) + 3) * share)), len(a) + len(b))
        places, unused = row["masked_lm_positions"][:count], [0] * (predictions - count)
        assert row["masked_lm_weights"] == [1] * count + unused
        assert row["masked_lm_positions"] == sorted(set(places)) + unused
        assert row["masked_lm_ids"][count:] == unused
        assert min(row["masked_lm_ids"][:count]) >= FIRST_WORD
    assert {row["next_sentence_labels"][0] for row in rows} == {0, 1}


@pytest.mark.parametrize("at_once", [7, 2**18])
def test_each_pass_takes_every_sentence_once(make, monkeypatch, at_once):
    """Any two documents fit a row, so nothing is cut."""
    monkeypatch.setattr("trainshards.tasks.bert.pairs._SENTENCES_AT_ONCE", at_once)
    documents = numbered_documents(8, sentences=(1, 40), words=(1, 2))
    flags = {"max_seq_length": 170, "short_seq_prob": 1, "dupe_factor": 4, "shuffle": False}
    assert in_order(make(text_of(documents), **flags)) == list(owners_in(documents)) * 4


def test_whole_words_are_predicted_whole(make):
    text = text_of(numbered_documents(40), endings=("", "ing", "", "edinged", "ed"))
    broken, filled = {}, {}
    for whole in (False, True):
        rows = rows_of(make(text, do_whole_word_mask=whole, max_seq_length=48, dupe_factor=3))
        broken[whole] = filled[whole] = 0
        for row in rows:
            ids, count = unmasked(row), int(sum(row["masked_lm_weights"]))
            places = set(row["masked_lm_positions"][:count])
            assert not places & {place for place, id in enumerate(ids) if id in (CLS, SEP)}
            assert count <= max(1, round(len(ids) * 0.15))
            filled[whole] += (count == max(1, round(len(ids) * 0.15))) / len(rows)
            broken[whole] += sum(
                (place in places) != (place - 1 in places)
                for place, id in enumerate(ids)
                if id in (ING, ED) and ids[place - 1] not in (CLS, SEP)
            )
    assert broken[True] == 0 < broken[False]
    assert filled[True] > 0.98


def measures(rows, mask):
    """Samples, by name, whose means two makers of such rows must share."""
    table = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    lengths, in_b = table["input_mask"].sum(axis=1), table["segment_ids"].sum(axis=1)
    is_used, is_random = table["masked_lm_weights"] > 0, table["next_sentence_labels"][:, 0] == 1
    shown = np.take_along_axis(table["input_ids"], table["masked_lm_positions"], axis=1)[is_used]
    is_kept = shown == table["masked_lm_ids"][is_used]
    return {
        "length": lengths,
        "full rows": lengths == table["input_ids"].shape[1],
        "length of A": lengths - in_b - 2,
        "length of a true B": in_b[~is_random] - 1,
        "length of a random B": in_b[is_random] - 1,
        "random next": is_random,
        "predictions": is_used.sum(axis=1),
        "masked": shown == mask,
        "kept": is_kept,
        "replacement": shown[(shown != mask) & ~is_kept],
        "relative position": (table["masked_lm_positions"] / lengths[:, np.newaxis])[is_used],
        "predicted id": table["masked_lm_ids"][is_used],
        "first id of A": [segments(row)[0][0] for row in rows],
        "last id of B": [segments(row)[1][-1] for row in rows],
    }


def assert_alike(ours, theirs, mask):
    """Within four standard errors."""
    expected = measures(theirs, mask)
    for name, sample in measures(ours, mask).items():
        error = np.sqrt(sum(np.var(one) / len(one) for one in (sample, expected[name])))
        print(f"{name}: {np.mean(sample):.3f}, expected {np.mean(expected[name]):.3f}")
        assert abs(np.mean(sample) - np.mean(expected[name])) <= 4 * error, name


def test_the_statistics_are_those_of_the_scripts_own_files(make, real_data, tmp_path):
    original = run("tfrecord", input=real_data / "bert", output=tmp_path / "original").output
    output = make(xquad_text(real_data), tokenizer=BERT, dupe_factor=30)
    assert manifest_of(output)["schema"] == manifest_of(original)["schema"]
    ours, theirs = rows_of(output), rows_of(original)
    assert len(ours) / 30 == pytest.approx(len(theirs) / 3, rel=0.05)  # it made three passes
    assert_alike(ours, theirs, mask=103)


@pytest.mark.parametrize(
    "flags",
    [
        {"max_seq_length": 64, "dupe_factor": 30},
        {"max_seq_length": 33, "dupe_factor": 20, "short_seq_prob": 0.5, "masked_lm_prob": 0.4}
        | {"max_predictions_per_seq": 9, "do_whole_word_mask": True},
    ],
    ids=["tokens", "words"],
)
def test_the_statistics_are_those_of_a_row_at_a_time(make, vocabulary, tmp_path, flags):
    documents = numbered_documents(200, sentences=(1, 8), words=(1, 20))
    ours = rows_of(make(text_of(documents, ("", "ing", "", "edinged")), **flags))
    maker = Maker(vocabulary, Flags(**flags))
    theirs = list(map(maker.features, maker.rows(maker.documents(tmp_path / "text.txt"))))
    assert len(ours) == pytest.approx(len(theirs), rel=0.015)
    assert_alike(ours, theirs, MASK)


def test_a_long_sentence_loses_tokens_at_both_ends(make):
    documents = numbered_documents(2, sentences=(1, 1), words=(110, 110))
    rows = rows_of(make(text_of(documents), max_seq_length=22, dupe_factor=500))
    assert {tuple(map(len, segments(row))) for row in rows} == {(10, 9)}
    lost_in_front = [(segments(row)[0][0] - FIRST_WORD) % 110 for row in rows]
    assert (np.mean(lost_in_front), np.std(lost_in_front)) == pytest.approx((50, 5), abs=0.6)


@pytest.mark.parametrize("lower", [True, False])
def test_the_tokens_are_those_of_the_scripts_rules(make, real_data, tmp_path, lower):
    odd = "[MASK] [SEP] ##ing [unused0]\nÉ\u0301\xa0x\u200by\x07z\n" + f"{'ab' * 100} {'ab' * 101}"
    text = "\n\n".join([odd, *(xquad_text(real_data, one) for one in ("en", "ar", "zh"))])
    (tmp_path / "text.txt").write_text(text)
    maker = Maker(real_vocabulary(), Flags(do_lower_case=lower))
    documents = maker.documents(tmp_path / "text.txt")
    # Rows so long that nothing is cut.
    flags = {"max_seq_length": 2**14, "short_seq_prob": 0, "dupe_factor": 1, "shuffle": False}
    flags["max_unknown_fraction"] = 1
    taken = in_order(make(tmp_path / "text.txt", **flags, tokenizer=BERT, do_lower_case=lower))
    assert taken == [maker.ids[piece] for one in documents for line in one for piece in line]
    assert not {101, 102, 103} & set(taken)


@pytest.mark.parametrize(
    ("lower", "cafe"), [(True, ["cafe", "##s"]), (False, ["Café", "##s"])], ids=["lower", "cased"]
)
def test_awkward_text_is_cut_by_the_scripts_rules(make, tmp_path, lower, cafe):
    lines = {
        "Cafés, x": [*cafe, ",", "x"],
        "[SEP] ##s": ["[", "[UNK]", "]", "#", "#", "[UNK]"],  # both are only text
        "x\xa0x\u200by\x07y": ["x", "x", "##y", "##y"],  # control characters vanish
        "x茶港x شاي": ["x", "茶", "[UNK]", "x", "شا", "##ي"],  # each Chinese character is a word
        f"x{'y' * 199} x{'y' * 200}": ["x", *["##y"] * 199, "[UNK]"],  # 200 letters at most
    }
    pieces = [*PIECES[:5], "cafe", "Café", "##s", "##y", "شا", "##ي", *"x茶[]#,"]
    (tmp_path / "vocab.txt").write_text("\n".join(pieces))
    flags = {"max_seq_length": 512, "short_seq_prob": 0, "dupe_factor": 1, "shuffle": False}
    text = "\n".join(lines) + "\n\nx\n"
    output = make(
        text, tokenizer=tmp_path / "vocab.txt", do_lower_case=lower, max_unknown_fraction=1, **flags
    )
    assert [pieces[id] for id in in_order(output)] == [*itertools.chain(*lines.values()), "x"]


def test_no_row_has_text_of_the_other_split(make, monkeypatch):
    monkeypatch.setattr("trainshards.inputs.records.source.TARGET_BYTES", 20_000)
    documents = numbered_documents(100)
    owners = owners_in(documents)
    output = make(text_of(documents), validation_fraction=0.3, dupe_factor=2)
    train, validation = (
        {owners[ids[0]] for row in rows_of(output, split=split) for ids in segments(row)}
        for split in ("train", "validation")
    )
    assert sorted([*train, *validation]) == list(range(100))
    assert 15 < len(validation) < 45


def test_a_lone_document_gives_its_own_random_segments(make):
    documents = numbered_documents(1, sentences=(300, 300), words=(4, 4))
    output = make(text_of(documents), max_seq_length=35, short_seq_prob=0)
    for row in rows_of(output):
        a, b = segments(row)
        assert (a[0] <= b[0] <= a[-1] + 1) == (row["next_sentence_labels"] == [0])
        assert set(a).isdisjoint(b)
    assert "no other in their chunk and split: 1." in manifest_of(output)["notices"][0]
    assert [segments(row) for row in rows_of(make("w7 w8", dupe_factor=1))] == [([7, 8], [7, 8])]


def test_documents_of_one_line_are_noted(make):
    output = make(text_of(numbered_documents(5, sentences=(1, 1))))
    assert "Documents of a single line: 5." in manifest_of(output)["notices"][0]
    assert not manifest_of(make(text_of(numbered_documents(5))))["notices"]


def test_the_rows_depend_on_the_seed_and_the_input_alone(make, tmp_path, vocabulary):
    text = text_of(numbered_documents(30), ("", "ing"))
    rows = rows_of(make(text, do_whole_word_mask=True))
    flags = {"input_file": tmp_path / "text.txt", "vocab_file": vocabulary, "random_seed": 12345}
    flags |= {"output_file": tmp_path / "again", "num_shards": 3, "direct_num_workers": 2}
    command("bert", "--do_whole_word_mask=True", **flags)
    assert rows_of(tmp_path / "again") == rows
    # A change here changes users' data, and calls for a new `revision` of MakeBertFeatures.
    assert hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16] == "e32b116fdc28a595"

    ordered = rows_of(make(text, do_whole_word_mask=True, shuffle=False))
    assert ordered != rows
    assert sorted(map(str, ordered)) == sorted(map(str, rows))
    other = rows_of(make(text, do_whole_word_mask=True, shuffle=False, seed=1))
    # Only rows of a few tokens may be alike, between passes or between seeds.
    assert len(set(map(str, rows + other))) > 0.99 * len(rows + other)


def test_records_give_the_rows_of_the_same_text(make, tmp_path):
    documents = numbered_documents(20)
    expected = rows_of(make(text_of(documents)))
    records = [
        {"body": text_of([document]).replace("\n", ["\n", "\r\n", "\n \n", "\r"][number % 4])}
        for number, document in enumerate(documents)
    ]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    for path in (write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "a.parquet"):
        assert rows_of(make(path, text_field="body")) == expected


def test_commas_part_the_inputs(make, tmp_path):
    for count, name in enumerate(("a.txt", "b1.txt", "b2.txt", "c,d.txt"), 1):
        (tmp_path / name).write_text("w7\nw8\n" * count)
    output = make([f"{tmp_path}/a.txt,{tmp_path}/b*.txt", tmp_path / "c,d.txt"])
    assert manifest_of(output)["counts"]["records_read"] == 4


def test_documents_without_a_token_are_rejected(make):
    output = make("\u200b\n\nw7\n\x07\nw8\n\n\x07\n\x07\n\nw9\n", max_reject_fraction=0.5)
    assert reasons_by_position(output) == dict.fromkeys((1, 7), "the document has no token")
    assert {id for row in rows_of(output) for id in unmasked(row)} == {CLS, SEP, 7, 8, 9}
    with pytest.raises(JobError, match="No record is usable"):
        make("\u200b\n")


def test_the_case_follows_the_vocabulary_or_the_flag_and_is_saved(make, tmp_path):
    cased = tmp_path / "vocab.txt"
    cased.write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncafe\nCafé\nThe\n")
    for flags, id in (({"do_lower_case": True}, 5), ({}, 6)):
        output = make("Café\n\nCafé\n", tokenizer=cased, **flags)
        assert segments(rows_of(output)[0]) == ([id], [id])
        saved = Tokenizer.from_file(str(output / "tokenizer/tokenizer.json"))
        assert saved.encode("Café").ids == [CLS, id, SEP]
    with pytest.raises(JobError, match="do_lower_case"):
        make(tmp_path / "text.txt", tokenizer=cased, output=output, do_lower_case=True)


def test_accents_follow_the_flag_whatever_the_tokenizer_says(make, tmp_path):
    (tmp_path / "bert.vocab").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncafe\ncafé\n")
    saved = make("Café\n", tokenizer=tmp_path / "bert.vocab") / "tokenizer"
    assert (saved / "vocab.txt").read_text() == (tmp_path / "bert.vocab").read_text()
    definition = json.loads((saved / "tokenizer.json").read_text())
    definition["normalizer"]["strip_accents"] = False
    (tmp_path / "keeps.json").write_text(json.dumps(definition))
    assert segments(rows_of(make("Café\n", tokenizer=tmp_path / "keeps.json"))[0]) == ([5], [5])


def test_equal_documents_have_one_split_in_any_form(make, tmp_path):
    documents = numbered_documents(60)
    spaced = ({"text": f" {text_of([one])}\n".replace("\n", " \r\n")} for one in documents)
    sources = text_of(documents), write_jsonl(tmp_path / "a.jsonl", spaced)
    outputs = [make(one, validation_fraction=0.3, split_by="content") for one in sources]
    assert rows_of(outputs[0], split="validation") == rows_of(outputs[1], split="validation")


def test_a_first_line_of_json_and_joined_byte_order_marks(make):
    output = make('{"w7": 1}\nw8\n\ufeff\nw9\n', max_unknown_fraction=1)
    assert manifest_of(output)["counts"]["records_read"] == 2


def test_long_rows_get_their_share_of_predictions(make):
    output = make("\n\n".join(["w7 w8\n" * 600] * 2), max_seq_length=512, dupe_factor=1)
    assert max(sum(row["masked_lm_weights"]) for row in rows_of(output)) == 77
    assert manifest_of(output)["settings"]["max_predictions_per_seq"] == 77


def test_the_scripts_spellings_of_a_switch(vocabulary, tmp_path):
    (tmp_path / "a.txt").write_text("w7\n")
    flags = {"input": tmp_path / "a.txt", "tokenizer": vocabulary, "output": tmp_path / "out"}
    assert (
        "--do_lower_case=false?" in command("bert", "--nodo_lower_case", **flags, status=2).stderr
    )
    command("bert", "--do_lower_case=0", "--do_whole_word_mask=1", **flags)
    settings = manifest_of(tmp_path / "out")["settings"]
    assert (settings["do_lower_case"], settings["do_whole_word_mask"]) == (False, True)


def test_other_tokenizers_are_refused(make, tmp_path):
    with pytest.raises(JobError, match="not BERT's kind"):
        make("a\n", tokenizer=GPT2)
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\na\nb\nc\n")
    with pytest.raises(JobError, match=r"lacks \[MASK\]"):
        make("a\n", tokenizer=tmp_path / "vocab.txt")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"output": "a.tfrecord,b.tfrecord"}, "--num_shards sets how many"),
        ({"output": "out/a,out/b"}, "--num_shards sets how many"),
        ({"output": "a.tfrecord"}, "needs --format tfrecord"),
        ({"output": "a.tfrecord/"}, "needs --format tfrecord"),
        ({"max_seq_length": 4}, "at least 5"),
        ({"masked_lm_prob": 15}, "from 0 to 1"),
    ],
)
def test_flags_that_cannot_work(make, flags, message):
    with pytest.raises(UsageError, match=message):
        make("w7\n", **flags)


def test_the_step_follows_any_source_of_text(tmp_path, vocabulary):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "w7\nw8", "n": 1}, {"text": "w9", "n": 2}])
    step = MakeBertFeatures(vocabulary, dupe_factor=20)
    rows = rows_of(written(lambda p: p | ReadDocuments(path, keep=["n"]) | step, tmp_path / "out"))
    assert len(rows[0]) == 8
    assert {(segments(row)[0][0], row["n"]) for row in rows} <= {(7, 1), (8, 1), (9, 2)}
    assert ([7], [8]) in map(segments, rows)


def test_tensorflow_mindspore_and_our_tools_read_the_rows(make, mindspore):
    output = make(text_of(numbered_documents(20)), format="mindrecord,tfrecord", num_shards=2)
    rows = mindspore.read(shard_paths(output, "mindrecord"))
    kinds = {name: (value.dtype.name, value.shape) for name, value in rows[0].items()}
    assert kinds == {
        **dict.fromkeys(("input_ids", "input_mask", "segment_ids"), ("int64", (128,))),
        **dict.fromkeys(("masked_lm_positions", "masked_lm_ids"), ("int64", (20,))),
        "masked_lm_weights": ("float32", (20,)),
        "next_sentence_labels": ("int64", (1,)),
    }
    plain = [{name: value.tolist() for name, value in row.items()} for row in rows]
    assert plain == read_tfrecord(shard_paths(output, "tfrecord")) == rows_of(output)
    assert "is sound" in command("verify", output).stdout
    assert re.search(r"input_ids +\[CLS\] .*\[MASK\]", command("describe", output).stdout)


def test_many_passes_take_no_more_memory(tmp_path, vocabulary):
    """The rows take over 1 GiB even in their narrowest types."""
    (tmp_path / "a.txt").write_text(text_of(numbered_documents(100)))
    flags = {"input": tmp_path / "a.txt", "vocab_file": vocabulary, "output": tmp_path / "out"}
    flags |= {"max_seq_length": 2048, "dupe_factor": 800, "shuffle": False, "format": "parquet"}
    status, said = capped("bert", 800, **flags)
    assert status == 0, said
    assert manifest_of(tmp_path / "out")["counts"]["rows_written"] * 2048 * 4 > 2**30


def test_a_small_bert_learns_both_tasks(make, tmp_path):
    """Each document repeats a word of its own, so both tasks can be learnt from the context."""
    import torch
    from transformers import BertConfig, BertForPreTraining

    words = [FIRST_WORD + number % 8 for number in range(80)]
    (small := tmp_path / "vocab.txt").write_text("\n".join(PIECES[: FIRST_WORD + 8]))
    flags = {"max_seq_length": 19, "max_predictions_per_seq": 3, "dupe_factor": 40}
    output = make(text_of([[[word] * 4] * 12 for word in words]), tokenizer=small, **flags)
    dataset = trainshards.open(output)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = BertConfig(vocab_size=FIRST_WORD + 8, num_hidden_layers=2, **sizes)
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0
    config.initializer_range = 0.1
    model = BertForPreTraining(config)
    optimizer, losses, hits = torch.optim.AdamW(model.parameters(), 3e-3), [], []
    for start in range(0, 400 * 32, 32):
        batch = {name: torch.tensor(v) for name, v in dataset[start : start + 32].items()}
        targets = batch["masked_lm_ids"].masked_fill(batch["masked_lm_weights"] == 0, -100)
        labels = torch.full_like(batch["input_ids"], -100)
        result = model(
            input_ids=batch["input_ids"],
            attention_mask=batch["input_mask"],
            token_type_ids=batch["segment_ids"],
            labels=labels.scatter(1, batch["masked_lm_positions"], targets),
            next_sentence_label=batch["next_sentence_labels"],
        )
        optimizer.zero_grad()
        result.loss.backward()
        optimizer.step()
        losses.append(result.loss.item())
        guesses = result.seq_relationship_logits.argmax(dim=1, keepdim=True)
        hits.append((guesses == batch["next_sentence_labels"]).float().mean().item())
    assert np.mean(losses[-30:]) < np.mean(losses[:10]) / 4
    assert np.mean(hits[-30:]) > 0.85
