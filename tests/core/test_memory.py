"""Planning memory: control groups, how many workers fit, and what is refused."""

import pytest

from edgewise_core.errors import EdgewiseError, UsageError
from edgewise_core.source.cache_size import cache_values
from edgewise_core.system import cgroups, machine
from edgewise_core.system.memory import Crew, Footprint, Room

GB = 10**9
SIZE = Footprint(shared=2 * GB, own=GB // 10, per_token=400_000, forks=True)


def system(root, groups, mounts, files):
    for name, text in {"proc/cgroup": groups, "proc/mountinfo": mounts, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text.replace("TOP", str(root).replace(" ", r"\040")))
    return list(cgroups.memory_limits(root / "proc")), list(cgroups.core_limits(root / "proc"))


def test_every_level_of_cgroup_v2_counts(tmp_path):
    files = {
        "cg/job/memory.max": "8000\n",
        "cg/job/memory.stat": "anon 3000\nfile 4000\nshmem 500\n",
        "cg/job/cpu.max": "250000 100000\n",
        "cg/job/step/memory.max": "max\n",
        "cg/job/step/cpu.max": "max 100000\n",
        "cg/other/memory.max": "1\n",
    }
    mounts = "1 0 8:1 / / rw - ext4 /dev/a rw\n30 1 0:2 / TOP/cg rw shared:4 - cgroup2 cgroup2 rw\n"
    assert system(tmp_path / "a b", "0::/job/step\n", mounts, files) == ([(8000, 3500)], [3])


def test_every_level_of_cgroup_v1_counts_below_a_containers_root(tmp_path):
    files = {
        "m/memory.limit_in_bytes": "6000\n",
        "m/memory.stat": "rss 1\ntotal_rss 2000\ntotal_cache 3000\n",
        "m/inner/memory.limit_in_bytes": "9000\n",
        "c/cpu.cfs_quota_us": "200000\n",
        "c/cpu.cfs_period_us": "100000\n",
        "c/inner/cpu.cfs_quota_us": "-1\n",
        "c/inner/cpu.cfs_period_us": "100000\n",
    }
    groups = "4:memory:/docker/a/inner\n2:cpu,cpuacct:/docker/a/inner\n1:cpuset:/\n"
    mounts = (
        "3 1 0:3 /docker/a TOP/m rw - cgroup cgroup rw,memory\n"
        "4 1 0:4 /docker/a TOP/c rw - cgroup cgroup rw,cpu,cpuacct\n"
    )
    assert system(tmp_path, groups, mounts, files) == ([(9000, 0), (6000, 2000)], [2])
    outside = "4:memory:/../elsewhere\n"
    assert system(tmp_path, outside, mounts, {})[0] == [(6000, 2000)]


def test_a_system_without_proc_has_no_limits(tmp_path):
    assert [*cgroups.memory_limits(tmp_path), *cgroups.core_limits(tmp_path)] == []


def test_the_tightest_limit_and_what_is_left_of_it(monkeypatch):
    monkeypatch.setattr(cgroups, "memory_limits", lambda: [(6000, 1000), (8000, 7000)])
    assert (machine.total_memory(), machine.free_memory()) == (6000, 1000)
    monkeypatch.setenv("EDGEWISE_MEMORY_GB", "7.5")
    assert machine.total_memory() == machine.free_memory() == 7.5 * GB
    for wrong in ("8GB", "0", "nan"):
        monkeypatch.setenv("EDGEWISE_MEMORY_GB", wrong)
        with pytest.raises(UsageError, match="number of gigabytes"):
            machine.free_memory()


@pytest.mark.parametrize(
    ("forks", "tokens", "asked", "crew"),
    [
        (True, 100, (None, None), Crew(8, 1, True)),
        (True, 1500, (None, None), Crew(6, 1, True)),
        (True, 8000, (None, None), Crew(1, 8)),
        (True, 100, (None, 2), Crew(2, 2)),
        (True, 8000, (8, None), Crew(8, 1, True)),
        (False, 100, (None, None), Crew(2, 4)),
    ],
)
def test_as_many_workers_as_fit(forks, tokens, asked, crew):
    assert Room(cores=8, free=8 * GB, total=8 * GB, forks=forks).crew(SIZE, tokens, *asked) == crew


def test_a_refusal_names_a_cure_that_works():
    room = Room(cores=2, free=GB, total=4 * GB, forks=True)

    def refusal(crew, longest, held=0, size=SIZE):
        with pytest.raises(EdgewiseError) as caught:
            room.check(size, crew, longest, held or longest, "It")
        return str(caught.value)

    alone = Crew(1, 2)
    length = int(refusal(alone, 8192).partition("--max-length ")[2].partition(".")[0])
    room.check(SIZE, alone, length, length, "It")
    assert "--max-length" in refusal(alone, length + 64)
    assert "fewer --workers" in refusal(Crew(2, 1, True), length)
    assert "--no-share" in refusal(alone, 1000, held=5000)
    assert "smaller file" in refusal(alone, 0, size=Footprint(shared=4 * GB))
    room.check(Footprint(mapped=40 * GB), alone, 0, 0, "It")


def test_a_cache_that_is_allocated_at_load_grows_only_in_forks():
    size = Footprint(shared=1000, per_token=1, reserved=True)
    assert [Crew(2, 1, forked).private(size, 100) for forked in (False, True)] == [2000, 1200]


def test_the_cache_by_a_config():
    qwen = {"num_hidden_layers": 36, "num_attention_heads": 32, "hidden_size": 2560}
    assert cache_values({**qwen, "num_key_value_heads": 8, "head_dim": 128}) == 2 * 36 * 8 * 128
    assert cache_values({**qwen, "layer_types": ["conv", "full_attention"]}) == 2 * 2560
    assert cache_values({"n_layer": 12, "n_head": 12, "n_embd": 768}) == 2 * 12 * 768
    assert cache_values({"hidden_size": "wide"}) == 0
