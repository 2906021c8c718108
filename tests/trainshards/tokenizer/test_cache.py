import pytest

from tests.support import small_tokenizers
from tests.support.tokenizers import GPT2
from tests.support.tokenizers import _resolve as resolve
from trainshards.tokenizer import cache, process

pytestmark = pytest.mark.slow


@pytest.fixture
def asked(monkeypatch, tmp_path):
    """The requests that went to transformers."""
    monkeypatch.setenv("BEAM_JOBS_CACHE", str(tmp_path / "cache"))
    requests, ask = [], process._ask
    monkeypatch.setattr(process, "_ask", lambda *call: requests.append(call[1]) or ask(*call))
    return requests


def test_a_hub_tokenizer_is_resolved_once_for_each_request(asked, tmp_path):
    first = resolve(GPT2)
    process.start_early("another/name")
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
