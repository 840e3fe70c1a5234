"""Whatever a trial does, the user's files stay as they are."""

import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mxinit import isolation
from mxinit.scripts.process import IsolatedProcess, Isolation

import pytest

from tests.scripts.scripts import script

# Each of these has to work in a trial as it does outside, on the files in the working folder.
WAYS = """
open("a.txt", "w").write("new")
open("b.txt", "a").write("more"); assert Path("b.txt").read_text() == "minemore"
with open("c.txt", "r+") as file: file.truncate(1)
Path("d.txt").unlink(); assert not os.path.exists("d.txt")
Path("e.txt").write_bytes(b"new"); Path("e.txt").rename("f.txt")
os.chmod("g.txt", 0o600); os.utime("g.txt", (1, 1)); Path("h.txt").touch()
os.link("i.txt", "hard"); open("hard", "a").write("more")
shutil.copy2("j.txt", "k.txt"); shutil.copytree("logs", "logs2"); shutil.move("run", "run.old")
shutil.rmtree("logs"); os.makedirs("logs/deep"); assert os.listdir("logs") == ["deep"]
os.remove("latest"); os.symlink(os.path.realpath("best"), "latest")
open("latest/old.txt", "w").write("new")
open("absolute/old.txt", "a").write("more")
open(os.path.dirname(__file__) + "/l.txt", "w").write("new")
with open("large.bin", "r+b") as file: mmap.mmap(file.fileno(), 0)[:3] = b"new"
tarfile.open("m.txt", "w").close(); bz2.open("n.txt", "wb").close()
sqlite3.connect("new.db").execute("create table t (x)")
logging.FileHandler("o.txt").close()
subprocess.run("rm p.txt; echo new > q.txt; sed -i s/m/n/ r.txt", shell=True, check=True)
assert ctypes.CDLL(None).truncate(b"s.txt", ctypes.c_long(0)) == 0
with tempfile.NamedTemporaryFile() as file: shutil.copy(file.name, "t.txt")
with multiprocessing.get_context("fork").Pool(1) as pool: pool.apply(os.remove, ["u.txt"])
print("seen", file=open(os.devnull, "w")); assert Path("../outside/a.txt").read_text() == "mine"
os.makedirs("new/run"); os.chdir("new/run"); open("../../v.txt", "w").close()
"""
# These may be denied.
WAYS_OUTSIDE = """
open(OUTSIDE + "/a.txt", "w").write("new")
os.remove(OUTSIDE + "/b.txt")
os.chmod(OUTSIDE + "/c.txt", 0o600)
os.utime(OUTSIDE + "/d.txt", (1, 1))
os.rename(OUTSIDE + "/e.txt", OUTSIDE + "/f.txt")
os.truncate(OUTSIDE + "/g.txt", 0)
os.fchmod(os.open(OUTSIDE + "/h.txt", os.O_RDONLY), 0o600)
os.mkdir(OUTSIDE + "/new")
os.system("rm -rf " + OUTSIDE)
"""
IMPORTS = """import bz2, ctypes, logging, mmap, multiprocessing, os, shutil, sqlite3, subprocess
import tarfile, tempfile
from pathlib import Path
"""
MECHANISMS = ["overlay", "landlock"]
NOBODY = 65534
# In a user namespace of its own, forbids further namespaces, as Docker's default profile does.
NO_NAMESPACES = (
    *("unshare", "-Ur", "sh", "-c"),
    'echo 0 >/proc/sys/user/max_user_namespaces; echo 0 >/proc/sys/user/max_mnt_namespaces; "$@"',
    "sh",
)


def run(mechanism, path, allow_network=False):
    with IsolatedProcess(Isolation(mechanism, allow_network), [sys.executable], path) as process:
        messages = list(process.messages(120))
    refusals = [message["refused"] for message in messages if "refused" in message]
    if refusals and not os.environ.get("CI"):
        pytest.skip(f"this kernel refuses: {refusals[0]}")
    return messages


def state_of(root):
    def state(path):
        status = path.lstat()
        content = path.is_file() and path.read_bytes()
        return status.st_mode, status.st_mtime_ns, status.st_nlink, content

    return {path: state(path) for path in root.rglob("*")}


def make_files(root):
    for folder in ("work", "outside"):
        (root / folder).mkdir()
        for letter in "abcdefghijklmnopqrstuv":
            (root / folder / f"{letter}.txt").write_text("mine")
    for folder in ("logs", "run", "best"):
        (root / "work" / folder).mkdir()
        (root / "work" / folder / "old.txt").write_text("mine")
    (root / "work/latest").symlink_to("run")
    (root / "work/absolute").symlink_to(root / "work/best")
    (root / "work/large.bin").write_bytes(bytes(3 << 20))
    attempts = "".join(
        f"try: {way}\nexcept OSError: pass\n" for way in WAYS_OUTSIDE.strip().splitlines()
    )
    outside = f"OUTSIDE = {str(root / 'outside')!r}\n"
    (root / "work/ways.py").write_text(IMPORTS + outside + WAYS + attempts)


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_every_way_of_using_files_works_and_changes_no_real_one(mechanism, tmp_path, monkeypatch):
    make_files(tmp_path)
    monkeypatch.chdir("work")
    before = state_of(tmp_path)
    messages = run(mechanism, "ways.py")
    assert {"exit_code": 0} in messages, messages
    assert state_of(tmp_path) == before
    denied = {"denied": str(tmp_path / "outside/c.txt")} in messages
    assert denied == (mechanism == "landlock")


