"""Stored conversations stay whole through `mix` and `convert`, and serve every trainer."""

import random
import re
from collections import Counter

import pytest

import trainshards
from tests.beam_jobs.chat.test_input import PAIRS
from tests.beam_jobs.chat.test_masks import TWO
from tests.beam_jobs.chat.test_trainers import CHATS, checked, faults
from tests.support.chats import chat, chat_tokenizer, random_chat, said, text_in, trained_texts
from tests.support.jobs import command, run, written
from tests.support.outputs import contents_of, ids_of, manifest_of, reasons_by_position, rows_of
from trainshards.errors import JobError
from trainshards.trainers import CHAT_LAYOUTS
from transforms import FitToSeqLen, ReadShards

LAYOUTS = [(name, fit) for name, one in CHAT_LAYOUTS.items() if name != "verl" for fit in one.fits]


def thinking(name, turns):
    """The template `rewrites` makes a row of each of its answers."""
    messages = said(*(f"{name}-{n}" for n in range(2 * turns)))
    return [m | {"reasoning_content": "hm"} if m["role"] == "assistant" else m for m in messages]


def names_in(rows):
    return [text_in(list(row["input_ids"])).split("user\n")[1].split("-")[0] for row in rows]


def shards_of(output):
    return {name: data for name, data in contents_of(output).items() if name.startswith("train/")}


@pytest.mark.parametrize(("trainer", "fit"), LAYOUTS)
def test_chat_mix_and_convert_in_a_row_give_what_chat_does(tmp_path, trainer, fit):
    chance = random.Random(f"{trainer} {fit}")
    sources = [[random_chat(chance, 3) for _ in range(chance.randint(9, 30))] for _ in "ab"]
    made = {
        "format": chance.choice(["parquet", "mindrecord", "megatron", "arrow"]),
        "shuffle": True,
    }
    inputs = [
        chat(tmp_path, one, output=tmp_path / f"{n}", **made) for n, one in enumerate(sources)
    ]
    mixing = {"input": inputs, "weights": [1, chance.choice([1, 3])], "rows": 50}
    run("mix", **mixing, output=tmp_path / "mixed")
    layout = {"trainer": trainer, "fit": fit, "max_length": 256}
    layout |= {"pad_multiple": 4} if fit == "pack" and chance.random() < 0.5 else {}
    run("convert", input=tmp_path / "mixed", **layout, output=tmp_path / "converted")
    run("mix", **mixing, **layout, output=tmp_path / "at_once")

    known = rows_of(chat(tmp_path, [*sources[0], *sources[1]]))
    by_ids = {
        str(row["input_ids"]): one
        for row, one in zip(known, [*sources[0], *sources[1]], strict=True)
    }
    direct = chat(tmp_path, [by_ids[str(ids)] for ids in ids_of(tmp_path / "mixed")], **layout)
    for output in (tmp_path / "converted", tmp_path / "at_once"):
        assert shards_of(output) == shards_of(direct) != {}
        printed = [
            re.sub(f"{one}|{one.name}-indexes", "", checked(one, trainer).text)
            for one in (output, direct)
        ]
        assert printed[0] == printed[1]
        for name in ("tokens_kept", "tokens_trained", "tokens_padded"):
            assert manifest_of(output)["counts"][name] == manifest_of(direct)["counts"][name]


@pytest.mark.parametrize("fit", ["pack", "pad"])
def test_packed_or_padded_rows_are_laid_out_anew(tmp_path, fit):
    fitted = chat(tmp_path, CHATS, fit=fit, max_length=256, output=tmp_path / "fitted")
    run("convert", input=fitted, trainer="trl", output=tmp_path / "again")
    assert sorted(map(str, rows_of(tmp_path / "again"))) == sorted(
        map(str, rows_of(chat(tmp_path, CHATS)))
    )


