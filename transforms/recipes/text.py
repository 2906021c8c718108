"""CodeGeeX's source code, and LoRA's corpus."""

from trainshards.inputs.languages import tag_for_language
from trainshards.tasks.code import LanguageTag
from trainshards.tasks.corpus import CorpusParser, WordCount
from transforms.base import Step
from transforms.sources import ReadDocuments


class AddLanguageTag(Step):
    """Puts a line such as `# language: Python` before each document, as CodeGeeX saw its code.

    Args:
        language: A name, an extension or "none". By default each file's extension decides.
        column: The column of text.
    """

    def __init__(self, language: str | None = None, *, column: str = "text") -> None:
        super().__init__(
            LanguageTag(None if language is None else tag_for_language(language), column)
        )


class ReadCorpus(ReadDocuments):
    """Reads as ReadDocuments does, and also LoRA's lines of `book`, `tokens` and `num_words`.

    A row has either `text` or `input_ids`, and None for the other, until Tokenize joins them. The
    format bin gets each document's book, which is its file's name unless the record has one.
    """

    parser = CorpusParser


class CountWords(Step):
    """Counts the words of each text, for `num_words` in the .info file of the format bin."""

    def __init__(self, *, column: str = "text") -> None:
        super().__init__(WordCount(column))
