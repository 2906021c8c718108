import copy
import itertools
import json
import unicodedata

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trainshards
from tests.support import squad_reference
from tests.support.inputs import write_jsonl
from tests.support.jobs import command, new_pipeline, run
from tests.support.outputs import manifest_of, reasons_by_position, rejects_of, rows_of, shard_paths
from tests.support.questions import questions_in, write_squad
from tests.support.tokenizers import BERT, GPT2, MULTILINGUAL_BERT, ROBERTA, XLM_R, reference
from trainshards.errors import JobError, UsageError
from trainshards.inputs import plan
from trainshards.tasks.squad import features
from transforms import ConvertSquadFeatures, DictsToChunks, ReadSquad, WriteToParquet

pytestmark = pytest.mark.slow

SHORT = {"max_seq_length": 48, "doc_stride": 16, "max_query_length": 12}


@pytest.fixture
def questions(tmp_path):
    return write_squad(tmp_path / "train-v2.0.json")


@pytest.fixture
def convert(tmp_path, questions):
    def convert(**flags):
        flags = {"input": questions, "tokenizer": BERT, "output": tmp_path / "out"} | flags
        run("squad", **flags, overwrite=True, max_unknown_fraction=1)  # BERT lacks Chinese
        return trainshards.open(flags["output"], flags.get("mode", "train"))

    return convert


def columns(dataset, names):
    batch = dataset[:]
    return {name: np.asarray(batch[name]).tolist() for name in names}


def test_legacy_is_transformers_4(convert, questions):
    limits = [(48, 16, 12), (40, 40, 8), (384, 128, 64)]
    cases = list(itertools.product([BERT, MULTILINGUAL_BERT, ROBERTA], ["train", "dev"], limits))
    expected = squad_reference.call(
        squad_reference.features, [(questions, name, mode, *limit) for name, mode, limit in cases]
    )
    for (name, mode, limit), rows in zip(cases, expected, strict=True):
        dataset = convert(
            tokenizer=name, mode=mode, legacy=True, **dict(zip(SHORT, limit, strict=True))
        )
        assert columns(dataset, rows[0]) == {key: [row[key] for row in rows] for key in rows[0]}


@pytest.mark.parametrize(
    ("data", "tokenizer", "length"),
    [
        ("squad2-dev-half", BERT, 384),
        ("xquad.en", BERT, 128),
        ("xquad.en", BERT, 384),
        ("xquad.en", ROBERTA, 384),
        ("xquad.ar", MULTILINGUAL_BERT, 384),
        ("xquad.zh", MULTILINGUAL_BERT, 384),
    ],
)
def test_real_data_gives_the_expected_arrays(real_data, convert, data, tokenizer, length):
    expected = np.load(real_data / f"expected/squad.{data}.{tokenizer.split('/')[1]}.{length}.npz")
    flags = {
        "input": real_data / f"squad/{data}.json",
        "tokenizer": tokenizer,
        "max_seq_length": length,
    }
    batch = convert(**flags, legacy=True)[:]
    for name in expected:
        assert np.array_equal(batch[name], expected[name]), name
    if length == 384:
        assert np.array_equal(convert(**flags)[:]["input_ids"], expected["input_ids"])


@pytest.mark.parametrize("tokenizer", [BERT, MULTILINGUAL_BERT, ROBERTA])
def test_a_question_that_fits_has_the_ids_of_transformers_pair(convert, tmp_path, tokenizer):
    asked = {"id": "a", "question": "Who left?", "context": "Dr. Núñez left at 6, with 茶."}
    (row,) = convert(input=write_jsonl(tmp_path / "in", [asked]), tokenizer=tokenizer, mode="dev")
    # A word has one spelling in RoBERTa's ids, whether or not it opens the context.
    texts = asked["question"], f" {asked['context']}"
    pair = reference(tokenizer)(*texts, padding="max_length", max_length=128)
    assert row["input_ids"].tolist() == pair["input_ids"]