def test_pairs_and_kept_fields_are_laid_out_too(tmp_path):
    pairs = chat(tmp_path, PAIRS, output=tmp_path / "pairs")
    run("mix", input=pairs, weights=1, trainer="mindspeed", output=tmp_path / "ascend")
    assert shards_of(tmp_path / "ascend") == shards_of(chat(tmp_path, PAIRS, trainer="mindspeed"))
    records = [{"id": n, "messages": said("One?", f"{n}")} for n in range(9)]
    kept = chat(tmp_path, records, keep="id", output=tmp_path / "kept")
    for trainer in ("trl", "megatron_bridge", "transformers"):
        output = tmp_path / trainer
        run("convert", input=kept, trainer=trainer, fit="pack", max_length=60, output=output)
        assert not faults(output, trainer)
        for row in rows_of(output):
            answers = text_in(row["input_ids"]).split("assistant\n")[1:]
            assert [int(text[0]) for text in answers] == row["id"]


def test_a_conversation_is_never_cut_and_gains_no_token(tmp_path):
    plain = chat(tmp_path, [TWO, thinking("long", 6), TWO], "rewrites", shuffle=True)
    with pytest.raises(JobError, match="longer than 60 tokens, and is never cut"):
        run("convert", input=plain, seq_length=60, format="parquet", output=tmp_path / "short")
    flags = {"format": "parquet", "max_reject_fraction": 1, "output": tmp_path / "short"}
    run("convert", input=plain, seq_length=60, **flags)
    (row,) = rows_of(tmp_path / "short")  # all rows of the long one are gone
    assert (
        row["input_ids"] == 2 * ids_of(chat(tmp_path, [TWO], "rewrites", output=tmp_path / "t"))[0]
    )
    assert len(reasons_by_position(tmp_path / "short")) == 6
    with pytest.raises(JobError, match="Use LayOutChat"):
        written(
            lambda p: p | ReadShards(plain) | FitToSeqLen(9, eod_id=0, method="pack"),
            tmp_path / "o",
        )


def test_a_long_conversation_does_not_take_its_pack_with_it(tmp_path):
    chats = [*[TWO] * 9, said("One?", "x " * 99)]
    packed, short = chat(tmp_path, chats, fit="pack", max_length=1024), tmp_path / "short"
    run(
        "convert", input=packed, trainer="trl", max_length=60, max_reject_fraction=0.1, output=short
    )
    counts = manifest_of(short)["counts"]
    assert (counts["records_read"], counts["records_rejected"], counts["rows_written"]) == (
        10,
        1,
        9,
    )


def test_no_source_trains_on_a_question_that_another_holds_out(tmp_path):
    def made(answer, **flags):
        chats = [said(f"{n}?", answer) for n in range(20)]
        return chat(tmp_path, chats, output=tmp_path / answer, **flags)

    inputs = [made("a", validation_fraction=0.3), made("b"), made("c", validation_fraction=0.3)]
    with pytest.raises(JobError, match="holds out for validation"):
        run("mix", input=inputs[:2], weights=[1, 1], output=tmp_path / "leak")
    run("mix", input=inputs[::2], weights=[1, 1], output=tmp_path / "sound")


def test_weights_are_shares_of_whole_records(tmp_path):
    chance = random.Random(0)
    sizes = {f"a{n}": chance.randint(1, 5) for n in range(60)}
    many = [thinking(name, size) for name, size in sizes.items()]
    inputs = [
        chat(tmp_path, many, "rewrites", shuffle=True, num_shards=3, output=tmp_path / "a"),
        chat(
            tmp_path, [thinking(f"b{n}", 1) for n in range(60)], "rewrites", output=tmp_path / "b"
        ),
    ]
    ended = command("mix", input=inputs, weights=[1, 1], output=tmp_path / "all")
    rows = rows_of(tmp_path / "all")
    assert Counter(names_in(rows)) == sizes | {f"b{n}": 1 for n in range(60)}
    for path, taken in manifest_of(tmp_path / "all")["counts_by_source"].items():
        own = [row for row, name in zip(rows, names_in(rows), strict=True) if name[0] == path[-1]]
        trained = sum(label != -100 for row in own for label in row["labels"])
        assert (taken["records"], taken["tokens_trained"]) == (60, trained)
        assert f"{trained:,} trained" in ended.stdout
    # A part of a mixture, and a mixture of a mixture, still take each record's rows together.
    for weights in (dict.fromkeys(inputs, 1), {tmp_path / "all": 1}):
        seen = Counter(names_in(trainshards.mix(weights, rows=100)))
        assert sum(count < sizes.get(name, 1) for name, count in seen.items()) <= 1
        assert 0.35 < sum(name in sizes for name in seen) / len(seen) < 0.65
    by_rows = names_in(trainshards.mix(dict.fromkeys(inputs, 1), rows=100, shares_of="rows"))
    assert sum(name in sizes for name in by_rows) == 50


