"""One connection to a board, through the system's `ssh`. `ssh_agent` is the other end."""

import contextlib
import json
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Any

import msgspec

from edgewise_core.errors import EdgewiseError, ModelError, UsageError
from edgewise_core.workers import ssh_agent
from edgewise_core.workers.process import LinkLostError, WorkerDiedError

ENVIRONMENT = "~/.edgewise"
"""The virtual environment whose Python is preferred to the board's own."""
_READY = "739148265031"
_PYTHON = (
    f"import sys;sys.path[:]=filter(None,sys.path);print({_READY},flush=True);"
    "exec(bytes.fromhex(input()))"
)
# This is all that a shell on the board ever reads, and nothing in it comes from the user.
_COMMAND = "sh -c " + shlex.quote(
    f'PATH="$HOME{ENVIRONMENT[1:]}/bin:$PATH"; exec python3 -c "{_PYTHON}"'
)
_BEAT, _SILENCE, _LOGIN = 5, 40, 90
_OPTIONS = {
    "BatchMode": "yes",
    "ConnectTimeout": 20,
    "ServerAliveInterval": 15,
    "ServerAliveCountMax": 3,
    # What suits a user's own logins would break this one, or give the board a way back.
    "RequestTTY": "no",
    "RemoteCommand": "none",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "ClearAllForwardings": "yes",
}
# ssh itself puts both names into the shell text of a ProxyCommand.
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_HOST = re.compile(rf"({_NAME}@){{0,2}}({_NAME}|[0-9a-fA-F]*(:[0-9a-fA-F.]*){{2,7}}(%\w+)?)", re.A)
_MOST_BYTES = 2**30
_ERRORS = {kind.__name__: kind for kind in (EdgewiseError, ModelError, UsageError, WorkerDiedError)}


class _Head(msgspec.Struct):
    value: Any = None
    error: str | None = None
    message: str = ""


def check_host(host: str) -> None:
    if len(host) > 300 or not _HOST.fullmatch(host):
        raise UsageError(
            f"--on takes [USER@]HOST, and {host!r} is not that. Put a port or any other option "
            "under a Host entry in ~/.ssh/config, and give that entry's name."
        )
    if shutil.which("ssh") is None:
        raise EdgewiseError("--on needs the command `ssh`. Install OpenSSH's client.")


def printable(text: str) -> str:
    """What a board says cannot steer the terminal."""
    return re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", text)


class Link:
    """Every method raises `LinkLostError` once the connection has ended."""

    def __init__(self, host: str) -> None:
        check_host(host)
        self.host = host
        self._asking, self._sending = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        options = [f"-o{key}={value}" for key, value in _OPTIONS.items()]
        self._ssh = subprocess.Popen(
            ["ssh", *options, "--", host, _COMMAND],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C is ours to handle, and no lost link
        )
        assert self._ssh.stdin is not None
        assert self._ssh.stdout is not None
        self._in, self._out = self._ssh.stdin, self._ssh.stdout
        timer = threading.Timer(_LOGIN, self._ssh.kill)
        timer.daemon = True
        timer.start()
        try:
            self._greet()
        except BaseException:
            self.close()
            raise
        finally:
            timer.cancel()
        threading.Thread(target=self._beat, daemon=True).start()

    def _greet(self) -> None:
        # Login scripts print things. Nothing is sent until it is Python that reads.
        while not (line := self._out.readline(2**16)).strip().endswith(_READY.encode()):
            if not line:
                raise self._lost()
        source = Path(ssh_agent.__file__).read_bytes() + b"\nserve(%d)" % _SILENCE
        self._send(source.hex().encode() + b"\n")
        self._receive()

    def _beat(self) -> None:
        with contextlib.suppress(LinkLostError):
            while not self._closed.wait(_BEAT):
                self._send(ssh_agent.frame([]))

    def ask(self, kind: Any, method: str, *args: Any, body: bytes = b"") -> Any:
        """Run a method of the agent, whose result must be a `kind`."""
        with self._asking:
            try:
                self._send(ssh_agent.frame([method, *args], body))
                head, body = self._receive()
            except BaseException:
                self.close()  # or the next question would get this one's answer
                raise
        if head.error is not None:
            message = printable(head.message)
            if head.error in _ERRORS:
                raise _ERRORS[head.error](message)
            raise EdgewiseError(f"On {self.host}: {printable(head.error)}: {message}")
        try:
            return body if kind is bytes else msgspec.convert(head.value, kind)
        except msgspec.ValidationError as error:
            raise self.nonsense(error) from None

    def nonsense(self, error: object) -> EdgewiseError:
        return EdgewiseError(
            f"{self.host} sent what Edgewise does not send ({printable(str(error))[:200]}). Check "
            "that nothing else there writes to the connection."
        )

    def close(self) -> None:
        self._closed.set()
        self._ssh.kill()
        self._ssh.wait()
        for file in (self._in, self._out, self._log):
            with self._sending, contextlib.suppress(OSError):
                file.close()

    def _send(self, data: bytes) -> None:
        try:
            with self._sending:
                self._in.write(data)
                self._in.flush()
        except (OSError, ValueError):
            raise self._lost() from None

    def _receive(self) -> tuple[_Head, bytes]:
        sizes = ssh_agent.LENGTHS.unpack(self._read(ssh_agent.LENGTHS.size))
        if sum(sizes) > _MOST_BYTES:
            raise self.nonsense(f"a message of {sum(sizes):,} bytes")
        head, body = map(self._read, sizes)
        try:
            return msgspec.convert(json.loads(head), _Head), body
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise self.nonsense(error) from None

    def _read(self, count: int) -> bytes:
        data: bytes = self._out.read(count)
        if len(data) < count:
            raise self._lost()
        return data

    def _lost(self) -> LinkLostError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._ssh.wait(2)
        why = "it did not answer"
        with contextlib.suppress(ValueError):  # closed meanwhile
            self._log.seek(max(0, self._log.seek(0, 2) - 400))
            if lines := self._log.read().decode(errors="replace").strip().splitlines():
                why = printable(lines[-1]).strip(". ")
        return LinkLostError(self.host, why, self._ssh.returncode)
