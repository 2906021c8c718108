"""Runs a recipe: tokenizes each of its sources once, and mixes them for each of its outputs."""

import functools
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from beam_jobs.cli.console import notify, show
from beam_jobs.cli.exits import exit_at_once
from beam_jobs.cli.flags import Parser, add_flags, parse_flags
from beam_jobs.cli.startup import import_beam
from beam_jobs.invocation import Invocation, invocation_of, naming_flags
from beam_jobs.options import RunOptions
from beam_jobs.recipes.jobs import Job, Jobs
from beam_jobs.recipes.recipe import AGAINST_SOURCES, SHARE_KEYS, Recipe, read_recipe
from beam_jobs.run import report, runner_starter
from beam_jobs.runners import needs_no_cloud_client
from beam_jobs.runners.slurm import status_of_tasks
from trainshards.catalog.manifest import read_manifest
from trainshards.core.errors import JobError, UsageError
from trainshards.sink.provenance.file_lists import inputs_of
from trainshards.sink.provenance.recipe import library_versions, with_files
from trainshards.sink.publishing.own_files import check_ours
from trainshards.sink.target import OWNER
from trainshards.storage.locations import locate

if TYPE_CHECKING:
    from beam_jobs.planning import PlannedGraph
    from beam_jobs.runners.base import Runner


def make_parser() -> Parser:
    """Declares the command's flags."""
    parser = Parser(
        "beam-jobs run",
        "Tokenizes each source of a recipe once, and mixes them for each of its outputs.",
        "  beam-jobs run recipe.yaml --dry_run\n  beam-jobs run recipe.yaml\n"
        "  beam-jobs run out/gpu/recipe.yaml --output again",
        operand="RECIPE",
    )
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="a YAML file; on this machine, gs:// or s3://")
    add("--output", metavar="FOLDER", help="the folder to write to (default: the recipe's)")
    add(
        "--dry_run",
        action="store_true",
        help="write nothing, and estimate from a sample what each output would hold",
    )
    add_flags(parser, RunOptions)
    return parser


def run_recipe(arguments: Sequence[str]) -> int:
    """Does all that the command does. Raises JobError where that would print an error."""
    parser = make_parser()
    given, others = parse_flags(parser, arguments)
    path, output, is_dry = (given.pop(name) for name in ("recipe", "output", "dry_run"))
    with naming_flags(list(given)):
        running = invocation_of("run", None, given, others)
    # A recipe in a store needs Beam's flags for that, and a wrong one should not wait for Beam.
    recipe = None if "://" in path else read_recipe(path)
    import_beam(local_only=is_dry or needs_no_cloud_client(running.running.runner))
    with runner_starter(running, parser, is_dry=is_dry) as start:
        recipe = recipe or read_recipe(path)
        if not (output := output or recipe.output):
            raise UsageError(f"{path} has no key `output`, so pass --output FOLDER")
        jobs = Jobs(recipe, str(locate(output)), running)
        _tell_of_other_versions(recipe)
        for job in (*jobs.sources, *jobs.outputs):
            _require_own_folder(job)
        runner = start()
        with ExitStack() as held:
            if is_dry:
                from beam_jobs.recipes.dry_run import show_estimates

                once = [replace(job, invocation=_reading(job)) for job in jobs.sources]
                show_estimates([(job, _planned(job, runner, held)) for job in once], jobs.outputs)
            else:
                _run_jobs(recipe, jobs, runner, held)
    return 0


def _run_jobs(recipe: Recipe, jobs: Jobs, runner: "Runner", held: ExitStack) -> None:
    from beam_jobs.recipes.ranks import require_drawn_twins
    from trainshards.audit.twins import require_no_twin_among

    # All sources are listed and tried first, so that a wrong path in the last costs no work.
    plans = {job.folder: _planned(job, runner, held) for job in jobs.sources if job.name}
    for job in (job for job in jobs.sources if job.name):
        _require_other_input(job, plans[job.folder], jobs)
    manifests = {}
    for job in jobs.sources:
        planned = None if job.against else plans.get(job.folder)
        manifests[job.folder] = _run(job, job.whole_invocation, runner, planned)
        if manifests[job.folder] is None:
            return _tell_of_the_rest(jobs, job)
    if not jobs.outputs:
        return None
    wants_validation = any(job.invocation.options.validation_share for job in jobs.sources)
    if wants_validation and not any("validation" in one["splits"] for one in manifests.values()):
        raise JobError("No source has set a record aside. Raise `validation_fraction`.")
    for job in jobs.outputs:
        with job.blamed():
            require_drawn_twins(job, job.inputs_among(jobs.sources), manifests)
    made = {
        one.folder: _as_made(one, plans[one.folder], manifests[one.folder]) for one in jobs.sources
    }
    for job in jobs.outputs:
        inputs = job.inputs_among(jobs.sources)
        sources = {one.name: made[one.folder] for one in inputs}
        own = {"job": recipe.job, "sources": sources, "outputs": {job.name: job.section.values}}
        deduplicated = [one.folder for one in inputs if manifests[one.folder]["dedup_keys"]]
        check = functools.partial(require_no_twin_among, deduplicated)
        run = replace(job.invocation.from_recipe, whole=own, check_rejects=check)
        if _run(job, replace(job.invocation, from_recipe=run), runner, None) is None:
            return _tell_of_the_rest(jobs, job)
    return None


