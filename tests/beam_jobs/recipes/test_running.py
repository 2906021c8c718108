"""What `beam-jobs run` writes, what it does again, and what it leaves alone."""

import itertools
import json
import random
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import yaml

import trainshards
from tests.support.chats import chat_tokenizer, said
from tests.support.corpora import (
    EOD,
    corpus,
    documents,
    sequences_in,
    texts,
    write_ids,
    write_texts,
)
from tests.support.every_job import flags_for
from tests.support.file_operations import before_each_operation
from tests.support.inputs import write_jsonl
from tests.support.jobs import command, run, run_recipe
from tests.support.outputs import contents_of, ids_of, manifest_of, rows_of
from tests.support.tokenizers import GPT2, reference
from trainshards.catalog.outputs import Output
from trainshards.errors import JobError
from trainshards.trainers import check_for_trainer


def saved(folder, **keys):
    (path := folder / "recipe.yaml").write_text(yaml.safe_dump(keys, sort_keys=False))
    return path


def stamps(out):
    return {path.parent.name: path.stat().st_mtime_ns for path in out.rglob("manifest.json")}


def shards_of(folder):
    return [shard["files"] for shard in manifest_of(folder)["shards"]]


@pytest.fixture
def keys(tmp_path):
    """Two sources of ids, whose documents begin with numbers below and from 1,000."""
    write_ids(tmp_path / "a.jsonl", documents(200))
    write_ids(tmp_path / "b.jsonl", documents(50, 1000))
    sources = {"a": {"input": "a.jsonl", "weight": 3}, "b": {"input": "b.jsonl", "weight": 1}}
    return {"job": "lm_corpus", "eod_id": EOD, "sources": sources, "output": "out"}


def test_a_corpus_for_two_trainers(tmp_path, capsys):
    write_texts(tmp_path / "web.jsonl", texts(3000))
    write_jsonl(tmp_path / "zh.jsonl", [{"content": f"第 {n} 页"} for n in range(50)])
    (tmp_path / "src").mkdir()
    for n in range(8):
        (tmp_path / f"src/{n}.py").write_text(
            "".join(f"x{n} = {k}\n" for k in range(40 * n**2 + 1))
        )
    (recipe := tmp_path / "recipe.yaml").write_text(f"""\
job: lm_corpus
tokenizer: {GPT2}
tokens: 300000
validation_fraction: 0.001
sources:
  web:  {{input: web.jsonl, weight: 6}}
  code: {{input: src/, fim_rate: 0.5, weight: 3}}
  zh:   {{input: zh.jsonl, text_field: content, weight: 1, max_epochs: 2}}
outputs:
  gpu:    {{for: trl, seq_length: 4096}}
  ascend: {{for: mindformers}}
output: out
""")
    run_recipe(recipe, dry_run=True)
    estimated, out = capsys.readouterr().out, tmp_path / "out"
    assert not out.exists()
    assert "read 2.00 times, which is its cap" in estimated and "<|endoftext|>" in estimated
    run_recipe(recipe)
    taken = manifest_of(out / "gpu")["counts_by_source"]
    assert taken == manifest_of(out / "ascend")["counts_by_source"]
    assert taken["zh"]["rows"] == 100
    assert sum(own["tokens"] for own in taken.values()) == pytest.approx(300_000, rel=0.02)
    assert taken["web"]["tokens"] == pytest.approx(2 * taken["code"]["tokens"], rel=0.1)
    guess = estimated.partition("Output gpu\n")[2].split()[1].replace(",", "")
    assert int(guess) == pytest.approx(taken["web"]["tokens"], rel=0.03)
    assert ids_of(out / "ascend", split="validation_web") == ids_of(
        out / "sources/web", split="validation"
    )

    marks = {manifest_of(out / "gpu")["tokenizer"]["ids"][f"fim_{n}"] for n in ("prefix", "middle")}
    examples = [ids for ids in sequences_in(rows_of(out / "gpu")) if marks & set(ids)]
    assert manifest_of(out / "sources/code")["counts"]["documents_in_sections"]
    assert examples and all(marks <= set(ids) and ids[-1] == EOD for ids in examples)

    before = stamps(out)
    recipe.write_text(
        recipe.read_text().replace("trl, seq_length: 4096", "mindspore, seq_length: 8192")
    )
    run_recipe(recipe)
    assert {name for name, stamp in stamps(out).items() if stamp != before[name]} == {"gpu"}


