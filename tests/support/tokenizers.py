"""The real tokenizers that tests use. Resolving one takes seconds, so it is done once."""

import copy
import functools

from trainshards.tokenizer import saved

GPT2 = "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"
MULTILINGUAL_BERT = "google-bert/bert-base-multilingual-cased"
ROBERTA = "FacebookAI/roberta-base"
XLM_R = "FacebookAI/xlm-roberta-base"
T5 = "google-t5/t5-small"

_resolve = saved.resolve_tokenizer
_resolved = {}


def resolve_once(name, **request):
    key = repr((name, sorted(request.items())))
    if key not in _resolved:
        _resolved[key] = _resolve(name, **request)
    return copy.deepcopy(_resolved[key])


@functools.cache
def reference(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def reference_ids(name, texts, **options):
    options = {"add_special_tokens": False, "split_special_tokens": True} | options
    return reference(name)(list(texts), **options)["input_ids"]
