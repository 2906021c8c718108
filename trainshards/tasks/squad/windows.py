"""Cuts contexts into windows, and lays each out with its question, special tokens and padding."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainshards.core.arrays import Array, Ragged, gather_ranges, narrowed, offsets_of, ranks_within
from trainshards.core.errors import JobError
from trainshards.tokenizer.encoder import Encoder
from trainshards.tokenizer.saved import SavedTokenizer

_SPECIAL, _QUESTION, _CONTEXT, _PADDING = range(4)


@dataclass(frozen=True)
class Windows:
    """Window i is `lengths[i]` tokens from `starts[i]` on, in the context of `questions[i]`.

    `totals` has each question's number of context tokens.
    """

    questions: Array
    starts: Array
    lengths: Array
    totals: Array

    def hold(self, first: Array, last: Array) -> Array:
        """Whether each window holds its question's run of tokens. A negative start is in none."""
        ends = self.starts + self.lengths
        return (first[self.questions] >= self.starts) & (last[self.questions] < ends)

    def tokens_covered(self) -> int:
        """Counts the context tokens that lie in any window, each once."""
        steps = np.diff(self.starts, append=0)
        return int(np.where(steps > 0, np.minimum(steps, self.lengths), self.lengths).sum())

    def in_batches(self, size: int) -> Iterator["Windows"]:
        """Yields batches of about `size` windows, and keeps those of one question together."""
        cuts = np.unique(np.searchsorted(self.questions, self.questions[::size]))
        for start, stop in itertools.pairwise([*cuts.tolist(), len(self.questions)]):
            span = slice(start, stop)
            yield Windows(self.questions[span], self.starts[span], self.lengths[span], self.totals)

    def by_weight(self, weights: Array, most: int) -> Iterator["Windows"]:
        """Yields batches that weigh about `most` or less. A window has its question's weight."""
        own = weights[self.questions]
        is_light = own.sum(dtype=np.int64) <= most
        return iter([self]) if is_light else self.in_batches(max(1, most // int(own.max())))

    def is_max_context(self) -> Array:
        """Flags each token of each window if no other window has more text around that token."""
        windows, places = ranks_within(self.lengths)
        lengths = self.lengths[windows]
        scores = np.minimum(places, lengths - 1 - places) + 0.01 * lengths  # as BERT's script
        firsts = offsets_of(self.totals)[self.questions] + self.starts
        tokens = firsts[windows] + places - firsts[0]
        best, earliest = np.zeros(tokens.max() + 1), np.full(tokens.max() + 1, len(windows))
        np.maximum.at(best, tokens, scores)
        # Among the windows with a token's best score, the earliest wins.
        is_best = scores == best[tokens]
        np.minimum.at(earliest, tokens[is_best], windows[is_best])
        return (earliest[tokens] == windows).view(np.uint8)


def cut_windows(totals: Array, room: Array, steps: Array) -> Windows:
    """Cuts contexts of `totals` tokens into windows of up to `room`, which start `steps` apart.

    A context's last window is the first that reaches its end, or the last that holds a token.
    """
    to_reach_end = 1 + -(-np.maximum(totals - room, 0) // steps)
    questions, numbers = ranks_within(np.minimum(to_reach_end, -(-totals // steps)))
    starts = numbers * steps[questions]
    lengths = np.minimum(totals[questions] - starts, room[questions])
    return Windows(questions, starts, lengths, totals)


@dataclass(frozen=True)
class _Segment:
    """A part of a row: one special token, the question, the window or the padding."""

    role: int
    type_id: int
    id: int = 0


@dataclass(frozen=True)
class RowTemplate:
    """The order of a row's segments. With left padding, as XLNet has, the context comes first."""

    segments: list[_Segment]
    cls_segment: int
    pads_left: bool

    @classmethod
    def of(cls, tokenizer: SavedTokenizer, encoder: Encoder) -> "RowTemplate":
        """Learns the layout by encoding a pair. Raises JobError without a CLS or a pad token."""
        remedy = "Choose a tokenizer of an encoder, such as BERT's."
        cls_id, pad_id = (tokenizer.id_of(role, remedy=remedy) for role in ("cls", "pad"))
        pads_left = tokenizer.facts["padding_side"] == "left"
        roles = (_CONTEXT, _QUESTION) if pads_left else (_QUESTION, _CONTEXT)
        pair, segments = encoder.reference.encode("a", "b"), []
        tokens = zip(pair.sequence_ids, pair.type_ids, pair.ids, strict=True)
        for sequence, run in itertools.groupby(tokens, lambda token: token[0]):
            if sequence is None:
                segments += [_Segment(_SPECIAL, type_id, id) for _, type_id, id in run]
            else:
                segments.append(_Segment(roles[sequence], next(run)[1]))
        padding = _Segment(_PADDING, tokenizer.facts["pad_type_id"], pad_id)
        segments.insert(0 if pads_left else len(segments), padding)
        is_cls = [one.role == _SPECIAL and one.id == cls_id for one in segments]
        if not any(is_cls):
            raise JobError(f"The tokenizer puts no CLS token around a pair of texts. {remedy}")
        return cls(segments, is_cls.index(True), pads_left)

    @property
    def size(self) -> int:
        """The number of special tokens in a row."""
        return sum(segment.role == _SPECIAL for segment in self.segments)

    def rows(
        self, width: int, questions: Ragged, windows: Windows, first_tokens: Array
    ) -> "LaidOutRows":
        """Lays out a row for each window, with the padding that brings it to `width`."""
        asked = questions.take(windows.questions)
        spare = width - self.size - asked.lengths - windows.lengths
        by_role = (np.ones_like(spare), asked.lengths, windows.lengths, spare)
        lengths = np.column_stack([by_role[segment.role] for segment in self.segments])
        return LaidOutRows(self, width, asked, first_tokens, lengths)


@dataclass(frozen=True)
class LaidOutRows:
    """Rows whose segments have their lengths, from which each column is filled.

    Attributes:
        first_tokens: For each row, the index of its window's first token among all contexts'
            tokens.
        lengths: A matrix with a column for each segment.
    """

    template: RowTemplate
    width: int
    questions: Ragged
    first_tokens: Array
    lengths: Array

    @property
    def context_starts(self) -> Array:
        """The position in each row of its window's first token."""
        return self.lengths[:, : self._place_of(_CONTEXT)].sum(axis=1)

    @property
    def cls_index(self) -> Array:
        """The position in each row of the CLS token, which is not 0 for every tokenizer."""
        return self.lengths[:, : self.template.cls_segment].sum(axis=1)

    def inputs(self, context_ids: Array, hidden_ids: Sequence[int]) -> dict[str, Array]:
        """Makes the model's input columns. `p_mask` rules out `hidden_ids` even in the context."""
        segments = self.template.segments
        given = {_CONTEXT: (context_ids, self.first_tokens)}
        given[_QUESTION] = self.questions.values, self.questions.offsets[:-1]
        ids = self._filled([segment.id for segment in segments], given)
        p_mask = self._filled([segment.role != _CONTEXT for segment in segments], {}).copy()
        if hidden_ids:
            p_mask |= np.isin(ids, hidden_ids, kind="table")
        p_mask[np.arange(len(ids)), self.cls_index] = 0
        return {
            "input_ids": ids,
            "attention_mask": self._filled([segment.role != _PADDING for segment in segments], {}),
            "token_type_ids": self._filled([segment.type_id for segment in segments], {}),
            "p_mask": p_mask,
        }

    def of_tokens(self, values: Array, elsewhere: int) -> Array:
        """Makes a column from a value for each token of all contexts, with `elsewhere` around."""
        constants = [elsewhere] * self.lengths.shape[1]
        return self._filled(constants, {_CONTEXT: (values, self.first_tokens)})

    def of_places(self, values: Array, elsewhere: int) -> Array:
        """Makes a column from a value for each token of each window, with `elsewhere` around it."""
        starts = offsets_of(self.lengths[:, self._place_of(_CONTEXT)])[:-1]
        return replace(self, first_tokens=starts).of_tokens(values, elsewhere)

    def _place_of(self, role: int) -> int:
        return [segment.role for segment in self.template.segments].index(role)

    def _filled(self, constants: Sequence[int], given: dict[int, tuple[Array, Array]]) -> Array:
        """Each segment repeats its constant, unless `given` has values and starts for its role."""
        sources = [narrowed(np.repeat(np.array(constants, np.int64), self.width))]
        starts = np.tile(np.arange(len(constants)) * self.width, (len(self.lengths), 1))
        for role, (values, own_starts) in given.items():
            starts[:, self._place_of(role)] = sum(map(len, sources)) + own_starts
            sources.append(narrowed(values))
        rows = gather_ranges(np.concatenate(sources), starts.ravel(), self.lengths.ravel())
        return rows.values.reshape(-1, self.width)
