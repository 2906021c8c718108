"""Processes that have the variables which Slurm 22.05 gives to the tasks of srun."""

import asyncio
import json
import os
import signal
import stat
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from beam_jobs.runners.slurm.tasks import this_task
from tests.support.held_jobs import assert_lock_outlasts_the_step, wait_until, write_held_job
from tests.support.hosts import PATIENCE_SECONDS, Network, why_no_namespaces
from tests.support.inputs import write_jsonl
from tests.support.jobs import run_pipeline, run_recipe
from tests.support.outputs import contents_of
from tests.support.servers import LOOPBACK
from tests.support.tokenizers import GPT2
from transforms import ReadDocuments, WriteToParquet

CONVERT = ("-m", "beam_jobs.convert", "--input", "in", "--format", "parquet")

# Its step goes on only once every task has a worker in it.
PROGRAM = """
import os, pathlib, sys, time

import beam_jobs
from transforms import FilterRows, ReadDocuments, WriteToParquet

HERE = pathlib.Path(__file__).parent
OUTPUT = HERE / sys.argv[1].format(os.environ["SLURM_PROCID"])


def together(row):
    (HERE / f"worked-{os.environ['SLURM_PROCID']}").touch()
    while len(list(HERE.glob("worked-*"))) < 2:
        time.sleep(0.02)
    return True


def pipeline(p):
    rows = p | ReadDocuments(HERE / "in") | FilterRows(together, version="1")
    rows | WriteToParquet(OUTPUT, shuffle_seed=1, num_shards=4)


(manifest,) = beam_jobs.run(pipeline, [])
print("It has", manifest["counts"]["rows_written"])
"""


def variables(number, on_node=(0, 1), count=2, node=LOOPBACK, cores=None):
    """`on_node` are the numbers of all the tasks on its node."""
    values = {
        "SLURM_JOB_ID": 7,
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NUM_TASKS": count,
        "SLURM_PROCID": number,
        "SLURM_GTIDS": ",".join(map(str, on_node)),
        "SLURM_LOCALID": list(on_node).index(number),
        "SLURM_CPUS_ON_NODE": cores or len(on_node),
        "SLURMD_NODENAME": node,
    }
    return {name: str(value) for name, value in values.items()}


@pytest.fixture
def start(tmp_path):
    """Gives a function that starts a task on this machine. It prints to the file `log-NUMBER`."""

    def start(number, *words, **place):
        environment = os.environ | variables(number, **place) | {"BEAM_JOBS_CACHE": str(tmp_path)}
        with open(tmp_path / f"log-{number}", "w") as log:
            line = [sys.executable, *map(str, words)]
            task = psutil.Popen(line, cwd=tmp_path, env=environment, stdout=log, stderr=log)
        started.callback(lambda: task.poll() is None and task.kill())
        return task

    with ExitStack() as started:
        yield start


def ends_of(tasks, folder):
    """Gives each task's status and all that it has printed."""
    return [
        (task.wait(PATIENCE_SECONDS), (folder / f"log-{number}").read_text())
        for number, task in enumerate(tasks)
    ]


def set_variables(monkeypatch, values):
    for name, value in values.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(("cores", "tasks"), [(64, 1), (4, 4), (7, 3), (2, 3)])
def test_the_tasks_on_a_node_divide_its_cores(monkeypatch, cores, tasks):
    shares = []
    for number in range(tasks):
        set_variables(monkeypatch, variables(number, range(tasks), count=9, cores=cores))
        shares.append(this_task("job", []).cores)
    assert sum(shares) == max(cores, tasks) and max(shares) - min(shares) <= 1


@pytest.mark.parametrize(
    ("flags", "joins"),
    [
        ("--seed 1", True),
        ("--runner DaskRunner --dask_npartitions 8", True),
        ("--runner", True),
        ("--runner=DirectRunner", False),
        ("--runner DataflowRunner", False),
        ("--runner DaskRunner --dask_client_address tcp://127.0.0.1:1", False),
    ],
)
def test_a_runner_that_the_flags_choose_is_kept(monkeypatch, flags, joins):
    set_variables(monkeypatch, variables(0))
    assert bool(this_task("job", flags.split())) == joins


