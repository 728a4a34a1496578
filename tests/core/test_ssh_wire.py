import io
import pickle
from pathlib import Path

import msgspec
import numpy as np
import pytest

from edgewise_core.errors import UsageError
from edgewise_core.workers import host, ssh, ssh_wire


def echo(value) -> list[np.ndarray]:
    return value


def test_paths_move_and_arrays_come_back():
    call = ssh_wire.pack(str, (Path("/here/a"),), lambda path: f"/there/{path.name}")
    assert ssh_wire.unpack(str, ssh_wire.answer(call)) == "/there/a"
    reply = ssh_wire.answer(ssh_wire.pack(echo, ([np.arange(3, dtype=np.int32)],), str))
    (ids,) = ssh_wire.unpack(host.encode, reply)
    assert (ids.tolist(), ids.dtype) == ([0, 1, 2], np.int32)


def test_a_reply_is_data_of_the_declared_type_or_nothing():
    np.save(objects := io.BytesIO(), np.array([{}]), allow_pickle=True)
    replies = [[objects.getvalue()], [pickle.dumps(np.arange(3))], [b""], [7], {"a": 1}]
    for reply in pickle.dumps([np.arange(3)]), *map(msgspec.msgpack.encode, replies):
        with pytest.raises(ValueError):
            ssh_wire.unpack(host.encode, reply)
    with pytest.raises(ValueError, match="facts"):
        ssh_wire.unpack(host.load, msgspec.msgpack.encode({"facts": "many"}))


@pytest.mark.parametrize(
    "name",
    [
        "",
        "-V",
        "-oPort=1",
        "me@-V",
        "-l@pi",
        "a b",
        "a;b",
        "$(a)",
        "`a`@pi",
        "pi\n",
        "pi:22",
        "a/b",
    ],
)
def test_only_a_name_is_a_host(name):
    with pytest.raises(UsageError, match="USER@"):
        ssh.check_host(name)


def test_names_of_hosts(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: name)
    for name in "pi", "me@pi-5.local", "first.last@corp@pi", "127.0.0.1", "::1", "me@fe80::1%eth0":
        ssh.check_host(name)
    assert ssh.printable("a\x1b[2Jb") == "a [2Jb"
