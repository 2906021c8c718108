"""Reads documents as the text jobs do, without a pipeline."""

from trainshards.core.notices import sentences
from trainshards.inputs.options import globs_of
from trainshards.inputs.read_task import sample_portions, tasks_of
from trainshards.inputs.records import RecordSource
from trainshards.inputs.records.parser import TextParser


def chunks(path, text_field="text", keep=(), include=(), exclude=(), **options):
    globs = globs_of(include, exclude)
    plan = RecordSource(path, TextParser(text_field), globs=globs, keep=keep, **options).plan()
    return [chunk for task in tasks_of(plan, sample_portions(plan)) for chunk in task.chunks()]


def texts(path, **options):
    return [text for chunk in chunks(path, **options) for text in chunk.table["text"].to_pylist()]


def rejects(path, **options):
    return {r.position: r.reason for chunk in chunks(path, **options) for r in chunk.rejects}


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def notices(path, **options):
    return "\n".join(sentences((n for chunk in chunks(path, **options) for n in chunk.notices), {}))
