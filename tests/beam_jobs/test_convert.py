import itertools
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trainshards
from tests.support.inputs import codegeex_lmdb, token_rows, write_jsonl, write_lmdb
from tests.support.jobs import run
from tests.support.outputs import (
    SHARDED,
    contents_of,
    ids_of,
    manifest_of,
    reasons_by_position,
    rows_of,
    shard_files,
    shard_paths,
)
from tests.support.tables import plain, random_rows, random_schema
from tests.support.tokenizers import GPT2
from trainshards.catalog.manifest import origin_of
from trainshards.errors import JobError
from trainshards.formats import FORMATS
from trainshards.inputs import plan

IDS = [row.tolist() for row in token_rows(50, vocabulary=70_000)]
GENERAL = ["mindrecord", "parquet", "tfrecord", "lmdb"]


@pytest.fixture(scope="module")
def every_format(tmp_path_factory):
    folder = tmp_path_factory.mktemp("every_format")
    source = write_jsonl(folder / "ids.jsonl", [{"input_ids": ids} for ids in IDS])
    run("convert", input=source, output=folder / "out", format=",".join(SHARDED), num_shards=2)
    return folder / "out"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def foreign(output, format, tmp_path):
    return shutil.copytree(output / format / "train", tmp_path / "foreign")


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("source", SHARDED)
def test_every_format_to_every_format(
    every_format, tmp_path, out, monkeypatch, source, has_manifest
):
    monkeypatch.setattr(plan, "_SMALLEST_PORTION", 700)
    path = every_format / source if has_manifest else foreign(every_format, source, tmp_path)
    run("convert", input=path, output=out, format=",".join(SHARDED))
    assert {format: ids_of(out, format) for format in SHARDED} == dict.fromkeys(SHARDED, IDS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "pair"), list(enumerate(itertools.permutations([*GENERAL, "jsonl"], 2)))
)
def test_random_schemas_survive_a_round_trip(tmp_path, seed, pair):
    random = np.random.default_rng(seed)
    swaps = {"float64": "float32"} if "tfrecord" in pair else {}
    swaps |= {"bytes": "string"} if "jsonl" in pair else {}
    schema = {
        name: kind | {"type": swaps.get(kind["type"], kind["type"])}
        for name, kind in random_schema(random).items()
    }
    rows = random_rows(random, schema, 40, 30)
    path = write_lmdb(tmp_path / "rows", dict(enumerate(rows)))
    schemas = []
    for step, format in enumerate([*pair, pair[0]]):
        run("convert", input=path, output=(path := tmp_path / str(step)), format=format)
        assert plain(rows_of(path)) == plain(rows)
        schemas.append(manifest_of(path)["schema"])
    assert schemas[0] == schemas[1] == schemas[2]


def test_an_output_hands_on_its_splits_tokenizer_and_settings(tmp_path, out):
    texts = write_jsonl(tmp_path / "in.jsonl", [{"text": f"x = {n}"} for n in range(40)])
    first = tmp_path / "first"
    run(
        "codegeex",
        input=texts,
        output=first,
        seq_length=15,
        validation_fraction=0.3,
        tokenizer=GPT2,
    )
    run("convert", input=first, output=tmp_path / "gpu", format="megatron")
    run("convert", input=tmp_path / "gpu", output=out, format="mindrecord")
    before, after = contents_of(first), contents_of(out)
    for name in ("manifest.json", "recipe.yaml"):
        assert before.pop(name) != after.pop(name)
    assert before == after
    assert origin_of(manifest_of(out)) == origin_of(manifest_of(first))


def test_an_output_of_several_formats_is_read_once(every_format, out):
    run("convert", input=every_format, output=out, format="parquet", limit=49)
    assert ids_of(out) == IDS[:49]


@pytest.mark.parametrize("format", SHARDED)
@pytest.mark.parametrize("damage", ["flip", "gone"])
def test_a_manifest_shows_up_damage(every_format, tmp_path, out, format, damage):
    copy = shutil.copytree(every_format, tmp_path / "copy")
    path = shard_paths(copy, format)[1]
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content) if damage == "flip" else path.unlink()
    with pytest.raises(JobError, match=f"{path.name} is (damaged|missing)"):
        run("convert", input=copy / format / "train", output=out, format="parquet")


