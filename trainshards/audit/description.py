"""An output's settings, counts, lengths and some of its rows, as plain data."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.audit.marks import MARKS, PADDING, Tokens, tokens_of
from trainshards.catalog.dataset import Dataset
from trainshards.catalog.dataset import open as open_shards
from trainshards.catalog.manifest import MANIFEST, RECIPE_SOURCES, Manifest, read_manifest
from trainshards.core.arrays import Array
from trainshards.core.columns import columns_of
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.sink.provenance.file_lists import inputs_of
from trainshards.storage.listing import list_files
from trainshards.storage.locations import Location, locate
from trainshards.tokenizer.saved import TOKENIZER_FOLDER, SavedTokenizer, resolve_tokenizer

_BINS, _RUNS, _SHOWN_VALUES = 12, 64, 16
_FROM_MANIFEST = (
    "job",
    "version",
    "settings",
    "tokenizer",
    "lengths",
    "counts",
    "counts_by_step",
    "counts_by_source",
    "funnel",
    "contamination",
    "parts",
    "reject_reasons",
    "notices",
    "formats",
)


class Decoder(NamedTuple):
    """Turns ids into text, and knows which of them are special tokens."""

    decode: Callable[[list[int]], str]
    special_ids: frozenset[int] = frozenset()


_OF_NUMBERS = Decoder(lambda ids: " ".join(map(str, ids)))


def describe(path: str, *, samples: int, rows: int, tokenizer: str | None) -> dict[str, Any]:
    """Describes an output, or another tool's shards, in a form that can be saved as JSON.

    Args:
        path: A path as `trainshards.open` takes it.
        samples: How many rows of each split to show.
        rows: The most rows of each split whose lengths are measured.
        tokenizer: The tokenizer that decodes the samples. The default is the one in the output.
    """
    manifest = read_manifest(locate(path))
    if not manifest:
        _refuse_folder_of_recipe(locate(path))
    splits = {
        split: open_shards(path, split) for split in (manifest["splits"] if manifest else ["train"])
    }
    first = next(iter(splits.values()))
    decoder = decoder_for(path, tokenizer, is_saved=bool(manifest and manifest["tokenizer"]))
    return {
        "path": str(locate(path)),
        **{key: value for key, value in (manifest or {}).items() if key in _FROM_MANIFEST},
        **({"cleaned_in": folders} if (folders := _cleaned_in(locate(path), manifest)) else {}),
        "schema": [vars(column) for column in first.schema],
        "splits": {
            name: {
                "rows": len(dataset),
                "shards": len(dataset._shards),
                "lengths": _lengths(dataset, rows),
                "samples": [
                    sample_of(dataset, i, decoder) for i in _spread(len(dataset), samples).tolist()
                ],
            }
            for name, dataset in splits.items()
        },
    }


def _cleaned_in(folder: Location, manifest: Manifest | None) -> list[str]:
    """Gives the outputs that hold the cleaning of the sources which a recipe has mixed."""
    if not (manifest and manifest["settings"].get("recipe") and manifest["settings"].get("names")):
        return []
    # By the ends of the paths, since the recipe's folder may have moved.
    ends = (
        one["path"].rpartition(f"/{RECIPE_SOURCES}/")[2] for one in inputs_of(folder, manifest, 0)
    )
    names = dict.fromkeys(end.partition("/")[0] for end in ends)
    sources = (folder.parent / RECIPE_SOURCES / name for name in names)
    return [str(one) for one in sources if (own := read_manifest(one)) and own.get("funnel")]


def _refuse_folder_of_recipe(folder: Location) -> None:
    """Raises JobError with the outputs to choose from, if a recipe has made this folder."""

    def outputs_in(parent: Location) -> list[str]:
        with suppress(JobError):  # which says that there is none
            found = (file.location.parent for file in list_files([f"{parent}/*/{MANIFEST}"]).files)
            return [f"  {one_line(str(one))}" for one in found if read_manifest(one)]
        return []

    if (folder / RECIPE_SOURCES).is_dir() and (sources := outputs_in(folder / RECIPE_SOURCES)):
        headline = f"{one_line(str(folder))} holds the outputs of a recipe. Describe one of them."
        mixed = ["What is trained on:", *own] if (own := outputs_in(folder)) else []
        raise JobError("\n".join([headline, *mixed, "Each source, with its cleaning:", *sources]))


def tokens_in(dataset: Dataset, row: dict[str, Any]) -> dict[str, Tokens]:
    """Marks the tokens of each text in one of a data set's rows."""
    return tokens_of(row, dataset.schema, dataset.settings.get("eod_id"))


