"""Conversations of two exchanges to rows with loss masks, beside `apply_chat_template`."""

from benchmarks.chat import THE_SAME, TOKENIZER, are_same, job_on, make_file
from benchmarks.corpus import real_data
from benchmarks.harness import OUT, Bench, Contestant, agree, peer

CONVERSATIONS = 50_000


def run(bench: Bench) -> None:
    count = round(CONVERSATIONS * bench.scale)
    source = bench.data(f"chats-{count}-2.jsonl", lambda path: make_file(path, count, [2]))
    job = Contestant("beam-jobs", job_on(source, "qwen2_5"))
    marked = real_data("chat/templates/qwen2_5_training.jinja")
    library = Contestant(
        "apply_chat_template, 2 processes",
        peer("apply_chat_template", source, TOKENIZER, marked, OUT),
    )
    bench.race(f"{count:,} conversations of two exchanges", job, library)
    agree(f"it gives {THE_SAME}", are_same(job, library, count))
