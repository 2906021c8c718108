"""Loads a file, a folder or a name on the hub as a tokenizer of transformers.

Only the resolver's process imports this.
"""

import json
import os
import shutil
import tempfile
import unicodedata
from pathlib import Path
from typing import Any

from trainshards.tokenizer import sentencepiece_model
from trainshards.tokenizer.hub import name_and_revision

_CONFIG = "tokenizer_config.json"
_BESIDE_A_MODEL = (
    *("special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/tool_use.jinja"),
)
_USUAL_MODELS = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model")
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
# These put a BOS before a text unless their config says otherwise.
_LIKE_LLAMA = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer")
# Any other class may renumber a SentencePiece model's ids, or prepare the text in its own way.
_PLAIN_CLASSES = (
    *_LIKE_LLAMA,
    *("", "PreTrainedTokenizer", "TokenizersBackend", "SentencePieceBackend"),
    "MistralCommonBackend",
)


def load(name: str) -> tuple[Any, Any]:
    """Gives a transformers tokenizer, and the SentencePiece model that it only approximates.

    The second is None unless there is such a model.
    """
    path = Path(name)
    if path.is_file() and path.name != "tokenizer.json":
        return _load_file(path)
    source = str(path.parent) if path.is_file() else name
    if definition := _file(source, "tokenizer.json"):
        exact = Path(definition).with_name(sentencepiece_model.EXACT_FILE)
        model = sentencepiece_model.read_model(exact) if exact.exists() else None
        return _load_definition(source, definition), model
    if model := _model_in(source):
        if _class_of(source) in _PLAIN_CLASSES:
            return _load_sentencepiece(model, source)
        return _load_by_own_class(source, model), None
    tokenizer = _load_by_class(source) if _describes_itself(source) else None
    # Some T5 models come with BERT's vocab.txt.
    if path.is_dir() and (tokenizer is None or not has_vocabulary(tokenizer)):
        return _load_bare_folder(path), None
    return tokenizer, None


def load_as_bert(name: str) -> Any:
    """Loads the vocab.txt of a folder or of a model on the hub as BERT's, whatever the model is."""
    from transformers import BertTokenizer

    if not _file(name, "vocab.txt"):
        raise FileNotFoundError("found no vocab.txt for bert_tokenizer")
    return BertTokenizer.from_pretrained(**_pretrained(name))


def has_vocabulary(tokenizer: Any) -> bool:
    """Whether it has ordinary tokens. Without a file, transformers makes up one that has none."""
    return len(tokenizer) > len(tokenizer.get_added_vocab()) + 1


def read_json(source: str, file: str) -> dict[str, Any]:
    """Reads a JSON file in a folder or on the hub. Gives an empty dict if there is no such file."""
    path = _file(source, file)
    return dict(json.loads(Path(path).read_bytes())) if path else {}


def _file(source: str, file: str) -> str | None:
    """Gives the local path of a file in a folder or on the hub, or None if it is absent."""
    from transformers.utils import cached_file

    name, revision = name_and_revision(source)
    return cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)


def _pretrained(source: str) -> dict[str, Any]:
    """Gives the arguments by which `from_pretrained` finds a folder, or a revision on the hub."""
    name, revision = name_and_revision(source)
    return {"pretrained_model_name_or_path": name, "revision": revision or "main"}


def _describes_itself(source: str) -> bool:
    """Whether AutoTokenizer can tell the tokenizer's class, from the hub or from a config."""
    return (
        not os.path.isdir(source)
        or "tokenizer_class" in read_json(source, _CONFIG)
        or "model_type" in read_json(source, "config.json")
    )


def _class_of(source: str) -> str:
    """Gives the name of the tokenizer's class, or "" if no config tells it."""
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    name = read_json(source, _CONFIG).get("tokenizer_class")
    if not name:
        model = read_json(source, "config.json")
        name = model.get("tokenizer_class") or TOKENIZER_MAPPING_NAMES.get(model.get("model_type"))
    return (name or "").removesuffix("Fast")


