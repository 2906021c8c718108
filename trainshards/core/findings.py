"""What a cleaning step has measured of a record, which explains why that was dropped or kept."""

from typing import Any, NamedTuple


class Finding(NamedTuple):
    """One rule, applied to one record.

    Attributes:
        rule: The rule's name, such as "near_duplicate".
        value: What was measured.
        threshold: What the rule compares that with, if it is a number.
        match: The place of the kept twin or of the benchmark's item. It has `source`, `unit` and
            `position`, and `id` if there is one.
    """

    rule: str
    value: Any = None
    threshold: float | None = None
    match: dict[str, Any] | None = None
