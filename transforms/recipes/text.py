"""The transforms that only `codegeex` and `lm_corpus` use."""

from trainshards.inputs.languages import tag_for_language
from trainshards.tasks.code import LanguageTag
from trainshards.tasks.corpus import CorpusParser, WordCount
from transforms.base import StepTransform
from transforms.sources import ReadDocuments


class AddLanguageTag(StepTransform):
    """Puts a line such as `# language: Python` before each document, as CodeGeeX expects.

    Args:
        language: The language of all documents, as a name or a file extension, or "none" for no
            line. By default, the extension of each document's file decides, and an unknown one
            gives no line.
        column: The column that holds the text.
    """

    def __init__(self, language: str | None = None, *, column: str = "text") -> None:
        tag = None if language is None else tag_for_language(language)
        super().__init__(LanguageTag(tag, column))


class ReadCorpus(ReadDocuments):
    """Reads documents as `ReadDocuments` does, and also records that are token ids already.

    Those are the JSON lines of LoRA's corpus, with the fields `book`, `tokens` and `num_words`.
    Each row has either `text` or `input_ids`, and `None` for the other, until `Tokenize` fills in
    the ids. The format "bin" also stores each document's book, which is its file's name unless the
    record has one.

    The arguments are those of `ReadDocuments`.
    """

    parser = CorpusParser


class CountWords(StepTransform):
    """Counts the words of each document, for the `.info` file of the format "bin".

    Words are separated by ASCII white space. Other formats do not store the count. Put this step
    before `Tokenize`, which removes the text.

    Args:
        column: The column that holds the text.
    """

    def __init__(self, *, column: str = "text") -> None:
        super().__init__(WordCount(column))
