"""Lines that are read many at a time give the chunks that they give one by one."""

import functools
import random

import pytest

from tests.support.records import saved
from tests.trainshards.kernels.cases import json_line
from trainshards.inputs import plan
from trainshards.inputs.records import RecordSource, lines, portion
from trainshards.inputs.records.parser import TextParser
from trainshards.storage.decoding import read_blocks
from trainshards.tasks.corpus import CorpusParser

ODD = [
    *(b"", b"  ", b"[1]", b'{"text": ""}', b'{"text": 5}', b'{"id": 7}', b'{"text": "\\ud800"}'),
    *(b'{"text": "a", "text": "b"}', b'{"text": "a", "x": NaN}', b'{"text": "a", "x": "\xff"}'),
    *(b'{"text": "a"}\r{"text": "b"}', b'{"text": "a", "book": "b"}', b'{"tokens": [1, 2]}'),
    *(b'{"text": "%s"}' % (b"a" * 2000), b'{"text": "a"', b'\xef\xbb\xbf{"text": "a"}'),
]


def chunks_of(path, parser, records_per_chunk):
    source = RecordSource([str(path)], parser=parser, records_per_chunk=records_per_chunk)
    return [
        (
            chunk.table,
            chunk.places.positions.tolist(),
            None if (ids := chunk.places.record_ids) is None else ids.tolist(),
            (chunk.rejects, chunk.counts, chunk.notices, chunk.line_span),
        )
        for part in source.plan().portions()
        for chunk in part.read()
    ]


@pytest.mark.parametrize("parser", [TextParser(), CorpusParser()], ids=["text", "corpus"])
@pytest.mark.parametrize("seed", range(12))
def test_runs_change_no_chunk(tmp_path, monkeypatch, parser, seed):
    chance = random.Random(seed)
    records = [json_line(chance) for _ in range(600)]
    for line in chance.sample(ODD, seed):
        records.insert(chance.randint(100, len(records)), line)
    path = saved(tmp_path / "a.jsonl", b"\n".join(records) + b"\n" * (seed % 2))
    monkeypatch.setattr(lines, "BLOCK_BYTES", 700)
    monkeypatch.setattr(portion, "read_blocks", functools.partial(read_blocks, size=700))
    monkeypatch.setattr(lines, "MAX_RECORD_BYTES", 1500)
    monkeypatch.setattr(portion, "TARGET_BYTES", 2000)
    monkeypatch.setattr(plan, "TARGET_BYTES", chance.choice([9000, 2**20]))
    runs, add_run = [], portion.ChunkBuilder.add_run
    monkeypatch.setattr(portion.ChunkBuilder, "add_run", lambda *a: runs.append(1) or add_run(*a))
    records_per_chunk = chance.choice([7, 45, 1000])
    found = chunks_of(path, parser, records_per_chunk)
    assert len(runs) > 20
    monkeypatch.setattr(type(parser), "sole_text", None)
    assert found == chunks_of(path, parser, records_per_chunk)
