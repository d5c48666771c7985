"""What the command imports, and what it leaves behind when it is killed."""

import signal
import subprocess
import sys

import psutil
import pytest

pytestmark = pytest.mark.slow

STARTS_A_SERVER = """
import pathlib, sys
from nsa_backend._tools.engines import VllmServer

class Sleeper(VllmServer):
    _module = "sleeper"

print(Sleeper("model", [], pathlib.Path("log")).process.pid, flush=True)
sys.stdin.read()
"""
SLEEPER = "import subprocess; subprocess.run(['sleep', '600'])"


@pytest.mark.parametrize("flag", ["--version", "--help"])
def test_help_does_not_wait_for_pytorch(flag):
    command = [sys.executable, "-X", "importtime", "-m", "nsa_backend", flag]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "nsa_backend._cli" in done.stderr and "torch" not in done.stderr and done.stdout


def test_a_server_and_its_children_end_with_a_command_that_is_killed(tmp_path):
    (tmp_path / "sleeper.py").write_text(SLEEPER)
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=tmp_path)
    with subprocess.Popen([sys.executable, "-c", STARTS_A_SERVER], **pipes) as command:
        server = psutil.Process(int(command.stdout.readline()))
        while not (children := server.children()):
            assert server.status() != psutil.STATUS_ZOMBIE
        command.send_signal(signal.SIGKILL)
    _, alive = psutil.wait_procs([server, *children], timeout=3)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
