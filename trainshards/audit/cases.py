"""The records that came nearest to each rule of cleaning, with their texts, as plain data."""

import functools
from collections import defaultdict

from trainshards.audit.accounts import Account, holder_of
from trainshards.audit.rereading import Texts, read_input, read_items
from trainshards.catalog.manifest import BORDERLINE, Entry, read_manifest
from trainshards.catalog.outputs import Output
from trainshards.cleaning.decontamination.step import Decontamination
from trainshards.core.errors import JobError
from trainshards.sink.cases import nearest_lines
from trainshards.sink.provenance.file_lists import published_list
from trainshards.storage.locations import locate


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

    @functools.cache
    def account_of(output: str) -> Account:
        if not (own := read_manifest(locate(output))):
            raise JobError(f"The output {output} is no longer there.")
        return Account(Output(locate(output), own))

    by_file: dict[tuple[Account, str, bool], list[Entry]] = defaultdict(list)
    for case in cases:
        if match := case.get("match"):
            match["is_item"] = case["step"] == Decontamination.name
        for place in (case, match) if match else (case,):
            try:
                account = account_of(place.get("output") or path)
                file = holder_of(place["source"], account.inputs) or place["source"]
                by_file[account, file, place.get("is_item", False)].append(place)
            except (JobError, OSError) as error:
                place["why_no_text"] = _first_line(error)
    for (account, file, is_benchmark), places in by_file.items():
        _add_texts(places, account, file, is_benchmark=is_benchmark)
    return cases


def _add_texts(places: list[Entry], account: Account, file: str, *, is_benchmark: bool) -> None:
    """Reads the records at these places, which lie in one file or archive."""
    wanted = defaultdict(set)
    for place in places:
        wanted[place["source"]].add(place["position"])
    texts: Texts = {}
    why = f"{file} has no such record."
    try:
        if is_benchmark:
            for source, positions in wanted.items():
                texts |= read_items(account.output.manifest, source, positions)
        else:
            texts = read_input(account, file, wanted)
    except (FileNotFoundError, NotADirectoryError):
        why = f"{file} is no longer there."
    except (JobError, OSError) as error:
        why = _first_line(error)
    for place in places:
        text = texts.get((place["source"], place["position"]))
        place |= {"why_no_text": why} if text is None else {"text": text}


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
