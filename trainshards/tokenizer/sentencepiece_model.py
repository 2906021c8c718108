"""Describes a SentencePiece model as a tokenizer.json, by the model's own settings.

transformers goes by a file's name or a class instead, and applies that class's settings.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainshards.tokenizer.reference import AWKWARD_TEXTS

EXACT_FILE = "exact_ids.model"
"""In a saved tokenizer, the model that its tokenizer.json only approximates."""

SPACE = "\u2581"
# The types of models and of pieces, as SentencePiece numbers them.
UNIGRAM, BPE, WORD, CHARACTER = 1, 2, 3, 4
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = 1, 2, 3, 4, 5, 6

_LARGEST_MODEL = 2**27
_TIKTOKEN_LINES = re.compile(rb"(?:[A-Za-z0-9+/]+=* \d+\r?\n){2}")
_PRIVATE_USE = 0x10_0000
_T5_IDS = (0, 1, 2, -1)  # of PAD, EOS, UNK and BOS


def read_model(path: Path) -> Any:
    """Gives the file's ModelProto, or None if it is something else. Refuses tiktoken's files."""
    from google.protobuf.message import DecodeError

    with path.open("rb") as file:
        content = file.read(_LARGEST_MODEL)
    if _TIKTOKEN_LINES.match(content):
        raise ValueError(
            f"{path.name} is in tiktoken's format, which lists the tokens, but neither the pattern "
            "that splits a text nor the special tokens. Give the same model's tokenizer.json, or "
            "its name on the hub."
        )
    try:
        model = parsed(content)
    except DecodeError:
        return None
    return model if model.pieces and model.HasField("normalizer_spec") else None


def parsed(content: bytes) -> Any:
    """Parses the bytes of a model's file as a ModelProto."""
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]


def processor_of(model: Any) -> Any:
    """Makes the sentencepiece library's own encoder for a model."""
    from sentencepiece import SentencePieceProcessor

    return SentencePieceProcessor(model_proto=model.SerializeToString())


def usual_config(model: Any) -> dict[str, Any]:
    """Makes the tokenizer_config.json for a model that comes without one.

    A model does not say what goes around a text, so that is known only for Llama's and T5's kinds.
    """
    own = processor_of(model)
    ids = {"pad": own.pad_id(), "eos": own.eos_id(), "unk": own.unk_id(), "bos": own.bos_id()}
    is_like_llama = model.trainer_spec.model_type == BPE and model.trainer_spec.byte_fallback
    return {
        **{f"{role}_token": own.id_to_piece(id) for role, id in ids.items() if id >= 0},
        "add_bos_token": is_like_llama and ids["bos"] >= 0,
        "add_eos_token": tuple(ids.values()) == _T5_IDS,
    }


def is_exact(model: Any) -> bool:
    """Whether `converted` gives the library's ids for every text, as for Llama's and Mistral's.

    For other models it may break a Unigram tie otherwise, or normalize a rare accent otherwise.
    """
    training, normalizing = model.trainer_spec, model.normalizer_spec
    return bool(
        training.model_type == BPE
        and training.byte_fallback
        and not (normalizing.precompiled_charsmap or normalizing.remove_extra_whitespaces)
        and not training.treat_whitespace_as_suffix
        and not (_pieces(model, USER_DEFINED) or _pieces(model, UNUSED))
    )


def converted(model: Any) -> Any:
    """Makes a `tokenizers.Tokenizer`. Raises ValueError unless it agrees with the library."""
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

    training, unknown = model.trainer_spec, processor_of(model).unk_id()
    if training.model_type == WORD:
        raise ValueError(
            "it is a SentencePiece model of whole words. Only bpe, unigram and char are served."
        )
    symbols = _symbols(model)
    if training.model_type == UNIGRAM:
        tokenizer = Tokenizer(models.Unigram(_scores(model), unknown, training.byte_fallback))
    else:
        tokenizer = Tokenizer(
            models.BPE(
                {piece.piece: id for id, piece in enumerate(model.pieces)},
                _merges(model),
                unk_token=model.pieces[unknown].piece,
                fuse_unk=True,
                byte_fallback=training.byte_fallback,
                ignore_merges=bool(symbols),  # no merge makes a user's symbol
            )
        )
        if symbols:
            pattern = Regex("|".join(map(re.escape, symbols)))
            tokenizer.pre_tokenizer = pre_tokenizers.Split(pattern, "isolated")
    tokenizer.normalizer = _normalizer(model)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if model.normalizer_spec.add_dummy_prefix and not training.treat_whitespace_as_suffix:
        steps.append(decoders.Strip(" ", 1, 0))
    tokenizer.decoder = decoders.Sequence(steps)
    _require_agreement(tokenizer, model)
    special = [*_pieces(model, UNKNOWN), *_pieces(model, CONTROL)]
    tokenizer.add_special_tokens([AddedToken(piece, normalized=False) for piece in special])
    return tokenizer


