"""Conversations that are rendered together get what each would get alone."""

import random
import re
from unittest import mock

import pytest
from jinja2.defaults import DEFAULT_FILTERS, DEFAULT_TESTS

from tests.support.chats import TEMPLATES, chat, random_chat, said
from tests.support.outputs import reasons_by_position, rows_of
from trainshards.tasks.chat.rendering import template as templates
from trainshards.tasks.chat.rendering.template import ChatTemplate, TemplateError

ADDRESS = re.compile("0x[0-9a-f]+")  # as a generator prints it
TEXTS = [
    "",
    " ",
    "a",
    " A b\n",
    "b,a",
    "12",
    "B",
    "<think>x</think>\ny",
    "a</think>",
    "{0} %s <&>",
    "海",
]
# `x` and `y` are the texts of the two messages, and `m` is the first message.
TAKEN = [
    *("x", "x + y", "'<' + x + '>'", "x ~ 1 ~ y", "x | trim", "x | trim('a')", "x | upper"),
    *("x if x else y", "x or y", "x and y", "not x", "x == y", "x != 'a'", "'a' == x", "x < y"),
    *("'a' in x", "'</think>' not in x", "x in ['a', '12']", "x | length > 1", "x | length + 1"),
    *("x is string", "x is iterable", "x is mapping", "x is none", "x is defined", "x is lower"),
    *("x[1:]", "x[::-1]", "x.split('</think>')[-1].lstrip('\\n')", "x.split(',') | length"),
    *("x.startswith(('a', ' '))", "'a b'.startswith(x)", "x.replace('a', y)", "x | tojson"),
    *("x | default('d', true)", "m.get('content')", "m['content']", "x * 2", "x.split(',')"),
    *("x.split(',') | join('-')", "messages | map(attribute='content') | select | list | length"),
]
OTHERS = [
    *("m", "[x]", "m | tojson", "x[0]", "x.split(',')[1]", "x.nothing", "x.upper()", "x['strip']"),
    *("x in 'abc'", "x in {'a': 1}", "{'a': 1}[x]", "[1, 2][x | length]", "'%s' % x", "x % y"),
    *("'{}'.format(x)", "'{0[content]}'.format(m)", "'-'.join([x, y])", "x | e + y", "y + x | e"),
    *("'<' | safe + x", "x.strip", "x.strip is callable", "x is in(['a', 'b,a'] | select)"),
    *("'a' | replace('a', new=x)", "x | length - 1", "-(x | length)", "range(x | length) | list"),
    *("x.split() + [y]", "(x.split() + [y])[-1]", "nothing + x", "nothing == x", "none == x"),
    *("raise_exception(x) if 'b' in x else x", "strftime_now(x)", "x is sameas(x)"),
    *("([x, y] | sort)[0]", "({'k': x, 'l': y} | dictsort(by='value'))[0][0]"),
    *("(messages | groupby('content'))[0].list[0].role", "([[x, y]] | map('max') | list)[0]"),
    *(
        f"{value} | {name}"
        for name in DEFAULT_FILTERS.keys() - {"random"}
        for value in ("x", "[x, y]")
    ),
    *(f"x is {name}" for name in DEFAULT_TESTS if name.isalpha()),
]
BLOCKS = [
    "{% macro f(t) %} {{ t }}.{% endmacro %}{{ 'a' in f(x) | trim }}{{ f(y) }}",
    "{% set s %}{{ x }}{{ 1 }}{% endset %}{{ s.endswith('a1') }}",
    "{% filter upper %}a{{ x }}{% endfilter %}",
    "{% set ns = namespace(s='') %}{% for n in messages if n.content %}"
    "{% set ns.s = ns.s + n.content %}{{ loop.changed(n.content) }}{% endfor %}{{ ns.s }}",
]
OTHER_BLOCKS = [
    "{% for letter in x %}{{ letter }}-{% endfor %}",
    "{% autoescape true %}{{ x }}{% endautoescape %}",
    "{% set a, b = x.split(',') %}{{ b }}",
]


def template_of(source):
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    return ChatTemplate(
        source=source, tool_source=None, special_tokens=tokens, template_digest=source
    )


def share_together(source, conversations):
    """Also asserts that each rendering is right."""
    template = template_of(source)
    found = template.render_together(conversations)
    for index, text in found.items():
        try:
            alone = template.render(conversations[index], [])
        except TemplateError:
            pytest.fail(f"alone it fails: {source}")
        assert ADDRESS.sub("", text) == ADDRESS.sub("", alone), source
    return len(found) / len(conversations)


def test_whatever_a_template_does_with_the_texts(monkeypatch):
    monkeypatch.setattr(templates, "_FEWEST_TOGETHER", 1)
    conversations = [said(x, y) for x in TEXTS for y in TEXTS[1:5]]
    start = "{% set m = messages[0] %}{% set x = m.content %}{% set y = messages[1].content %}"
    for source in [*(f"{{{{ {one} }}}}" for one in TAKEN), *BLOCKS]:
        assert share_together(start + source, conversations) == 1, source
    for source in [*(f"{{{{ {one} }}}}" for one in sorted(OTHERS)), *OTHER_BLOCKS]:
        share_together(start + source, conversations)


def awkward_chats(count):
    chance = random.Random(0)
    return [
        said(*(chance.choice(TEXTS) + chance.choice("ab") for _ in range(4))) for _ in range(count)
    ]


def test_the_published_templates_take_conversations_together(real_data, monkeypatch):
    paths = sorted((real_data / "chat/templates").glob("*.jinja"))
    chats = [*awkward_chats(20), *(said(f"Q{n}", "A", "R", f" B{n}") for n in range(40))]
    monkeypatch.setattr(templates, "_MOST_TRIES", 99)
    assert min(share_together(path.read_text(), chats) for path in paths) > 0.6


def test_conversations_that_all_go_their_own_ways_are_given_up_early():
    source = "{% for n in range(200) if messages[0].content == n | string %}!{% endfor %}"
    chats = [said(str(n)) for n in range(200)]
    with mock.patch.object(templates, "stacked", wraps=templates.stacked) as runs:
        assert not template_of(source).render_together(chats)
    assert runs.call_count < 10


@pytest.mark.slow
@pytest.mark.parametrize("in_pairs", [False, True])
def test_a_job_gives_the_rows_and_rejects_that_it_gives_one_by_one(tmp_path, monkeypatch, in_pairs):
    chance = random.Random(0)
    chats = [*awkward_chats(80), *(random_chat(chance, 2) for _ in range(80)), said("a", " ")]
    chance.shuffle(chats)
    pairs = [{"chosen": one, "rejected": [*one[:-1], said("", "no")[1]]} for one in chats]
    records = pairs if in_pairs else chats
    picky = "{% if '12' in messages[0].content %}{{ raise_exception('A number') }}{% endif %}"
    (path := tmp_path / "own.jinja").write_text(picky + TEMPLATES["rewrites"])
    monkeypatch.setattr(templates, "_FEWEST_TOGETHER", 2)
    counts, together = [], ChatTemplate.render_together

    def counted(*given):
        counts.append(len(found := together(*given)))
        return found

    results = []
    for way in (counted, lambda *_: {}):
        monkeypatch.setattr(ChatTemplate, "render_together", way)
        output = chat(tmp_path, records, chat_template=path, allow_dropping="reasoning")
        results.append((rows_of(output), reasons_by_position(output)))
    assert results[0] == results[1]
    assert sum(counts) > 80 and len(results[0][0]) > 80 and len(results[0][1]) > 3