def _planned(job: Job, runner: "Runner", held: ExitStack) -> "PlannedGraph":
    from beam_jobs.execution import plan_job, try_input

    with job.blamed():
        planned = plan_job(job.module.pipeline, job.invocation, runner, held)
        if not read_manifest(planned.sinks[0].target.output):
            try_input(planned.sinks[0])
        return planned


def _run(job: Job, invocation: Invocation, runner: "Runner", planned: "PlannedGraph | None") -> Any:
    """Gives the manifest, or None if the job was only handed over to a cluster."""
    from beam_jobs.execution import bring_up_to_date

    started = time.monotonic()
    if job.name:
        show(f"\n{job.title[0].upper()}{job.title[1:]}")
    with job.blamed():
        results = bring_up_to_date(job.module.pipeline, invocation, runner, planned)
        report(results, invocation, getattr(job.module, "afterwards", None), started)
    return results[0].manifest


def _reading(job: Job) -> Invocation:
    """Gives a dry run's invocation. It lacks `append`, since planning for that takes a lock."""
    made = (read_manifest(locate(folder)) for folder in job.against)
    method = getattr(job.invocation.options, "dedup", None)
    has_keys = all(one and one["settings"].get("dedup") in (method, "near") for one in made)
    invocation = job.whole_invocation if has_keys else job.invocation
    return replace(invocation, given=invocation.given | {"append": False})


def _require_own_folder(job: Job) -> None:
    """Raises JobError, before any work, if a folder holds what the recipe may not replace."""
    invocation, owner = job.invocation, job.invocation.from_recipe.owner
    if owner is None:
        return
    folder = locate(invocation.options.output)
    manifest = read_manifest(folder)
    if manifest is None:
        check_ours(folder)
    elif manifest["settings"].get(OWNER) != owner and not invocation.running.overwrite:
        raise JobError(
            f"{folder} holds an output that this recipe did not make.\n"
            "Pass --overwrite to make it this recipe's, or choose another `output`."
        )


def _require_other_input(job: Job, planned: "PlannedGraph", jobs: Jobs) -> None:
    """Raises JobError if a source reads files that the recipe would replace."""
    every = (*jobs.sources, *jobs.outputs)
    folders = tuple(f"{one.folder}/" for one in every)
    with job.blamed():
        for file in planned.sinks[0].input_files:
            if file.path.startswith(folders):
                raise JobError(
                    f"{file.path} is both an input and an output of this recipe.\n"
                    "Choose another `output`, or leave the file out with `exclude`."
                )


def _as_made(job: Job, planned: "PlannedGraph", manifest: Any) -> dict[str, Any]:
    """Gives a source's keys for the recipe that an output holds, with the digests of its input."""
    target = planned.sinks[0].target
    assert target.command.recipe
    keys = {name: value for name, value in target.command.recipe.items() if name != "job"}
    own = (*SHARE_KEYS, AGAINST_SOURCES)
    shares = {name: value for name, value in job.section.values.items() if name in own}
    return with_files(shares | keys, inputs_of(target.output, manifest, 0))


def _tell_of_other_versions(recipe: Recipe) -> None:
    now = library_versions()
    changed = (f"{name} {was}" for name, was in recipe.versions.items() if now.get(name) != was)
    if listed := ", ".join(changed):
        notify(f"The recipe was written with other versions, so bytes may differ: {listed}.")


def _tell_of_the_rest(jobs: Jobs, handed_over: Job) -> None:
    every = [*jobs.sources, *jobs.outputs]
    if rest := len(every) - 1 - every.index(handed_over):
        show(f"Later jobs of the recipe that wait for it: {rest}. Launch it again once it is done.")


if __name__ == "__main__":
    exit_at_once(status_of_tasks(lambda: run_recipe(sys.argv[1:]), "beam-jobs run", sys.argv[1:]))
