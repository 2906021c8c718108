"""What a template or a tokenizer would spoil is made right, or stops the job."""

import pytest

from beam_jobs.cli.summary import warnings_of
from tests.beam_jobs.chat.test_input import write
from tests.beam_jobs.chat.test_masks import END, TWO
from tests.support.chats import (
    TEMPLATES,
    chat,
    chat_tokenizer,
    said,
    template_ids,
    text_in,
    trained_in,
    trained_texts,
)
from tests.support.jobs import run
from tests.support.outputs import ids_of, manifest_of, rows_of
from tests.support.tokenizers import GPT2, reference
from trainshards.errors import JobError

IN_A_FIELD = [TWO[0], TWO[1] | {"reasoning_content": "Hm."}]
IN_THE_TEXT = said("One?", "<think>\nHm.\n</think>\n\nTwo.")


def as_in_use(row, messages, template):
    """Whether all before the trained tokens is what transformers prompts a model with."""
    prompt = template_ids(messages, template, add_generation_prompt=True)
    return row["input_ids"][: row["labels"].count(-100)] == prompt


@pytest.mark.parametrize("first", [IN_A_FIELD, IN_THE_TEXT])
def test_a_thought_that_the_generation_prompt_opens_is_trained(tmp_path, first):
    messages = [*first, TWO[2], TWO[3] | {"reasoning_content": "So."}]
    rows = rows_of(chat(tmp_path, [messages], "opens_a_thought"))
    assert list(map(trained_texts, rows)) == [[f"Hm.</think>Two.{END}"], [f"So.</think>Four.{END}"]]
    assert as_in_use(rows[0], messages[:1], "opens_a_thought")
    assert as_in_use(rows[1], messages[:3], "opens_a_thought")


def test_a_system_message_that_only_the_generation_prompt_has_is_seen(tmp_path):
    messages, name = (
        said("One?", "Two.", "One?", "Four.", system="Be brief."),
        "system_in_last_question",
    )
    rows = rows_of(chat(tmp_path, [messages, TWO], name))
    assert [text_in(row["input_ids"]) for row in rows] == [
        "[INST]Be brief. One?[/INST]Two.<eos>",
        "[INST]One?[/INST]Two.<eos>[INST]Be brief. One?[/INST]Four.<eos>",
        "[INST]One?[/INST]Two.<eos>[INST]Three?[/INST]Four.<eos>",
    ]
    assert as_in_use(rows[0], messages[:2], name) and as_in_use(rows[1], messages[:4], name)
    pair = {"system": "Be brief.", "prompt": "One?", "chosen": "Two.", "rejected": "Six."}
    (row,) = rows_of(chat(tmp_path, [pair], name))
    assert text_in(row["rejected_input_ids"]) == "[INST]Be brief. One?[/INST]Six.<eos>"


def test_reasoning_goes_where_the_template_writes_it(tmp_path):
    assert trained_in(chat(tmp_path, [IN_THE_TEXT], "reasons_apart")) == [
        [f"analysis: Hm. final: Two.{END}"]
    ]
    with pytest.raises(JobError, match=r"(?s)--inline_reasoning.*--allow_dropping reasoning"):
        chat(tmp_path, [IN_A_FIELD], "plain")
    output = chat(tmp_path, [IN_A_FIELD], "plain", inline_reasoning=True)
    assert ids_of(output) == [template_ids(IN_THE_TEXT, "plain")]


@pytest.mark.parametrize(
    ("body", "messages", "word"),
    [
        ("{{ m.content.split('</think>')[-1] }}", IN_THE_TEXT, "reasoning"),
        (
            "{{ m.content if m.role != 'system' or loop.first }}",
            [*said("a", "b", system="c"), *said("d", "e", system="f")],
            "system",
        ),
    ],
)
def test_a_loss_that_shows_only_in_some_conversations_stops_the_job(tmp_path, body, messages, word):
    (path := tmp_path / "own.jinja").write_text(TEMPLATES["plain"].replace("{{ m.content }}", body))
    with pytest.raises(JobError, match=f"--allow_dropping {word}"):
        chat(tmp_path, [TWO, messages], path)
    output = chat(tmp_path, [TWO, messages], path, allow_dropping=word)
    assert manifest_of(output)["counts"][f"records_{word}_dropped"] == 1


