"""Files of records with named fields, or of plain text: JSON, Parquet, lines and documents.

This package finds the records. A job's `Parser` says what rows they give.
"""

from trainshards.inputs.records.parser import Parser, PlainText
from trainshards.inputs.records.source import RecordSource

__all__ = ["Parser", "PlainText", "RecordSource"]