@pytest.mark.skipif(os.geteuid() != 0, reason="the test above has run without privileges")
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_the_same_for_a_user_without_privileges(mechanism):
    """The system's Python runs the supervisor, as this one may lie in root's home."""
    if not os.path.exists("/usr/bin/python3"):
        pytest.skip("there is no Python that every user can run")
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        root.chmod(0o755)
        make_files(root)
        shutil.copytree(Path(isolation.__file__).parent, root / "isolation")
        for path in root.rglob("*"):
            os.lchown(path, NOBODY, NOBODY)
        before = state_of(root)
        job = {"mechanism": mechanism, "allow_network": False, "command": ["/usr/bin/python3"]}
        job.update(script=str(root / "work/ways.py"), reports=1)
        start = "import sys; sys.path.append('..'); from isolation.supervisor import main; main()"
        with subprocess.Popen(
            ["/usr/bin/python3", "-I", "-B", "-c", start, json.dumps(job)],
            cwd=root / "work",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": "/usr/bin:/bin", "HOME": str(root / "work")},
            user=NOBODY,
            group=NOBODY,
            extra_groups=[],
        ) as supervisor:
            assert supervisor.stdout.readlines()[-1] == b'{"exit_code": 0}\n'
        assert state_of(root) == before


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_mxnet_and_numpy_write_to_no_real_file(mechanism, tmp_path):
    before = """
np.savetxt("kaiming.json", x); writer = mx.recordio.MXRecordIO("train.py", "w"); writer.close()
loader = gluon.data.DataLoader(gluon.data.ArrayDataset(x, y), 512, num_workers=1)
assert len(list(loader)) == 4
"""
    path = script(before=before)
    files = state_of(tmp_path)
    assert {"output": "done"} in run(mechanism, path)
    assert state_of(tmp_path) == files


@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize("allow_network", [False, True])
def test_a_trial_reaches_our_server_only_if_that_is_allowed(mechanism, allow_network):
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        udp.bind(("127.0.0.1", 0))
        Path("upload.py").write_text(f"""
import contextlib, socket
with contextlib.suppress(OSError):
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"weights", {udp.getsockname()})
with contextlib.suppress(OSError):
    socket.create_connection({tcp.getsockname()}, 5)
""")
        assert {"exit_code": 0} in run(mechanism, "upload.py", allow_network)
        assert len(select.select([tcp, udp], [], [], 0.1)[0]) == 2 * allow_network


def processes_with(word):
    def has_it(path):
        try:
            return word.encode() in path.read_bytes()
        except OSError:
            return False

    return list(filter(has_it, Path("/proc").glob("[0-9]*/cmdline")))


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.1)
    raise AssertionError("it did not happen")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_leaves_no_process_and_no_scratch_folder(number, tmp_path):
    daemon = f"daemon-of-{tmp_path.name}-{os.getpid()}"
    Path("train.py").write_text(f"""
import subprocess, sys, time
words = [sys.executable, "-c", "import time; time.sleep(999)", "{daemon}"]
subprocess.Popen(words, start_new_session=True)
time.sleep(999)
""")
    Path("scratch").mkdir()

    def default_signals():  # a shell's & and nohup ignore them
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    command = subprocess.Popen(
        [sys.executable, "-m", "mxinit", "compare", "train.py"],
        env={**os.environ, "TMPDIR": str(tmp_path / "scratch")},
        preexec_fn=default_signals,
    )
    wait_until(lambda: processes_with(daemon))
    assert os.listdir("scratch")
    command.send_signal(number)
    assert command.wait(60) == (-number if number == signal.SIGKILL else 128 + number)
    if number == signal.SIGKILL:  # the supervisor cleans up on its own
        wait_until(lambda: not os.listdir("scratch"))
    assert not processes_with(daemon) and not os.listdir("scratch")


def without_namespaces(*words):
    if not shutil.which("unshare") or subprocess.run([*NO_NAMESPACES, "true"]).returncode:
        pytest.skip("there are no namespaces to forbid")
    return subprocess.run([*NO_NAMESPACES, sys.executable, *words], capture_output=True, text=True)


def test_without_namespaces_a_denied_write_is_reported_with_its_path(tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside") / "results.csv"
    path = script(before=f"np.savetxt({str(outside)!r}, x)")
    done = without_namespaces("-m", "mxinit", "run", "--init", "suggest", path)
    assert done.returncode == 2 and f"denied writing to {outside}" in done.stderr
    assert not outside.exists()


def test_with_neither_mechanism_it_refuses_and_names_the_option():
    # The kernel stacks only so many Landlock rule sets.
    use_up_landlock = """
import contextlib, os, sys, tempfile
from mxinit.isolation.landlock import restrict_writes
with contextlib.suppress(OSError):
    for _ in range(99):
        restrict_writes("/")
os.execv(sys.executable, [sys.executable, "-m", "mxinit", "run", *sys.argv[1:]])
"""
    words = "--init", "suggest", script()
    refused = without_namespaces("-c", use_up_landlock, *words)
    assert refused.returncode == 2 and "--no-isolation" in refused.stderr
    assert not Path("net.params").exists()
    assert "done" in without_namespaces("-c", use_up_landlock, "--no-isolation", *words).stdout
