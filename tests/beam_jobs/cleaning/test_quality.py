"""What `--quality` drops, what it spares, and how it explains both."""

import json
import random
from pathlib import Path

import pytest
import yaml

from tests.support.chats import chat, said
from tests.support.duplicates import dropped_in
from tests.support.inputs import write_jsonl
from tests.support.jobs import run, run_recipe, written
from tests.support.outputs import manifest_of, rows_of
from tests.support.prose import BREAKING, nouns, page, sentences
from tests.support.tokenizers import GPT2
from trainshards.cleaning.quality.rules import RULES
from trainshards.cleaning.quality.step import Quality
from trainshards.errors import UsageError
from transforms import FilterByQuality, ReadDocuments

OTHER_LANGUAGES = [
    "今天早上我们沿着河边走到了村里的市场，买了一些新鲜的蔬菜。",
    "我们用 Python 和 PyTorch 训练了 the new model，效果很好。",
    "ذهبنا صباح اليوم إلى السوق واشترينا بعض الخضار.",
    "Сегодня утром мы пошли на рынок и купили свежих овощей.",
    "Heute Morgen sind wir zum Markt gegangen und haben dort Brot gekauft.",
    "Esta mañana fuimos al mercado y compramos pan para la cena.",
    "Sáng nay chúng tôi đi chợ và mua một ít rau tươi.",
    "Vanochtend zijn we naar de markt gegaan om brood te kopen.",
    "Leo asubuhi tulikwenda sokoni kununua mboga mbichi.",
    "Kaimme aamulla torilla ostamassa tuoreita vihanneksia.",
]
CODE = [
    'def add(a, b):\n    """Returns the sum of the two numbers that it is given."""\n',
    "#include <stdio.h>\nint main() {\n  if (1) {\n    return 0;\n  }\n}\n}\n}\n}\n",
    '{\n "name": "river",\n "size": "large"\n}',
    "// 把两个数相加\nconst add = (a, b) => a + b;\n",
]
JUNK = [
    "Home\nAbout Us\nProducts\nGallery\nCareers\nContact\nLogin",
    ", ".join(" ".join(nouns(2, n)) for n in range(40)),
    "cheap shoes nike shoes running shoes discount sneakers adidas outlet " * 9,
    "12 7 1999 33 4 " * 20,
]


def saved(path, texts):
    return write_jsonl(path, [{"text": text} for text in texts])


def cleaned(folder, texts, quality="gopher", **flags):
    """Gives the entries of dropped.jsonl by the numbers of their texts."""
    path, out = saved(folder / "in.jsonl", texts), folder / "out"
    run("clean", input=path, output=out, quality=quality, max_drop_fraction=1, **flags)
    return {entry["position"] - 1: entry for entry in dropped_in(out)}


def counts_of(output):
    return manifest_of(output)["counts_by_step"]["quality"]


@pytest.mark.parametrize("name", RULES)
def test_each_drop_names_its_rule_value_and_threshold(tmp_path, name):
    rules = RULES[name]
    dropped = cleaned(tmp_path, [*(BREAKING[rule.name] for rule in rules), page()], name)
    assert [entry["rule"] for entry in dropped.values()] == [rule.name for rule in rules]
    for entry, rule in zip(dropped.values(), rules, strict=True):
        assert (entry["step"], entry["threshold"]) == ("quality", rule.threshold)
        assert (entry["value"] < entry["threshold"]) == rule.is_minimum


def test_a_value_at_the_threshold_passes_and_is_borderline(tmp_path, monkeypatch):
    verdicts, judge = [], Quality.judge
    monkeypatch.setattr(Quality, "judge", lambda *a: verdicts.append(judge(*a)) or verdicts[-1])
    texts = [f"{page(4)} {' '.join(nouns(more))}" for more in (14, 9, 10, 20, 11, 12)]
    dropped = cleaned(tmp_path, texts)
    assert [(n, entry["value"]) for n, entry in dropped.items()] == [(1, 49)]
    nearest = [case for case in verdicts[-1].borderline if case.finding.rule == "gopher_min_words"]
    assert [(case.record, case.finding.value) for case in nearest] == [(2, 50), (4, 51), (5, 52)]


def test_blank_lines_are_no_repeats_and_crlf_is_a_line_break(tmp_path):
    texts = [page(20).replace("\n", gap) for gap in ("\n\n", "\n \n", "\r\n", "\r\n\r\n")]
    assert cleaned(tmp_path, texts, "gopher,fineweb") == {}


def test_english_junk_goes_while_other_languages_and_code_stay(tmp_path):
    dropped = cleaned(tmp_path, [*JUNK, *OTHER_LANGUAGES, *CODE], "gopher,fineweb")
    assert list(dropped) == list(range(len(JUNK)))
    counts = counts_of(tmp_path / "out")
    assert counts["not_judged_as_english"] == len(OTHER_LANGUAGES)
    assert counts["code_not_judged"] == len(CODE)


def test_repeated_lines_go_in_any_language(tmp_path):
    dropped = cleaned(tmp_path, [*("\n".join([text] * 5) for text in OTHER_LANGUAGES), page()])
    assert [e["rule"] for e in dropped.values()] == ["gopher_repeated_lines"] * len(OTHER_LANGUAGES)


