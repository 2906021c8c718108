"""Small tokenizers of every make, trained on the spot. They skip transformers, which is slow."""

import tempfile
from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from trainshards.tokenizer.saved import SavedTokenizer

SPECIAL = ["<s>", "</s>", "<pad>", "<unk>"]
_LLAMA_3 = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _bytes(space, regex=True):
    return pre.ByteLevel(add_prefix_space=space, use_regex=regex)


# Each has a normalizer and the steps of a pre-tokenizer.
MAKES = {
    "bytes": (None, [_bytes(False)]),
    "bytes with a space": (None, [_bytes(True)]),
    "bytes unsplit": (None, [_bytes(True, False)]),
    "bytes after a regex": (None, [pre.Split(Regex(_LLAMA_3), "isolated"), _bytes(False, False)]),
    "bytes after words": (None, [pre.Whitespace(), _bytes(True), pre.Punctuation()]),
    "bytes after white space": (None, [pre.WhitespaceSplit(), _bytes(False)]),
    "bytes after digits": (normalizers.NFC(), [pre.Digits(True), _bytes(True)]),
    "bytes after punctuation": (None, [pre.Punctuation(), _bytes(True)]),
    "bytes after BERT's": (normalizers.BertNormalizer(), [pre.BertPreTokenizer(), _bytes(True)]),
    "bytes stripped": (normalizers.Strip(), [_bytes(True)]),
    "bytes prepended": (normalizers.Prepend(" "), [_bytes(False)]),
    "bytes normalized": (normalizers.ByteLevel(), []),
    "bert": (normalizers.BertNormalizer(), [pre.BertPreTokenizer()]),
    "words": (normalizers.NFKD(), [pre.Whitespace()]),
    "delimiter": (None, [pre.CharDelimiterSplit(" "), pre.Punctuation()]),
    "scripts": (normalizers.Lowercase(), [pre.UnicodeScripts()]),
    "metaspace": (normalizers.NFKC(), [pre.Metaspace()]),
    "metaspace first": (None, [pre.Metaspace(prepend_scheme="first", split=False)]),
    "metaspace never": (None, [pre.Metaspace(prepend_scheme="never")]),
    "metaspace after words": (None, [pre.Whitespace(), pre.Metaspace()]),
    "llama 2": (
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        [],
    ),
}


def trained(make, model, texts, size):
    tokenizer = Tokenizer(
        models.Unigram() if model == "Unigram" else getattr(models, model)(unk_token="<unk>")
    )
    tokenizer.normalizer, steps = MAKES[make]
    tokenizer.pre_tokenizer = pre.Sequence(steps)
    options = {"unk_token": "<unk>"} if model == "Unigram" else {}
    alphabet = pre.ByteLevel.alphabet() if make.startswith("bytes") else []
    trainer = getattr(trainers, f"{model.replace('BPE', 'Bpe')}Trainer")(
        vocab_size=size + len(alphabet),
        special_tokens=SPECIAL,
        initial_alphabet=alphabet,
        show_progress=False,
        **options,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def post_processors():
    """Each puts <s> and </s> around a text."""
    ends = [("<s>", 0), ("</s>", 1)]
    template = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B:1 </s>:1", ends)
    return {
        "template": template,
        "trimmed": processors.RobertaProcessing(*ends[::-1], True, False),
        "trimmed but for the first": processors.RobertaProcessing(*ends[::-1], True, True),
        "trimmed in a sequence": processors.Sequence(
            [processors.ByteLevel(trim_offsets=True), template]
        ),
    }


def as_saved(tokenizer):
    ids = {"bos": 0, "cls": 0, "eos": 1, "sep": 1, "pad": 2, "unk": 3}
    facts = {"kind": "small", "vocab_size": tokenizer.get_vocab_size(), "ids": ids, "model": {}}
    facts |= {"padding_side": "right", "pad_type_id": 0}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(f"{folder}/tokenizer.json")
        return SavedTokenizer.in_folder(Path(folder), facts)
