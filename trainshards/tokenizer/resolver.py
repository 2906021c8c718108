"""Loads a tokenizer through transformers, and saves it. Runs as a program of its own.

transformers takes seconds and gigabytes to import PyTorch if it can, and remembers if it could not.
In a process of its own it can be kept from trying.

The program first prints the hub's revision of the name in its arguments. That is all that a run
with a cached tokenizer waits for, so the slow imports come after it. It then reads a request from
its standard input, and prints the answer. Each is one line of JSON.
"""

import gc
import json
import os
import queue
import sys
import threading
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

_EXTRA_TOKENS = 143
_TRY_AGAIN = (
    "Check the name and your access to it, and run the command again. Without a network, give a "
    "folder, or set HF_HUB_OFFLINE=1 to use the files that were downloaded before."
)
_LOG_IN = (
    "The model is gated or private, or its name is wrong. Ask for access on its page on the hub, "
    "then log in with `hf auth login`, or set HF_TOKEN to a token that may read it."
)
# Before the prefix, the suffix and the middle: Qwen's, StarCoder's, SantaCoder's, DeepSeek's,
# Code Llama's and CodeGeeX4's.
_FIM_TOKENS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
)


def _with_whitespace_tokens(tokenizer: Any) -> Any:
    """Adds CodeGeeX's extra tokens, of which nine stand for runs of 2 to 10 spaces.

    CodeGeeX replaces k spaces with <|extratoken_N|>, N = k + 8, before it encodes. Here those ids
    are the runs of spaces themselves, so the saved tokenizer needs no such step.
    """
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    runs = {f"<|extratoken_{length + 8}|>": " " * length for length in range(2, 11)}
    if " " * 10 in tokenizer.get_added_vocab():
        return tokenizer
    names = [f"<|extratoken_{number}|>" for number in range(1, _EXTRA_TOKENS + 1)]
    tokenizer.add_tokens([name for name in names if name not in tokenizer.get_added_vocab()])
    content = json.loads(tokenizer.backend_tokenizer.to_str())
    for token in content["added_tokens"]:
        name = token["content"]
        if name in names:
            token.update(content=runs.get(name, name), special=name not in runs, normalized=False)
            vocabulary = content["model"]["vocab"]
            if isinstance(vocabulary, dict) and name in vocabulary:
                vocabulary[token["content"]] = vocabulary.pop(name)
    special = tokenizer.special_tokens_map
    roles = {role: token for role, token in special.items() if isinstance(token, str)}
    backend = Tokenizer.from_str(json.dumps(content))
    return PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def _with_fim_tokens(tokenizer: Any) -> tuple[dict[str, int], list[str]]:
    """Finds or adds the tokens for filling in the middle. Gives their ids, and the added ones.

    All three become special, so that text never turns into one.
    """
    from tokenizers import AddedToken

    known = tokenizer.get_vocab()
    tokens = next((own for own in _FIM_TOKENS if set(own) <= known.keys()), _FIM_TOKENS[0])
    special = [AddedToken(token, special=True, normalized=False) for token in tokens]
    tokenizer.backend_tokenizer.add_special_tokens(special)
    ids = map(tokenizer.backend_tokenizer.token_to_id, tokens)
    roles = dict(zip(("fim_prefix", "fim_suffix", "fim_middle"), ids, strict=True))
    return roles, [token for token in tokens if token not in known]


