"""How benchmarks are read, and which records hold their items."""

import csv
import gzip
import io
import json
import random
import textwrap
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.inputs import json_lines, write_jsonl
from tests.support.quizzes import QUESTIONS, chinese, page, prose
from trainshards.core.chunk import Chunk, Places
from trainshards.errors import JobError, UsageError
from transforms import Decontaminate

ITEMS = [{"question": one, "answer": prose(one)} for one in QUESTIONS]


def judged(benchmarks, texts, **options):
    chunk = Chunk(pa.table({"text": texts}), Places.within("a", "line", range(len(texts))))
    return Decontaminate(benchmarks, **options).work.judge(chunk)


def positions(benchmarks, texts, **options):
    """For each text, the position of the item that it is dropped for, or None."""
    found = {c.record: c.finding.match for c in judged(benchmarks, texts, **options).dropped}
    return [found.get(record, {}).get("position") for record in range(len(texts))]


@pytest.fixture
def quiz(tmp_path):
    def write(items):
        write_jsonl(tmp_path / "quiz.jsonl", items)
        return tmp_path / "quiz.jsonl"

    return write


def as_csv(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def as_zip(name, text):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, text)
    return file.getvalue()


SQUAD = {
    "version": "1.1",
    "data": [
        {"title": "T", "paragraphs": [{"context": prose(n, 90), "qas": ITEMS[n : n + 4]}]}
        for n in (0, 4, 8)
    ],
}
MMLU = [[one, "text", "b, c", "question", "4", "B"] for one in QUESTIONS]
PUBLISHED = {
    "a.jsonl": (json_lines(ITEMS), "line", 3),
    "windows.jsonl": ("\ufeff\r\n" + json_lines(ITEMS).replace("\n", "\r\n"), "line", 4),
    "a.jsonl.gz": (gzip.compress(json_lines(ITEMS).encode()), "line", 3),
    "a.zip": (as_zip("test.jsonl", json_lines(ITEMS)), "line", 3),
    "a.json": (json.dumps(ITEMS, indent=1), "record", 3),
    "a.parquet": (as_parquet(ITEMS), "record", 3),
    "a.txt": ("\n".join(QUESTIONS), "line", 3),
    "squad.json": (json.dumps(SQUAD), "record", 3),
    "indented-squad.json": (json.dumps(SQUAD, indent=1), "record", 3),
    "bbh.json": (json.dumps({"canary": prose(1), "examples": ITEMS}), "record", 3),
    "by-id.json": (json.dumps(dict(enumerate(ITEMS)), indent=1), "record", 3),
    "arc.jsonl": (json_lines({"question": {"stem": one}} for one in QUESTIONS), "line", 3),
    "odd.jsonl": (json_lines({"kind": "sum", "Aufgabe": one} for one in QUESTIONS), "line", 3),
    "header.csv": ("\ufeff" + as_csv([["Question", *"ABCD", "Answer"], *MMLU]), "line", 4),
    "no-answers.csv": (as_csv([["Question", *"ABCD"], *(row[:5] for row in MMLU)]), "line", 4),
    "mmlu.csv": (as_csv(MMLU), "line", 3),
    "lines.csv": (as_csv([[f"So; then;\n{MMLU[0][0]}", *MMLU[0][1:]], *MMLU[1:]]), "line", 4),
    "mgsm.tsv": (as_csv([[one, 7] for one in QUESTIONS], delimiter="\t"), "line", 3),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_benchmark_is_read_as_it_is_published(tmp_path, name):
    content, unit, position = PUBLISHED[name]
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    verdict = judged(tmp_path / name, [page(), page(QUESTIONS[2]), *QUESTIONS])
    assert [case.record for case in verdict.dropped] == list(range(1, 14))
    assert verdict.items == list(range(12))
    match = verdict.dropped[0].finding.match
    assert match.pop("source").startswith(str(tmp_path / name))
    assert match == {"unit": unit, "position": position}


def test_a_folder_may_hold_several_kinds_and_a_file_for_each_item(tmp_path):
    (tmp_path / "a.csv").write_text(as_csv(MMLU[:3]))
    (tmp_path / "b.parquet").write_bytes(as_parquet(ITEMS[3:8]))
    for n in range(8, 12):
        (tmp_path / f"{n}.json").write_text(json.dumps({"problem": QUESTIONS[n]}, indent=1))
    (tmp_path / "score.py").write_text(f"# {prose(1)}\n")
    (tmp_path / "info.json").write_text(json.dumps({"citation": prose(2)}))
    sizes = {one.source: one.items for one in Decontaminate(tmp_path).work.suite.benchmarks}
    assert sizes == {str(tmp_path): 4, f"{tmp_path}/a.csv": 3, f"{tmp_path}/b.parquet": 5}
    assert positions(tmp_path, [prose(1), prose(2), *QUESTIONS]).count(None) == 2


def test_a_benchmark_may_be_on_the_hub(hub):
    commit = hub.push("me/quiz", {"main/test-00000-of-00001.parquet": as_parquet(ITEMS)})
    (case,) = judged("hf://datasets/me/quiz", [QUESTIONS[1]]).dropped
    assert case.finding.match["source"] == f"{commit}/main/test-00000-of-00001.parquet"


def test_the_fields_are_told_and_can_be_named(quiz):
    path = quiz([{"task_id": f"Q/{n}", "more": {"why": prose(n)}} | i for n, i in enumerate(ITEMS)])
    texts = [QUESTIONS[0], ITEMS[1]["answer"], prose(2)]
    told = f"The benchmark {path} has 12 items, in: question. Long fields that are not used: "
    assert Decontaminate(path).notices == (f"{told}more.why, answer.",)
    assert positions(path, texts) == [1, None, None]
    assert positions(path, texts, fields=["Answer", "more.why"]) == [None, 2, 3]
    assert judged(path, texts).dropped[0].finding.match["id"] == "Q/0"
    with pytest.raises(UsageError, match="names 'answr'"):
        Decontaminate(path, fields=["question", "answr"])


@pytest.mark.parametrize(
    ("name", "content", "error"),
    [
        ("a.jsonl", json_lines(ITEMS).encode() + b'{"question": \n', "a.jsonl, line 13: .* JSON"),
        ("a.jsonl", b"", "has no text|No benchmark"),
        ("a.json", b"[]", "has no items"),
        ("a.jsonl", b'{"n": 1, "tag": "x"}\n' * 2, "`decontaminate_fields` to some of: n, tag"),
        ("a.csv", f"question\n{chinese(0)}\n{chinese(1)}\n".encode("gbk"), "not UTF-8"),
        ("a.csv", as_csv([*MMLU, ["short", "row"]]).encode(), "line 13: the row has fewer"),
    ],
    ids=range(6),
)
def test_a_benchmark_that_cannot_be_read_stops_the_job(tmp_path, name, content, error):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(JobError, match=error):
        Decontaminate(tmp_path / name)


def test_a_folder_without_a_benchmark_stops_the_job(tmp_path, quiz):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/a.py").write_text("print(1)\n")
    with pytest.raises(JobError, match=r"No benchmark in \S+code"):
        Decontaminate([quiz(ITEMS), tmp_path / "code"])


@pytest.mark.parametrize("seed", range(3))
def test_an_item_is_found_though_rewrapped_recased_or_edited(quiz, seed):
    chance = random.Random(seed)

    def disguised(text):
        words = text.split()
        for _ in range(2):
            at = chance.randrange(len(words))
            words[at : at + chance.randint(0, 1)] = ["um"] * chance.randint(0, 2)
        return textwrap.fill(", ".join(words).upper(), 25).replace("\n", "\r\n  ")

    # These fill more than one of the kernel's batches.
    texts = [page(disguised(one), seed=n) * 30 for n, one in enumerate(QUESTIONS)]
    assert positions(quiz(ITEMS), texts) == list(range(1, 13))


def test_pieces_count_only_near_each_other_in_one_record(quiz):
    words = QUESTIONS[0].split()
    halves = " ".join(words[:15]), " ".join(words[15:])
    texts = [*halves, page(*halves), f"{halves[1]} {prose(0, 20)} {halves[0]}"]
    assert positions(quiz(ITEMS), texts) == [None, None, None, 1]
    assert positions(quiz(ITEMS), halves[:1], threshold=0.45) == [1]


def test_the_kept_records_nearest_to_the_threshold_are_named(quiz):
    words = QUESTIONS[0].split()
    verdict = judged(quiz(ITEMS), [" ".join(words[:n]) for n in (12, 18, 21, 15, 20)])
    assert [(case.record, case.finding.value) for case in verdict.dropped] == [(2, 0.7)]
    values = [(case.record, case.finding.value) for case in verdict.borderline]
    assert values == [(1, 0.6), (3, 0.5), (4, 0.667)]


def test_chinese_needs_no_spaces(quiz):
    path = quiz([{"question": chinese(0, 40)}, {"question": chinese(1, 14)}])
    broken = "，\n".join(textwrap.wrap(chinese(0, 40), 7)).replace(chinese(0, 40)[20], "的")
    texts = [chinese(2) + broken + chinese(3), chinese(1, 14), chinese(0, 22)]
    assert positions(path, texts) == [1, None, None]


@pytest.mark.parametrize("count", [3, 12])
@pytest.mark.parametrize("apart", [False, True])
def test_a_shared_licence_neither_matches_nor_hides(quiz, count, apart):
    licence = prose("licence", 100)
    if apart:
        items = [{"instruction": licence, "input": one} for one in QUESTIONS[:count]]
    else:
        items = [{"prompt": f"{licence} {one}"} for one in QUESTIONS[:count]]
    texts = [page(licence), f"{licence} {prose(0)}", QUESTIONS[1], f"{licence} {QUESTIONS[2]}"]
    assert positions(quiz(items), texts) == [None, None, 2, 3]


def test_items_on_one_template_are_told_apart(quiz):
    form = "A farmer has {} cows and buys some more at the fair. How many has he by day {}?"
    path = quiz([{"question": form.format(n + 10, n + 500)} for n in range(300)])
    verdict = judged(path, [form.format(17, 507), form.format(999, 998)], mode="report")
    assert [(case.record, case.finding.match["position"]) for case in verdict.flagged] == [(0, 8)]


def test_a_short_or_stock_question_needs_its_choices_and_a_stub_is_reported(quiz):
    stock, short = prose("stock", 12), "Which of these is a mammal?"
    choices = [[prose((n, letter), 3) for letter in "ABCD"] for n in range(4)]
    items = [{"question": [short, *[stock] * 3][n], "choices": choices[n]} for n in range(4)]
    path = quiz([*items, {"question": "What is 2 + 2?", "answer": "4"}])

    def asked(question, options):
        return question + "".join(f"\n({a}) {b}" for a, b in zip("ABCD", options, strict=True))

    texts = [short, stock, asked(short, choices[0]), asked(stock, choices[2]), "What is 2 + 2? 4"]
    assert positions(path, texts) == [None, None, 1, 3, None]
    assert "Too short to search for: 1 (first: line 5)" in Decontaminate(path).notices[0]


def test_a_body_is_found_and_the_stock_question_after_it_is_not(quiz):
    bodies = [*QUESTIONS[:3], QUESTIONS[0], prose("short", 7)]
    items = [{"Body": body, "Question": prose(n, 11)} for n, body in enumerate(bodies)]
    whole = [page(f"{item['Body']} {item['Question']}") for item in items]
    found = positions(quiz(items), [*whole, *(page(item["Question"]) for item in items)])
    assert found == [1, 2, 3, 1, 5, *[None] * 5]


@pytest.mark.parametrize("field", ["task", "code", "data.task"])
@pytest.mark.parametrize("known", [prose("shared", 60), "Solve it."])
def test_items_in_an_unknown_field_stop_the_job_until_it_is_named(quiz, known, field):
    own = [{"data": {"task": one}} if "." in field else {field: one} for one in QUESTIONS]
    path = quiz([{"instruction": known, **one} for one in own])
    with pytest.raises(JobError, match=f"items in {field}, and not in instruction"):
        Decontaminate(path)
    assert positions(path, [known, QUESTIONS[1]], fields=[field]) == [None, 2]


def test_a_long_unknown_field_is_asked_about_and_a_solution_is_not(quiz):
    def items(field):
        return [{field: prose(n, 90), "question": one} for n, one in enumerate(QUESTIONS)] * 4

    with pytest.raises(JobError, match="some of: question, scenario"):
        Decontaminate(quiz(items("scenario")))
    assert positions(quiz(items("scenario")), QUESTIONS[:1], fields=["question"]) == [1]
    assert positions(quiz(items("worked_solution")), QUESTIONS[:1]) == [1]


@pytest.mark.parametrize(("question", "why"), [("Why?", "too short"), (prose(0), "the same")])
def test_a_benchmark_with_nothing_to_search_for_stops_the_job(quiz, question, why):
    with pytest.raises(JobError, match=f"nothing to search for, since its items are all {why}"):
        Decontaminate(quiz([{"question": question, "sum": f"{n} + 1"} for n in range(5)]))


def test_a_passage_counts_for_all_its_questions(tmp_path):
    (path := tmp_path / "squad.json").write_text(json.dumps(SQUAD))
    verdict = judged(path, [f"{prose(4, 90)} {QUESTIONS[6]}"])
    assert verdict.items == [4, 5, 6, 7]
    assert verdict.dropped[0].finding.match["position"] == 7


def test_real_benchmarks_are_found_in_real_pages_and_nowhere_else(real_data):
    def lines(content):
        return list(map(json.loads, content.splitlines()))

    paths = [real_data / "chat/gsm8k_test.jsonl", real_data / "code/humaneval_python.jsonl.gz"]
    questions = [one["question"] for one in lines(paths[0].read_bytes())]
    questions += [one["prompt"] for one in lines(gzip.decompress(paths[1].read_bytes()))]
    pages = [one["text"] for one in lines((real_data / "text/c4_demo.jsonl").read_bytes())]
    planted = [f"{pages[n % 300]} {' '.join(q.upper().split())}" for n, q in enumerate(questions)]
    tasks = [57 if line == 62 else line for line in range(1, 165)]  # these differ only in brackets
    assert positions(paths, pages + planted) == [None] * 300 + [*range(1, 1320), *tasks]
