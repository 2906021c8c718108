"""A data set gives the rows that it was opened with, or raises, whatever happens to its files."""

import os
import pickle
import shutil
import time

import pytest

import trainshards
from tests.support.inputs import write_jsonl
from tests.support.jobs import run
from tests.support.outputs import shard_paths
from trainshards.catalog import dataset, outputs
from trainshards.errors import DamagedFileError
from trainshards.formats import FORMATS

OLD, NEW = ([[first + n] * 4 for n in range(20)] for first in (100, 200))


def write(rows, output, **flags):
    source = write_jsonl(
        output.with_name(f"{rows[0][0]}.jsonl"), [{"input_ids": ids} for ids in rows]
    )
    run("convert", input=source, output=output, **flags)
    return output


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two outputs in every format, whose files have the same names and mostly the same sizes."""
    folder, flags = tmp_path_factory.mktemp("versions"), {"format": ",".join(FORMATS)}
    return [write(rows, folder / str(rows[0][0]), num_shards=2, **flags) for rows in (OLD, NEW)]


@pytest.fixture
def output(tmp_path, versions):
    return shutil.copytree(versions[0], tmp_path / "out")


def replace_files(output, other):
    shutil.rmtree(output)
    shutil.copytree(other, output)


def write_into_files(output, other):
    """As `cp -p` does, and with the old modification times."""
    for file in filter(os.path.isfile, output.rglob("*")):
        status = file.stat()
        file.write_bytes((other / file.relative_to(output)).read_bytes())
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    time.sleep(dataset._SECONDS_BETWEEN_CHECKS)


def outcomes(rows):
    """For each row its ids, or None if it is refused."""
    found = []
    for index in range(len(rows)):
        try:
            found.append(rows[index]["input_ids"].tolist())
        except DamagedFileError as error:
            assert "changed while" in str(error)
            found.append(None)
    return found


def assert_old_or_refused(rows, expected=OLD):
    found = outcomes(rows)
    assert None in found
    assert [ids for ids, old in zip(found, expected, strict=True) if ids not in (None, old)] == []


def test_overwrite_under_an_open_reader(tmp_path):
    flags = {"format": "megatron", "num_shards": 2}
    rows = trainshards.open(write(OLD, tmp_path / "out", **flags))
    rows[0]
    write(NEW, tmp_path / "out", overwrite=True, **flags)
    assert outcomes(rows) == OLD[:10] + [None] * 10
    assert outcomes(trainshards.open(tmp_path / "out")) == NEW


@pytest.mark.parametrize("change", [replace_files, write_into_files])
@pytest.mark.parametrize("format", FORMATS)
def test_no_new_row_is_given(output, versions, format, change):
    rows = trainshards.open(output, format=format)
    foreign = shutil.copytree(output, output.with_name("foreign"))
    (foreign / "manifest.json").unlink()
    others = trainshards.open(foreign / shard_paths(output, format)[0].parent.relative_to(output))
    mixture = trainshards.mix({rows: 1})
    mixed, of_others = outcomes(mixture), outcomes(others)
    rows[0]
    change(output, versions[1])
    change(foreign, versions[1])
    for data, expected in (rows, OLD), (mixture, mixed), (others, of_others):
        assert_old_or_refused(pickle.loads(pickle.dumps(data)), expected)
        assert all(a in (None, b) for a, b in zip(outcomes(data), expected, strict=True))


@pytest.mark.parametrize("format", FORMATS)
def test_the_same_bytes_are_read_on(output, versions, format):
    rows = trainshards.open(output, format=format)
    rows[0]
    for change in (write_into_files, replace_files):
        change(output, versions[0])
        assert outcomes(rows) == outcomes(pickle.loads(pickle.dumps(rows))) == OLD


def test_a_mapped_file_that_is_cut_short_raises(output):
    rows = trainshards.open(output, format="megatron")
    rows[0]
    os.truncate(shard_paths(output, "megatron")[0], 0)
    time.sleep(dataset._SECONDS_BETWEEN_CHECKS)
    with pytest.raises(DamagedFileError, match="changed while"):
        rows[[0, 1]]


def test_append_leaves_an_open_reader_its_rows(tmp_path):
    formats = [name for name, format in FORMATS.items() if not format.has_one_file_per_split]
    flags = {"format": ",".join(formats), "num_shards": 2, "append": True}
    output = write(OLD, tmp_path / "out", **flags)
    opened = [trainshards.open(output, format=format) for format in formats]
    write(NEW, output, **flags)
    assert list(map(outcomes, opened)) == [OLD] * len(formats)
    assert outcomes(trainshards.open(output)) == OLD + NEW


def test_an_overwrite_during_open_gives_only_new_rows(output, versions, monkeypatch):
    shards, pending = outputs.Output.shards, [versions[1]]

    def interrupted(*arguments):
        found = shards(*arguments)
        if pending:
            replace_files(output, pending.pop())
        return found

    monkeypatch.setattr(outputs.Output, "shards", interrupted)
    assert outcomes(trainshards.open(output, format="megatron")) == NEW


@pytest.mark.parametrize("suffix", ["", ".db"])
def test_the_files_that_a_framework_reads_itself(output, versions, suffix):
    rows = trainshards.open(output, format="mindrecord")
    check = dataset.check_for_local_files(rows)
    check()
    path = dataset.local_files(rows, "mindrecord")[-1] + suffix
    shutil.copy2(versions[1] / os.path.relpath(path, output), path)
    with pytest.raises(DamagedFileError, match="changed while"):
        check()
