"""What a condition means, whatever the file's format."""

import csv
import datetime
import decimal
import json
import random
import sqlite3

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.records import chunks, saved
from trainshards.cleaning.where.step import Where
from trainshards.errors import JobError, UsageError

KINDS = ["jsonl", "csv", "parquet", "arrow"]
RECORDS = [
    {"text": "One two", "score": 1, "lang": "en", "url": "a.org/x", "ok": True, "up": 9},
    {"text": "été\nthree", "score": 2.5, "lang": "fr", "url": "b.com", "ok": False, "up": 1},
    {"text": "it's 100%", "score": 3, "lang": "EN", "url": "c.org", "ok": True, "up": 20},
    {"text": "中文", "score": 10, "lang": "zh", "url": "d.cn/1", "ok": False, "up": 9},
]


def written(folder, records, kind="jsonl"):
    path = folder / f"web.{kind}"
    if kind == "jsonl":
        return saved(path, "".join(json.dumps(record) + "\n" for record in records))
    table = records if isinstance(records, pa.Table) else pa.Table.from_pylist(records)
    if kind == "csv":
        with open(path, "w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file).writerows([table.column_names, *map(dict.values, table.to_pylist())])
    elif kind == "parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_stream(path, table.schema) as stream:
            stream.write_table(table)
    return path


def judged(path, condition, **reading):
    step = Where(condition)
    (chunk,) = chunks(path, read_fields=tuple(step.fields), **reading)
    return step.judge(chunk), chunk.table.num_rows


def fates(path, condition, **reading):
    """A letter for each record: kept, dropped or rejected."""
    verdict, count = judged(path, condition, **reading)
    gone = {c.record: "d" for c in verdict.dropped} | {c.record: "r" for c in verdict.rejected}
    assert len(gone) == len(verdict.dropped) + len(verdict.rejected)
    return "".join(gone.get(record, "k") for record in range(count))


MEANINGS = {
    "ddkk": ["score >= 3", "3 <= SCORE", "score>=3e0", "score >= '3'", "NOT score < 3"],
    "dkkd": ["2 < score <= 3", "score between 2 and 3", "score in (2.5, 3,)", "len(text) == 9"],
    "kddk": ["score NOT BETWEEN 2 AND 3", "score not in [2.5, 3]", "up = 9", "url ~ '/'"],
    "kddd": ["lang == 'en'", 'lang = "en"', "`lang` is 'en'", "field('Lang') in ('en')"],
    "dkkk": ["lang != 'en'", "lang <> 'en'", "not(lang == 'en')", "score > -1 and score > 1"],
    "kdkd": [
        *(
            "lower(lang) = lower('En')",
            "lang.upper() == 'EN'",
            "lang ILIKE 'e_'",
            "lang ~ '(?i)^en$'",
        ),
        *("url like '%.org%'", "'.org' in url", "url contains '.org'", r"url REGEXP '\.org\b'"),
        *("ok", "ok = TRUE", "ok is not False", "ok == 1", "up > score", "(up > 9) or (score < 2)"),
    ],
    "dkdk": ["not ok", "url not like '%.org%'", "url !~ r'\\.org'", "'org' not in url"],
    "ddkd": ["text like 'it''s%'", r"text.startswith('it\'s')", "text.endswith('%')"],
    "dddk": ["LENGTH(text) < 3", r"text ~ '\p{Han}'", r"text == '\u4e2d文'"],
    "dkdd": [r"'\n' in text", "text like 'été%three'", "lang = 'fr' or ok and score > 5"],
    "kkkk": ["file() like '%/web.%'", "score is not null", "score != None"],
}


@pytest.mark.parametrize("kind", KINDS)
def test_conditions_mean_the_same_in_every_format(tmp_path, kind):
    path = written(tmp_path, RECORDS, kind)
    wanted = {condition: fate for fate, some in MEANINGS.items() for condition in some}
    assert {condition: fates(path, condition) for condition in wanted} == wanted


def random_condition(chance, depth=0):
    if depth < 3 and chance.random() < 0.6:
        first, second = (random_condition(chance, depth + 1) for _ in range(2))
        forms = [f"{first} and {second}", f"{first} or {second}", f"not {first}", f"({first})"]
        return chance.choice(forms)
    sign = chance.choice(["=", "!=", "<", "<=", ">", ">="])
    number, no = chance.choice([-1, 0, 1.5, 2]), chance.choice(["", "not "])
    forms = [f"a {sign} {number}", f"a {sign} b", f"s {sign} 'ab'", f"length(s) {sign} a"]
    forms += [f"a is {no}null", f"s {no}in ('a', 'é')", f"b {no}in (0, 2)", f"s {no}like '_b%'"]
    return chance.choice([*forms, f"b {no}between {number} and a"])


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_it_agrees_with_sqlite_and_rejects_what_that_leaves_null(tmp_path, kind):
    chance, database = random.Random(kind), sqlite3.connect(":memory:")
    numbers, texts = [-1, 0, 1.5, 2, 3, None], ["a", "ab", "abc", "b", "é", None]
    rows = [(*chance.choices(numbers, k=2), chance.choice(texts)) for _ in range(60)]
    database.execute("create table t (a, b, s)")
    database.executemany("insert into t values (?, ?, ?)", rows)
    path = written(tmp_path, [dict(zip("abs", row, strict=True), text="x") for row in rows], kind)
    (chunk,) = chunks(path, read_fields=tuple("abs"))
    for _ in range(150):
        condition = random_condition(chance)
        truths = [truth for (truth,) in database.execute(f"select {condition} from t")]
        verdict = Where(condition).judge(chunk)
        for cases, truth in ((verdict.dropped, 0), (verdict.rejected, None)):
            wanted = [number for number, one in enumerate(truths) if one == truth]
            assert [case.record for case in cases] == wanted, condition


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow"])
def test_paths_lead_into_objects_and_lists(tmp_path, kind):
    metas = [{"Score": 1, "tags": ["a", "bc"]}, {"Score": 5, "tags": ["b"]}]
    path = written(tmp_path, [{"text": "x", "meta": one, "a-b": 1} for one in metas], kind)
    for condition in (
        *("meta.score > 2", "META['score'] > 2", "meta.tags[0] == 'b'", "meta.tags.-1 == 'b'"),
        *("'b' in meta.tags", "len(meta.tags) < 2", "meta.score > `a-b`", "meta.tags.1 is null"),
    ):
        assert fates(path, condition) == "dk", condition


def test_what_cannot_be_compared_is_rejected_with_its_cause(tmp_path):
    scores = [4, "4.5", " 2", "high", None, "", True, [4], float("nan"), "\ud800", 10**400]
    path = written(tmp_path, [*({"text": "x", "score": s} for s in scores), {"text": "x", "n": 1}])
    assert fates(path, "score >= 3") == fates(path, "not score < 3") == "kkdrrrrrrrkr"
    verdict, _ = judged(path, "len(text) > 0 and score >= 3")
    causes = ["text", "null", "empty", "a boolean", "a list", "null", "not valid UTF-8"]
    assert [case.reason for case in verdict.rejected] == [
        *(f"cannot tell whether score >= 3, since score is {cause}" for cause in causes),
        "cannot tell whether score >= 3, since the record has no field 'score' "
        "(its fields are: text, n)",
    ]
    assert fates(path, "score is not null and score >= 3") == "kkdrddrrdrkd"
    assert fates(path, "score is not true") == "rrrrkkdrkrrk"
    assert fates(path, "score == 'high'") == "rddkrdrrrrrr"


@pytest.mark.parametrize("kind", KINDS)
def test_numbers_are_compared_as_they_were_meant(tmp_path, kind):
    ids = [2**62, 2**62 + 1]
    table = pa.table({"text": ["x"] * 2, "n": ids, "zip": ["007", "7"]})
    table = table.append_column("p", pa.array([0.7, 0.6], pa.float32()))
    path = written(tmp_path, table.to_pylist() if kind == "jsonl" else table, kind)
    for condition in (f"n == {ids[0]}", f"n < {ids[1]}", "zip == '007'", "p >= 0.7", "p == 0.7"):
        assert fates(path, condition) == "kd", condition


def test_the_types_of_parquet_count_as_numbers_and_texts(tmp_path):
    days = [datetime.date(2020, 5, 1), datetime.date(2019, 1, 1), None]
    prices = [decimal.Decimal("1.10"), decimal.Decimal("3.00"), None]
    table = pa.table({"text": ["x"] * 3, "day": days, "price": prices, "raw": [b"a", b"b", None]})
    path = written(tmp_path, table, "parquet")
    for condition in ("day >= '2020'", "day > '2020-04-30'", "price <= 1.1", "raw == 'a'"):
        assert fates(path, condition) == "kdr", condition


def test_an_empty_cell_is_not_an_early_date(tmp_path):
    path = written(tmp_path, [{"text": "x", "day": day} for day in ("2019-01-01", None)], "csv")
    assert fates(path, "day < '2020-01-01'") == "kr"


def test_each_drop_names_the_first_rule_that_failed_and_the_value(tmp_path):
    verdict, _ = judged(written(tmp_path, RECORDS), "(score > 1 and up<20) and (ok or lang = 'zh')")
    assert [(case.record, *case.finding[:3]) for case in verdict.dropped] == [
        (0, "score > 1", 1, 1),
        (1, "ok or lang = 'zh'", {"ok": False, "lang": "fr"}, None),
        (2, "up < 20", 20, 20),
    ]
    assert verdict.dropped[0].reason == "the record does not meet score > 1"


def test_the_kept_records_nearest_to_a_threshold_are_borderline(tmp_path):
    path = written(tmp_path, [{"text": "x" * 300, "n": n} for n in (9, 2, 5, 3, 8, 4)])
    assert [case.finding.value for case in judged(path, "n >= 3")[0].borderline] == [3, 4, 5]
    assert {case.finding.value for case in judged(path, "text ~ 'y'")[0].dropped} == {None}
    path = written(tmp_path, [{"text": "a", "url": "x" * 300}])
    assert judged(path, "url ~ 'y'")[0].dropped[0].finding.value == "x" * 200


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("scroe >= 3", "no field 'scroe' .its fields are: text, score"),
        ("not stars < 3", "no field 'stars'"),
        ("lang == en", "Text needs quotes"),
        ("score > 0 and lang > 3", "since lang is text"),
        ("scroe is null or scroe >= 3", "Did you mean 'score'"),
    ],
)
def test_a_mistake_stops_the_job_at_once(tmp_path, kind, condition, message):
    with pytest.raises(JobError, match=message):
        judged(written(tmp_path, RECORDS * 25, kind), condition)


