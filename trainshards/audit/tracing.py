"""The sequences of a row or of a training step, with their origins and texts, as plain data."""

from collections.abc import Iterator
from typing import Any

from trainshards.audit.description import decoder_for, sample_of, span_of, spans_of, tokens_in
from trainshards.audit.marks import Tokens
from trainshards.audit.megatron_order import MegatronOrder, Piece
from trainshards.audit.steps import Batch, Batching
from trainshards.catalog.dataset import Dataset
from trainshards.catalog.origins import Origin
from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError

Trace = dict[str, Any]


class Tracer:
    """Describes rows and steps in a form that can be saved as JSON.

    Args:
        output: The output that holds the rows.
        tokenizer: The tokenizer that decodes them. The default is the one in the output.
    """

    def __init__(self, output: Output, tokenizer: str | None) -> None:
        self._path = str(output.folder)
        is_saved = bool(output.manifest["tokenizer"])
        self._decoder = decoder_for(self._path, tokenizer, is_saved=is_saved)

    def row(self, dataset: Dataset, index: int) -> Trace:
        """Describes one row."""
        if index >= len(dataset):
            raise JobError(
                f"There is no row {index:,}. The split has {len(dataset):,}, which count from 0."
            )
        sequences = list(self._sequences(dataset, index))
        return {"path": self._path, "rows": [{"row": index, "sequences": sequences}]}

    def step(self, dataset: Dataset, step: int, batch: Batch) -> Trace:
        """Describes the rows of a step in TrainSampler's order."""
        rows = [
            {"row": row, "rank": _rank(n, batch.batching)}
            | {"sequences": list(self._sequences(dataset, row))}
            for n, row in enumerate(batch.rows)
        ]
        settings = batch.batching._asdict() | {"seed": batch.seed, "block_size": batch.block_size}
        if batch.hosts > 1:
            settings["hosts"] = batch.hosts
        head = {"path": self._path, "step": step, "order": "sampler", "settings": settings}
        return head | {"rows": rows}

    def megatron_step(
        self, order: MegatronOrder, step: int, positions: range, batching: Batching | None
    ) -> Trace:
        """Describes the samples of a step of Megatron. Without `batching`, ranks are not known."""
        rows = []
        for n, pieces in enumerate(order.samples(positions)):
            sequences, place = list[Trace](), 0
            for piece in pieces:
                sequences += self._sequences_of_piece(piece, place)
                place += len(piece.span)
            rank = _rank(n, batching) if batching else None
            rows.append({"sample": positions[n], "rank": rank, "sequences": sequences})
        settings = {
            "global_batch_size": len(positions),
            "seed": order.seed,
            "seq_length": order.seq_length,
            "indexes": str(order.file),
        }
        head = {"path": self._path, "step": step, "order": "megatron", "settings": settings}
        return head | {"rows": rows}

    def _sequences(self, dataset: Dataset, index: int) -> Iterator[Trace]:
        """Describes a row's sequences. One without a span gets all the row's texts."""
        texts = tokens_in(dataset, dataset[index])
        for origin in dataset.origins(index):
            if origin.span is None or len(texts) != 1:
                yield _described(origin, self._whole(dataset, index))
            else:
                yield _described(origin, self._decoded(texts, origin.span))

    def _sequences_of_piece(self, piece: Piece, place: int) -> Iterator[Trace]:
        """Describes the sequences in a piece of a row that begins at `place` in its sample."""
        dataset, index, span = piece
        texts = tokens_in(dataset, dataset[index])
        for origin in dataset.origins(index):
            whole = span if origin.span is None else origin.span  # it may then lie anywhere
            if own := range(max(span.start, whole.start), min(span.stop, whole.stop)):
                if origin.span is not None:
                    shift = place - span.start
                    origin = origin._replace(span=range(own.start + shift, own.stop + shift))
                if origin.offset is not None:
                    origin = origin._replace(offset=origin.offset + own.start - whole.start)
                stored = {"output": dataset.path, "row": index}
                yield _described(origin, self._decoded(texts, own)) | stored

    def _whole(self, dataset: Dataset, index: int) -> dict[str, list[Trace]]:
        """Gives all the texts of a row, or the start of each value if it has no text."""
        sample = sample_of(dataset, index, self._decoder)
        values = sample["values"].items()
        return sample["texts"] or {name: [span_of("string", 0, text)] for name, text in values}

    def _decoded(self, texts: dict[str, Tokens], span: range) -> dict[str, list[Trace]]:
        own = slice(span.start, span.stop)
        return {
            name: spans_of(Tokens(tokens.ids[own], tokens.marks[own]), self._decoder)
            for name, tokens in texts.items()
        }


def origin_as_json(origin: Origin) -> Trace:
    """Gives an origin's fields, with its span as a start and a stop."""
    span = None if origin.span is None else [origin.span.start, origin.span.stop]
    return origin._asdict() | {"span": span}


def _described(origin: Origin, texts: dict[str, list[Trace]]) -> Trace:
    plain = ("".join(span["text"] for span in spans) for spans in texts.values())
    return origin_as_json(origin) | {"text": "\n".join(plain), "texts": texts}


def _rank(place: int, batching: Batching) -> int:
    """Gives the rank that reads a step's row. The ranks take a batch each, in turn."""
    return place // batching.batch_size % batching.world_size