def test_a_later_split_is_the_one_that_chat_makes(tmp_path):
    chats = [thinking(f"q{n // 2}", 1 + n % 2) for n in range(60)]
    split = {"validation_fraction": 0.4, "seed": 3}
    direct = chat(tmp_path, chats, "rewrites", **split, output=tmp_path / "direct")
    plain = chat(tmp_path, chats, "rewrites", shuffle=True)
    run("convert", input=plain, format="arrow", output=tmp_path / "arrow")
    run("convert", input=tmp_path / "arrow", format="parquet", **split, output=tmp_path / "later")
    run("mix", input=plain, weights=1, **split, output=tmp_path / "mixed")
    for output in (tmp_path / "later", tmp_path / "mixed"):
        for name in ("train", "validation"):
            assert sorted(ids_of(output, split=name)) == sorted(ids_of(direct, split=name))
    packed = chat(tmp_path, chats, "rewrites", fit="pack", max_length=256)
    with pytest.raises(JobError, match="Run beam-jobs chat on the original input"):
        run("convert", input=packed, format="parquet", **split, output=tmp_path / "leak")


def test_appended_parts_keep_their_records(tmp_path):
    for part in "ab":
        (folder := tmp_path / part).mkdir()
        chats = [thinking(f"{part}{n}", 2) for n in range(10)]
        flags = {"output": tmp_path / "out", "overwrite": False, "append": True}
        output = chat(folder, chats, "rewrites", **flags)
    names = names_in(trainshards.mix({output: 1}))
    assert names[::2] == names[1::2] and len(set(names)) == 20
    later = names_in(trainshards.mix({output: 1}, rows=10**6).rows(range(8000, 8400)))
    assert later[::2] == later[1::2] and set(Counter(later).values()) == {20}
    with pytest.raises(JobError, match="several rows to a record"):
        trainshards.mix({output: 1}, block_size=4)


def test_a_damaged_file_of_records_stops_the_job(tmp_path):
    output = chat(tmp_path, CHATS)
    (path,) = (output / "records").iterdir()
    path.write_bytes(bytes(len(path.read_bytes())))
    with pytest.raises(JobError, match=r"train\.i64 is damaged"):
        run("convert", input=output, trainer="trl", output=tmp_path / "again")


def test_sources_that_do_not_go_together(tmp_path):
    def made(name, chats, *template, **flags):
        return chat(tmp_path, chats, *template, output=tmp_path / name, **flags)

    even, other = made("even", [TWO] * 3), made("other", [said("a", "b")] * 3, train_on="last")
    run("mix", input=[even, other], weights=[1, 1], output=tmp_path / "mixed")
    assert not manifest_of(tmp_path / "mixed")["notices"]
    run(
        "convert",
        input=tmp_path / "mixed",
        trainer="trl",
        fit="pack",
        max_length=256,
        output=tmp_path / "p",
    )
    assert len(trained_texts(rows_of(tmp_path / "p")[0])) == 9
    out = {"output": tmp_path / "never"}
    for job, flags in (("mix", {"weights": [1, 1]}), ("convert", {"format": "parquet"})):
        with pytest.raises(JobError, match="different chat templates"):
            run(job, input=[even, made("trims", [TWO], "trims")], **flags, **out)
    with pytest.raises(JobError, match="megatron trains on every token"):
        run("convert", input=even, trainer="megatron", **out)
    with pytest.raises(JobError, match="Run chat without --for"):
        run("convert", input=made("ascend", [TWO], trainer="mindspeed"), trainer="trl", **out)
    (tmp_path / "text.txt").write_text("Some text.")
    run(
        "lm_corpus",
        input=tmp_path / "text.txt",
        tokenizer=chat_tokenizer(),
        output=tmp_path / "text",
    )
    with pytest.raises(JobError, match="cannot be laid out together"):
        run("convert", input=[even, tmp_path / "text"], trainer="trl", seq_length=99, **out)
