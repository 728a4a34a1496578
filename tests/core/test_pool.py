import threading

import pytest

from edgewise_core.workers.pool import Pool


class InThread:
    def call(self, function, *args):
        return function(*args)

    def close(self):
        pass


@pytest.mark.parametrize("in_turn", [True, False])
def test_a_free_worker_takes_over_all_that_a_busy_one_has_left(in_turn):
    order, rest_done = [], threading.Event()

    def job(number):
        order.append(number)
        if len(order) == 8:
            rest_done.set()
        assert number or rest_done.wait(60)

    pool = Pool([InThread] * 2, lambda _: "ready")
    done = [index for index, _ in pool.map(job, [(number,) for number in range(8)], in_turn)]
    pool.close()
    assert sorted(done) == list(range(8))
    others = [number for number in order if number]
    # Otherwise it begins with the far half, whose jobs share nothing with the first.
    assert others == list(range(1, 8)) if in_turn else others[:4] == [4, 5, 6, 7]
