"""A recipe's keys and values are read as the flags are, or refused with their line."""

import pytest

from beam_jobs.invocation import invocation_of
from beam_jobs.recipes.jobs import Jobs
from beam_jobs.recipes.recipe import read_recipe
from trainshards.errors import UsageError

HEAD = "job: lm_corpus\ntokenizer: some/name\n"
ONE = "sources:\n  a: {input: a.jsonl, weight: 1}\n"


def jobs_of(folder, text):
    (path := folder / "recipe.yaml").write_bytes(text.encode())
    return Jobs(read_recipe(str(path)), str(folder / "out"), invocation_of("run", None, {}, []))


def test_values_mean_what_a_person_means(tmp_path):
    text = """\
job: chat
tokenizer: model/
system: no
tokens: 2e9
seed: 010
add_tokens: no
template_arguments: {enable_thinking: no}
max_length: 4_096
sources:
  a: {input: [a.jsonl, "../b,c.jsonl"], weight: .5, system: null, map_fields: {q: prompt}}
  b: {input: "s3://bucket/b", max_records: 1e3, ignore_fields: "x,y"}
"""
    jobs = jobs_of(tmp_path, "\ufeff" + text.replace("\n", "\r\n"))
    a, b, mixed = (job.invocation.options for job in (*jobs.sources, *jobs.outputs))
    assert a.input == [str(tmp_path / "a.jsonl"), str(tmp_path.parent / "b,c.jsonl")]
    assert (a.system, b.system, b.input) == (None, "no", ["s3://bucket/b"])
    assert (a.tokenizer, a.add_tokens) == (str(tmp_path / "model"), False)
    assert (a.map_fields, b.ignore_fields) == (("q=prompt",), ("x", "y"))
    assert a.variables == {"enable_thinking": False}
    assert (a.max_length, mixed.seq_length, mixed.fit) == (None, 4096, "none")
    assert (mixed.tokens, mixed.seed) == (2_000_000_000, 10)
    assert (mixed.weights, mixed.max_records) == ((0.5, None), (None, 1000))


@pytest.mark.parametrize(
    ("text", "line", "problem"),
    [
        (ONE + "tokenizer: other", 5, "given twice, first in line 2"),
        (ONE + "  a: {input: b}", 5, "given twice"),
        (ONE + "for: trl\ntrainer: trl", 6, "are one key"),
        (ONE + "tokns: 5", 5, "Did you mean `tokens`"),
        (ONE + "tokens: 2.5", 5, "whole number"),
        (ONE + "tokens: 2B", 5, "expected a number"),
        (ONE + "tokens:", 5, "value is missing"),
        (ONE + "shuffle: maybe", 5, "true or false"),
        (ONE + "validation_fraction: 5", 5, "from 0 to 1"),
        (ONE + "runner: DaskRunner", 5, "Pass --runner"),
        (ONE + "\tseed: 1", 5, "not YAML"),
        (ONE + "include: *.py", 5, "quote a value"),
        (ONE + "  b: {input:b}", 5, "space after a colon"),
        (ONE + "  b: {input: b, text_field: a, b}", 5, "quote a text with a comma"),
        (
            ONE + "for: nanogpt\nvalidation_fraction: .1\nschedule: [{rows: 5, weights: {a: 1}}]",
            7,
            "cannot follow",
        ),
        (ONE + "  b: {input: b, weight: -1}", 5, "from 0 up"),
        (ONE + "  b: {weight: 1}", 5, "needs the key `input`"),
        (ONE + "  b: {input: b, seq_length: 8}", 5, "belongs to an output"),
        (ONE + "  b: {input: b, max_epochs: 2}", 5, "is a cap"),
        (ONE + "  b:\n    input: b\n    tokenizer: other", 7, "must be the same"),
        (ONE + "  ../b: {input: b}", 5, "may have only"),
        (ONE + "outputs:\n  sources: {for: trl}", 6, "holds the sources"),
        (ONE + "outputs:\n  x: {for: tlr}", 6, "no choice 'tlr'"),
        (ONE + "outputs:\n  x: {format: parket}", 6, "parket"),
        (ONE + "outputs:\n  x:\n    for: megatron\n    fit: pack", 8, "cuts its own samples"),
        (ONE + "fim_rate: 1\noutputs:\n  x:\n    fit: concat", 8, "would cut the examples"),
        (ONE + "schedule: [{tokens: 5, weights: {b: 1}}]", 5, "names just the sources"),
        (ONE + "tokens: 4\nschedule: [{tokens: 5, weights: {a: 1}}]", 6, "mixture is shorter"),
        (ONE + "shuffle: yes\nschedule: [{rows: 5, weights: {a: 1}}]", 5, "would undo"),
    ],
)
def test_a_wrong_key_or_value_gives_its_line(tmp_path, text, line, problem):
    with pytest.raises(UsageError, match=rf"recipe.yaml, line {line}: .*{problem}"):
        jobs_of(tmp_path, HEAD + text)
