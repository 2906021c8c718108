"""A template that runs away is refused, and any other gives what transformers gives."""

import datetime
import tracemalloc

import pytest

from tests.support.chats import TEMPLATES, chat, said
from tests.support.outputs import reasons_by_position
from trainshards.errors import JobError
from trainshards.tasks.chat.rendering import budget
from trainshards.tasks.chat.rendering.budget import STEP_CHARACTERS, TooMuchWorkError
from trainshards.tasks.chat.rendering.many import Many
from trainshards.tasks.chat.rendering.many_sandbox import SandboxForMany
from trainshards.tasks.chat.rendering.sandbox import Sandbox, compiled

ENDLESS = "{% for i in range(100000) %}{% for j in range(100000) %}{% endfor %}{% endfor %}"
HUGE = 10**11


def grown(start, step, times=60):
    loop = f"{{% for i in range({times}) %}}{{% set ns.s = {step} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(s={start}) %}}{loop}{{{{ ns.s }}}}"


def repeated(body):
    return "{% set s = 'x' * 100000 %}{% for i in range(1000) %}" + body + "{% endfor %}"


DOUBLING = [
    *("ns.s + ns.s", "ns.s ~ ns.s", "ns.s * 2", "[ns.s, ns.s] | join", "''.join((ns.s, ns.s))"),
    *("ns.s | replace('x', ns.s)", "ns.s.replace('', ns.s)", "ns.s.join(ns.s)", "[ns.s, ns.s]"),
    *("ns.s | join(ns.s)", "'%s%s' % (ns.s, ns.s)", "'{0}{0}'.format(ns.s)", "ns.s | tojson"),
    *("{'a': ns.s, 'b': ns.s}", "dict(a=ns.s, b=ns.s)", "ns.s.encode().hex()"),
    *("{}.fromkeys('ab', ns.s)", "ns.s.translate({120: ns.s})"),
]
AT_ONCE = [
    *(f"'x' * {HUGE}", f"{HUGE} * ['x']", f"9 ** {HUGE}", f"'x' | center({HUGE})"),
    *(f"'x'.ljust({HUGE})", f"'1'.zfill({HUGE})", f"'\t'.expandtabs({HUGE})"),
    *(f"'%{HUGE}s' % 'x'", f"'%*s' % ({HUGE}, 'x')", f"'%.{HUGE}f' | format(1)"),
    *(f"'{{:>{HUGE}}}'.format(1)", f"'{{:{{}}}}'.format(1, '{HUGE}')"),
    *("'{:{}{}}'.format(1, 99999, 99999)", f"'x\ny' | indent(width={HUGE})"),
    *(f"[1] | tojson(indent={HUGE})", f"[1] | batch({HUGE}, 0) | list"),
    *(f"[1] | slice({HUGE}) | list", f"['x'] | map('center', {HUGE}) | list"),
    *(f"1 | round({HUGE}, 'ceil')", f"(1).to_bytes({HUGE}, 'big')"),
    *(f"strftime_now('%{HUGE}Y')", "('a ' * 9999) | wordwrap(1, wrapstring='x' * 99999)"),
    "range(999) | map('string') | join('x' * 99999)",
]
RUNAWAYS = [
    ENDLESS,
    "{% set r = range(999) %}{% for i in r %}{% for j in r if false %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% set r = 'ab' %}{% for i in r recursive %}{{ loop(r) if loop.depth < 60 }}{% endfor %}",
    "{% set s = 'x' %}" + "{% set s %}{{ s }}{{ s }}{% endset %}" * 60,
    "{% for i in range(5000) %}" + "x" * 9999 + "{% endfor %}",
    *map(repeated, ["{{ s }}", "{{ 'y' in s }}", "{{ s[1:] | length }}", "{{ s.count('y') }}"]),
    *(grown("'xx'", step) for step in DOUBLING),
    grown("[0]", "ns.s + ns.s"),
    grown("3", "ns.s * ns.s"),
    *(f"{{{{ {one} }}}}" for one in AT_ONCE),
]


def rendered(source, **variables):
    return compiled(source, {}, datetime.datetime(2026, 1, 1), Sandbox)(variables)


@pytest.mark.parametrize("source", RUNAWAYS, ids=lambda source: source[-90:])
def test_each_way_to_run_away_ends_in_bounded_memory(monkeypatch, source):
    monkeypatch.setattr(budget, "MOST_STEPS", 10_000)
    tracemalloc.start()
    try:
        with pytest.raises(TooMuchWorkError):
            rendered(source)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 10_000 * STEP_CHARACTERS


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'x' * 100000 + text }}",
        "{{ 'x' * 100000 }}{{ text }}",
        "{{ text.replace('x', 'y' * 100000) }}",
        *(grown("text", step) for step in DOUBLING),
    ],
)
def test_many_conversations_may_do_only_the_work_of_one(monkeypatch, source):
    monkeypatch.setattr(budget, "MOST_STEPS", 10_000)
    render = compiled(source, {}, datetime.datetime(2026, 1, 1), SandboxForMany)
    tracemalloc.start()
    try:
        with pytest.raises((TooMuchWorkError, NotImplementedError, TypeError)):
            render({"text": Many([f"xx{n}" for n in range(200)])}, 200)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 10_000 * STEP_CHARACTERS


def test_namespaces_that_hold_each_other_print_nothing_of_it():
    assert rendered(grown("0", "namespace(a=ns.s, b=ns.s)")) == "<Namespace>"


def test_modest_uses_give_what_jinja_gives():
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sources = [grown("'xx'", step, 2) for step in DOUBLING if "tojson" not in step]
    plain = (one for one in AT_ONCE if str(HUGE) in one and "strftime" not in one)
    sources += [f"{{{{ {one.replace(str(HUGE), '3')} }}}}" for one in plain]
    sources += [
        "{% for a, b in {'k': 1}.items() if b is odd %}{{ a.upper() ~ 7 % 4 }}{% endfor %}",
        "{{ '<' | safe | trim + '<' }} {{ 1 < 2 < 3 }} {{ [1, 2] | select('in', [2]) | first }}",
        "{% macro f() %}{{ caller() }}{% endmacro %}{% call f() %}a{% endcall %}{{ 7 // 2 }}",
        "{% set ns = namespace() %}{{ ns.absent is defined }} {{ [[1], [2]] | sum(start=[]) }}",
    ]
    for source in sources:
        assert rendered(source) == ImmutableSandboxedEnvironment().from_string(source).render()


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        ENDLESS,
        "{% if messages[0].content == 'Go.' %}" + grown("'x'", "ns.s + ns.s") + "{% endif %}",
    ],
    ids=["always", "on one conversation"],
)
def test_the_job_stops_and_states_the_limit(tmp_path, start):
    (path := tmp_path / "own.jinja").write_text(start + TEMPLATES["full"])
    records = [{"messages": said(text, "Yes.")} for text in ("Stay.", "Go.")]
    with pytest.raises(JobError, match="passes the limit of 1,000,000 steps"):
        chat(tmp_path, records, chat_template=path)


@pytest.mark.slow
def test_a_huge_conversation_is_only_rejected(tmp_path):
    source = "{% set copies = messages[0].content * 200 %}" + TEMPLATES["full"]
    (path := tmp_path / "own.jinja").write_text(source)
    records = [{"messages": said(text, "Yes.")} for text in ("Stay.", "Go. " * 300_000)]
    output = chat(tmp_path, records, chat_template=path, max_reject_fraction=0.5)
    assert "limit of 1,000,000 steps" in reasons_by_position(output)[2]