def _spread(total: int, count: int) -> Array:
    """Gives up to `count` indices below `total`, evenly spaced."""
    count = min(total, count)
    return np.arange(count) * total // max(1, count)


def _lengths(dataset: Dataset, most: int) -> dict[str, Any]:
    """Summarizes the lengths of up to `most` rows, without their padding.

    The rows are read in runs that are spread over the data set, since neighbours are cheap to read.
    """
    starts = _spread(len(dataset), min(_RUNS, most)).tolist()
    lengths: dict[str, list[int]] = defaultdict(list)
    sequences: dict[str, list[int]] = defaultdict(list)
    trained: Counter[str] = Counter()
    for start, stop in itertools.pairwise([*starts, len(dataset)]):
        stop = stop if len(dataset) <= most else min(stop, start + most // len(starts))
        for row in dataset.rows(range(start, stop)):
            texts = tokens_in(dataset, row)
            for name, value in row.items():
                if not texts and isinstance(value, np.ndarray | list):  # any list will do then
                    lengths[name].append(len(value))
            for name, tokens in texts.items():
                lengths[name].append(tokens.length)
                if tokens.has_loss_mask:
                    trained[name] += tokens.trained
                if tokens.starts is not None:
                    sequences[name] += np.diff([0, *tokens.starts, tokens.length]).tolist()
    limit = dataset.settings.get("max_length")
    found = {name: _summary(np.array(values)) for name, values in lengths.items()}
    for name, summary in found.items():
        if name in trained:
            summary["share_trained"] = round(trained[name] / max(1, sum(lengths[name])), 4)
        if limit:
            summary["max_length"] = limit
        if len(sequences[name]) > len(lengths[name]):
            summary["sequences"] = _summary(np.array(sequences[name]))
    return found


def _summary(lengths: Array) -> dict[str, Any]:
    """Gives the statistics and the histogram of some lengths."""
    low, high = int(lengths.min()), int(lengths.max())
    width = -(-(high + 1 - low) // _BINS)
    return {
        "rows": len(lengths),
        "min": low,
        "median": int(np.median(lengths)),
        "mean": round(float(lengths.mean()), 1),
        "max": high,
        "histogram": [
            {"from": low + n * width, "to": min(high, low + (n + 1) * width - 1), "rows": count}
            for n, count in enumerate(np.bincount((lengths - low) // width).tolist())
        ],
    }


def sample_of(dataset: Dataset, index: int, decoder: Decoder) -> dict[str, Any]:
    """Describes one row: texts as spans, which of them have a loss mask, and the other values."""
    row = dataset[index]
    columns = tokens_in(dataset, row)
    texts = _texts(row, columns, decoder)
    # What a long aligned column says is in the marks of its text.
    aligned = {column.name for column in dataset.schema if column.aligned_with}
    others = {
        name: _shown(value)
        for name, value in row.items()
        if name not in texts and not (name in aligned and np.size(value) > _SHOWN_VALUES)
    }
    with_loss_mask = [name for name, tokens in columns.items() if tokens.has_loss_mask]
    return {"row": index, "texts": texts, "with_loss_mask": with_loss_mask, "values": others}


def _texts(row: Mapping[str, Any], columns: dict[str, Tokens], decoder: Decoder) -> dict[str, Any]:
    """Gives the spans of a row's token columns or, as with prompts for RL, of its strings."""
    if columns:
        return {name: spans_of(tokens, decoder) for name, tokens in columns.items()}
    strings = {name: value for name, value in row.items() if isinstance(value, str)}
    return {name: [span_of("string", 0, value)] for name, value in strings.items()}


def _shown(value: Any) -> str:
    """Writes the start of a value as text."""
    if isinstance(value, str | bytes):
        return repr(value[:120]) + (" ..." if value[120:] else "")
    values = np.ravel(value).tolist()
    return " ".join(map(repr, values[:_SHOWN_VALUES])) + (" ..." if values[_SHOWN_VALUES:] else "")


def span_of(role: str, tokens: int, text: str = "") -> dict[str, Any]:
    """Makes a span. Its `special_tokens` will hold where each starts and ends in `text`."""
    return {"role": role, "tokens": tokens, "text": text, "special_tokens": []}


def spans_of(tokens: Tokens, decoder: Decoder) -> list[dict[str, Any]]:
    """Cuts a row wherever the mark of its tokens changes, or another sequence begins."""
    bounds = np.flatnonzero(np.diff(tokens.marks, prepend=-1, append=-1)).tolist()
    starts = set() if tokens.starts is None else set(tokens.starts.tolist())
    ids, spans = tokens.ids.tolist(), []
    for start, stop in itertools.pairwise(sorted(starts.union(bounds))):
        if start in starts:
            spans.append(span_of("boundary", 0))
        span = span_of(MARKS[tokens.marks[start]], stop - start)
        if span["role"] != PADDING:
            span["text"], span["special_tokens"] = _decoded(ids, start, stop, decoder)
        spans.append(span)
    return spans


def _decoded(
    ids: list[int], start: int, stop: int, decoder: Decoder
) -> tuple[str, list[list[int]]]:
    """Decodes a range of ids, and gives the text with the places of its special tokens.

    Those are found by their ids, since ordinary text can spell the same characters.
    """
    special = [place for place in range(start, stop) if ids[place] in decoder.special_ids]
    cuts = sorted({start, stop, *special, *(place + 1 for place in special)})
    text, places = "", []
    for first, end in itertools.pairwise(cuts):
        before = ids[max(0, first - 1) : first]  # it decides the piece's leading space
        piece = decoder.decode(before + ids[first:end]).removeprefix(decoder.decode(before))
        text += piece
        if ids[first] in decoder.special_ids:
            places.append([len(text) - len(piece.lstrip(" ")), len(text)])
    return text, places


def decoder_for(path: str, name: str | None, *, is_saved: bool) -> Decoder:
    """Loads the named tokenizer, or else the output's. Without either, ids stay numbers."""
    if not (name or is_saved):
        return _OF_NUMBERS
    saved = locate(path) / TOKENIZER_FOLDER / "tokenizer.json"
    return _decoder_of(
        resolve_tokenizer(name).definition() if name else saved.read_bytes().decode()
    )


def texts_of(table: pa.Table, tokenizer: SavedTokenizer | None) -> Iterator[dict[str, Any]]:
    """Decodes rows that are not stored. For each, it gives the `texts` that a sample has."""
    decoder = _decoder_of(tokenizer.definition()) if tokenizer else _OF_NUMBERS
    for row in table.to_pylist():
        arrays = {name: np.array(cell) for name, cell in row.items()}
        yield _texts(row, tokens_of(arrays, columns_of(table), None), decoder)


def _decoder_of(definition: str) -> Decoder:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(definition)
    size = tokenizer.get_vocab_size()

    def decode(ids: list[int]) -> str:
        runs = itertools.groupby(ids, lambda id: 0 <= id < size)
        return "".join(
            tokenizer.decode(list(run), skip_special_tokens=False)
            if is_known
            else "".join(f"<{id}>" for id in run)
            for is_known, run in runs
        )

    added = tokenizer.get_added_tokens_decoder()
    return Decoder(decode, frozenset(id for id, token in added.items() if token.special))