def _load_file(path: Path) -> tuple[Any, Any]:
    """Does what `load` does, for a single file other than tokenizer.json."""
    from transformers import GPT2Tokenizer, PreTrainedTokenizerFast
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    folder = str(path.parent)
    if path.suffix == ".json":
        return _with_usual_roles(PreTrainedTokenizerFast(tokenizer_file=str(path))), None
    if model := sentencepiece_model.read_model(path):
        kind = _class_of(folder)
        is_for_other_ids = kind not in _PLAIN_CLASSES and tokenizer_class_from_name(kind)
        return _load_sentencepiece(model, None if is_for_other_ids else folder)
    if path.name == "merges.txt":
        return GPT2Tokenizer.from_pretrained(folder), None
    if path.name == "vocab.txt":
        return _load_vocabulary(folder), None
    if path.suffix == ".model" or not (path.suffix == ".txt" or "vocab" in path.name):
        raise ValueError("it is no SentencePiece model, tokenizer.json or BERT vocabulary")
    with tempfile.TemporaryDirectory() as copy:  # transformers goes by the file's name
        shutil.copyfile(path, Path(copy, "vocab.txt"))
        return _load_vocabulary(copy), None


def _load_vocabulary(folder: str) -> Any:
    """Loads a folder's vocab.txt for BERT. Unless told, transformers would lower-case any text."""
    from transformers import BertTokenizer

    config = read_json(folder, _CONFIG)
    is_told = "do_lower_case" in config or "strip_accents" in config
    casing = {} if is_told else _casing(Path(folder, "vocab.txt"))
    return BertTokenizer.from_pretrained(folder, **casing)


def _load_bare_folder(folder: Path) -> Any:
    for file in ("vocab.txt", "merges.txt"):
        if (folder / file).exists():
            return _load_file(folder / file)[0]
    raise FileNotFoundError("found no tokenizer.json, SentencePiece model, vocab.txt or merges.txt")


