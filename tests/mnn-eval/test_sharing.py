"""One copy of the weights for all workers, and the second copy only where it pays."""

import contextlib
from pathlib import Path

import numpy as np

from edgewise_core.errors import silent
from edgewise_core.evaluation.adapter import EdgewiseLM
from edgewise_core.workers.remote import RemoteModel
from edgewise_mnn_eval.backend import MnnBackend
from edgewise_mnn_eval.files.graph import cache_values
from lm_requests import ask
from mnn_backends import Large

TINY = Path(__file__).with_name("fixtures") / "tiny-int4"


def test_forks_that_read_embeddings_at_once_give_the_bits_of_one_worker():
    dice = np.random.default_rng(0)
    texts = [("".join(map(chr, dice.integers(33, 127, 200))),) for _ in range(60)]

    def scores(workers):
        with EdgewiseLM(MnnBackend(TINY), workers=workers, threads=1, fresh=True) as lm:
            found = ask(lm, "loglikelihood_rolling", *texts)
            assert (lm._remote._forks and lm._remote._forks.obstacle) is None
            return found

    assert scores(3) == scores(1)


def test_a_large_second_copy_waits_until_it_is_asked_for():
    remote = RemoteModel(Large(TINY), workers=2, threads=1, notify=silent)
    with contextlib.closing(remote):
        assert (remote.summary()["sharing"], remote.can_extend()) == ("rollback", True)
        remote.fit(10, extend=True)
        assert (remote.summary()["sharing"], remote.can_extend()) == ("tree", False)
        assert remote.description.facts == MnnBackend(TINY).load(1).engine.facts


def test_the_cache_is_read_from_the_graph(tmp_path):
    layers, heads, width = 2, 2, 16
    assert cache_values(TINY / "llm.mnn") == 2 * layers * heads * width
    (tmp_path / "cut").write_bytes((TINY / "llm.mnn").read_bytes()[:99])
    assert cache_values(tmp_path / "cut") == 0
