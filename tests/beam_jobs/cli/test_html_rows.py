"""A long row stays short on the page, and keeps the places where training starts and stops."""

import re

from beam_jobs.cli.reports.html_rows import texts_html


def span(role, text="", special_tokens=()):
    return {"role": role, "tokens": len(text), "text": text, "special_tokens": special_tokens}


def rendered(**texts):
    return texts_html({"texts": texts, "with_loss_mask": list(texts)})


def visible(*spans):
    """The row's text, with each closed fold as its label in brackets."""
    row = rendered(ids=list(spans)).partition("</h4>")[2]
    closed = re.sub("(?s)<details><summary>(.*?)</summary>.*?</details>", r"[\1]", row)
    return re.sub("<.*?>", "", closed)


def test_a_long_stretch_is_folded_between_words_and_loses_nothing():
    prompt = span("masked", "longer " * 1000)
    ends = "longer " * 29, "longer " * 28
    assert visible(prompt, span("plain", "Yes.")) == "{}[6,601 more characters]{}Yes.".format(*ends)
    assert rendered(ids=[prompt]).count("longer") == 1000


def test_many_short_lines_are_folded():
    assert visible(span("masked", "a\n" * 50)) == "a\na\na\n[88 more characters]a\na\na\n"


def test_a_huge_answer_keeps_its_stop_token_and_no_fold_cuts_a_token():
    text = "a" * 398 + "[UNK]" + "a" * 10**6 + "[END]"
    page = rendered(ids=[span("plain", text, [[398, 403], [len(text) - 5, len(text)]])])
    assert re.findall("<kbd>(.*?)</kbd>", page) == ["[UNK]", "[END]"]
    assert len(page) < 22_000


def test_a_pack_shows_two_sequences_and_its_padding():
    sequences = [one for n in "12345" for one in (span("boundary"), span("plain", n))][1:]
    shown = visible(*sequences, span("padding") | {"tokens": 7})
    assert shown == "1next sequence2[3 more sequences]padding x 7"


def test_a_long_conversation_shows_its_first_and_last_turns():
    turns = [one for n in "123456" for one in (span("masked", "Q"), span("plain", n))]
    assert visible(*turns) == "Q1Q2[4 more tokens]Q5Q6"


def test_a_pair_stands_side_by_side_with_its_counts():
    page = rendered(
        chosen=[span("masked", "Q"), span("plain", "yes")], rejected=[span("plain", "no")]
    )
    assert page.startswith('<div class="pair"><div><h4>chosen: 4 tokens, 3 trained</h4>')
