"""Draws a job, its flags and an input of known size from a seed. New jobs and flags join here."""

import dataclasses
import gzip
import importlib
import json
import random
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from beam_jobs.cleaning_options import CleaningOptions
from beam_jobs.options import ChatShapeOptions, JobOptions
from beam_jobs.trainer_options import TrainerOptions
from tests.support.chats import chat_tokenizer, template_file
from tests.support.examples import write_by_hand
from tests.support.inputs import write_lmdb
from tests.support.tokenizers import BERT, GPT2
from trainshards.formats import FORMATS
from trainshards.trainers import CHAT_LAYOUTS

ON = [True]
_FITTING = {
    "fit": ["window", "concat", "pack"],
    "sliding_stride": [3, 11],
    "seq_length": [15, 24],
    "with_labels": ON,
}
_FIM = {"fim_rate": [0.5], "fim_spm_rate": [0.2], "fim_length": [16]}
OF_EVERY_JOB = {
    "format": list(FORMATS),
    "megatron_dtype": ["int32", "int64"],
    "num_shards": [1, 2, 5],
    "shuffle": ON,
    "seed": [1, 2**40],
    "validation_fraction": [0.3, 0.5],
    "split_by": ["content", "place"],
    "limit": [41, 64, 1000],
}
FLAGS = {
    "codegeex": {
        **_FITTING,
        **_FIM,
        "eod_id": [50255],
        "with_seq_lengths": ON,
        "add_special_tokens": ON,
        "language": ["python", "none"],
        "plain_spaces": ON,
        "text_field": ["body"],
        "ids_field": ["tokens"],
        "keep_loss_mask": ON,
    },
    "lm_corpus": {
        **_FITTING,
        **_FIM,
        "append_eod": ON,
        "eod_id": [7],
        "add_special_tokens": ON,
        "text_field": ["body"],
        "documents": ["lines"],
    },
    "finetune": {
        "add_bos": ON,
        "add_eos": ON,
        "context_field": ["prompt"],
        "completion_field": ["reply"],
        "mode": ["eval"],
        "max_seq_length": [48],
        "max_eval_length": [4],
        "joint_lm": ON,
        "prefix_len": [2],
        "infix_len": [1],
        "prefix_cursor": [60_000],
        "infix_cursor": [61_000],
    },
    "tfrecord": {"columns": ["input_ids"], "per_file": ON},
    "squad": {
        "mode": ["dev"],
        "max_seq_length": [24],
        "doc_stride": [4],
        "max_query_length": [3],
        "legacy": ON,
        "mindspore_names": ON,
        "version_2_with_negative": ON,
    },
    "dialog": {
        "valid_data_path": ON,  # the last of the files
        "train_split_size": [0.6],
        "max_seq_length": [32],
        "max_knowledge_length": [4],
        "max_target_length": [8],
        "eos_token_id": [5],
    },
    "convert": {"columns": ["input_ids"], "float32": ON, **_FITTING, "eod_id": [50256]},
    "chat": {
        "prompt_field": ["question"],
        "completion_field": ["answer"],
        "system": ["Be brief."],
        "template_arguments": ['{"note": "!"}'],
        "date": ["2030-01-01"],
        "train_on": ["last", "all"],
        "append_stop_token": ON,
        "max_length": [128, 256],
        "too_long": ["cut", "drop_turns"],
        "trainer": [name for name in CHAT_LAYOUTS if name != "verl"],
        "fit": ["pack", "pad"],
        "pad_id": [0],
        "pad_multiple": [4],
        "task": ["sft"],
        "inline_reasoning": ON,
        "allow_dropping": ["system,tools"],
        "special_tokens": ["<eos>"],
        "add_tokens": ON,
        "ignore_fields": ["hint"],
        "map_fields": ["rule=system"],
    },
    "bert": {
        "text_field": ["body"],
        "do_lower_case": [False],
        "do_whole_word_mask": ON,
        "max_seq_length": [16],
        "max_predictions_per_seq": [2],
        "dupe_factor": [1, 3],
        "masked_lm_prob": [0.5],
        "short_seq_prob": [0.6],
    },
    "clean": {"text_field": ["body"], "documents": ["lines"], "conversations": ON},
}
EXCUSED = {
    ("codegeex", "documents"): "lm_corpus has the same reader",
    ("convert", "keep_loss_mask"): "codegeex has the same reader",
    **dict.fromkeys(
        [("chat", name) for name in ("chosen_field", "rejected_field", "data_source")]
        + [("dialog", name) for name in ("map_fields", "ignore_fields")]
        + [("convert", name) for name in ("pad_id", "pad_multiple")]
        + [(job, n) for job in ("lm_corpus", "codegeex") for n in ("special_tokens", "add_tokens")],
        "they need other input, which the tests under chat/ have",
    ),
    **{
        ("clean", field.name): "chat has the same reader"
        for field in dataclasses.fields(ChatShapeOptions)
    },
    **{(job, "keep"): "test_keep.py has each job" for job in FLAGS},
    **{
        (job, field.name): "cleaning/test_together.py stops jobs that drop records"
        for job in ("lm_corpus", "codegeex", "chat", "clean")
        for field in dataclasses.fields(CleaningOptions)
        if not hasattr(JobOptions, field.name) and field.name not in ("input", "output", "format")
    },
    **{
        (job, "encoding"): "test_encodings.py has each kind of file"
        for job in FLAGS
        if job != "tfrecord"
    },
    **{
        (job, "trainer"): "test_for_trainer.py has each"
        for job in FLAGS
        if issubclass(importlib.import_module(f"beam_jobs.{job}").Options, TrainerOptions)
    },
}
ROUNDS = 3  # after so many seeds for each job, every flag has had its turn
_ALWAYS = {
    "codegeex": {"seq_length": 15, "sliding_stride": 5},
    "lm_corpus": {"tokenizer": GPT2},
    "finetune": {"tokenizer": GPT2},
    "squad": {"tokenizer": BERT, "max_seq_length": 64, "doc_stride": 8, "max_query_length": 8},
    "dialog": {"tokenizer": BERT, "max_knowledge_length": 8},
    "convert": {"format": "parquet"},
    "bert": {"tokenizer": BERT, "max_unknown_fraction": 1},  # for naïve, with its case kept
}
_ONLY_IDS = {name for name, format in FORMATS.items() if format.holds_only_ids}
_JOBS_OF_IDS = {"codegeex", "lm_corpus", "tfrecord", "convert"}  # which those formats can hold
_PADDED = ("max_eval_length", "joint_lm", "prefix_len", "infix_len")


