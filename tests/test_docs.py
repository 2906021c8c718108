"""Runs the `sh` and `python` blocks of each page in order, on small files of the names they use."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.chats import chat_tokenizer, said
from tests.support.examples import write_tfrecord
from tests.support.inputs import codegeex_lmdb, token_rows, write_jsonl
from tests.support.questions import write_squad

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
INPUTS = {
    "code.lmdb": lambda path: codegeex_lmdb(path, token_rows(100)),
    "src/": lambda path: write_jsonl(path / "a.py", ["print(1)"] * 900),
    "bert/": lambda path: write_tfrecord(path / "a.tfrecord", [{"input_ids": [1, 2]}]),
    "wiki.txt": lambda path: path.write_text("One.\nTwo.\n\nThree.\nFour.\n"),
    "vocab.txt": lambda path: path.write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\none\ntwo\n.\n"),
    "web.jsonl": lambda path: write_jsonl(path, [{"text": f"Page {n}."} for n in range(50)]),
    "this-week.jsonl": lambda path: write_jsonl(path, [{"text": "News."}]),
    "shakespeare.txt": lambda path: path.write_text("To be, or not to be.\n" * 9),
    "pairs.jsonl": lambda path: write_jsonl(path, [{"context": "a", "completion": "b"}]),
    "turns.jsonl": lambda path: write_jsonl(path, [{"context": ["a"], "target": "b"}]),
    "chats.jsonl": lambda path: write_jsonl(path, [{"messages": said("a", "b", "c", "d")}]),
    "preferences.jsonl": lambda path: write_jsonl(
        path, [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    ),
    "my-model/": lambda path: shutil.copytree(chat_tokenizer(), path),
    "train-v1.1.json": write_squad,
    "dev-v1.1.json": write_squad,
}


def blocks_of(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=lambda page: page.name)
def test_the_commands_run(tmp_path, page):
    for name, write in INPUTS.items():
        if name in page.read_text():
            write(tmp_path / name)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for language, code in blocks_of(page):
        line = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        ended = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert ended.returncode == 0, code + ended.stdout + ended.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = (page.parent / path if path else page).read_text()
        headings = re.findall(r"^#+ (.*)", target, re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings
        ]
