"""What it means for a later step that its input was fitted to rows before.

Fitting cuts the documents that are longer than a row, and the rows do not record which pieces
belong together. So a step that needs whole documents must stop when it meets a piece.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trainshards.catalog.manifest import are_conversations
from trainshards.core.arrays import Array, Ragged, ends_with
from trainshards.core.errors import JobError
from trainshards.core.notices import CountNotice

# Such pieces look like whole documents from then on.
PIECES_ENDED = CountNotice(
    "Pieces of cut documents that got an EOD, to part them from other text: {total}.",
    "pieces_ended",
)


@dataclass(frozen=True)
class EarlierFit:
    """How the documents of a step's input were fitted.

    Attributes:
        job: The job that read the documents.
        context: The shortest `seq_length` that they were fitted to, or 0 if that is not known.
        has_pieces: Whether some are known to be pieces, which may have been given an EOD since.
        has_windows: Whether long documents gave rows that overlap.
        was_joined: Whether documents shared rows, so that a piece may have any length.
        has_only_sections: Whether nothing was cut but the sections that `fim_length` asked for.
    """

    job: str
    context: int
    has_pieces: bool = False
    has_windows: bool = False
    was_joined: bool = False
    has_only_sections: bool = False

    @classmethod
    def of(cls, origins: Iterable[tuple[str, Mapping[str, Any]]]) -> "EarlierFit | None":
        """Takes the job and the settings of each input. Gives None if no document was fitted."""
        fitted = [
            (job, settings)
            for job, settings in origins
            if (settings.get("fit") not in (None, "none") or settings.get("has_pieces"))
            and not are_conversations(settings)
        ]
        if not fitted:
            return None
        return cls(
            fitted[0][0],
            min(settings.get("seq_length") or 0 for _, settings in fitted),
            any(settings.get("has_pieces") for _, settings in fitted),
            any(settings.get("fit") == "window" for _, settings in fitted),
            any(settings.get("fit") not in ("pad", "window") for _, settings in fitted),
            all(one.get("fim_length") and one.get("fit") in (None, "none") for _, one in fitted),
        )

    def open_pieces(self, sequences: Ragged, eod_id: int) -> Array:
        """Flags the sequences that end where a document was cut."""
        may_be_cut = self.was_joined | (sequences.lengths >= self.context)
        return may_be_cut & ~ends_with(sequences, eod_id)

    def require_whole(self, sequences: Ragged, eod_id: int | None, harm: str, flag: str) -> None:
        """Raises JobError if any sequence is a piece of a document.

        The message names the `harm` that this would do, and the `flag` to give the first job.
        """
        has_open_pieces = eod_id is not None and self.open_pieces(sequences, eod_id).any()
        if not (self.has_pieces or has_open_pieces):
            return
        length = f" for a context of {self.context:,} tokens" if self.context else ""
        job = "its pipeline" if self.job == "pipeline" else f"beam-jobs {self.job}"
        raise JobError(
            f"The input's long documents were cut{length}, and nothing records which pieces "
            f"belong together. So {harm}.\n"
            f"Run {job} on the original input with {flag}, or start from an output that was never "
            "fitted to a length."
        )

    def require_fit_for(self, sequences: Ragged, eod_id: int | None, context: int | None) -> None:
        """Raises JobError if the sequences are no longer what a model with this context needs."""
        flag = f"`seq_length={context}`" if context else "the flags for this trainer"
        if self.has_windows:
            harm = "the tokens in which their windows overlap would be trained twice"
            self.require_whole(sequences, eod_id, harm, flag)
        if context and context > self.context and not self.has_only_sections:
            harm = f"no sequence could grow to fill a context of {context:,}"
            self.require_whole(sequences, eod_id, harm, flag)
