"""A transform that is one function of a chunk."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import apache_beam as beam

from trainshards.core.chunk import Chunk
from trainshards.storage.locations import PathLike
from trainshards.tokenizer import saved
from trainshards.tokenizer.saved import SavedTokenizer

ChunkFunction = Callable[[Chunk], Chunk | Iterable[Chunk]]


@beam.typehints.with_input_types(Chunk)
@beam.typehints.with_output_types(Chunk)
class Step(beam.PTransform):
    """`function` takes a chunk and the options, and gives one chunk or several."""

    tokenizer: SavedTokenizer | None = None

    def __init__(self, function: Callable[..., Chunk | Iterable[Chunk]], **options: Any) -> None:
        super().__init__()
        self.function: ChunkFunction = partial(function, **options)

    def expand(self, chunks: beam.PCollection) -> beam.PCollection:
        return chunks | "Apply" >> beam.FlatMap(apply_all, [self.function])


def apply_all(chunk: Chunk, functions: Sequence[ChunkFunction]) -> Iterator[Chunk]:
    if not functions:
        yield chunk
        return
    result = functions[0](chunk)
    for piece in [result] if isinstance(result, Chunk) else result:
        yield from apply_all(piece, functions[1:])


def resolved(tokenizer: PathLike | SavedTokenizer, **request: Any) -> SavedTokenizer:
    if isinstance(tokenizer, SavedTokenizer):
        return tokenizer
    return saved.resolve_tokenizer(tokenizer, **request)


def tokenizer_before(chunks: beam.PCollection) -> SavedTokenizer | None:
    """The one to save with these rows. None if the steps before used none, or several."""
    found: dict[str, SavedTokenizer] = {}
    seen, steps = set(), [chunks.producer]
    while steps:
        if (step := steps.pop()) is None or step in seen:
            continue
        seen.add(step)
        if isinstance(step.transform, Step) and step.transform.tokenizer:
            found[step.transform.tokenizer.fingerprint] = step.transform.tokenizer
        steps += [step.parent, *(getattr(value, "producer", None) for value in step.inputs)]
    return next(iter(found.values())) if len(found) == 1 else None