def check_labels(convert, path, **flags):
    """Returns how many answers were found. Decoding the labelled ids is the second witness."""
    asked, tokenizer, found = questions_in(path), reference(flags["tokenizer"]), set()
    train, dev = (convert(input=path, mode=mode, **flags)[:] for mode in ("train", "dev"))
    assert np.array_equal(train["input_ids"], dev["input_ids"])
    for row, number in enumerate(train["example_index"].tolist()):
        first, last = train["start_positions"][row], train["end_positions"][row]
        starts, ends = dev["char_starts"][row], dev["char_ends"][row]
        assert train["qas_id"][row] == asked[number]["id"]
        if train["is_impossible"][row]:
            assert first == last == train["cls_index"][row]
            assert train["input_ids"][row, first] == tokenizer.cls_token_id
            continue
        answer = asked[number]["answers"][0]
        text, start = answer["text"].strip(), answer["answer_start"]
        start += answer["text"].index(text)
        assert starts[first] <= start < ends[first]
        assert starts[last] < start + len(text) <= ends[last]
        assert not train["p_mask"][row, first : last + 1].any()
        ids = train["input_ids"][row, first : last + 1].tolist()
        if tokenizer.unk_token_id not in ids:
            assert letters(text) in letters(tokenizer.decode(ids))
            for fewer in (ids[1:], ids[:-1]):
                assert (
                    len(letters(text)) < 4
                    or letters(text) not in letters(tokenizer.decode(fewer))
                    or not (text[0] + text[-1]).isalnum()
                )
        found.add(number)
    return len(found)


def letters(text):
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text.lower())))


@pytest.mark.parametrize("tokenizer", [BERT, MULTILINGUAL_BERT, ROBERTA, XLM_R])
def test_a_label_is_the_smallest_run_that_covers_its_answer(convert, questions, tokenizer):
    assert check_labels(convert, questions, tokenizer=tokenizer, **SHORT) == 14


@pytest.mark.parametrize("tokenizer", [MULTILINGUAL_BERT, ROBERTA, XLM_R])
@pytest.mark.parametrize("language", ["en", "zh", "ar"])
def test_labels_on_real_data(real_data, convert, language, tokenizer):
    path = real_data / f"squad/xquad.{language}.json"
    assert check_labels(convert, path, tokenizer=tokenizer, max_seq_length=384) == 1190


def test_wrong_offsets_in_real_data_are_rejected_for_training(real_data, convert):
    flags = {"input": real_data / "squad/cmrc2018_trial.json", "tokenizer": MULTILINGUAL_BERT}
    assert convert(**flags).manifest["counts"]["records_rejected"] == 5 + 2  # empty questions
    assert convert(**flags, mode="dev").manifest["counts"]["records_rejected"] == 2


@pytest.mark.parametrize("stride", [1, 7, 128])
def test_every_token_is_in_a_window_and_has_one_best(convert, monkeypatch, stride):
    monkeypatch.setattr(features, "_TOKENS_PER_PIECE", 500)

    def best_tokens(batch):
        rows, places = np.nonzero(batch["is_max_context"])
        parts = (
            batch["example_index"][rows],
            batch["char_starts"][rows, places],
            batch["input_ids"][rows, places],
        )
        return sorted(zip(*parts, strict=True))

    whole = best_tokens(convert(mode="dev", max_seq_length=384)[:])
    dataset = convert(mode="dev", **SHORT | {"doc_stride": stride})
    assert best_tokens(dataset[:]) == whole
    assert dataset.manifest["counts"]["tokens_cut"] == 0
    assert dataset[:]["unique_id"].tolist() == list(range(10**9, 10**9 + len(dataset)))


