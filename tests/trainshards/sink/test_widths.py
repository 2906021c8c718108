"""Inputs of different fixed widths are joined, with a warning."""

import pytest

from tests.support.inputs import write_jsonl
from tests.support.jobs import run


def warnings(folder, inputs):
    result = run("convert", input=inputs, format="parquet", output=folder / "joined")
    return [notice for notice in result.manifest["notices"] if "width" in notice]


def files(folder, lengths):
    return [
        write_jsonl(folder / f"{name}.jsonl", [{"input_ids": [ord(name)] * n} for n in own])
        for name, own in zip("abc", lengths, strict=False)
    ]


@pytest.mark.parametrize("format", [None, "megatron", "mindrecord", "lmdb"])
def test_two_widths_are_named_with_their_files(tmp_path, format):
    inputs = files(tmp_path, [[4] * 3, [9] * 2])
    if format:
        inputs = [
            run("convert", input=path, format=format, output=path.with_suffix("")).output
            for path in inputs
        ]
    (warning,) = warnings(tmp_path, inputs)
    assert f"4 in {inputs[0]}" in warning
    assert f"9 in {inputs[1]}" in warning


@pytest.mark.parametrize("lengths", [[[4, 4], [4, 4]], [[4, 4], [9, 9], [1, 2]], [[4], [9]]])
def test_one_width_or_ragged_rows_are_not(tmp_path, lengths):
    assert not warnings(tmp_path, files(tmp_path, lengths))
