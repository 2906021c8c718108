"""Outputs of released format versions. They must open, whole, in every later release."""

from pathlib import Path

import pytest

import trainshards
from tests.support.jobs import run
from tests.support.outputs import ids_of
from trainshards.audit.verification import faults_of
from trainshards.catalog.manifest import read_manifest
from trainshards.catalog.outputs import Output

VERSION_1 = Path(__file__).parents[2] / "stored/version-1"
IDS = [[1, 200, 40_000], [70_000], [0, 5]]
MIXED = [
    {"ids": [1, -300], "weights": [0.5], "label": 3, "name": "é中"},
    {"ids": [2**40], "weights": [1.5, -2.0], "label": -1, "name": ""},
]


@pytest.mark.parametrize(
    "format", ["mindrecord", "megatron", "bin", "parquet", "tfrecord", "lmdb", "jsonl"]
)
def test_token_rows(tmp_path, format):
    assert [
        row["input_ids"].tolist() for row in trainshards.open(VERSION_1 / "ids", format=format)
    ] == IDS
    run("convert", input=VERSION_1 / "ids" / format, output=tmp_path, format="jsonl")
    assert ids_of(tmp_path) == IDS


@pytest.mark.parametrize("format", ["mindrecord", "parquet", "tfrecord", "lmdb", "jsonl"])
def test_rows_of_several_kinds(format):
    rows = trainshards.open(VERSION_1 / "mixed", format=format)
    assert [
        {name: v if name == "name" else v.tolist() for name, v in row.items()} for row in rows
    ] == MIXED


@pytest.mark.parametrize("name", ["ids", "mixed"])
def test_they_verify(name):
    assert faults_of(Output(VERSION_1 / name, read_manifest(VERSION_1 / name)), None) == []
