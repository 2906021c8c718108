"""Documents as BERT's script sees them: lines, without the white space around and between."""

from dataclasses import dataclass
from typing import Any

from trainshards.inputs.documents import TextParser
from trainshards.inputs.records.parser import Fields


@dataclass(frozen=True)
class SentenceParser(TextParser):
    """Documents that give the same rows then have the same text, and so the same split."""

    def cells(self, record: Fields, path: str) -> tuple[Any, ...]:
        """Leaves a text of only white space for the step, which finds no token in it."""
        (text,) = super().cells(record, path)
        lines = map(str.strip, text.replace("\r", "\n").split("\n"))
        return ("\n".join(filter(None, lines)),)
