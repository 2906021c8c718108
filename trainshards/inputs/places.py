"""Says where a record is, while its chunk is still on the way to the sink."""

from contextlib import suppress

from trainshards import storage
from trainshards.core.chunk import Places, Reject
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.inputs.records.lines import numbered_lines, range_blocks
from trainshards.storage.locations import locate


def place_of(record: Reject, places: Places) -> str:
    """Words a record's file and position for a message.

    In a file that was cut, positions count from the start of their range until the sink renumbers
    them. So the lines before that range are counted here.
    """
    path, unit, position = record.source, record.unit, record.position
    if unit == "file":
        return one_line(path)
    start = next((origin.start for origin in places.origins if origin.path == path), 0)
    if not start:
        return f"{one_line(path)}, {unit} {position}"
    if unit == "line":
        with suppress(OSError, JobError):
            return f"{one_line(path)}, line {_lines_before(path, start) + int(position)}"
    return f"{one_line(path)}, {unit} {position} after byte {start:,}"


def _lines_before(path: str, start: int) -> int:
    with storage.open_binary(locate(path)) as file:
        return max(number for number, _ in numbered_lines(range_blocks(file, 0, start)))