def test_a_command_that_starts_only_once_stays_on_its_machine(monkeypatch, tmp_path):
    set_variables(monkeypatch, variables(0, [0], count=1) | {"SLURM_NTASKS": "8"})
    assert this_task("job", []) is None
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS")  # as in the script of sbatch
    assert this_task("job", []) is None

    # sbatch passes on the variables of the task that submitted the script.
    (tmp_path / "slurm_script").write_text("echo; read line")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", tmp_path / "slurm_script"], **pipes) as script:
        script.stdout.readline()
        set_variables(monkeypatch, variables(0) | {"SLURM_TASK_PID": str(script.pid)})
        assert this_task("job", []) is None


@pytest.mark.slow
@pytest.mark.parametrize("has_terminal", [True, False])
def test_the_shell_of_a_terminal_stays_local_and_its_srun_does_not(has_terminal):
    code = "from beam_jobs.runners.slurm.tasks import this_task; exit(bool(this_task('job', [])))"
    if has_terminal:  # the first that a new session opens becomes its own
        code = f"import os; open(os.ttyname(os.openpty()[1])); {code}"
    environment = os.environ | variables(0) | {"SLURM_PTY_PORT": "1"}
    line = [sys.executable, "-c", code]
    ended = subprocess.run(line, env=environment, start_new_session=True, capture_output=True)
    assert (ended.returncode, ended.stderr) == (int(not has_terminal), b"")


@pytest.mark.slow
def test_two_nodes_both_work_and_give_the_local_shards(tmp_path):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    for name in "abcdefgh":
        records = [{"text": name * (6000 + n)} for n in range(100)]  # a portion of its own
        write_jsonl(tmp_path / f"in/{name}.jsonl", records)
    (program := tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "hosts").mkdir()
    with Network(tmp_path / "hosts", is_isolated=True) as network:
        hosts = [network.add(f"node-{number}") for number in range(2)]
        for number, host in enumerate(hosts):
            host.environment |= variables(number, [number], node=host.address)
            host.environment["BEAM_JOBS_CACHE"] = str(tmp_path)
        tasks = [host.start(program, "out") for host in hosts]
        assert [task.wait(PATIENCE_SECONDS) for task in tasks] == [0, 0], hosts[0].log()
        assert "800 read" in hosts[0].log() and hosts[0].log().endswith("It has 800\n")
        assert hosts[1].log() == "It has 800\n"
    sink = WriteToParquet(tmp_path / "local", shuffle_seed=1, num_shards=4)
    run_pipeline(lambda p: p | ReadDocuments(tmp_path / "in") | sink)
    assert contents_of(tmp_path / "out/train") == contents_of(tmp_path / "local/train")
    assert not list((tmp_path / "slurm").iterdir())


