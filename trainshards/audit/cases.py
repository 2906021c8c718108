"""The records that came nearest to each rule of cleaning, with their texts, as plain data."""

from collections import defaultdict

from trainshards.audit.accounts import Account
from trainshards.audit.rereading import read_input, read_items
from trainshards.catalog.manifest import BORDERLINE, Entry, read_manifest
from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError
from trainshards.sink.cases import nearest_lines
from trainshards.sink.provenance.file_lists import published_list
from trainshards.storage.locations import locate

_File = tuple[str, str, bool]  # the output that read it, its path, and whether it is a benchmark


def cases_of(path: str) -> list[Entry]:
    """Gives the nearest lines of an output's borderline.jsonl, over all its parts.

    Each line, and each `match`, gains its record's `text`, or else says `why_no_text`. A match also
    says whether it `is_item` of a benchmark.
    """
    folder = locate(path)
    if not (manifest := read_manifest(folder)):
        return []
    parts = range(len(manifest["parts"]))
    cases = nearest_lines(
        line for part in parts for line in published_list(folder, manifest, BORDERLINE, part)
    )
    by_file: dict[_File, list[Entry]] = defaultdict(list)
    for case in cases:
        by_file[path, case["source"], False].append(case)
        if match := case.get("match"):
            match["is_item"] = case["step"] == "decontaminate"
            by_file[match.get("output") or path, match["source"], match["is_item"]].append(match)
    accounts = {path: Account(Output(folder, manifest))}
    for file, places in by_file.items():
        texts, why = {}, f"{file[1]} has no such record."
        try:
            texts = _texts_in(file, {place["position"] for place in places}, accounts)
        except (FileNotFoundError, NotADirectoryError):
            why = f"{file[1]} is no longer there."
        except (JobError, OSError) as error:
            why = str(error).partition("\n")[0]
        for place in places:
            text = texts.get(place["position"])
            place |= {"why_no_text": why} if text is None else {"text": text}
    return cases


def _texts_in(file: _File, positions: set[int], accounts: dict[str, Account]) -> dict[int, str]:
    output, source, is_benchmark = file
    if output not in accounts:
        if not (manifest := read_manifest(locate(output))):
            raise JobError(f"The output {output} is no longer there.")
        accounts[output] = Account(Output(locate(output), manifest))
    if is_benchmark:
        return read_items(accounts[output].output.manifest, source, positions)
    return read_input(accounts[output], source, positions)