def resolve(
    folder: str,
    name: str,
    whitespace: bool,
    markers: list[str],
    config: bool,
    as_bert: bool,
    fim: bool,
) -> Any:
    """Saves a tokenizer in `folder`, and gives its facts. `resolve_tokenizer` has the options."""
    from trainshards.tokenizer import loading, sentencepiece_model

    if as_bert and not os.path.isfile(name):
        tokenizer, approximated = loading.load_as_bert(name), None
    else:
        tokenizer, approximated = loading.load(name)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError("it has no form that the tokenizers library can run")
    if not loading.has_vocabulary(tokenizer):
        raise ValueError("it has no vocabulary")
    kind = type(tokenizer).__name__.removesuffix("Fast").removesuffix("Tokenizer").lower()
    if whitespace:
        tokenizer = _with_whitespace_tokens(tokenizer)
    tokenizer.add_tokens(markers, special_tokens=True)
    fim_ids, fim_added = _with_fim_tokens(tokenizer) if fim else ({}, [])
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    # The only randomness that tokenizer.json can hold. A Unigram model's sampling is never saved.
    dropout = getattr(backend.model, "dropout", None)
    if dropout:
        backend.model.dropout = None
    if "local_files_only" in tokenizer.init_kwargs:  # it is saved, and HF_HUB_OFFLINE sets it
        tokenizer.init_kwargs["local_files_only"] = False
    tokenizer.save_pretrained(folder)
    roles = ("bos", "eos", "pad", "unk", "cls", "sep")
    rare_facts: dict[str, Any] = {}  # they are left out where they do not apply
    if approximated and sentencepiece_model.covers(approximated, backend):
        Path(folder, sentencepiece_model.EXACT_FILE).write_bytes(approximated.SerializeToString())
        rare_facts["encoded_by"] = "sentencepiece"
    if fim_added:
        rare_facts["fim_tokens_added"] = fim_added
    if dropout:
        rare_facts["dropout_turned_off"] = round(dropout, 6)
    source = str(Path(name).parent) if os.path.isfile(name) else name
    model = loading.read_json(source, "config.json") if config else {}
    return {
        "kind": kind,
        "vocab_size": max(tokenizer.get_vocab().values()) + 1,
        "padding_side": tokenizer.padding_side,
        "pad_type_id": tokenizer.pad_token_type_id,
        "ids": {role: getattr(tokenizer, f"{role}_token_id") for role in roles}
        | {marker: tokenizer.convert_tokens_to_ids(marker) for marker in markers}
        | fim_ids,
        "model": {
            key: model[key]
            for key in ("model_type", "eos_token_id", "pad_token_id", "decoder_start_token_id")
            if model.get(key) is not None
        },
        **rare_facts,
    }


def _hub_revision(name: str, revision: str | None = None) -> str:
    """Gives the hub library's folder for the commit that a name stands for now, or ""."""
    if os.path.exists(name) or "://" in name:
        return ""
    from huggingface_hub import hf_hub_download

    for file in ("tokenizer_config.json", "config.json"):
        with suppress(Exception):  # transformers will say what is wrong
            return os.path.dirname(hf_hub_download(name, file, revision=revision))
    return ""


def _cache_key(snapshot: str) -> str:
    """Gives the revision under which the result may be cached, or "" if it may not.

    Offline, a file that was never downloaded counts as absent. So the key then lists the files, and
    never serves a run that is online.
    """
    if not snapshot:
        return ""
    from huggingface_hub import is_offline_mode

    if not is_offline_mode():
        return snapshot
    return repr((snapshot, sorted(map(str, Path(snapshot).rglob("*")))))


def _main() -> None:
    requests: queue.Queue[str] = queue.Queue()

    def listen_and_end_with_parent() -> None:
        with open(0, closefd=False) as parent:
            for line in parent:
                requests.put(line)
        os._exit(1)

    threading.Thread(target=listen_and_end_with_parent, daemon=True).start()
    # A module that is None here cannot be imported, so transformers takes it for absent.
    for name in ("torch", "tensorflow", "mindspore", "jax", "scipy", "sklearn"):
        sys.modules[name] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    gc.disable()
    try:
        snapshot = _hub_revision(*sys.argv[1:])
        print(f"\nrevision: {_cache_key(snapshot)}", flush=True)
        from transformers import AutoTokenizer  # noqa: F401 - slow, so done before the request

        sys.path.insert(0, str(Path(__file__).parents[2]))
        from trainshards.tokenizer.hub import no_failed_request

        request = json.loads(requests.get())
        with nullcontext() if os.path.exists(request["name"]) else no_failed_request(snapshot):
            answer = resolve(**request)
        if snapshot:
            answer["commit"] = os.path.basename(snapshot)
    except ConnectionRefusedError as error:
        answer = {"error": str(error), "remedy": _LOG_IN}
    except ConnectionError as error:
        answer = {"error": str(error), "remedy": _TRY_AGAIN}
    except Exception as error:
        answer = {"error": (str(error).strip().splitlines() or [repr(error)])[0]}
    print("\n" + json.dumps(answer), flush=True)
    os._exit(0)


if __name__ == "__main__":
    _main()