@dataclass
class Case:
    """`read` and `rejects` are known from the making of the input, not from any run."""

    job: str
    flags: dict
    read: int
    rejects: list  # the name of each bad record's file, in order
    rows_by_split: dict | None

    @property
    def has_a_row_for_each_record(self):
        if self.job == "codegeex":
            return "fit" not in self.flags and self.flags["input"][0].suffix == ".lmdb"
        return self.job not in ("squad", "bert") and {"fit", "seq_length"}.isdisjoint(self.flags)


def draw(seed, folder):
    """Writes the input under `folder`."""
    chance = random.Random(seed)
    turn, place = divmod(seed, len(FLAGS))
    job = list(FLAGS)[place]
    table = OF_EVERY_JOB | FLAGS[job]
    flags = _ALWAYS.get(job, {}) | {
        name: chance.choice(values)
        for number, (name, values) in enumerate(table.items())
        if number % ROUNDS == turn % ROUNDS or chance.random() < 0.35
    }
    kind = _kind_of_input(job, flags, chance)
    _reconcile(job, flags, kind, chance)

    folder.mkdir()
    files, first = {}, 0
    for number in range(chance.randint(1 + ("valid_data_path" in flags), 3)):
        numbers = range(first, first := first + chance.randint(45, 80))
        bad = set(chance.sample(numbers[2:], chance.choice([0, 1, 4])))
        records = [None if n in bad else _record(job, flags, kind, n, chance) for n in numbers]
        _WRITERS[kind](path := folder / f"{number}.{kind}", records)
        files[path] = [record is None for record in records]

    sources = {"train": list(files)}
    if "valid_data_path" in flags:
        flags["valid_data_path"] = sources["validation"] = [sources["train"].pop()]
    flags["input"] = sources["train"]
    read = {
        split: [(path.name, bad) for path in paths for bad in files[path]][: flags.get("limit")]
        for split, paths in sources.items()
    }
    rejects = [name for records in read.values() for name, bad in records if bad]
    usable = {split: sum(not bad for _, bad in records) for split, records in read.items()}
    known = usable if len(usable) > 1 else None
    return Case(job, flags, sum(map(len, read.values())), rejects, known)


def _kind_of_input(job, flags, chance):
    if job == "tfrecord":
        return "tfrecord"
    if job == "codegeex" and {"ids_field", "keep_loss_mask"} & set(flags) and chance.random() < 0.6:
        return "lmdb"
    if "documents" in flags and "conversations" not in flags:
        return "txt"
    return chance.choice(["jsonl", "jsonl", "jsonl.gz", "parquet"])