def test_a_base_model_gains_the_templates_markers(tmp_path):
    with pytest.raises(JobError, match=r"--add_tokens adds <\|im_start\|>, <\|im_end\|>"):
        chat(tmp_path, [TWO], "plain", tokenizer=GPT2)
    output = chat(tmp_path, [TWO], "plain", tokenizer=GPT2, add_tokens=True)
    saved, manifest = reference(str(output / "tokenizer")), manifest_of(output)
    assert ids_of(output) == [saved.apply_chat_template(TWO)["input_ids"]]
    assert (saved.eos_token, saved.eos_token_id, len(saved)) == ("<|im_end|>", 50258, 50259)
    assert (saved.pad_token, ids_of(output)[0].count(50258)) == ("<|endoftext|>", 4)
    assert (manifest["tokenizer"]["vocab_size"], manifest["tokenizer"]["ids"]["eos"]) == (
        50259,
        50258,
    )
    assert "resize_token_embeddings(50259)" in warnings_of(manifest)[0]
    run("mix", input=output, weights=1, output=tmp_path / "mixed")
    assert warnings_of(manifest_of(tmp_path / "mixed")) == warnings_of(manifest)
    pieces = chat(tmp_path, [TWO], "plain", tokenizer=GPT2, add_tokens=False)
    assert ids_of(pieces) == [template_ids(TWO, "plain", GPT2)]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_named_token_is_a_token_and_others_stay_text(tmp_path, kind):
    tokenizer = chat_tokenizer(kind, ("<|good|>",))
    good, eos = reference(tokenizer).convert_tokens_to_ids(["<|good|>", "<eos>"])
    chats = [said("Rate it", "<|good|>"), said("<eos>", "<|good|> it is")]
    output = chat(tmp_path, chats, tokenizer=tokenizer)
    assert not any(good in ids for ids in ids_of(output))
    assert "--special_tokens names" in manifest_of(output)["notices"][0]
    first, second = ids_of(chat(tmp_path, chats, tokenizer=tokenizer, special_tokens="<|good|>"))
    assert first == template_ids(chats[0], tokenizer=tokenizer)
    assert good in second and eos not in second


def test_text_that_is_laid_out_for_fim_already(tmp_path):
    text = "<|fim_prefix|>def one():<|fim_middle|> <|im_end|> 1<|endoftext|>"
    source, output = write(tmp_path / "in.json", [{"text": text}]), tmp_path / "out"
    flags = {"input": source, "tokenizer": GPT2, "output": output, "format": "parquet"}
    flags["special_tokens"] = "<|fim_prefix|>,<|fim_middle|>,<|endoftext|>"
    with pytest.raises(JobError, match=r"no special token '<\|fim_prefix\|>'.\n.*--add_tokens"):
        run("lm_corpus", **flags)
    run("lm_corpus", **flags, add_tokens=True)
    saved = reference(str(output / "tokenizer"))
    assert ids_of(output) == [saved(text)["input_ids"]]  # with one EOD
    assert ids_of(output)[0][0] == 50257 and "50259" in str(warnings_of(manifest_of(output)))


def test_a_prompts_answers_fall_on_one_side_whatever_the_system_message(tmp_path):
    chats = [said(f"{n}?", f"{k}.", system=f"Style {k}.") for n in range(30) for k in range(2)]
    output = chat(tmp_path, chats, validation_fraction=0.5)
    train, validation = (
        {text_in(ids).split("user\n")[1].split("?")[0] for ids in ids_of(output, split=split)}
        for split in ("train", "validation")
    )
    assert train and validation and not train & validation