def test_source_files_are_known_by_their_extension(tmp_path):
    for name in ("a.py", "b.md", "c.txt"):
        (tmp_path / name).write_text("pass\n")
    paths, out = sorted(tmp_path.iterdir()), tmp_path / "out"
    run("clean", input=paths, output=out, quality="gopher", max_drop_fraction=1)
    assert [Path(entry["source"]).name for entry in dropped_in(out)] == ["b.md", "c.txt"]


def test_codegeex_keeps_even_code_that_does_not_look_like_it(tmp_path):
    path = saved(tmp_path / "in.jsonl", ["pass", *CODE])
    run("codegeex", input=path, output=tmp_path / "out", tokenizer=GPT2, quality="gopher")
    counts = counts_of(tmp_path / "out")
    assert (counts["records_filtered"], counts["code_not_judged"]) == (0, 5)


def test_a_conversation_goes_only_for_an_answer_in_a_loop(tmp_path):
    loop, quoted = "I am sorry, but I cannot say. " * 30, page()
    listed = "\n".join(
        f"One reason for this is surely the simple fact that {s}" for s in sentences(3)
    )
    chats = [
        said("What is 2 + 2?", "4"),
        said(f"Correct this: {quoted}", quoted, "Again?", quoted),
        said("Why?", listed),
        said(loop, "That is a loop."),
        said("Code?", "    total_sum += f(x);\n" * 30),
        said("Well?", page(), "And?", loop),
        said("为什么？", f"{OTHER_LANGUAGES[0]}\n" * 20),
    ]
    out = chat(tmp_path, chats, quality="gopher,fineweb")
    found = [(entry["position"], entry["rule"]) for entry in dropped_in(out)]
    assert found == [(6, "looping_answer"), (7, "looping_answer")]
    assert counts_of(out)["conversations_not_judged"] == 3


def test_a_loop_stays_as_an_example_of_a_bad_answer(tmp_path):
    messages = said("Well?", "I am sorry, but I cannot say. " * 30)
    labelled = [{"messages": messages, "label": label} for label in (False, True, False)]
    out = chat(tmp_path, labelled, task="kto", quality="gopher")
    assert [entry["position"] for entry in dropped_in(out)] == [2]


def test_a_verdict_depends_on_nothing_but_its_record(tmp_path):
    """Nor does a good page go for a twin that the rules have dropped."""
    bad = [text for text in BREAKING.values() if len(text) < 10_000 and "river" in text]
    good = [page(seed=n + 1) for n in range(20)]
    texts = [*bad, *JUNK, *good, *CODE, *OTHER_LANGUAGES]
    for seed in range(2):
        random.Random(seed).shuffle(texts)
        twins = [good[0].replace(".", ""), good[0], good[0]]
        flags = {"dedup": "near", "overwrite": True}
        dropped = cleaned(tmp_path, twins + texts, "fineweb,gopher", **flags)
        steps = ["quality"] * len(bad + JUNK) + ["dedup"]
        assert [dropped[0]["step"], 1 in dropped, dropped[2]["step"]] == ["quality", False, "dedup"]
        gone = {texts[n - 3]: entry["step"] for n, entry in dropped.items() if n >= 3}
        assert gone == dict(zip([*bad, *JUNK, good[0]], steps, strict=True))


def test_the_order_of_the_names_makes_no_other_output(tmp_path):
    path = saved(tmp_path / "in.jsonl", [page(), page(seed=1), "Too short"])
    flags = {"input": path, "output": tmp_path / "out", "tokenizer": GPT2}
    run("lm_corpus", quality="gopher,fineweb", **flags)
    before = manifest_of(tmp_path / "out")["fingerprint"]
    run("lm_corpus", quality="fineweb,gopher", **flags)
    assert manifest_of(tmp_path / "out")["fingerprint"] == before
    assert len(rows_of(tmp_path / "out")) == 2


def test_in_a_pipeline_and_in_a_recipe(tmp_path):
    path = saved(tmp_path / "in.jsonl", [page(), "Too short", page(seed=1)])
    out = written(lambda p: p | ReadDocuments(path) | FilterByQuality("gopher"), tmp_path / "own")
    assert [row["text"] for row in rows_of(out)] == [page(), page(seed=1)]
    sources = {"web": {"input": "in.jsonl", "quality": ["gopher", "fineweb"]}}
    recipe = {"job": "lm_corpus", "output": "out", "tokenizer": GPT2, "sources": sources}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    run_recipe(tmp_path / "recipe.yaml")
    assert [entry["position"] for entry in dropped_in(tmp_path / "out/sources/web")] == [2]


@pytest.mark.parametrize("rules", ["c4", "gopher,", []])
def test_unknown_rules_are_refused(rules):
    with pytest.raises(UsageError, match=r"gopher.*fineweb"):
        FilterByQuality(rules)


def test_real_pages_go_as_with_datatrove(tmp_path, real_data):
    lines = (real_data / "text/c4_demo.jsonl").read_bytes().splitlines()
    dropped = cleaned(tmp_path, [json.loads(line)["text"] for line in lines[:100]])
    expected = {11, 13, 21, 27, 31, 33, 46, 55, 56, 78, 82, 83, 85, 86, 88, 89, 92, 93, 100}
    assert len({n + 1 for n in dropped} ^ expected) <= 2