def test_conversations_with_fields_and_a_system_message_of_their_own(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"q": f"Why {n}?", "a": "So."} for n in range(30)])
    long = {"messages": said("Well?", "No. " * 200)}
    write_jsonl(tmp_path / "b.jsonl", [long, *({"messages": said(f"{n}", "b")} for n in range(20))])
    own = {"system": "Be brief.", "prompt_field": "q", "completion_field": "a"}
    recipe = saved(
        tmp_path,
        job="chat",
        tokenizer=str(chat_tokenizer()),
        sources={"a": {"input": "a.jsonl", "max_records": 10, **own}, "b": {"input": "b.jsonl"}},
        max_reject_fraction=0.1,
        outputs={"gpu": {"for": "trl", "max_length": 128}},
        output="out",
    )
    run_recipe(recipe)
    rows = reference(chat_tokenizer()).batch_decode(ids_of(tmp_path / "out/gpu"))
    assert len(set(rows)) == len(rows) == 30
    assert Counter(("Be brief." in row, "Why" in row) for row in rows) == {(1, 1): 10, (0, 0): 20}
    taken = manifest_of(tmp_path / "out/gpu")["counts_by_source"]
    assert (taken["b"]["records"], taken["b"]["rows_too_long"]) == (20, 1)


def test_only_what_has_changed_is_made_again(tmp_path, keys, capsys):
    def changed():
        before = stamps(tmp_path / "out")
        run_recipe(saved(tmp_path, **keys))
        return {n for n, stamp in stamps(tmp_path / "out").items() if stamp != before.get(n)}

    assert changed() == {"a", "b", "mix"}
    assert changed() == set()
    keys["sources"]["a"]["weight"], keys["seq_length"] = 1, 64
    assert changed() == {"mix"}
    assert "again, since `" in "".join(capsys.readouterr())  # a key, and no flag
    write_ids(tmp_path / "b.jsonl", documents(60, 1000))
    assert changed() == {"b", "mix"}


def test_it_never_replaces_what_is_not_its_own(tmp_path, keys):
    (tmp_path / "out").mkdir()
    before = contents_of(corpus(tmp_path / "out/mix", documents(3)))
    with pytest.raises(JobError, match="this recipe did not make"):
        run_recipe(saved(tmp_path, **keys))
    assert contents_of(tmp_path / "out/mix") == before and not (tmp_path / "out/sources").exists()
    run_recipe(tmp_path / "recipe.yaml", overwrite=True)
    with pytest.raises(JobError, match="this recipe did not make"):
        run_recipe(shutil.copy(tmp_path / "recipe.yaml", tmp_path / "other.yaml"))


def test_a_missing_input_is_found_before_any_work(tmp_path, keys):
    (tmp_path / "b.jsonl").unlink()
    with pytest.raises(JobError, match=r"in the source b \(line 7\)"):
        run_recipe(saved(tmp_path, **keys))
    assert not (tmp_path / "out").exists()


def test_a_schedule_holds_for_a_trainer_that_keeps_the_order_and_one_that_shuffles(tmp_path, keys):
    keys |= {"tokens": 8000, "schedule": [{"tokens": 6000, "weights": {"a": 0, "b": 1}}]}
    keys["outputs"] = {"gpu": {"for": "trl", "seq_length": 64}, "npu": {"for": "megatron"}}
    run_recipe(saved(tmp_path, **keys))
    first, second = (ids_of(tmp_path / "out/npu", split=name) for name in ("train", "train_2"))
    assert sum(len(ids) for ids in first if ids[0] < 1000) == pytest.approx(4500, abs=40)
    assert sum(map(len, second)) == pytest.approx(2000, abs=40) and min(second)[0] >= 1000
    packed = sequences_in(rows_of(tmp_path / "out/gpu"))
    assert (sorted(packed[: len(first)]), sorted(packed[len(first) :])) == (
        sorted(first),
        sorted(second),
    )
    assert "sequential" in (tmp_path / "out/gpu/settings-for-trl.py").read_text()
    sampler = trainshards.TrainSampler(trainshards.open(tmp_path / "out/gpu"), batch_size=4)
    assert list(itertools.chain(*sampler))[:20] == list(range(20))


