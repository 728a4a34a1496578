"""Damage for property tests of readers, and the caps that they run under."""

import contextlib
import resource
import signal

import psutil
from hypothesis import strategies as st

ODD_VALUES = st.sampled_from(
    [
        None,
        True,
        -1,
        0,
        1,
        3,
        512,
        4096,
        2**24,
        2**63,
        10**400,
        0.5,
        1e-320,
        float("nan"),
        "",
        "../x",
    ]
) | st.sampled_from([[], [1], [[2]], [2**40, 2**40], {}, {"a": {}}, {"rope_type": []}])


@contextlib.contextmanager
def capped(seconds=5, megabytes=512):
    """The seconds are the processor's, so that a busy machine does not fail a test."""

    def stop(*_):
        raise AssertionError(f"The reader took more than {seconds} s.")

    handler, limits = signal.signal(signal.SIGPROF, stop), resource.getrlimit(resource.RLIMIT_DATA)
    room = psutil.Process().memory_info().data + megabytes * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (room, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def damaged_bytes(draw, data, within=None):
    """`data` with a few of its first `within` bytes replaced, and perhaps cut short."""
    data = bytearray(data)
    places = st.integers(0, 20) | st.integers(0, (within or len(data)) - 1)
    patches = st.binary(min_size=1, max_size=4) | st.sampled_from([b"\xff" * 4, b"\0" * 4, b"9"])
    for at, patch in draw(st.lists(st.tuples(places, patches), max_size=3)):
        data[at : at + len(patch)] = patch
    return bytes(data[: draw(st.none() | places)])


def damaged_json(draw, value):
    """`value` with one part, at any depth, replaced or removed."""
    if not (isinstance(value, dict | list) and value and draw(st.integers(0, 9)) < 9):
        return draw(ODD_VALUES)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value = value.copy()
    value[key] = damaged_json(draw, value[key])
    if draw(st.integers(0, 9)) == 9:
        del value[key]
    return value