@pytest.mark.slow
@pytest.mark.parametrize(("format", "file"), [("mindrecord", 0), ("megatron", 1), ("bin", 1)])
def test_damage_to_foreign_files_is_an_error_or_harmless(every_format, tmp_path, format, file):
    folder = foreign(every_format, format, tmp_path)
    paths = [folder / path.name for path in shard_files(every_format, format)[0]]
    sound = paths[file].read_bytes()
    used = np.flatnonzero(np.frombuffer(sound, np.uint8))
    random, errors = np.random.default_rng(0), 0
    for trial in range(1500):
        content = bytearray(sound)
        place = min(len(sound) - 1, random.choice(used) + random.integers(8))
        content[place] = random.choice([255, 127, ord("9"), random.integers(256)])
        paths[file].unlink()
        paths[file].write_bytes(content if trial % 10 else content[:place])
        try:
            assert sum(table.nbytes for table in FORMATS[format].open(paths).tables()) < 2**20
        except JobError:
            errors += 1
    assert errors > 300


def test_filewriters_family_by_one_name(tmp_path, out, mindspore):
    rows = [{"ids": np.arange(n + 1), "label": n, "text": f"t{n}"} for n in range(9)]
    schema = {"ids": {"type": "int64", "shape": [-1]}, "label": {"type": "int32"}}
    mindspore.write(
        tmp_path / "a.mindrecord", schema | {"text": {"type": "string"}}, rows, shards=2
    )
    run("convert", input=tmp_path / "a.mindrecord0", output=out, format="jsonl")
    assert plain(rows_of(out)) == plain(rows)
    (tmp_path / "a.mindrecord1").unlink()
    with pytest.raises(JobError, match=r"a.mindrecord1 is missing"):
        run("convert", input=tmp_path / "a.mindrecord0", output=out, format="jsonl")


@pytest.mark.parametrize("format", ["megatron", "bin"])
@pytest.mark.parametrize("ending", ["", ".bin", ".*"])
def test_a_pair_by_any_of_its_names(every_format, tmp_path, out, format, ending):
    path = foreign(every_format, format, tmp_path) / f"part-00000-of-00002{ending}"
    run("convert", input=path, output=out, format="jsonl")
    assert ids_of(out) == IDS[:25]


def test_codegeexs_three_pairs_are_columns(tmp_path, out):
    first = tmp_path / "first"
    database = codegeex_lmdb(tmp_path / "db", IDS)
    run("codegeex", input=database, output=first, seq_length=9, with_labels=True, format="megatron")
    folder = shutil.copytree(first / "train", tmp_path / "pairs")
    for path in (folder, folder / "part-00000-of-00001"):
        run("convert", input=path, output=out, format="mindrecord", overwrite=True)
        assert rows_of(out) == rows_of(first)


def test_parquet_from_other_writers(tmp_path, out):
    table = pa.table(
        {
            "large": pa.array([[1], [2, None], [3], [4], [5]], pa.large_list(pa.int16())),
            "fixed": pa.array([[0.5, 1.5]] * 5, pa.list_(pa.float32(), 2)),
            "kind": pa.array(["a", "b", None, "a", "b"]).dictionary_encode(),
            "text": pa.array([b"a", b"b", b"c", b"\xff", b"e"]).view(pa.string()),
            "flag": [True] * 5,
            "meta": [{"a": 1}] * 5,
        }
    )
    pq.write_table(table, tmp_path / "data", row_group_size=2)
    flags = {"input": tmp_path / "data", "output": out, "format": "mindrecord,tfrecord"}
    with pytest.raises(JobError, match=r"'meta' has type struct(.|\n)*--columns"):
        run("convert", **flags)
    run("convert", **flags, columns="large,fixed,kind,text,flag", max_reject_fraction=0.6)
    assert rows_of(out, "tfrecord") == table.drop_columns("meta").take([0, 4]).to_pylist()
    assert reasons_by_position(out) == {
        2: "column 'large' holds a null",
        3: "column 'kind' holds a null",
        4: "column 'text' is not UTF-8",
    }


def test_json_keeps_its_fields_and_rejects_strangers(tmp_path, out):
    good = [{"ids": [n], "score": n % 2 or 0.5, "name": "é"} for n in range(600)] + [
        {"ids": [], "score": 0.5, "name": ""}
    ]
    bad = [
        good[0] | {"ids": [1.5]},
        good[0] | {"score": 2**53 + 1},
        good[0] | {"more": 1},
        {"ids": [1]},
    ]
    path = write_jsonl(tmp_path / "in/rows.jsonl", good + bad)
    (tmp_path / "in/notes.txt").write_text("Some words.")
    run("convert", input=path.parent, output=out, format="parquet")
    assert rows_of(out) == good
    assert list(reasons_by_position(out)) == [602, 603, 604, 605]


