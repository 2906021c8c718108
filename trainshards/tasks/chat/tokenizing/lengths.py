"""Rejects, cuts or shortens the conversations that are longer than a row may be."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from trainshards.core.errors import BadRecordError
from trainshards.tasks.chat.conversation import ASSISTANT, SYSTEM, USER, Conversation, is_trained
from trainshards.tasks.chat.kinds import trained_counts
from trainshards.tasks.chat.rendering.renderer import Pieces
from trainshards.tasks.chat.tokenizing.encoder import ChatEncoder, Sequences

_SHORTEN = "raise `max_length`, or set `too_long` to drop_turns or cut"
LENGTH_NOTICES = {
    "rows_cut": "Rows that were cut, with each side of a pair as one: {total}.",
    "rows_cut_before_stop": "Warning: rows that are cut inside an answer lack its stop token: "
    "{total}. `too_long=drop_turns` leaves only whole turns.",
    "rows_cut_away": "Rows that were left out, since their answer lies beyond the cut: {total}.",
    "records_shortened": "Conversations that lost turns to fit: {total}.",
}


@dataclass
class Limit:
    """Keeps rows to `length` tokens. It has a method for each value of `too_long`.

    Attributes:
        rejects: It adds the reason for each conversation that is left with no row.
        counts: It adds the rows and the tokens that it cuts.
    """

    length: int
    rejects: dict[int, str]
    counts: Counter[str]

    def reject(
        self, rows: Sequences, what: str = "the conversation", remedy: str = _SHORTEN
    ) -> Sequences:
        """Rejects the conversations that have a longer row."""
        long = self._too_long(rows)
        reason = f"{what} is longer than {self.length:,} tokens; {remedy}"
        self.rejects |= dict.fromkeys(long, reason)
        return rows.without(long)

    def cut(self, rows: Sequences, are_pairs: bool, turn_ids: list[int]) -> Sequences:
        """Keeps the start of each row, and leaves out a row that then has nothing to train."""
        lengths = rows.ids.lengths
        is_long = lengths > self.length
        if not is_long.any():
            return rows
        # A cut is inside an answer, and so takes its stop token, if both its sides are trained.
        last_kept = np.minimum(rows.ids.offsets[:-1] + self.length, rows.ids.offsets[1:]) - 1
        first_lost = np.minimum(last_kept + 1, len(rows.ids.values) - 1)
        is_inside = is_long & rows.is_trained.values[last_kept] & rows.is_trained.values[first_lost]
        is_inside &= ~np.isin(rows.ids.values[last_kept], turn_ids)  # only a line end is lost
        cut = rows.taken(np.arange(len(lengths)), self.length)
        is_empty = trained_counts(cut.is_trained) == 0
        emptied = set(rows.owners[is_empty].tolist())
        # A pair needs both of its rows, and any other conversation needs one.
        lost = emptied if are_pairs else emptied.difference(rows.owners[~is_empty].tolist())
        reason = f"no token of an answer is among the first {self.length:,}"
        self.rejects |= dict.fromkeys(lost, reason)
        remains = ~np.isin(rows.owners, list(lost))
        is_kept = remains & ~is_empty
        self.counts.update(
            rows_cut=int((is_long & is_kept).sum()),
            rows_cut_before_stop=int((is_inside & is_kept).sum()),
            rows_cut_away=int((remains & is_empty).sum()),
            tokens_cut=int(lengths[remains].sum() - cut.ids.lengths[is_kept].sum()),
        )
        return cut.taken(np.flatnonzero(is_kept))

    def drop_turns(
        self,
        rows: Sequences,
        conversations: Mapping[int, Conversation],
        encoder: ChatEncoder,
        keeps_the_end: bool,
    ) -> Sequences:
        """Keeps as many turns as fit: the first ones or, with `keeps_the_end`, the last ones."""
        long = self._too_long(rows)
        searches = {owner: _Search(conversations[owner], keeps_the_end) for owner in long}
        if not searches:
            return rows
        # All searches take a step together, so that the tokenizer gets batches.
        while tried := {owner: s.next_rows(encoder) for owner, s in searches.items() if s.is_open}:
            too_long = set(self._too_long(encoder.encode(list(tried.values()), list(tried))))
            for owner, pieces in tried.items():
                searches[owner].learn(None if owner in too_long else pieces)
        best = {owner: search.best for owner, search in searches.items() if search.best}
        reason = f"even one exchange of the conversation is longer than {self.length:,} tokens"
        self.rejects |= dict.fromkeys(searches.keys() - best.keys(), reason)
        shortened = encoder.encode(list(best.values()), list(best))
        before = rows.ids.lengths[np.isin(rows.owners, list(best))].sum()
        self.counts.update(
            records_shortened=len(best), tokens_cut=int(before) - len(shortened.ids.values)
        )
        return rows.without(searches).joined(shortened)

    def _too_long(self, rows: Sequences) -> list[int]:
        return np.unique(rows.owners[rows.ids.lengths > self.length]).tolist()


class _Search:
    """Bisects the places at which a conversation can be cut, for the longest part that fits."""

    def __init__(self, conversation: Conversation, keeps_the_end: bool) -> None:
        self._conversation, messages = conversation, conversation.messages
        trained = [index for index, message in enumerate(messages) if is_trained(message)]
        roles = [message["role"] for message in messages]
        self._opening = messages[:1] if keeps_the_end and roles[0] == SYSTEM else []
        if keeps_the_end:
            # A part starts with a question, and ends with the last answer that is trained.
            starts = [
                index
                for index in range(trained[-1], -1, -1)
                if roles[index] == USER and (index == 0 or roles[index - 1] in (ASSISTANT, SYSTEM))
            ]
            self._parts = [slice(start, trained[-1] + 1) for start in starts]
        else:
            self._parts = [slice(turn + 1) for turn in trained]
        self._low, self._high = 0, len(self._parts)
        self.best: list[Pieces] = []

    @property
    def is_open(self) -> bool:
        return self._low < self._high

    def next_rows(self, encoder: ChatEncoder) -> list[Pieces]:
        """Renders the part in the middle of the range. Gives no rows if the template refuses it."""
        whole, part = self._conversation, self._parts[(self._low + self._high) // 2]
        rejected = whole.rejected and self._opening + whole.rejected[part.start :]
        shorter = whole._replace(messages=self._opening + whole.messages[part], rejected=rejected)
        try:
            return encoder.render(shorter).rows
        except BadRecordError:
            return []

    def learn(self, fitting: list[Pieces] | None) -> None:
        """Halves the range, given the rows of that part if they fit, or else None."""
        middle = (self._low + self._high) // 2
        if fitting:
            self._low, self.best = middle + 1, fitting
        else:
            self._high = middle
