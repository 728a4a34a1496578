"""A stand-in for a board: an sshd on loopback with keys, a config and a home of its own."""

import contextlib
import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

HOST = "the-board"


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


class Board:
    """With `bin` first on the PATH, `ssh` reaches this board whatever host it is given."""

    def __init__(self, folder):
        self.folder, self.home, self.bin = folder, folder / "home", folder / "bin"
        self.store = self.home / ".cache/edgewise/board"
        self.home.mkdir(parents=True)
        # Nothing of this machine's may be found there, but a shell.
        (tools := folder / "tools").mkdir()
        (tools / "sh").symlink_to(shutil.which("sh"))
        for key in "host", "user":
            subprocess.run(
                ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key], check=True
            )
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        (folder / "known").write_text(f"board {(folder / 'host.pub').read_text()}")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self._port}\nHostKey {folder}/host\nPidFile none\n"
            f"AuthorizedKeysFile {folder}/user.pub\nAuthenticationMethods publickey\n"
            f"StrictModes no\nPermitUserRC no\nSetEnv HOME={self.home} PATH={tools}\n"
        )
        (folder / "ssh_config").write_text(
            f"HostName 127.0.0.1\nPort {self._port}\nUser {getpass.getuser()}\n"
            f"IdentityFile {folder}/user\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"HostKeyAlias board\nUserKnownHostsFile {folder}/known\nGlobalKnownHostsFile none\n"
            # As people have them for their own logins.
            "RequestTTY force\nRemoteCommand tmux\n"
        )
        real = shutil.which("ssh", path=os.defpath)
        script(
            self.bin / "ssh", f'echo $$ >>{folder}/pids\nexec {real} -F {folder}/ssh_config "$@"'
        )
        self.start()

    def start(self):
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        with (self.folder / "log").open("a") as log:
            words = ["/usr/sbin/sshd", "-De", "-f", self.folder / "sshd_config"]
            self._sshd = subprocess.Popen(words, stderr=log)
        while self._sshd.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port)):
                return
            time.sleep(0.02)
        raise RuntimeError((self.folder / "log").read_text())

    def stop(self):
        self._sshd.terminate()
        self._sshd.wait()

    def last_ssh(self):
        return int((self.folder / "pids").read_text().split()[-1])

    def python(self, command):
        script(self.home / ".edgewise/bin/python3", f'{command} "$@"')

    def use_this_python(self, before=""):
        paths = shlex.quote(f"{before}:{Path(__file__).parent}".lstrip(":"))
        self.python(f"printf 'Welcome!\\nNo new mail. '; PYTHONPATH={paths} exec {sys.executable}")


class Arm:
    """Debian's aarch64 Python under qemu-user, unpacked in a folder. It starts with no packages."""

    def __init__(self, folder):
        self.root, self.site = folder / "root", folder / "site"
        for part in "lists/partial", "cache/archives/partial":
            (folder / part).mkdir(parents=True)
        (folder / "status").touch()
        settings = {
            "APT::Architecture": "arm64",
            "APT::Architectures": "arm64",
            "Dir::State::Lists": folder / "lists",
            "Dir::State::status": folder / "status",
            "Dir::Cache": folder / "cache",
            "Debug::NoLocking": "true",
        }
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
        wanted = ["python3-minimal", "libpython3-stdlib", "libstdc++6"]
        subprocess.run([*apt, "update"], check=False)  # another vendor's list may lack arm64
        subprocess.run([*apt, "install", "-d", "--no-install-recommends", *wanted], check=True)
        for package in folder.glob("cache/archives/*.deb"):
            subprocess.run(["dpkg", "-x", package, self.root], check=True)
        self._python = (self.root / "usr/bin/python3").resolve()

    def install(self, requirements):
        version = self._python.name.removeprefix("python")
        target = ["--python-version", version, "--python-platform", "aarch64-manylinux_2_36"]
        words = ["uv", "pip", "install", "-q", "--only-binary", ":all:", "--target", self.site]
        subprocess.run([*words, *target, *requirements], check=True)

    def command(self, cpu):
        """With -0, the interpreter takes the script for itself, and starts its children by it."""
        # qemu would show this machine's, and takes files from the root first.
        part = {"cortex-a53": "0xd03", "cortex-a76": "0xd0b"}[cpu]
        (self.root / "proc").mkdir(exist_ok=True)
        (self.root / "proc/cpuinfo").write_text(
            f"processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: {part}\n\nModel\t\t: qemu\n"
        )
        qemu = f'{shutil.which("qemu-aarch64")} -L {self.root} -cpu {cpu} -0 "$0"'
        paths = f"PYTHONHOME={self.root}/usr PYTHONPATH=$PYTHONPATH:{self.site}"
        return f"{paths} exec {qemu} {self._python}"