def test_the_best_window_is_the_first_on_a_tie(convert, tmp_path):
    path = write_jsonl(tmp_path / "in", [{"id": 1, "question": "a", "context": "b c d e f"}])
    batch = convert(input=path, mode="dev", max_seq_length=8, doc_stride=1, max_query_length=1)[:]
    assert batch["is_max_context"][:, 3:7].tolist() == [[1, 1, 1, 0], [0, 0, 1, 1]]


def test_left_padding(convert, questions, tmp_path):
    from tokenizers.processors import TemplateProcessing
    from transformers import PreTrainedTokenizerFast

    backend = copy.deepcopy(reference(BERT).backend_tokenizer)
    specials = [("[SEP]", 102), ("[CLS]", 101)]
    backend.post_processor = TemplateProcessing(
        "$A [SEP] [CLS]:2", "$A [SEP] $B:1 [SEP]:1 [CLS]:2", specials
    )
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "pad", "unk")}
    like_xlnet = PreTrainedTokenizerFast(tokenizer_object=backend, padding_side="left", **roles)
    like_xlnet.save_pretrained(tmp_path / "left")
    assert check_labels(convert, questions, tokenizer=tmp_path / "left", **SHORT) == 14
    row, asked = convert(tokenizer=tmp_path / "left")[-1], questions_in(questions)[-1]
    options = {"padding": "max_length", "max_length": 128, "return_token_type_ids": True}
    expected = like_xlnet(asked["context"], asked["question"], **options)
    assert {name: row[name].tolist() for name in expected} == dict(expected)
    assert row["cls_index"] == row["start_positions"] == 127
    with pytest.raises(UsageError, match="only for BERT's and RoBERTa's"):
        convert(tokenizer=tmp_path / "left", legacy=True)


