"""Wires a job's source and steps to the sink, doing only the work that the output lacks."""

from argparse import Namespace
from dataclasses import dataclass, replace

from beam_jobs.cli.console import notify
from beam_jobs.cli.flags import settings_of
from beam_jobs.cli.job import Job, Recipe
from beam_jobs.cli.progress import Tracker, showing
from beam_jobs.runners.base import Runner
from trainshards import storage
from trainshards.catalog.manifest import WORK_FOLDER, Manifest, read_manifest
from trainshards.core.errors import JobError, UsageError
from trainshards.formats import formats_named
from trainshards.inputs.plan import Plan
from trainshards.ops.validation import ValidationSplit
from trainshards.sink.identity import make_identity
from trainshards.sink.lock import locked
from trainshards.sink.own_files import check_ours
from trainshards.sink.publish import finish_interrupted_publish
from trainshards.sink.resume import check_may_write, find_remainder, remove_leftovers, up_to_date
from trainshards.sink.target import Target
from trainshards.storage.locations import Location, locate
from transforms.sources import deal_out
from transforms.step import Step
from transforms.two_pass import StageAndPublish


@dataclass(frozen=True)
class Result:
    """There is no manifest yet if the runner does not wait for its job."""

    output: Location
    manifest: Manifest | None
    is_new: bool


def bring_up_to_date(job: Job, flags: Namespace, runner: Runner) -> Result:
    output = locate(flags.output)
    formats = formats_named(flags.format, flags.megatron_dtype)
    if flags.validation_fraction == 1:
        raise UsageError("--validation_fraction 1 leaves nothing to train on")
    inputs = [path for name in ("input", *job.paths) for path in getattr(flags, name) or ()]
    runner.check_reach([locate(path) for path in inputs] or [runner.scratch], output)
    recipe = job.recipe(flags, runner.scratch)
    plan = recipe.source.plan(exclude=str(output))
    settings = {**settings_of(job, flags), **recipe.settings}
    if fraction := settings["validation_fraction"]:
        set_aside = ValidationSplit.among([file.path for file in plan.files], fraction, flags.seed)
        recipe = replace(recipe, steps=[Step(set_aside), *recipe.steps])
    facts = recipe.tokenizer.facts if recipe.tokenizer else None
    identity = make_identity(job.name, settings, plan.files, facts)
    formats = (*formats, *recipe.also_write)
    target = Target(
        output,
        formats,
        identity,
        flags.num_shards,
        flags.max_reject_fraction,
        len(plan.splits),
        flags.seed if flags.shuffle else None,
    )
    # Without a lock, so that a finished output can be read-only.
    is_at_rest = not (output / WORK_FOLDER).is_dir()
    if is_at_rest and (manifest := up_to_date(target, read_files=flags.overwrite)):
        return Result(output, manifest, is_new=False)
    if is_at_rest:
        check_ours(output)
    with locked(output) as has_lock:
        if not has_lock:
            notify(f"{output} cannot be locked. Make sure that no other run writes to it.")
        if finished_now := finish_interrupted_publish(output):
            notify("Finished publishing what an earlier run had written.")
        if not is_at_rest and (manifest := up_to_date(target, read_files=flags.overwrite)):
            remove_leftovers(target)
            return Result(output, manifest, is_new=finished_now)
        check_may_write(target, overwrite=flags.overwrite, notify=notify)
        try:
            _run_pipeline(recipe, plan, target, runner)
        except OSError as error:
            if error.errno and not error.filename:  # a failed write names no file
                error.filename = str(output)
            raise
        finally:
            storage.remove(target.scratch)
        if not runner.waits:
            return Result(output, None, is_new=True)
        manifest = read_manifest(output)
    if manifest is None or manifest["fingerprint"] != identity["fingerprint"]:
        raise JobError(f"The runner ended without publishing {output}. Run the command again.")
    return Result(output, manifest, is_new=True)


def _run_pipeline(recipe: Recipe, plan: Plan, target: Target, runner: Runner) -> None:
    remainder = find_remainder(target, plan.tasks(), notify)
    if recipe.tokenizer:
        recipe.tokenizer.move_to(target.tokenizer, target.scratch)
    log, events = runner.progress()
    sink = StageAndPublish(replace(target, progress=log), remainder.kept, recipe.steps)
    sizes = {task.index: task.split.size for task in remainder.tasks}
    with showing(Tracker(events, sizes) if events else None) as tick:
        runner.run(lambda begin: begin | deal_out(remainder.tasks) | sink, tick, len(sizes))
