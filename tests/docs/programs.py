"""Runs the `sh` and `python` blocks of a page in order, on small inputs that it makes for them."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from tests.docs.pages import shows
from tests.support.chats import chat_tokenizer, said
from tests.support.examples import write_tfrecord
from tests.support.inputs import codegeex_lmdb, token_rows, write_jsonl
from tests.support.prose import page
from tests.support.questions import paragraphs, write_squad
from tests.support.servers import free_port

# A folder of this name stands in for the model, which is large.
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INPUTS = {
    "code.lmdb": lambda path: codegeex_lmdb(path, token_rows(100)),
    "src/": lambda path: write_jsonl(path / "a.py", ["print(1)"] * 900),
    "bert/": lambda path: write_tfrecord(path / "a.tfrecord", [{"input_ids": [1, 2]}]),
    "wiki.txt": lambda path: path.write_text("One.\nTwo.\n\nThree.\nFour.\n"),
    "vocab.txt": lambda path: path.write_text(
        "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\none\ntwo\nthree\nfour\n.\n"
    ),
    "web.jsonl": lambda path: write_jsonl(path, [{"text": f"Page {n}."} for n in range(50)]),
    "scraped.jsonl": lambda path: write_jsonl(path, [{"text": page(n)} for n in (12, 20, 2)]),
    "this-week.jsonl": lambda path: write_jsonl(path, [{"text": "News."}]),
    "shakespeare.txt": lambda path: path.write_text("To be, or not to be.\n" * 9),
    "pairs.jsonl": lambda path: write_jsonl(path, [{"context": "a", "completion": "b"}]),
    "turns.jsonl": lambda path: write_jsonl(path, [{"context": ["a"], "target": "b"}]),
    "chats.jsonl": lambda path: write_jsonl(path, [{"messages": said("a", "b", "c", "d")}]),
    "preferences.jsonl": lambda path: write_jsonl(
        path, [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    ),
    "labelled.jsonl": lambda path: write_jsonl(path, [{"messages": said("a", "b"), "label": True}]),
    "problems.jsonl": lambda path: write_jsonl(path, [{"question": "a", "answer": "b"}]),
    "my-model/": lambda path: shutil.copytree(chat_tokenizer(), path),
    CHAT_MODEL: lambda path: shutil.copytree(chat_tokenizer(), path),
    "train-v1.1.json": lambda path: write_squad(path, paragraphs()[-1:]),
    "dev-v1.1.json": lambda path: write_squad(path, paragraphs()[-1:]),
}


GUIDES_WITH_OWN_DATA = {"pretrain", "chat", "ascend", "own-step", "cluster", "clean"}


def write_chat_model(folder):
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    shutil.copytree(chat_tokenizer(), folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vocab_size = len(AutoTokenizer.from_pretrained(folder))
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, num_attention_heads=2, **sizes))
    model.save_pretrained(folder)


def run(line, folder, environment):
    """Gives the status and what was printed. It ends any server that the block left running."""
    log = folder.with_name("printed")
    with log.open("w") as file:
        options = {"cwd": folder, "env": environment, "stdout": file, "stderr": file}
        process = subprocess.Popen(line, start_new_session=True, **options)
    try:
        return process.wait(300), log.read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run_blocks(page, blocks, tmp_path, request):
    """Each block must succeed, and print what is quoted after it."""
    (folder := tmp_path / "work").mkdir()
    programs = "".join(block.code for block in blocks)
    if page.parent.name != "guides" or page.stem not in GUIDES_WITH_OWN_DATA:
        for name, write in INPUTS.items():
            if name in programs:
                write(folder / name)
    elif CHAT_MODEL in programs:
        write_chat_model(folder / CHAT_MODEL)
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HF_DATASETS_CACHE": str(tmp_path / "datasets"),
    }
    if "BUCKET" in programs:
        environment |= {"BUCKET": "bucket", "AWS_ENDPOINT_URL": request.getfixturevalue("seaweed")}

    for language, code, quoted in blocks:
        if saved_as := re.match(r"# (\w+\.py)\n", code):
            (folder / saved_as[1]).write_text(code)
            continue
        program = ["sh", "-ec"] if language == "sh" else [sys.executable, "-c"]
        with_free_port = code.replace("8786", str(free_port()))
        status, printed = run([*program, with_free_port], folder, environment)
        assert status == 0, code + printed
        assert shows(printed, quoted), quoted + printed
