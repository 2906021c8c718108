"""Text to token ids."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc

from trainshards.core.arrays import (
    Array,
    Ragged,
    contiguous,
    ends_with,
    join_rows,
    narrowed,
    repeated_where,
    surrounded,
    take_rows,
)
from trainshards.core.chunk import Chunk
from trainshards.core.columns import (
    LABELS,
    columns_of,
    find_column,
    require_text,
    token_column,
    with_columns,
)
from trainshards.core.conventions import usual_roles
from trainshards.core.errors import UsageError
from trainshards.core.kept_columns import kept_in, require_free
from trainshards.core.sequences import ids_among
from trainshards.ops.fim import Fim
from trainshards.ops.step import Preloading, Step
from trainshards.ops.text_checks import (
    count_lost,
    count_markers,
    count_unknown,
    has_long_word,
    reject_long_words,
)
from trainshards.tokenizer.encoder import encoder_for
from trainshards.tokenizer.saved import SavedTokenizer
from trainshards.tokenizer.special_tokens import tokens_in_text


def encode_column(
    chunk: Chunk,
    tokenizer: SavedTokenizer | None,
    column: str,
    output: str,
    *,
    add_special_tokens: bool = False,
    backend: str = "auto",
    prefix: str = "",
    fim: Fim | None = None,
    room: int | None = None,
) -> Chunk:
    """Puts the ids of `column` in `output`. A row whose text is null keeps the ids that it has.

    A text that `fim` rearranges gives several rows if it has more ids than `room`.
    """
    require_text(chunk.table, column)
    texts, parts = chunk.table[column], []
    if chunk.places.sequences and ids_among(columns_of(chunk.table)):  # the spans are of those ids
        chunk = chunk.rewritten(texts.is_valid().to_numpy())
    cells = texts.drop_null()
    if len(cells):
        if tokenizer is None:
            raise UsageError("the input holds text, so it needs `tokenizer`")
        encoder = encoder_for(tokenizer)
        chunk = count_markers(chunk, encoder, texts)
        if fim:
            rows, row_counts, rearranged, notices = fim.encode(
                tokenizer, cells, add_special_tokens, backend, room
            )
            chunk = _repeated(chunk.counting(documents_with_fim=rearranged), column, row_counts)
        else:
            rows, notices = encoder.encode(
                [prefix + text for text in cells.to_pylist()] if prefix else cells,
                add_special_tokens=add_special_tokens,
                backend=backend,
            )
        chunk = count_lost(count_unknown(chunk, encoder, rows.values), encoder, texts)
        chunk = chunk.noting(*notices)
        if texts.null_count:
            lengths = np.zeros(chunk.table.num_rows, np.int64)
            lengths[chunk.table[column].is_valid().to_numpy()] = rows.lengths
            rows = Ragged.from_lengths(rows.values, lengths)
        parts.append(rows)
    if texts.null_count:
        values, offsets = Ragged.from_arrow(chunk.table[output].fill_null([]))
        parts.append(Ragged(narrowed(values), offsets))
    ids = {token_column(output): join_rows(*parts).to_arrow()}
    return chunk.with_table(with_columns(chunk.table, ids))


def _repeated(chunk: Chunk, column: str, row_counts: Array) -> Chunk:
    """Repeats the row of each text in `column`, once for each section that it was cut into."""
    if (row_counts == 1).all():
        return chunk
    has_text = chunk.table[column].is_valid()
    repeats = np.ones(chunk.table.num_rows, np.int64)
    repeats[has_text.to_numpy()] = row_counts
    rows = np.repeat(np.arange(len(repeats)), repeats)
    # The texts are emptied, or a long one would be copied for each of its rows.
    emptied = {find_column(chunk.table, column): contiguous(pc.if_else(has_text, "", None))}
    chunk = chunk.counting(documents_in_sections=(row_counts > 1).sum())
    chunk = chunk.with_table(take_rows(with_columns(chunk.table, emptied), rows), rows)
    return chunk.rewritten(repeats[rows] > 1)


@dataclass(frozen=True)
class Tokenization(Step, Preloading):
    """Replaces the text in `column` with its ids. Rejects one with no token or too long a word.

    Attributes:
        bos_ids: What goes before each text.
        keeps_ready_ids: Whether rows that came as ids get no EOD.
        fim_length: The most ids that an example of fill-in-the-middle may have in all.
    """

    tokenizer: SavedTokenizer | None
    column: str
    output: str
    add_special_tokens: bool
    eod_id: int | None
    backend: str = field(compare=False)
    fim: Fim | None = None
    bos_ids: tuple[int, ...] = ()
    keeps_ready_ids: bool = False
    fim_length: int | None = None

    def unused(self) -> Iterator[tuple[str, str]]:
        """Leaves the settings that are off out of the fingerprint."""
        names = ("bos_ids", "keeps_ready_ids", "fim_length")
        return ((name, "while it is off") for name in names if not getattr(self, name))

    def preload(self) -> None:
        """Loads the tokenizer."""
        if self.tokenizer:
            encoder_for(self.tokenizer).preload(self.backend)

    def __call__(self, chunk: Chunk) -> Chunk:
        """Tokenizes the texts, and adds any BOS and EOD that they do not have already."""
        column, output, special = self.column, self.output, self.add_special_tokens
        require_free(kept_in(chunk.table, [column]), [output])
        require_text(chunk.table, column)
        if self.tokenizer and chunk.table[column].null_count < chunk.table.num_rows:
            chunk = reject_long_words(chunk, encoder_for(self.tokenizer), [column])
        if output == column or output not in chunk.table.column_names:
            chunk = chunk.rejecting_nulls([column])
        if not chunk.table.num_rows:
            return chunk
        # The room leaves space for an EOD, even where the step that packs the rows will add it.
        room = self.fim_length and self.fim_length - len(self.bos_ids) - 1
        chunk = encode_column(
            chunk,
            self.tokenizer,
            column,
            output,
            add_special_tokens=special,
            backend=self.backend,
            fim=self.fim,
            room=room,
        )
        rows = Ragged.from_arrow(chunk.table[output])
        was_text = chunk.table[column].is_valid().to_numpy()
        table = chunk.table if column == output else chunk.table.drop_columns(column)
        # Ids in a column with a name such as `labels` get that role.
        (usual,) = usual_roles([token_column(output).bare], lambda *_: False)
        declared = usual if usual.role == LABELS else token_column(output)
        table = with_columns(table, {declared: self._framed(rows, was_text).to_arrow()})
        is_empty = rows.lengths == 0
        if special and self.tokenizer:
            around = sum(map(len, encoder_for(self.tokenizer).around))
            is_empty |= was_text & (rows.lengths <= around)
        chunk = chunk.with_table(table).rejecting(is_empty, "the document has no token")
        return chunk.counting(tokens_read=Ragged.from_arrow(chunk.table[output]).values.size)

    def may_reject(self, chunk: Chunk) -> Array:
        """Flags every row that the step would reject, and few others, without tokenizing any."""
        require_text(chunk.table, self.column)
        texts, encoder = chunk.table[self.column], self.tokenizer and encoder_for(self.tokenizer)
        if not (encoder and (encoder.is_byte_level or encoder.unknown_id is not None)):
            return np.ones(len(texts), bool)
        # Such a tokenizer gives a token for any letter or digit.
        has_token = pc.match_substring_regex(texts, r"[\pL\pN]").fill_null(False).to_numpy()
        return ~has_token | has_long_word(texts, encoder)

    def _framed(self, rows: Ragged, was_text: Array) -> Ragged:
        """Adds the BOS and the EOD where they are needed, and copies the ids only once."""
        bos = narrowed(np.array(self.bos_ids, np.int64))
        eod = narrowed(np.array([] if self.eod_id is None else [self.eod_id], np.int64))
        # Adding nothing suits every row, and spares ready ids a copy.
        needs_bos, needs_eod = was_text | (not self.bos_ids), np.ones(len(was_text), bool)
        # A text that may spell special tokens may have its own BOS or EOD.
        spells_tokens = self.tokenizer and tokens_in_text(self.tokenizer)
        if self.bos_ids and spells_tokens:
            firsts = np.append(rows.values, 0)[rows.offsets[:-1]]
            needs_bos = was_text & (firsts != self.bos_ids[0])
        if self.eod_id is not None:
            needs_eod = was_text & (not (self.add_special_tokens or spells_tokens))
            if not needs_eod.all():
                needs_eod |= ~ends_with(rows, self.eod_id)
            if self.keeps_ready_ids:
                needs_eod &= was_text
        if needs_bos.all() and needs_eod.all():
            return surrounded(rows, bos, eod)
        return join_rows(repeated_where(needs_bos, bos), rows, repeated_where(needs_eod, eod))