def _load_by_class(source: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(**_pretrained(source), trust_remote_code=False)


def _load_definition(source: str, definition: str) -> Any:
    """Loads a source that has a tokenizer.json, whose local path is `definition`."""
    from transformers import PreTrainedTokenizerFast

    config = read_json(source, _CONFIG)
    if _describes_itself(source):
        tokenizer = _load_by_class(source)
    elif config:
        tokenizer = _with_usual_roles(PreTrainedTokenizerFast.from_pretrained(source))
    else:
        tokenizer = _with_usual_roles(PreTrainedTokenizerFast(tokenizer_file=definition))
    is_like_llama = _class_of(source) in _LIKE_LLAMA
    if is_like_llama and b"TemplateProcessing" not in Path(definition).read_bytes():
        config = {"add_bos_token": True} | config
    _put_around_texts(tokenizer, config)
    return tokenizer


def _put_around_texts(tokenizer: Any, config: dict[str, Any]) -> None:
    """Follows `add_bos_token` and `add_eos_token`, which transformers 5 ignores in a config."""
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.cls_token:
        return
    around = tokenizer.backend_tokenizer.encode("").ids
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    has_bos = around[:1] == [bos]
    has_eos = around[has_bos:] == [eos]
    if len(around) != has_bos + has_eos:  # it has tokens of its own, as Whisper's has
        return
    wants_bos = bos is not None and bool(config.get("add_bos_token", has_bos))
    wants_eos = eos is not None and bool(config.get("add_eos_token", has_eos))
    if (wants_bos, wants_eos) != (has_bos, has_eos):
        tokenizer.add_bos_token, tokenizer.add_eos_token = wants_bos, wants_eos


def _with_usual_roles(tokenizer: Any) -> Any:
    """Sets the EOS and the like by their usual spellings. A bare tokenizer.json has no roles."""
    roles = {
        "eos": _USUAL_ENDS,
        "bos": ("<s>", "<|begin_of_text|>", "<bos>"),
        **{role: (f"[{role.upper()}]", f"<{role}>") for role in ("pad", "unk", "cls", "sep")},
    }
    added = tokenizer.get_added_vocab()
    for role, usual in roles.items():
        token = next((token for token in usual if token in added), None)
        if token and getattr(tokenizer, f"{role}_token") is None:
            setattr(tokenizer, f"{role}_token", token)
    return tokenizer


def _casing(vocabulary: Path) -> dict[str, bool]:
    """Tells from a vocabulary whether its text was lower-cased, and stripped of accents."""
    pieces = (line.removeprefix("##") for line in vocabulary.read_text(encoding="utf-8").split())
    letters = "".join(piece for piece in pieces if piece.isalpha())
    has_accents = "Mn" in map(unicodedata.category, set(unicodedata.normalize("NFD", letters)))
    is_lower = letters == letters.lower()
    return {"do_lower_case": is_lower, "strip_accents": is_lower and not has_accents}


def _model_in(source: str) -> Any:
    """Gives the SentencePiece model of a source without a tokenizer.json, if that is its kind."""
    others = ("tekken.json", "vocab.json", "vocab.txt")
    if _class_of(source) and any(_file(source, file) for file in others):
        return None
    if os.path.isdir(source):
        patterns = ("*.model", "*.model.v*", "*.tiktoken")
        files = [file for one in patterns for file in Path(source).glob(one) if file.is_file()]
    else:
        files = [Path(file) for name in _USUAL_MODELS if (file := _file(source, name))]
    models = {file.name: sentencepiece_model.read_model(file) for file in sorted(files)}
    names = [name for name, model in models.items() if model]
    if any(models[name] != models[names[0]] for name in names):
        raise ValueError(f"it has several SentencePiece models. Name one of {', '.join(names)}.")
    return models[names[0]] if names else None


def _load_by_own_class(source: str, model: Any) -> Any:
    """Loads a SentencePiece model by the class that its config names.

    A class would silently read any model as the type that it expects, so another type is refused.
    """
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    kind = _class_of(source)
    expected = getattr(getattr(tokenizer_class_from_name(kind), "model", None), "__name__", None)
    own = model.trainer_spec.ModelType.Name(model.trainer_spec.model_type)
    if expected and expected.upper() != own:
        raise ValueError(
            f"its config names {kind}, which is for {expected} models, and its SentencePiece "
            f"model is of the type {own}. Mend the config, or name the model's file itself."
        )
    return _load_by_class(source)


def _load_sentencepiece(model: Any, source: str | None) -> tuple[Any, Any]:
    """Does what `load` does, for a SentencePiece model that is converted by its own settings.

    The model decides the ids of a text. A config in `source` may add tokens and templates.
    """
    from transformers import PreTrainedTokenizerFast

    kind, own = (_class_of(source), read_json(source, _CONFIG)) if source else ("", {})
    usual = sentencepiece_model.usual_config(model)
    config = usual | ({"add_bos_token": True} if kind in _LIKE_LLAMA else {}) | own
    listed = {one["content"]: int(id) for id, one in own.get("added_tokens_decoder", {}).items()}
    pieces = {piece.piece for piece in model.pieces}
    for token, id in listed.items():
        if id < len(model.pieces) and token not in pieces:  # it takes a spare piece's place
            model.pieces[id].piece = token
    if kind in _LIKE_LLAMA and own.get("add_prefix_space") is False:
        model.normalizer_spec.add_dummy_prefix = False
    backend, is_exact = sentencepiece_model.converted(model), sentencepiece_model.is_exact(model)
    if kind in _LIKE_LLAMA and model.normalizer_spec.add_dummy_prefix and not own.get("legacy"):
        sentencepiece_model.prefix_only_the_start(backend)
        is_exact = False
    with tempfile.TemporaryDirectory() as folder:
        backend.save(os.path.join(folder, "tokenizer.json"))
        for key in ("auto_map", "tokenizer_class", "tokenizer_file", "add_prefix_space"):
            config.pop(key, None)
        Path(folder, _CONFIG).write_text(json.dumps(config))
        for name in _BESIDE_A_MODEL:
            if source and (file := _file(source, name)):
                Path(folder, name).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, Path(folder, name))
        listed |= read_json(folder, "added_tokens.json")
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    for token, id in listed.items():
        if tokenizer.backend_tokenizer.token_to_id(token) != id:
            raise ValueError(
                f"its config gives {token} the id {id}, which does not fit its SentencePiece "
                "model. Give its tokenizer.json, or the model's file in a folder of its own."
            )
    _put_around_texts(tokenizer, config)
    return tokenizer, None if is_exact else model