def test_each_stage_has_its_own_settings_and_none_stand_for_the_whole(tmp_path, keys):
    keys |= {"tokens": 8000, "schedule": [{"tokens": 6000, "weights": {"a": 0, "b": 1}}]}
    run_recipe(saved(tmp_path, **keys, outputs={"npu": {"for": "mindformers", "seq_length": 64}}))
    out = tmp_path / "out/npu"
    files = sorted(out.glob("settings-*"))
    assert [file.suffixes[0] for file in files] == [".stage1", ".stage2"]
    for file, split in zip(files, ("train", "train_2"), strict=True):
        loader = yaml.safe_load(file.read_text())["train_dataset"]["data_loader"]
        assert loader["config"]["data_path"] == ["1", f"{out}/{split}/part-00000-of-00001"]
        assert loader["sizes"][0] == (sum(map(len, ids_of(out, split=split))) - 1) // 64
    del keys["schedule"]
    run_recipe(saved(tmp_path, **keys, outputs={"npu": {"for": "mindformers"}}))
    assert [file.name for file in out.glob("settings-*")] == ["settings-for-mindformers.yaml"]


def test_a_conversion_keeps_a_schedule_or_says_that_the_trainer_would_lose_it(tmp_path, keys):
    keys |= {"tokens": 8000, "schedule": [{"tokens": 6000, "weights": {"a": 0, "b": 1}}]}
    run_recipe(saved(tmp_path, **keys))

    def checked(trainer, **flags):
        out = tmp_path / f"{trainer}{len(flags)}"
        run("convert", input=tmp_path / "out/mix", output=out, **{"for": trainer}, **flags)
        return check_for_trainer(trainer, Output(out, manifest_of(out)))

    assert "sequential" in checked("trl", seq_length=64).text
    assert "sequential" not in checked("trl", seq_length=64, shuffle=True).text
    assert "shuffle the stages together" in checked("megatron").faults[0]


@pytest.mark.parametrize("schedule", [None, [{"tokens": 11_000, "weights": {"a": 1, "b": 1}}]])
def test_the_advice_for_a_long_document_works(tmp_path, keys, schedule, capsys):
    write_ids(tmp_path / "b.jsonl", [[1] * 9000])
    keys |= {"tokens": 12_000, "schedule": schedule}
    run_recipe(saved(tmp_path, **keys), dry_run=True)
    (foreseen,) = re.findall(r"`tokens: (\d+)`", capsys.readouterr().out)
    with pytest.raises(JobError, match=r"output mix .*: [ab] would give") as caught:
        run_recipe(tmp_path / "recipe.yaml")
    (advised,) = re.findall(r"`tokens: (\d+)`", str(caught.value))
    for tokens in (advised, foreseen):
        run_recipe(saved(tmp_path, **keys | {"tokens": tokens}))


def test_a_dry_run_counts_every_stage_of_a_schedule_without_a_length(tmp_path, keys, capsys):
    recipe = saved(tmp_path, **keys, schedule=[{"tokens": 9000, "weights": {"a": 0, "b": 1}}])
    run_recipe(recipe, dry_run=True)
    assert float(re.findall(r"a .* tokens \((.*)%", capsys.readouterr().out)[0]) == pytest.approx(
        75, abs=1
    )


def test_it_does_not_read_what_it_would_replace(tmp_path, keys):
    run_recipe(saved(tmp_path, **keys, format="jsonl"))
    before = contents_of(tmp_path / "out")
    keys["sources"]["a"]["input"] = "out/mix/train"
    with pytest.raises(JobError, match="both an input and an output"):
        run_recipe(saved(tmp_path, **keys, format="jsonl"))
    assert contents_of(tmp_path / "out") == before


def test_in_a_store_another_recipe_of_the_same_name_is_not_the_owner(tmp_path, keys, gcs):
    run_recipe(saved(tmp_path, **keys), output=gcs)
    other = shutil.copytree(tmp_path, tmp_path / "other")
    with pytest.raises(JobError, match="this recipe did not make"):
        run_recipe(other / "recipe.yaml", output=gcs)


def test_an_output_is_made_again_if_a_changed_source_gives_the_same_rows(
    tmp_path, keys, monkeypatch
):
    """In S3, a shard that is written again with the same bytes keeps its version."""
    run_recipe(saved(tmp_path, **keys))
    (tmp_path / "b.jsonl").write_text("\n" + (tmp_path / "b.jsonl").read_text())
    monkeypatch.setattr(
        "trainshards.sink.provenance.file_lists.is_same",
        lambda file, entry: file.size == entry["bytes"],
    )
    run_recipe(tmp_path / "recipe.yaml")
    run_recipe(tmp_path / "out/mix/recipe.yaml", output=tmp_path / "again")


