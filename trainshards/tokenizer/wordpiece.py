"""BERT's tokenizer for words of printable ASCII, on all words at once.

Such words are most of the new ones in English text, and normalizing them only changes their case.
The tokenizers library takes over ten times as long for each.
"""

from typing import Any

import numpy as np

from trainshards.core.arrays import Array, Ragged, ranks_within

_FIRST, _LAST = ord("!"), ord("~")
_DEAD, _WORD_ROOT, _REST_ROOT = 0, 1, 2  # nodes of the trie
_NONE = -1
_PREFIX = "##"
_IS_ALPHANUMERIC = np.array([bytes([byte]).isalnum() for byte in range(256)])
_IS_TAKEN = np.array([_FIRST <= byte <= _LAST or byte in b" \n" for byte in range(256)])


class AsciiWordPiece:
    """Holds the ASCII pieces of a `tokenizers.Tokenizer` in a trie. Ask `suits` first."""

    def __init__(self, tokenizer: Any) -> None:
        vocabulary = tokenizer.get_vocab(with_added_tokens=False)
        self._unknown = vocabulary[tokenizer.model.unk_token]
        self._longest = tokenizer.model.max_input_chars_per_word
        every_byte = bytes(range(256))
        cased = every_byte.lower() if tokenizer.normalizer.lowercase else every_byte
        self._symbols = np.frombuffer(cased, np.uint8) - np.uint8(_FIRST)
        self._children, self._ids = _trie(vocabulary)

    @staticmethod
    def suits(tokenizer: Any) -> bool:
        """Whether it is BERT's in every step, and finds no added token in text."""
        model, added = tokenizer.model, tokenizer.get_added_tokens_decoder().values()
        steps = [
            type(one).__name__ for one in (tokenizer.normalizer, tokenizer.pre_tokenizer, model)
        ]
        return (
            steps == ["BertNormalizer", "BertPreTokenizer", "WordPiece"]
            and model.continuing_subword_prefix == _PREFIX
            and model.token_to_id(model.unk_token) is not None
            and tokenizer.encode_special_tokens
            and all(token.special for token in added)
        )

    def encode(self, texts: Ragged) -> tuple[Ragged, Array]:
        """Takes rows of bytes. Gives their ids, and flags the rows beyond it, which have none."""
        data, bounds = texts
        is_other = texts.rows_with(~_IS_TAKEN.take(data))
        is_read = (data >= _FIRST) & ~np.repeat(is_other, texts.lengths)
        # A word is a run of letters and digits, or any other character by itself.
        is_letter = _IS_ALPHANUMERIC.take(data)
        is_joined = np.zeros(len(data) + 1, bool)
        is_joined[1:-1] = is_letter[:-1] & is_letter[1:]
        is_joined[bounds] = False
        starts = np.flatnonzero(is_read & ~is_joined[:-1])
        stops = np.flatnonzero(is_read & ~is_joined[1:]) + 1
        ids = self._pieces(self._symbols.take(data), starts, stops)
        places = np.flatnonzero(ids != _NONE)
        return Ragged(ids[places], np.searchsorted(places, bounds)), is_other

    def _pieces(self, symbols: Array, starts: Array, stops: Array) -> Array:
        """For each byte, the id of the piece that starts there. A word that fails is one UNK."""
        ids = np.full(len(symbols), _NONE, np.int32)
        has_failed = stops - starts > self._longest
        words = np.flatnonzero(~has_failed)
        places, root = starts[words], _WORD_ROOT
        while len(words):
            ids[places], ends = self._longest_matches(symbols, places, stops[words], root)
            has_failed[words[ends == places]] = True
            goes_on = (places < ends) & (ends < stops[words])
            words, places, root = words[goes_on], ends[goes_on], _REST_ROOT
        failed, ranks = ranks_within((stops - starts)[has_failed])
        ids[starts[has_failed][failed] + ranks] = np.where(ranks, _NONE, self._unknown)
        return ids

    def _longest_matches(
        self, symbols: Array, places: Array, stops: Array, root: int
    ) -> tuple[Array, Array]:
        """The id and the end of the longest piece at each place. Without one, it ends there."""
        ids, ends = np.full(len(places), _NONE, np.int32), places.copy()
        rows, nodes = np.arange(len(places)), np.full(len(places), root)
        while len(rows):
            nodes, places = self._children[nodes, symbols[places]], places + 1
            found = np.flatnonzero(self._ids[nodes] != _NONE)
            ids[rows[found]], ends[rows[found]] = self._ids[nodes[found]], places[found]
            left = np.flatnonzero((nodes != _DEAD) & (places < stops))
            rows, nodes, places, stops = rows[left], nodes[left], places[left], stops[left]
        return ids, ends


def _trie(vocabulary: dict[str, int]) -> tuple[Array, Array]:
    """For each node, its child by each symbol, and the id of the piece that ends at it."""
    pieces = [p for p in vocabulary if p.isascii() and p.isprintable() and " " not in p]
    bare = [piece.removeprefix(_PREFIX) for piece in pieces]
    data = np.frombuffer("".join(bare).encode(), np.uint8)
    texts = Ragged.from_lengths(data - np.uint8(_FIRST), list(map(len, bare)))
    nodes = np.array([_REST_ROOT if p.startswith(_PREFIX) else _WORD_ROOT for p in pieces], int)
    width, lengths = _LAST - _FIRST + 1, texts.lengths
    edges, count = [np.empty(0, int)], _REST_ROOT + 1
    for depth in range(lengths.max(initial=0)):
        rows = np.flatnonzero(lengths > depth)
        steps = nodes[rows] * width + texts.values[texts.offsets[rows] + depth]
        new, which = np.unique(steps, return_inverse=True)
        nodes[rows], count = count + which, count + len(new)
        edges.append(new)
    children = np.full((count, width), _DEAD, np.int32)
    children.put(np.concatenate(edges), np.arange(_REST_ROOT + 1, count))
    ids = np.full(count, _NONE, np.int32)
    ids[nodes] = [vocabulary[piece] for piece in pieces]
    return children, ids
