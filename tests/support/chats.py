"""Templates that each have one trait of the published ones, tokenizers for them, and a judge."""

import atexit
import functools
import json
import re
import shutil
import tempfile
from pathlib import Path

from tests.support.jobs import run
from tests.support.outputs import rows_of
from tests.support.tokenizers import GPT2, T5, reference

_TURN = "{{ '<|im_start|>' + m.role + '\n' }}"
_END = "{{ '<|im_end|>\n' }}"
_CUE = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
_TOOLS = "{% if tools %}{{ '<|im_start|>tools\n' + tools | tojson }}" + _END + "{% endif %}"
_THOUGHT = "{{ '<think>' + m.reasoning_content + '</think>' }}"
_CALLS = (
    "{% for c in m.tool_calls %}"
    "{{ '<call>' + c.function.name + ' ' + ARGUMENTS + '</call>' }}{% endfor %}"
)


def _chatml(body, before="", end=_END, after=_CUE):
    return before + "{% for m in messages %}" + _TURN + body + end + "{% endfor %}" + after


_FULL = "{% if m.reasoning_content %}" + _THOUGHT + "{% endif %}{{ m.content }}" + _CALLS
TEMPLATES = {
    "full": _chatml(_FULL.replace("ARGUMENTS", "c.function.arguments | tojson"), _TOOLS),
    "arguments_as_text": _chatml(_FULL.replace("ARGUMENTS", "c.function.arguments"), _TOOLS),
    "calls_without_text": _chatml(
        "{% if m.content is none %}"
        + _CALLS.replace("ARGUMENTS", "c.function.arguments | tojson")
        + "{% else %}{{ m.content }}{% endif %}",
        _TOOLS,
    ),
    "first_call_differs": _chatml(
        "{% if m.tool_calls %}{{ ns.word }}{% set ns.word = 'Again' %}{% endif %}"
        + _FULL.replace("ARGUMENTS", "c.function.arguments | tojson"),
        "{% set ns = namespace(word='First') %}",
    ),
    "no_cue": _chatml("{{ m.content }}", after=""),
    "plain": _chatml("{{ m.content }}"),
    "trims": _chatml("{{ m.content | trim }}", "{{ bos_token }}"),
    "rewrites": _chatml(
        "{% if m.reasoning_content and loop.last %}" + _THOUGHT + "{% endif %}"
        "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    ),
    "closes": _chatml(
        "{{ m.content }}", after=_CUE.replace("{% endif", "{% else %}{{ eos_token }}{% endif")
    ),
    "always_cues": _chatml("{{ m.content }}", after="{{ '<|im_start|>assistant\n' }}"),
    "opens_a_thought": _chatml(
        "{{ m.content.split('</think>')[-1] }}", after=_CUE.replace("\n'", "\n<think>'")
    ),
    "no_end_mark": (
        "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|assistant|>' }}{% endif %}"
    ),
    "inline": (
        "{% for m in messages %}{% if m.role == 'user' %}{{ 'Q: ' + m.content + ' A: ' }}"
        "{% elif m.role == 'assistant' %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    ),
    "system_in_last_question": (
        "{% for m in messages %}{% if m.role == 'user' %}[INST]"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}[/INST]{% elif m.role == 'assistant' %}{{ m.content + eos_token }}"
        "{% endif %}{% endfor %}"
    ),
    "reasons_apart": _chatml(
        "{% if m.thinking %}{{ 'analysis: ' + m.thinking + ' final: ' }}{% endif %}{{ m.content }}"
    ),
    "last_turn_thinks": _chatml(
        "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}"
        + _CALLS.replace("ARGUMENTS", "c.function.arguments | tojson"),
        _TOOLS,
    ),
    "numbers_turns": _chatml(
        "{% if m.role == 'user' %}{{ loop.index }}. {% endif %}{{ m.content }}"
    ),
    "noted": _chatml("{{ m.content }}", "{{ note }}"),
    "dated": _chatml("{{ m.content }}", "{{ strftime_now('%d %b %Y') }}{{ note }}"),
    "alternates": _chatml(
        "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}{{ m.content }}"
    ),
}
_TOKEN = re.compile(r"<\|[\w]+\|>|<\uff5c[^<>]+\uff5c>|<\w+_of_turn>|\[/?INST\]|\[gMASK\]|<sop>")
_OWN_TOKENS = ["<|im_start|>", "<|im_end|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]


@functools.cache
def _scratch():
    folder = tempfile.mkdtemp(prefix="beam-jobs-tests-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@functools.cache
def template_file(name):
    (path := _scratch() / f"{name}.jinja").write_text(TEMPLATES[name])
    return path


def tokens_in(paths):
    return tuple(sorted({one for path in paths for one in _TOKEN.findall(path.read_text())}))


@functools.cache
def chat_tokenizer(kind="bytes", more=()):
    """A folder whose tokenizer adds BOS, pads with its stop token, and has the template `full`.

    As in some published ones, the token that opens the user's turn is not marked as special.
    """
    from tokenizers import AddedToken, Tokenizer, processors
    from transformers import PreTrainedTokenizerFast

    base = _pieces() if kind == "pieces" else reference({"bytes": GPT2, "unigram": T5}[kind])
    backend = Tokenizer.from_str(getattr(base, "backend_tokenizer", base).to_str())
    special = {*_OWN_TOKENS, *more, "[INST]", "[/INST]", "<bos>", "<eos>"} - {"<|user|>"}
    backend.add_special_tokens(sorted(special))
    backend.add_tokens(
        [AddedToken(t, normalized=False) for t in ("<|user|>", "<think>", "</think>")]
    )
    backend.post_processor = processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", backend.token_to_id("<bos>"))]
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", pad_token="<|im_end|>"
    )
    tokenizer.chat_template = TEMPLATES["full"]
    tokenizer.save_pretrained(folder := _scratch() / f"{kind}-{len(more)}")
    return str(folder)


def _pieces():
    """Like Llama 2's: a space before the text, and bytes for what it does not know."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = trainers.BpeTrainer(vocab_size=200, show_progress=False, max_token_length=6)
    tokenizer.train_from_iterator([" ".join(WORDS[:8]) + "\nassistant user system"], trainer)
    content = json.loads(tokenizer.to_str())
    size = len(content["model"]["vocab"])
    content["model"]["vocab"] |= {f"<0x{byte:02X}>": size + byte for byte in range(256)}
    tokenizer = Tokenizer.from_str(json.dumps(content))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer


WORDS = [
    "red",
    "green",
    "blue",
    "the",
    "sea",
    "is",
    "wide",
    "7",
    "naïve",
    "海",
    "{x}",
    "e\u0301",
    "😀",
]


def said(*texts, system=None):
    """The user and the assistant take turns."""
    roles = ("user", "assistant")
    turns = [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def random_chat(chance, most_turns=4, awkward=True):
    def text():
        words = " ".join(chance.choices(WORDS, k=chance.randint(1, 8)))
        edges = ["", "", "", " ", "\n", "\n\n"] if awkward else [""]
        return chance.choice(edges) + words + chance.choice(edges)

    return said(*(text() for _ in range(2 * chance.randint(1, most_turns))))


def chat(folder, records, template=None, **flags):
    """Runs the job on records, or on lists of messages. Gives the output folder."""
    records = [{"messages": one} if isinstance(one, list) else one for one in records]
    flags.setdefault("tokenizer", chat_tokenizer())
    if template:
        flags["chat_template"] = template_file(template) if template in TEMPLATES else template
    (source := folder / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = {"max_reject_fraction": 1, "output": folder / "out", "overwrite": True} | flags
    run("chat", input=source, **flags)
    return flags["output"]


def template_ids(messages, template="full", tokenizer=None, **options):
    """What transformers makes of a conversation."""
    source = TEMPLATES[template] if template in TEMPLATES else template.read_text()
    judge = reference(tokenizer or chat_tokenizer())
    return judge.apply_chat_template(messages, chat_template=source, **options)["input_ids"]


def trained_texts(row, tokenizer=None, prefix=""):
    """Each run of trained tokens, as text."""
    ids, labels = row[f"{prefix}input_ids"], row[f"{prefix}labels"]
    assert all(label in (id, -100) for id, label in zip(ids, labels, strict=True))
    flags = "".join("-" if label == -100 else "x" for label in labels)
    decode = reference(tokenizer or chat_tokenizer()).decode
    return [decode(ids[slice(*run.span())]) for run in re.finditer("x+", flags)]


def trained_in(output, tokenizer=None):
    return [trained_texts(row, tokenizer) for row in rows_of(output)]


def text_in(ids):
    return reference(chat_tokenizer()).decode(ids)