def test_it_resumes_and_its_output_holds_a_recipe_that_makes_it_again(tmp_path, keys):
    out, recipe, chance = tmp_path / "out", saved(tmp_path, **keys, seq_length=64), random.Random(0)

    def stop(_):
        if chance.random() < 0.03:
            raise KeyboardInterrupt

    for _ in range(3):
        with pytest.raises((KeyboardInterrupt, RuntimeError)), before_each_operation(out, stop):
            run_recipe(recipe)
    run_recipe(recipe)
    run_recipe(out / "mix/recipe.yaml", output=tmp_path / "again")
    assert shards_of(tmp_path / "again/mix") == shards_of(out / "mix")
    assert (tmp_path / "again/mix/recipe.yaml").read_text() == (out / "mix/recipe.yaml").read_text()

    text = (tmp_path / "b.jsonl").read_text()
    (tmp_path / "b.jsonl").write_text(text.replace("[1000,", "[1999,"))
    with pytest.raises(JobError, match=r"the content of b\.jsonl differs"):
        run_recipe(out / "mix/recipe.yaml", output=tmp_path / "other")
    assert not (tmp_path / "other/sources/b/manifest.json").exists()


@pytest.mark.parametrize("job", ["chat", "tfrecord", "mix"])
def test_a_single_jobs_output_holds_its_recipe(tmp_path, job):
    run(job, **flags_for(job, tmp_path / "in"), shuffle=True, seed=3, output=tmp_path / "out")
    run_recipe(tmp_path / "out/recipe.yaml", output=tmp_path / "again")
    for key in ("shards", "files"):  # which have the checksums, also that of the recipe
        assert manifest_of(tmp_path / "again")[key] == manifest_of(tmp_path / "out")[key]
    stored = yaml.safe_load((tmp_path / "out/recipe.yaml").read_text())
    assert stored["made_with"]["beam-jobs"] == trainshards.__version__
    assert all("crc32c" in own for own in stored["digests"]["files"].values())
    next(iter(stored["digests"]["files"].values()))["crc32c"] = "00000000"
    with pytest.raises(JobError, match="differs"):
        run_recipe(saved(tmp_path, **stored), output=tmp_path / "again")


def test_the_recipe_of_an_output_that_was_appended_to(tmp_path):
    for week in range(2):
        write_ids(tmp_path / f"in/{week}.jsonl", documents(9, 9 * week))
        run("lm_corpus", input=tmp_path / "in", append=True, output=tmp_path / "out")
    for _ in range(2):
        run_recipe(tmp_path / "out/recipe.yaml", output=tmp_path / "again")
        assert shards_of(tmp_path / "again") == shards_of(tmp_path / "out")


def test_a_source_on_the_hub_is_pinned_to_its_commit(tmp_path, keys, hub):
    pinned = hub.push("me/set", {"data/a.jsonl": (tmp_path / "a.jsonl").read_bytes()})
    keys["sources"]["a"]["input"] = "hf://datasets/me/set/data"
    run_recipe(saved(tmp_path, **keys))
    hub.push("me/set", {"data/a.jsonl": (tmp_path / "b.jsonl").read_bytes()})
    assert f"{pinned}/data" in (tmp_path / "out/mix/recipe.yaml").read_text()
    run_recipe(tmp_path / "out/mix/recipe.yaml", output=tmp_path / "again")
    assert shards_of(tmp_path / "again/mix") == shards_of(tmp_path / "out/mix")


@pytest.mark.slow
def test_the_command_gives_the_same_bytes_and_describe_names_the_sources(tmp_path, keys):
    run_recipe(saved(tmp_path, **keys), output=tmp_path / "one")
    printed = command("__main__", "run", tmp_path / "recipe.yaml", direct_num_workers=2).stdout
    assert "b: " in printed.partition("Output mix")[2]
    assert shards_of(tmp_path / "out/mix") == shards_of(tmp_path / "one/mix")
    assert contents_of(tmp_path / "out/sources") == contents_of(tmp_path / "one/sources")
    described = json.loads(command("describe", tmp_path / "out/mix", "--json").stdout)
    assert list(described["counts_by_source"]) == ["a", "b"]


@pytest.mark.slow
def test_all_jobs_of_a_recipe_share_their_workers(tmp_path, keys):
    program = (
        "import sys; from beam_jobs.runners import workers; from beam_jobs.__main__ import main\n"
        "workers._spawn = lambda *_: sys.exit('a worker was started anew'); main()"
    )
    line = [sys.executable, "-c", program, "run", saved(tmp_path, **keys), "--direct_num_workers=2"]
    ended = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0, ended.stderr
    assert len(manifest_of(tmp_path / "out/mix")["counts_by_source"]) == 2
