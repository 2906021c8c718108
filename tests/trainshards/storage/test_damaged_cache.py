"""What is damaged in the streaming cache is fetched again. A local folder stands for the store."""

import random
import shutil

import numpy as np
import pytest

import trainshards
from tests.trainshards.storage.test_streaming import converted
from trainshards.catalog import block_checksums, streaming
from trainshards.catalog.opening import find_shards
from trainshards.errors import JobError
from trainshards.formats import FORMATS, shard_files
from trainshards.storage import cached_file, checksums
from trainshards.storage.cache import Cache
from trainshards.storage.files import InputFile


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """The ids, and an output in every format whose files have several blocks."""
    return converted(tmp_path_factory.mktemp("sound"), 300, 500, format=",".join(FORMATS))


def streamed(folder, format, cache_dir, *, has_checksums=True):
    shards, output = find_shards(folder, "train", format)
    known = output if has_checksums else None
    shards = streaming.through_cache(shards, known, Cache.at(cache_dir, None))
    return trainshards.Dataset(str(folder), shards, output.manifest, None)


def flipped(content):
    content = bytearray(content)
    content[len(content) * 2 // 3] ^= 1
    return content


DAMAGES = [flipped, lambda content: content[: len(content) // 2], lambda c: bytes(len(c))]


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize("format", FORMATS)
def test_damaged_entries_are_fetched_again(tmp_path, sound, format, has_checksums):
    ids, folder = sound
    rows = streamed(folder, format, tmp_path, has_checksums=has_checksums)
    rows[:]
    entries = {entry: entry.read_bytes() for entry in tmp_path.glob("*/entries/*")}
    assert entries
    for damage in DAMAGES:
        # An entry that is damaged in one block comes back in pieces.
        for piece in set(tmp_path.glob("*/entries/*")) - entries.keys():
            piece.unlink()
        cached_file._opened_in.cache_clear()
        for reader in (rows, streamed(folder, format, tmp_path, has_checksums=has_checksums)):
            for entry, content in entries.items():
                entry.write_bytes(damage(content))
            assert (reader[:]["input_ids"] == ids).all()
    assert {entry: entry.read_bytes() for entry in entries} == entries


def test_a_part_of_an_entry_is_sound_or_absent(tmp_path):
    cache, content = Cache.at(tmp_path, None), np.random.default_rng(0).bytes(10_000)
    for name, own in {"one": content, "other": content[::-1]}.items():
        cache.add(name, np.frombuffer(own, np.uint8), kept=False)
    assert cache.length_of("one") == len(content)
    (entry,) = tmp_path.glob("*/entries/one")
    stored, parts = entry.read_bytes(), [(0, 1), (4095, 4097), (4096, 8192), (9999, 10_000)]
    parts.append((0, 10_000))

    def sound_parts():
        opened = cache.open("one", len(content))
        found = [opened.read(*part) for part in parts]
        for one, (start, stop) in zip(found, parts, strict=True):
            assert one in (None, content[start:stop])
        return len(parts) - found.count(None)

    assert sound_parts() == len(parts)
    for place in (0, 4095, 4096, 8192, *range(9999, len(stored))):
        entry.write_bytes(stored[:place] + bytes([stored[place] ^ 1]) + stored[place + 1 :])
        assert sound_parts() < len(parts)
    shutil.copyfile(cache.path_of("other"), entry)
    assert sound_parts() == 0


@pytest.mark.parametrize("seed", range(5))
def test_any_span_is_right_while_entries_come_and_go(tmp_path, monkeypatch, seed):
    """Entries that are put back overlap newer ones, as those of an earlier release can."""
    monkeypatch.setattr(cached_file, "CHECKED_BYTES", 16)
    chance, cache, removed = random.Random(seed), Cache.at(tmp_path, None), {}
    (tmp_path / "data").write_bytes(content := chance.randbytes(1200))
    file = cached_file.CachedFile(InputFile.at(tmp_path / "data"), cache)
    for _ in range(150):
        starts = [chance.randrange(900, 1200) for _ in range(3)]
        ahead, *spans = (range(1200)[start : start + chance.randrange(150)] for start in starts)
        file.prefetch(ahead, chance.sample(range(75), 9), bytes(16))
        assert file.read(spans) == [content[span.start : span.stop] for span in spans]
        for entry in sorted(tmp_path.glob("*/entries/*")):
            if chance.random() < 0.3:
                removed[entry] = entry.read_bytes()
                entry.unlink()
        for entry in chance.sample(sorted(removed), len(removed) // 3):
            entry.write_bytes(removed.pop(entry))


def test_an_overwritten_output_cannot_vouch_for_its_new_blocks(tmp_path, monkeypatch):
    """With tiny blocks, so that the file of their checksums has several blocks itself."""
    for module in (checksums, cached_file, shard_files, block_checksums, streaming):
        monkeypatch.setattr(module, "CHECKED_BYTES", 64)
    ids, folder = converted(tmp_path, 100, 100, format="megatron")
    rows = streamed(folder, "megatron", tmp_path / "cache")
    assert (rows[0]["input_ids"] == ids[0]).all()
    converted(tmp_path, 100, 100, format="megatron", shuffle=True, overwrite=True)
    with pytest.raises(JobError, match=r"changed|replaced"):
        rows[50]