@pytest.mark.slow
def test_the_jobs_of_a_recipe_share_the_tasks(tmp_path, start):
    paths = [
        write_jsonl(tmp_path / name, [{"text": f"{name} {n}"} for n in range(50)]) for name in "ab"
    ]
    recipe = {
        "job": "lm_corpus",
        "tokenizer": GPT2,
        "sources": {path.name: {"input": str(path)} for path in paths},
        "outputs": {"gpu": {"seq_length": 16, "format": "parquet"}},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    words = ("-m", "beam_jobs", "run", "recipe.yaml", "--output", "out")
    tasks = [start(number, *words) for number in range(2)]
    (status, printed), other = ends_of(tasks, tmp_path)
    assert (status, printed.count("Done in"), other) == (0, 3, (0, "")), printed
    run_recipe(tmp_path / "recipe.yaml", output=tmp_path / "local")
    assert (
        contents_of(tmp_path / "out/gpu/train") == contents_of(tmp_path / "local/gpu/train") != {}
    )


@pytest.mark.slow
def test_a_bad_flag_is_reported_once_and_fails_every_task(tmp_path, start):
    tasks = [start(number, *CONVERT, "--output", "out", "--seed", "x") for number in range(2)]
    (status, printed), other = ends_of(tasks, tmp_path)
    assert status == 2 and printed.startswith("Error: argument --seed") and other == (2, "")


@pytest.mark.slow
def test_different_commands_are_not_joined(tmp_path, start):
    words = (*CONVERT, "--s3_secret_access_key", "hush")
    tasks = [
        start(number, *words, f"--s3_session_token=hush!{number}", "--output", f"out-{number}")
        for number in range(2)
    ]
    (status, printed), other = ends_of(tasks, tmp_path)
    assert status == 2 and other == (2, "")
    assert all(words in printed for words in ("out-0", "out-1", "--runner DirectRunner"))
    assert "--s3_session_token" in printed and "hush" not in printed


@pytest.mark.slow
def test_one_command_that_builds_different_pipelines_is_not_joined(tmp_path, start):
    write_jsonl(tmp_path / "in/a.jsonl", [{"text": "a"}])
    (tmp_path / "program.py").write_text(PROGRAM)
    tasks = [start(number, "program.py", "out-{}") for number in range(2)]
    (status, printed), other = ends_of(tasks, tmp_path)
    assert status == 2 and other == (2, "")
    assert "different pipelines" in printed and "out-1" in printed
    assert not list(tmp_path.glob("out-*"))


@pytest.mark.slow
def test_a_signal_to_any_task_stops_the_job_and_ends_all(tmp_path, start):
    write_held_job(tmp_path)
    tasks = [start(number, "held.py") for number in range(2)]
    wait_until((tmp_path / "held").exists, tasks[1])
    workers = [worker for task in tasks for worker in task.children()]
    for worker in workers:  # as scancel does
        worker.terminate()
    assert_lock_outlasts_the_step(
        tasks[1], tmp_path, (tmp_path / "log-0").read_text, signal.SIGTERM
    )
    assert [status for status, _ in ends_of(tasks, tmp_path)] == [143, 143]
    assert not (tmp_path / "log-1").read_text()
    running = psutil.wait_procs(workers, 10)[1]
    assert all(one.status() == psutil.STATUS_ZOMBIE for one in running)


@pytest.mark.slow
def test_the_key_is_private_and_needed_and_no_task_outlives_the_leader(tmp_path, start):
    import distributed

    place = {"on_node": range(3), "count": 3}  # the third never comes
    leader, follower = (start(number, *CONVERT, **place) for number in range(2))
    wait_until(lambda: list(tmp_path.glob("slurm/*-7-*")), leader)
    (path,) = tmp_path.glob("slurm/*")
    assert [stat.S_IMODE(one.stat().st_mode) for one in (path, path.parent)] == [0o600, 0o700]
    invitation = json.loads(path.read_text())

    async def identity(security):
        arguments = security.get_connection_args("client")
        async with distributed.rpc(
            invitation["address"], connection_args=arguments, timeout=20
        ) as scheduler:
            return await scheduler.identity()

    assert asyncio.run(identity(distributed.Security(**invitation["keys"])))["type"] == "Scheduler"
    # This one trusts the scheduler, so it is the scheduler that refuses.
    stranger = distributed.Security.temporary()
    stranger.tls_ca_file = invitation["keys"]["tls_ca_file"]
    with pytest.raises(OSError):
        asyncio.run(identity(stranger))

    wait_until(follower.net_connections, follower)
    leader.kill()
    status, printed = ends_of([leader, follower], tmp_path)[1]
    assert status == 1 and printed.startswith("Error: Task 0")


@pytest.mark.slow
@pytest.mark.parametrize(("number", "words"), [(0, "Only 1 of 2 tasks"), (1, "Task 0 has not")])
def test_a_task_that_nobody_joins_gives_up(monkeypatch, tmp_path, capsys, number, words):
    import beam_jobs

    monkeypatch.setattr("beam_jobs.runners.slurm.link.PATIENCE_SECONDS", 0.1)
    set_variables(monkeypatch, variables(number) | {"BEAM_JOBS_CACHE": str(tmp_path)})
    with pytest.raises(SystemExit, match="1"):
        beam_jobs.run(pytest.fail, [])
    assert words in capsys.readouterr().err and not list((tmp_path / "slurm").iterdir())