def test_a_field_that_may_be_missing_and_always_is_gets_a_notice(tmp_path):
    for condition in ("stars is null", "field('score2') is null"):
        verdict, _ = judged(written(tmp_path, RECORDS), condition)
        assert not verdict.dropped
        assert "no record has the field" in verdict.notices[0]


def test_a_text_is_not_looked_for_among_objects(tmp_path):
    lists = [[{"content": "crepes"}], [["crepes"]], ["crepes", {}], ["waffles"], []]
    path = written(tmp_path, [{"text": "x", "turns": one} for one in lists])
    assert fates(path, "'crepes' not in turns") == "rrdkk"
    assert judged(path, "'crepes' in turns")[0].rejected[0].reason.endswith("test text)")


@pytest.mark.parametrize("between", ["", "\n"], ids=["by_blocks", "line_by_line"])
@pytest.mark.parametrize("number", [2**64 + 1, -(2**63) - 1])
def test_huge_integers_are_exact_at_any_depth(tmp_path, between, number):
    for condition, wrapped in {
        f"h contains {number}": lambda n: [n],
        f"h.k == {number}": lambda n: {"k": n},
        f"h.k.l contains {number}": lambda n: {"k": {"l": [n]}},
    }.items():
        lines = (json.dumps({"text": "x", "h": wrapped(n)}) + "\n" for n in (number, number - 1))
        assert fates(saved(tmp_path / "web.jsonl", between.join(lines)), condition) == "kd"