def prefix_only_the_start(tokenizer: Any) -> None:
    """Changes what `converted` gave, so that text after a special token gets no space before it."""
    from tokenizers import normalizers, pre_tokenizers

    steps = [one for one in tokenizer.normalizer if not isinstance(one, normalizers.Prepend)]
    tokenizer.normalizer = normalizers.Sequence(steps)
    first = pre_tokenizers.Metaspace(SPACE, prepend_scheme="first", split=False)
    own = tokenizer.pre_tokenizer
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first, own]) if own else first


def covers(model: Any, tokenizer: Any) -> bool:
    """Whether a `tokenizers.Tokenizer` has the model's pieces, and finds no other token in text."""
    added = tokenizer.get_added_tokens_decoder().values()
    symbols, pieces = set(_symbols(model)), enumerate(model.pieces)
    return all(token.special or token.content in symbols for token in added) and all(
        tokenizer.token_to_id(piece.piece) == id for id, piece in pieces
    )


def _symbols(model: Any) -> list[str]:
    """Lists the pieces that the model's maker defined by hand, the longest first."""
    return sorted(_pieces(model, USER_DEFINED), key=len, reverse=True)


def _pieces(model: Any, kind: int) -> list[str]:
    return [piece.piece for piece in model.pieces if piece.type == kind]


def _scores(model: Any) -> list[tuple[str, float]]:
    """Gives the pieces with their Unigram scores. A defined symbol is favoured by its length."""
    return [
        (one.piece, 0.1 * (len(one.piece) - 1) if one.type == USER_DEFINED else one.score)
        for one in model.pieces
    ]


def _merges(model: Any) -> list[tuple[str, str]]:
    """Derives BPE merges from the scores, since a SentencePiece model lists none.

    SentencePiece joins the two neighbours whose union has the best score, the leftmost first.
    """
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == NORMAL}
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in scores
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    # Llama's runs of spaces share one score. The leftmost pair then has the longest first half.
    return sorted(pairs, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))


def _normalizer(model: Any) -> Any:
    """Rebuilds the model's normalizing and its rules for white space, in the library's order."""
    from tokenizers import Regex, normalizers

    settings, steps = model.normalizer_spec, list[Any]()
    if settings.precompiled_charsmap:
        table = normalizers.Precompiled(settings.precompiled_charsmap)
        # A user's symbol is never normalized, so a private character stands in for it meanwhile.
        changed = [one for one in _symbols(model) if table.normalize_str(one) != one]
        hidden = {one: chr(_PRIVATE_USE + number) for number, one in enumerate(changed)}
        steps += [normalizers.Replace(one, stand_in) for one, stand_in in hidden.items()]
        # The tokenizers library would take "\r\n" for one character, and lose half of it.
        steps += [normalizers.Replace("\r", table.normalize_str("\r")), table]
        steps += [normalizers.Replace(stand_in, one) for one, stand_in in hidden.items()]
    if settings.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(" {2,}"), " "))
        steps.append(normalizers.Replace(Regex(rf"\A |[ {SPACE}]+\z"), ""))
    if settings.add_dummy_prefix and model.trainer_spec.treat_whitespace_as_suffix:
        steps.append(normalizers.Replace(Regex(r"(?<=[\s\S])\z"), SPACE))
    elif settings.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    if settings.escape_whitespaces:
        steps.append(normalizers.Replace(" ", SPACE))
    return normalizers.Sequence(steps)


def _require_agreement(tokenizer: Any, model: Any) -> None:
    """Raises ValueError if the two give other ids for a trial text, but for a Unigram tie."""
    own, scores = processor_of(model), [score for _, score in _scores(model)]
    for text in _trial_texts(model):
        found, expected = tokenizer.encode(text).ids, own.encode(text)
        gap = sum(scores[id] for id in found) - sum(scores[id] for id in expected)
        is_tie = model.trainer_spec.model_type == UNIGRAM and abs(gap) < 1e-3
        if found != expected and not (is_tie and own.decode(found) == own.decode(expected)):
            raise ValueError(
                f"no tokenizer.json gives this SentencePiece model's ids for {text[:60]!r}. "
                "Tokenize the text with the sentencepiece library, and give the ids as the input."
            )


def _trial_texts(model: Any) -> Iterator[str]:
    yield from AWKWARD_TEXTS
    yield "  def one():\n    return 1\n"
    yield from (f"a{one}b {one} c" for one in _pieces(model, USER_DEFINED)[:200])
    normal = _pieces(model, NORMAL)
    yield "".join(normal[:: 1 + len(normal) // 200]).replace(SPACE, " ")