def test_bad_questions_are_rejected_and_leave_a_gap(convert, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_SMALLEST_PORTION", 300)
    good = {"id": "a", "question": "Who?", "answers": [{"text": "Ada", "answer_start": 0}]}
    bad = [
        good | {"question": " "},
        good | {"answers": [{"text": "Ada", "answer_start": 1}]},
        good | {"answers": [{"text": "Ada", "answer_start": 2**62}]},
        good | {"answers": []},
        good | {"question": None},
        "nonsense",
    ]
    content = [
        {"context": "Ada did.", "qas": [good, *bad, good]},
        {"context": "", "qas": [good]},
        {"context": "Ada.", "qas": [good]},
    ]
    flags = {"input": write_squad(tmp_path / "bad.json", content), "max_reject_fraction": 1}
    assert convert(**flags)[:]["example_index"].tolist() == [0, 7, 9]
    reasons = reasons_by_position(tmp_path / "out")
    assert (reasons[2], reasons[9]) == ("the question is empty", "the context is empty")
    assert "not at its offset" in reasons[3]
    assert convert(**flags, mode="dev")[:]["example_index"].tolist() == [0, 2, 3, 4, 7, 9]


def test_settings_that_cannot_work_are_refused(convert):
    with pytest.raises(UsageError, match="no room for the context"):
        convert(max_seq_length=67)
    with pytest.raises(JobError, match="no CLS token"):
        convert(tokenizer=GPT2)


@pytest.mark.parametrize(
    "change", [{"doc_stride": 64}, {"max_query_length": 32}, {"tokenizer": ROBERTA}]
)
def test_the_fingerprint_covers_what_the_cache_did_not(convert, change):
    assert convert().manifest["fingerprint"] != convert(**change).manifest["fingerprint"]


def test_the_flat_forms_give_the_same_rows(convert, questions, tmp_path):
    flat = [
        {name: one[name] for name in ("id", "question", "context")}
        | {"answers": {key: [a[key] for a in one["answers"]] for key in ("text", "answer_start")}}
        for one in questions_in(questions)
    ]
    pq.write_table(pa.Table.from_pylist(flat), tmp_path / "flat.parquet")
    expected = columns(dataset := convert(), dataset.columns)
    for path in (tmp_path / "flat.parquet", write_jsonl(tmp_path / "flat.jsonl", flat)):
        assert columns(convert(input=path), expected) == expected


def test_the_originals_flags_and_mindspores_names(questions, tmp_path, mindspore):
    flags = {"data_dir": questions.parent, "threads": 1, "overwrite_cache": "True", "lang_id": 3}
    flags |= {"tokenizer": BERT, "output": tmp_path / "out", "format": "mindrecord"}
    command(
        "squad", **flags, max_unknown_fraction=1, version_2_with_negative=True, mindspore_names=True
    )
    rows = mindspore.read(shard_paths(tmp_path / "out"))
    assert rows[0]["input_mask"].shape == rows[0]["segment_ids"].shape == (128,)
    assert [row["unique_ids"].tolist() for row in rows[:2]] == [[10**9], [10**9 + 1]]
    assert manifest_of(tmp_path / "out")["settings"]["model_type"] == "bert"


def test_the_transforms(convert, questions, tmp_path):
    asked = {
        "id": "a",
        "question": "Who?",
        "context": "So Ada did.",
        "answer_text": "Ada",
        "answer_start": 3,
    }
    with new_pipeline() as pipeline:
        (
            pipeline
            | ReadSquad(questions)
            | ConvertSquadFeatures(BERT)
            | WriteToParquet(tmp_path / "a", max_unknown_fraction=1)
        )
    with new_pipeline() as pipeline:
        chunks = pipeline | beam.Create([asked]) | DictsToChunks()
        chunks | ConvertSquadFeatures(BERT) | WriteToParquet(tmp_path / "b")
    convert()
    assert rows_of(tmp_path / "a") == rows_of(tmp_path / "out")
    assert rows_of(tmp_path / "b")[0]["start_positions"] == 5


def test_mrqa_gives_the_rows_of_the_same_questions_in_squad(convert, tmp_path):
    context = "The ferry leaves Leiden at noon."
    spans = {"q0": (17, 22), "q1": (27, 30)}
    gold = {"q0": ["LEIDEN", "Leyden"], "q1": ["noon"]}
    asked = [{"qid": id, "question": f"And {id}?", "answers": gold[id]} for id in spans]

    def published(one):
        detected = {"text": gold[one["qid"]][0], "char_spans": [spans[one["qid"]]]}
        return one | {"detected_answers": [detected]}

    def on_the_hub(one):
        first, last = spans[one["qid"]]
        detected = {"text": one["answers"][:1], "char_spans": [{"start": [first], "end": [last]}]}
        return one | {"context": context, "detected_answers": detected}

    def in_squad(one):
        first, last = spans[one["qid"]]
        answers = [{"text": context[first : last + 1], "answer_start": first}]
        return one | {"id": one["qid"], "context": context, "answers": answers}

    header = {"header": {"dataset": "Ferries", "split": "train"}}
    lines = [header, {"context": context, "qas": list(map(published, asked))}]
    pq.write_table(pa.Table.from_pylist(list(map(on_the_hub, asked))), tmp_path / "a.parquet")
    names = ["input_ids", "start_positions", "end_positions"]
    expected = columns(convert(input=write_jsonl(tmp_path / "s", map(in_squad, asked))), names)
    for path in (write_jsonl(tmp_path / "a.jsonl", lines), tmp_path / "a.parquet"):
        assert columns(convert(input=path), names) == expected
        assert manifest_of(tmp_path / "out")["counts"]["records_read"] == 2
        dev = convert(input=path, mode="dev")[:]
        assert list(map(json.loads, dev["answers"])) == list(gold.values())
        assert dev["example_index"].tolist() == [0, 1]

    lines[1]["qas"][1]["detected_answers"][0]["char_spans"] = [[27, 99]]
    assert len(convert(input=write_jsonl(tmp_path / "b", lines), max_reject_fraction=0.5)) == 1
    assert [(one["position"], one["id"]) for one in rejects_of(tmp_path / "out")] == [(2, "q1")]
