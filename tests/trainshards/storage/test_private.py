"""No cache shows its content to other users, or takes content from them."""

import os
import pickle
import shutil
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest

from trainshards.storage import private
from trainshards.storage.cache import Cache
from trainshards.storage.files import kept_copy
from trainshards.storage.private import is_in_memory
from trainshards.tokenizer import cache as tokenizers

CACHES = {
    "copies": lambda _: kept_copy("a", 1, lambda folder: None).parent,
    "streaming": lambda _: Cache.at(None, 100).folder,
    "chosen": lambda folder: Cache.at(folder, 100).folder,
}


@pytest.fixture(autouse=True)
def _shared_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("BEAM_JOBS_CACHE")
    usual = os.umask(0)
    yield
    os.umask(usual)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("kind", CACHES)
def test_a_cache_is_closed_to_others_and_refused_if_they_could_write(tmp_path, kind):
    folder = CACHES[kind](tmp_path)
    assert mode_of(folder) == 0o700
    folder.chmod(0o755)
    assert mode_of(CACHES[kind](tmp_path)) == 0o700
    for mode in (0o770, 0o707):
        folder.chmod(mode)
        with pytest.raises(PermissionError, match="written by other users"):
            CACHES[kind](tmp_path)
    folder.chmod(0o700)
    folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    with pytest.raises(PermissionError, match="is a link"):
        CACHES[kind](tmp_path)


@pytest.mark.parametrize("kind", CACHES)
def test_a_folder_of_another_user_is_refused(tmp_path, monkeypatch, kind):
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    with pytest.raises(PermissionError, match="somebody else's"):
        CACHES[kind](tmp_path)


def test_a_cache_is_private_after_its_deletion_and_on_another_host(tmp_path):
    cache = Cache.at(None, 100)
    shutil.rmtree(cache.folder.parent)
    cache.add("a", np.ones(1, np.uint8), kept=False)
    assert mode_of(cache.folder) == mode_of(cache.folder.parent) == 0o700
    cache.folder.chmod(0o777)
    with pytest.raises(PermissionError):
        pickle.loads(pickle.dumps(cache))


def test_tokenizers_are_kept_privately_and_never_taken_from_others(tmp_path, monkeypatch):
    (tmp_path / "beam-jobs").mkdir(0o775)
    entry = tokenizers.entry_for("revision", {})
    tokenizers.keep(entry, tmp_path / "empty", {"size": 1})
    assert (mode_of(entry.parent), mode_of(entry)) == (0o700, 0o600)
    assert tokenizers.restore(entry, tmp_path) == {"size": 1}
    entry.chmod(0o666)
    assert tokenizers.restore(entry, tmp_path) is None

    monkeypatch.setenv("BEAM_JOBS_CACHE", str(tmp_path / "chosen"))
    assert mode_of(tokenizers.entry_for("revision", {}).parent) == 0o700
    (tmp_path / "chosen").chmod(0o777)
    assert tokenizers.entry_for("revision", {}) is None
    assert mode_of(tmp_path / "chosen") == 0o777


@pytest.mark.skipif(not os.path.ismount("/dev/shm"), reason="needs Linux's tmpfs")
def test_a_cache_in_memory_is_small_unless_it_is_given_a_limit():
    assert not is_in_memory(Path("/proc"))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert is_in_memory(Path(folder))
        assert Cache.at(folder, None).limit <= 2**31
        assert Cache.at(folder, 2**40).limit == 2**40


@pytest.mark.parametrize(
    ("is_set", "in_memory", "expected"),
    [(False, True, "disk"), (True, True, "tmp"), (False, False, "tmp")],
)
def test_temporary_files_go_to_a_disk_unless_tmpdir_is_set(
    tmp_path, monkeypatch, is_set, in_memory, expected
):
    for name, folder in (("_TMP", "tmp"), ("_LARGE_TMP", "disk")):
        (tmp_path / folder).mkdir()
        monkeypatch.setattr(private, name, tmp_path / folder)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(private, "is_in_memory", lambda _: in_memory)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    if not is_set:
        monkeypatch.delenv("TMPDIR")
    assert private.private_folder("cache").parent == tmp_path / expected