@pytest.mark.parametrize(
    ("row", "format", "message"),
    [
        ({"ids": [1], "mask": [1]}, "bin", "holds one column"),
        ({"ids": [1], "label": 1}, "megatron", "'label' is int64"),
        ({"score": 0.1}, "tfrecord", "would round column 'score'"),
        ({"words": ["a"]}, "mindrecord", "its arrays hold only numbers"),
        ({"ids": [1], "meta": {"a": 1}}, "parquet", r"'meta' is not(.|\n)*--columns"),
    ],
)
def test_what_a_target_cannot_hold_is_refused(tmp_path, out, row, format, message):
    with pytest.raises(JobError, match=message):
        run("convert", input=write_jsonl(tmp_path / "in", [row]), output=out, format=format)
    assert not (out / "manifest.json").exists()


def test_files_with_different_columns_are_refused_at_once(tmp_path, out):
    for name in "ab":
        pq.write_table(pa.table({name: [1]}), tmp_path / f"{name}.parquet")
    with pytest.raises(JobError, match=r"a.parquet has the columns \['a'\], and .*b.parquet"):
        run("convert", input=tmp_path / "*.parquet", output=out, format="jsonl")
    assert not out.exists()


def test_one_mindrecord_name_is_its_family_and_other_parts_are_noted(every_format, out):
    run("convert", input=shard_paths(every_format, "mindrecord")[1], output=out, format="jsonl")
    assert (ids_of(out), manifest_of(out)["notices"]) == (IDS, [])
    run(
        "convert",
        input=shard_paths(every_format, "parquet")[1],
        output=out,
        format="jsonl",
        overwrite=True,
    )
    assert manifest_of(out)["notices"] == [f"Read 1 of the 2 shards of {every_format}."]


@pytest.mark.parametrize("names", [("input_ids", "token_type_ids"), ("bar", "foo")])
def test_any_columns_of_megatron_pairs_stay_together(tmp_path, out, names):
    rows = [dict(zip(names, ([1, 2], [3]), strict=True))]
    run(
        "convert",
        input=write_jsonl(tmp_path / "in", rows),
        output=tmp_path / "first",
        format="megatron",
    )
    folder = shutil.copytree(tmp_path / "first/train", tmp_path / "pairs")
    for path in (
        folder,
        folder / "part-00000-of-00001",
        tmp_path / "first/train/part-00000-of-00001",
    ):
        run("convert", input=path, output=out, format="jsonl", overwrite=True)
        assert (rows_of(out), manifest_of(out)["notices"]) == (rows, [])


def test_floats_on_request_empty_lists_and_chinese_names(tmp_path, out):
    path = write_jsonl(tmp_path / "in", [{"weight": 0.1, "none": [], "文本": "a", "标签": "b"}])
    run("convert", input=path, output=tmp_path / "first", format="tfrecord", float32=True)
    run(
        "convert",
        input=tmp_path / "first",
        output=out,
        format="mindrecord",
        columns="weight,文本,标签",
    )
    assert rows_of(out) == [{"weight": np.float32(0.1), "u6587u672c": "a", "u6807u7b7e": "b"}]


def test_integers_are_never_rounded_to_join_floats(tmp_path, out):
    for name, value in (("a", 0.5), ("b", 2**53 + 1)):
        pq.write_table(pa.table({"x": [value]}), tmp_path / f"{name}.parquet")
    with pytest.raises(JobError, match="floats would round"):
        run("convert", input=tmp_path / "*.parquet", output=out, format="parquet")


@pytest.mark.parametrize("format", GENERAL)
def test_an_array_may_vary_in_an_inner_dimension(tmp_path, out, format):
    arrays = [np.arange(4 * n, dtype=np.float32).reshape(2, n, 2) for n in range(1, 9)]
    path = write_lmdb(tmp_path / "in", {n: {"x": list(array)} for n, array in enumerate(arrays)})
    run("convert", input=path, output=out, format=format)
    assert [row["x"].tolist() for row in trainshards.open(out)] == [a.tolist() for a in arrays]


def test_an_array_that_varies_in_two_dimensions_is_named(tmp_path, out):
    path = write_lmdb(tmp_path / "in", {n: {"x": np.ones((n + 1, n + 2))} for n in range(9)})
    with pytest.raises(JobError, match="may vary in one dimension"):
        run("convert", input=path, output=out, format="parquet")
