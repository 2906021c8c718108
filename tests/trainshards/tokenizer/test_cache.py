import pytest

from tests.support import small_tokenizers
from tests.support.tokenizers import GPT2
from tests.support.tokenizers import _resolve as resolve
from trainshards.tokenizer import cache, saved

pytestmark = pytest.mark.slow


@pytest.fixture
def asked(monkeypatch, tmp_path):
    """The facts that came from transformers, and not from the cache."""
    monkeypatch.setenv("BEAM_JOBS_CACHE", str(tmp_path / "cache"))
    answers, keep = [], cache.keep
    monkeypatch.setattr(cache, "keep", lambda *call: answers.append(call[2]) or keep(*call))
    return answers


def test_a_hub_tokenizer_is_resolved_once_for_each_request(asked, tmp_path):
    first = resolve(GPT2)
    saved.start_early("another/name")
    assert (resolve(GPT2), len(asked)) == (first, 1)
    assert (resolve(GPT2, fim=True).facts["vocab_size"], len(asked)) == (50_260, 2)
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes().replace(b"endoftext", b"endofTEXT"))
    assert (resolve(GPT2), len(asked)) == (first, 3)


def test_a_changed_file_is_resolved_again_and_old_entries_go(asked, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_ENTRIES", 1)
    for number, text in enumerate(("a b", "a b c"), 1):
        tokenizer = small_tokenizers.trained("words", "BPE", [text], 50)
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        for _ in range(2):
            found = resolve(tmp_path / "tokenizer.json")
            assert (found.facts["vocab_size"], len(asked)) == (tokenizer.get_vocab_size(), number)
    assert len(list((tmp_path / "cache").iterdir())) == 1


def test_a_cache_that_cannot_be_written_is_no_error(asked, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert resolve(GPT2).facts["vocab_size"] == 50_257


def test_no_flipped_bit_gives_an_error_or_other_files(tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "a.json").write_text("1")
    (source / "b.json").write_text("2")
    cache.keep(entry := tmp_path / "entry", source, {"size": 1})
    content = entry.read_bytes()
    for place in range(8 * len(content)):
        changed = bytearray(content)
        changed[place // 8] ^= 1 << place % 8
        entry.write_bytes(changed)
        facts = cache.restore(entry, folder := tmp_path / str(place))
        files = {file.name: file.read_text() for file in folder.glob("*")}
        assert (facts, files) in ((None, {}), ({"size": 1}, {"a.json": "1", "b.json": "2"}))


def test_only_its_own_files_are_dropped(tmp_path):
    (mine := tmp_path / "tokenizer-mine.json").touch()
    for number in range(40):
        cache.keep(tmp_path / f"tokenizer-{number:032x}.zip", tmp_path / "empty", {})
    assert mine.exists()
    assert len(list(tmp_path.iterdir())) == 33


def test_a_folder_is_known_only_by_a_vocabulary_that_was_read(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "other.tiktoken").write_text("a")
    assert cache.local_revision(tmp_path) is None
    (tmp_path / "tekken.json").write_text("1")
    before = cache.local_revision(tmp_path)
    (tmp_path / "tekken.json").write_text("2")
    assert cache.local_revision(tmp_path) not in (None, before)


def test_offline_mode_saves_the_same_files(tmp_path, monkeypatch):
    configs = []
    for offline in "01":
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        monkeypatch.setenv("BEAM_JOBS_CACHE", str(tmp_path / offline))
        configs.append(resolve(GPT2).text_of("tokenizer_config.json"))
    assert configs[0] and configs[0] == configs[1]
