import os

import pytest

from boards import Board


@pytest.fixture
def board(tmp_path_factory, monkeypatch):
    board = Board(tmp_path_factory.mktemp("board"))
    monkeypatch.setenv("PATH", f"{board.bin}:{os.environ['PATH']}")
    yield board
    board.stop()
