"""Several hosts on one machine. Each has a folder, and where Linux allows a network of its own."""

import functools
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.servers import LOOPBACK

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 240
_KINDS = ("--net", "--mount", "--uts")

# It holds a host's namespaces open, and leads the group of its processes. When its input ends it
# kills them all, so none is left even if the test itself is killed.
_KEEPER = """
import os, signal, socket, sys
for name in sys.argv[1:]:
    socket.sethostname(name)
print("ready", flush=True)
sys.stdin.read()
os.killpg(os.getpid(), signal.SIGKILL)
"""
_CALL = """
import pickle, sys
function, arguments = pickle.load(sys.stdin.buffer)
answer, sys.stdout = sys.stdout.buffer, sys.stderr
pickle.dump(function(*arguments), answer)
"""


class Host:
    """The test sees its folder as `folder`. Its own processes start there, and call it `home`."""

    def __init__(self, folder, home, address, keeper, entry=()):
        self.folder, self.home, self.address = folder, home, address
        self._keeper, self._entry, self._processes = keeper, entry, []
        self.environment = {
            name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")
        }
        for name in ("HOME", "TMPDIR", "BEAM_JOBS_CACHE", "HF_HOME"):
            (folder / name.lower()).mkdir()
            self.environment[name] = str(home / name.lower())
        # The tests' own PYTHONPATH may select another release of Beam.
        folders = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
        self.environment["PYTHONPATH"] = os.pathsep.join(folders)

    def start(self, *arguments, log="log"):
        """Starts Python. What it prints is added to the file `log`."""
        with open(self.folder / log, "a") as file:
            return self._python(arguments, stdin=subprocess.DEVNULL, stdout=file, stderr=file)

    def call(self, function, *arguments):
        """Gives the result of a function that a new process on this host can import."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = self._python(["-c", _CALL], **pipes)
        answer, errors = process.communicate(pickle.dumps((function, arguments)), PATIENCE_SECONDS)
        assert process.returncode == 0, errors.decode()
        return pickle.loads(answer)

    def log(self, name="log"):
        return (self.folder / name).read_text()

    def wait_until(self, condition, process=None):
        """Fails with the log if `process` ends first."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            has_ended = process and process.poll() is not None
            if result := condition():
                return result
            assert not has_ended and time.monotonic() < deadline, self.log()
            time.sleep(0.05)

    def is_idle(self):
        return all(process.poll() is not None for process in self._processes)

    def kill(self):
        if self._keeper.returncode is None:
            self._signal(signal.SIGKILL)
        for process in (self._keeper, *self._processes):
            process.wait()

    @contextmanager
    def cut_off(self):
        """Takes its link down, or without a network of its own stops its processes."""
        if self._entry:
            _run(*self._entry, "ip", "link", "set", "eth0", "down")
            yield
            _run(*self._entry, "ip", "link", "set", "eth0", "up")
        else:
            self._signal(signal.SIGSTOP)
            yield
            self._signal(signal.SIGCONT)

    def _python(self, arguments, **streams):
        inside = [*self._entry, "env", "-C", self.home] if self._entry else []
        line = list(map(str, [*inside, sys.executable, *arguments]))
        process = subprocess.Popen(
            line, cwd=self.folder, env=self.environment, process_group=self._keeper.pid, **streams
        )
        self._processes.append(process)
        return process

    def _signal(self, number):
        os.killpg(self._keeper.pid, number)


class Network:
    """A bridge with no route out. It is in a namespace too, so the machine keeps nothing of it.

    Every host has its own folder mounted over `folder`, which hides those of the others.
    Unless `is_isolated`, hosts are only processes on loopback that work in different folders.
    """

    def __init__(self, folder, is_isolated):
        self.is_isolated, self._folder = is_isolated, folder
        self._cleanup, self._hosts = ExitStack(), 0

    def __enter__(self):
        with ExitStack() as self._cleanup:
            if self.is_isolated:
                switch = self._keep(["unshare", "--user", "--map-root-user", *_KINDS])
                self._switch = _entry_to(switch)
                _run(*self._switch, "ip", "link", "add", "bridge0", "up", "type", "bridge")
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def add(self, name):
        self._hosts += 1
        (folder := self._folder / name).mkdir()
        if self.is_isolated:
            host = self._isolated_host(folder)
        else:
            host = Host(folder, folder, LOOPBACK, self._keep([]))
        self._cleanup.callback(host.kill)
        return host

    def _isolated_host(self, folder):
        keeper = self._keep([*self._switch, "unshare", *_KINDS], folder.name)
        address, port, entry = f"10.0.0.{self._hosts}", f"port{self._hosts}", _entry_to(keeper)
        pair = ("type", "veth", "peer", "name", "eth0", "netns", keeper.pid)
        _run(*self._switch, "ip", "link", "add", port, *pair)
        _run(*self._switch, "ip", "link", "set", port, "master", "bridge0", "up")
        _run(*entry, "ip", "address", "add", f"{address}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            _run(*entry, "ip", "link", "set", link, "up")
        _run(*entry, "mount", "--bind", folder, self._folder)
        return Host(folder, self._folder, address, keeper, entry)

    def _keep(self, unshare, *hostname):
        line = [*unshare, sys.executable, "-c", _KEEPER, *hostname]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        keeper = subprocess.Popen(line, text=True, process_group=0, **pipes)
        self._cleanup.enter_context(keeper)
        if (answer := keeper.stdout.readline().strip()) != "ready":
            raise OSError(answer)
        return keeper


def _entry_to(keeper):
    """The words that run a command in its namespaces."""
    return ["nsenter", f"--target={keeper.pid}", "--user", "--preserve-credentials", *_KINDS]


@functools.cache
def why_no_namespaces():
    """None if this machine can make them."""
    try:
        with TemporaryDirectory() as folder, Network(Path(folder), is_isolated=True) as network:
            network.add("trial")
    except OSError as error:
        return f"network namespaces cannot be made here ({error})"
    return None


def _run(*line):
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])  # where `ip` may be
    ended = subprocess.run(
        list(map(str, line)), env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    if ended.returncode:
        raise OSError(ended.stderr.strip())