def _reconcile(job, flags, kind, chance):
    """Drops the flags that the others exclude, and adds those that they need."""
    excluded = {
        "per_file": ("num_shards", "shuffle"),
        "train_split_size": ("validation_fraction", "valid_data_path"),
        "valid_data_path": ("validation_fraction",),
    }
    for name, others in excluded.items():
        for other in others if name in flags else ():
            flags.pop(other, None)
    if kind == "lmdb":
        flags.pop("language", None)
    if "fim_rate" in flags and flags.get("fit") == "concat":
        flags["fit"] = "pack"
    if job == "convert" and {"fit", "seq_length"} & set(flags):
        flags["eod_id"] = 50256
    if job == "lm_corpus" and "with_labels" in flags:
        flags.setdefault("format", "parquet")
    if job == "finetune" and set(_PADDED) & set(flags):
        flags["max_seq_length"] = 48
    if "format" in flags:
        formats = {flags["format"], chance.choice(list(FORMATS))}
        if job not in _JOBS_OF_IDS or {"with_labels", "keep_loss_mask"} & set(flags):
            formats = formats - _ONLY_IDS or {"mindrecord"}
        if job == "codegeex" or {"fit", "seq_length"} & set(flags):  # which may cut documents
            formats = formats - {"nanogpt", "llmc"} or {"mindrecord"}
        whole = "parquet" if kind == "parquet" else "jsonl"
        flags["format"] = whole if job == "clean" else ",".join(sorted(formats))
    if job == "chat":
        _reconcile_chat(flags, chance)


def _reconcile_chat(flags, chance):
    flags |= {"tokenizer": chat_tokenizer(), "chat_template": template_file("dated")}
    if {"fit", "trainer"} & set(flags):
        flags.setdefault("max_length", 128)
    if "trainer" in flags:
        wanted = CHAT_LAYOUTS[flags["trainer"]]
        flags["fit"] = chance.choice(wanted.fits)
        if "format" in flags:
            flags["format"] += f",{wanted.format.name}"
        if wanted.format.prefers_one_shard:
            flags.pop("num_shards", None)
    if flags.get("fit") != "pack":
        flags.pop("pad_multiple", None)


def _record(job, flags, kind, number, chance):
    """Each gives other rows than any other, however it is cut."""
    words = " ".join(chance.choices(["red", "green", "blue", "naïve"], k=chance.randint(1, 12)))
    ids = [number, *chance.choices(range(50_000), k=chance.randint(1, 30))]
    if kind == "lmdb":
        if "keep_loss_mask" in flags:
            return ids, [1] * len(ids)
        return {flags["ids_field"]: ids}
    if job in ("tfrecord", "convert"):
        is_bare = _ONLY_IDS & set(flags.get("format", "").split(",")) and "columns" not in flags
        return {"input_ids": ids} | ({} if is_bare else {"label": [number]})
    if job == "finetune":
        return {
            flags.get("context_field", "context"): f"{number} {words}",
            flags.get("completion_field", "completion"): f"{number + 1}",
        }
    if job == "chat" or "conversations" in flags:
        return {
            flags.get("prompt_field", "prompt"): words,
            flags.get("completion_field", "completion"): f"{number}",
            **({"hint": "None."} if "ignore_fields" in flags else {}),
            **({"rule": "Be kind."} if "map_fields" in flags else {}),
        }
    if job == "dialog":
        return {"context": [f"Well, {number}?", words], "knowledge": words, "target": f"{number}"}
    if job == "squad":
        return {
            "id": f"q{number}",
            "question": "Which number is it?",
            "context": f"{number} {words} {words}",
            "answers": {"text": [f"{number}"], "answer_start": [0]},
        }
    if job == "bert":
        return {flags.get("text_field", "text"): f"{number}\n{words}\n{words}"}
    return {flags.get("text_field", "text"): f"{number} {words}"}


def _json_lines(records):
    return "".join(f"{json.dumps(one) if one else '{cut'}\n" for one in records).encode()


def _write_text(path, records):
    lines = (next(iter(one.values())).encode() if one else b"caf\xe9" for one in records)
    path.write_bytes(b"\n".join(lines))


def _write_parquet(path, records):
    pq.write_table(pa.Table.from_pylist([one or {} for one in records]), path, row_group_size=16)


_WRITERS = {
    "jsonl": lambda path, records: path.write_bytes(_json_lines(records)),
    "jsonl.gz": lambda path, records: path.write_bytes(gzip.compress(_json_lines(records))),
    "txt": _write_text,
    "parquet": _write_parquet,
    "tfrecord": write_by_hand,
    "lmdb": lambda path, records: write_lmdb(
        path, {key: one or ([],) for key, one in enumerate(records)}
    ),
}