def test_a_pattern_takes_linear_time(tmp_path):
    path = written(tmp_path, [{"text": "a" * 100_000 + "!"}])
    assert fates(path, "text ~ '^(a+)+$' or text like '%a%a%a%a%a%a%a%b'") == "d"


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("", "needs a field, a number or a text in quotes at its end"),
        ("score => 3", "at: > 3"),
        ("score + 1 > 3", r"at: \+ 1"),
        ("day > 2020-01-01", "at: -01-01"),
        ("lang == 'en", "closing quote"),
        ("(score > 3", r"needs \) at its end"),
        ('"score" >= 3', "names no field"),
        ("lang == 'en' or 'de'", "needs a comparison"),
        ("~ok", "needs a field"),
        ("ok || up > 1", "the word and or or"),
        ("lang in en", "a list such as"),
        ("score > null", "needs a number or a text"),
        ("text ~ '(?=a)'", "RE2"),
        ("text == '\udcff'", "not valid Unicode"),
        ("__import__('os').getpid()", "no function __import__"),
        ("(" * 5000 + "ok", "nested more than 50"),
        ("len(" * 5000, "nested more than 50"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_what_is_no_condition_is_refused(condition, message):
    with pytest.raises(UsageError, match=message):
        _ = Where(condition).fields


def test_any_string_of_words_is_refused_or_judged(tmp_path):
    (chunk,) = chunks(written(tmp_path, RECORDS), read_fields=("score", "lang", "ok"))
    terms = "score lang ok text file() len( lower( lower('3') ) ( [ ] , 3 '3' '' null true"
    signs = "== < != ~ in not is and or like between contains .lower() .startswith("
    words = f"{terms} {signs}".split()
    chance, judged_count = random.Random(0), 0
    for _ in range(20_000):
        step = Where(" ".join(chance.choices(words, k=chance.randint(2, 6))).replace(" .", "."))
        try:
            if not set(step.fields) <= {"score", "lang", "ok"}:
                continue
        except UsageError:
            continue
        json.dumps(vars(step.judge(chunk)), allow_nan=False)
        judged_count += 1
    assert judged_count > 50
