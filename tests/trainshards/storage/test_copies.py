import os
import shutil
import tempfile
import time
from types import SimpleNamespace

from trainshards.storage.files import kept_copy


def test_a_full_disk_loses_the_least_recently_used_copies(tmp_path, monkeypatch):
    def copy(name, idle):
        folder = kept_copy(name, 100, lambda folder: (folder / name).touch())
        os.utime(folder, (time.time() - idle,) * 2)

    def held():
        return sorted(path.name for path in tmp_path.glob("*/*/*"))

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name, idle in {"a": 100, "b": 300, "c": 200, "d": 0}.items():
        copy(name, idle)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=400 - 100 * len(held()))
    )
    copy("e", 0)
    assert held() == ["a", "d", "e"]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    copy("f", 0)
    assert held() == ["d", "e", "f"]  # whoever asked for those may not have opened them yet


def test_a_copy_is_made_again_only_if_it_was_written_to(tmp_path, monkeypatch):
    downloads = []

    def copy():
        return kept_copy("a", 5, lambda f: downloads.append((f / "a").write_text("sound"))) / "a"

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert (copy().read_text(), copy().read_text(), len(downloads)) == ("sound", "sound", 1)
    copy().write_text("so")
    assert (copy().read_text(), len(downloads)) == ("sound", 2)
