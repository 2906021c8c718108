"""The method of BERT's create_pretraining_data.py, a row at a time: VOCABULARY OUTPUT FILE...

Like that script it tokenizes in Python, keeps every row in memory, shuffles them, and writes them
with TensorFlow. Each file gets a process of its own, which is how people spread it over cores.
"""

import multiprocessing
import random
import sys
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

Sentence = list[str]
Document = list[Sentence]
Row = tuple[list[str], list[int], list[int], list[str], bool]

IDEOGRAPHS = (
    *((0x4E00, 0x9FFF), (0x3400, 0x4DBF), (0xF900, 0xFAFF)),
    *((0x20000, 0x2A6DF), (0x2A700, 0x2CEAF), (0x2F800, 0x2FA1F)),
)
ASCII_MARKS = frozenset("!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~")


@dataclass(frozen=True)
class Flags:
    do_lower_case: bool = True
    do_whole_word_mask: bool = False
    max_seq_length: int = 128
    max_predictions_per_seq: int = 20
    dupe_factor: int = 10
    masked_lm_prob: float = 0.15
    short_seq_prob: float = 0.1
    random_seed: int = 12345


class Maker:
    def __init__(self, vocabulary: Path, flags: Flags) -> None:
        self.pieces = vocabulary.read_text(encoding="utf-8").removesuffix("\n").split("\n")
        self.ids = {piece: id for id, piece in enumerate(self.pieces)}
        self.flags, self.random = flags, random.Random(flags.random_seed)

    def tokenize(self, line: str) -> Sentence:
        return [piece for word in self._words(line) for piece in self._word_pieces(word)]

    def _words(self, line: str) -> Iterator[str]:
        for word in "".join(map(_cleaned, line)).split():
            if self.flags.do_lower_case:
                decomposed = unicodedata.normalize("NFD", word.lower())
                word = "".join(c for c in decomposed if unicodedata.category(c) != "Mn")
            yield from "".join(f" {c} " if _is_mark(c) else c for c in word).split()

    def _word_pieces(self, word: str) -> list[str]:
        if len(word) > 200:
            return ["[UNK]"]
        pieces, prefix = [], ""
        while word:
            for size in range(len(word), 0, -1):
                if prefix + word[:size] in self.ids:
                    break
            else:
                return ["[UNK]"]
            pieces.append(prefix + word[:size])
            word, prefix = word[size:], "##"
        return pieces

    def documents(self, path: Path) -> list[Document]:
        found: list[Document] = [[]]
        with path.open(encoding="utf-8") as file:
            for line in file:
                if line.isspace():
                    found.append([])
                elif sentence := self.tokenize(line):
                    found[-1].append(sentence)
        return [document for document in found if document]

    def rows(self, documents: list[Document]) -> list[Row]:
        documents = self.random.sample(documents, len(documents))
        rows = [
            self._masked(*pair)
            for _ in range(self.flags.dupe_factor)
            for number in range(len(documents))
            for pair in self._pairs(documents, number)
        ]
        self.random.shuffle(rows)
        return rows

    def _pairs(
        self, documents: list[Document], number: int
    ) -> Iterator[tuple[Sentence, Sentence, bool]]:
        chance, document = self.random, documents[number]
        target = room = self.flags.max_seq_length - 3
        if chance.random() < self.flags.short_seq_prob:
            target = chance.randint(2, room)
        place = 0
        while place < len(document):
            run = _run(document, place, target)
            in_a = chance.randint(1, len(run) - 1) if len(run) > 1 else 1
            a, rest = [token for sentence in run[:in_a] for token in sentence], run[in_a:]
            is_random = not rest or chance.random() < 0.5
            place += in_a if is_random else len(run)
            if is_random:
                tries = (chance.randrange(len(documents)) for _ in range(10))
                other = documents[next((one for one in tries if one != number), number)]
                rest = _run(other, chance.randrange(len(other)), target - len(a))
            b = [token for sentence in rest for token in sentence]
            for _ in range(len(a) + len(b) - room):
                (a if len(a) > len(b) else b).pop(0 if chance.random() < 0.5 else -1)
            yield a, b, is_random

    def _masked(self, a: Sentence, b: Sentence, is_random: bool) -> Row:
        chance, flags = self.random, self.flags
        tokens = ["[CLS]", *a, "[SEP]", *b, "[SEP]"]
        words: list[list[int]] = []
        for place, token in enumerate(tokens):
            if flags.do_whole_word_mask and words and token.startswith("##"):
                words[-1].append(place)
            elif token not in ("[CLS]", "[SEP]"):
                words.append([place])
        chance.shuffle(words)
        quota = round(len(tokens) * flags.masked_lm_prob)
        quota = min(max(quota, 1), flags.max_predictions_per_seq)
        places: list[int] = []
        for word in words:
            if len(places) == quota:
                break
            if len(places) + len(word) <= quota:
                places += word
        places.sort()
        labels = [tokens[place] for place in places]
        for place in places:
            if chance.random() < 0.8:
                tokens[place] = "[MASK]"
            elif chance.random() < 0.5:
                tokens[place] = chance.choice(self.pieces)
        return tokens, [0] * (len(a) + 2) + [1] * (len(b) + 1), places, labels, is_random

    def features(self, row: Row) -> dict[str, list]:
        tokens, segments, places, labels, is_random = row
        padding = [0] * (self.flags.max_seq_length - len(tokens))
        unused = [0] * (self.flags.max_predictions_per_seq - len(places))
        return {
            "input_ids": [self.ids[token] for token in tokens] + padding,
            "input_mask": [1] * len(tokens) + padding,
            "segment_ids": segments + padding,
            "masked_lm_positions": places + unused,
            "masked_lm_ids": [self.ids[label] for label in labels] + unused,
            "masked_lm_weights": [1.0] * len(places) + unused,
            "next_sentence_labels": [int(is_random)],
        }


def _cleaned(character: str) -> str:
    kind = unicodedata.category(character)
    if kind == "Zs" or character in "\t\n\r":
        return " "
    if kind in ("Cc", "Cf") or character == "\ufffd":
        return ""
    code = ord(character)
    is_ideograph = code >= 0x3400 and any(low <= code <= high for low, high in IDEOGRAPHS)
    return f" {character} " if is_ideograph else character


def _is_mark(character: str) -> bool:
    return character in ASCII_MARKS or unicodedata.category(character)[0] == "P"


def _run(document: Document, start: int, target: int) -> Document:
    """At least one sentence, and more until they have `target` tokens."""
    stop, length = start + 1, len(document[start])
    while stop < len(document) and length < target:
        stop, length = stop + 1, length + len(document[stop])
    return document[start:stop]


def convert(vocabulary: Path, source: Path, output: Path) -> None:
    import tensorflow as tf

    feature, floats, integers = tf.train.Feature, tf.train.FloatList, tf.train.Int64List
    maker = Maker(vocabulary, Flags())
    with tf.io.TFRecordWriter(str(output)) as writer:
        for row in maker.rows(maker.documents(source)):
            features = {
                name: feature(float_list=floats(value=values))
                if name == "masked_lm_weights"
                else feature(int64_list=integers(value=values))
                for name, values in maker.features(row).items()
            }
            example = tf.train.Example(features=tf.train.Features(feature=features))
            writer.write(example.SerializeToString())


if __name__ == "__main__":
    vocabulary, folder, *sources = map(Path, sys.argv[1:])
    tasks = [(vocabulary, path, folder / f"{n}.tfrecord") for n, path in enumerate(sources)]
    with multiprocessing.Pool(len(tasks)) as pool:
        pool.starmap(convert, tasks)
