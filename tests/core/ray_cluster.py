"""Runs the fake command on Ray, and prints what happened. test_ray.py starts this in a network
namespace that has only loopback. Usage: ray_cluster.py FOLDER OPTIONS..."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from edgewise_core.workers.cluster import private_ray
from fake_backend import command, fake_eval, fake_model

assert [name for _, name in socket.if_nameindex()] == ["lo"]
folder, options = Path(sys.argv[1]), sys.argv[2:]
log = folder / "loads"
model = fake_model(folder, delay=0.02, log=str(log))
local = fake_eval(model, *options, "--ray", "local", "--fresh")
assert local.returncode == 0, local.stderr
log.unlink()

with private_ray():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for name, cpus in (("head", 2), ("other", 1)):
        # Each node has a cache of its own, as if they shared no files.
        os.environ.update(XDG_CACHE_HOME=str(folder / name), FAKE_HARDWARE=name)
        node = cluster.add_node(num_cpus=cpus, node_ip_address="127.0.0.1", include_dashboard=False)
    os.environ["XDG_CACHE_HOME"] = str(folder / "driver")
    try:
        run = command(model, *options, "--ray", cluster.address)
        process = subprocess.Popen(run, cwd=folder, stdout=sys.stderr, stderr=subprocess.PIPE)
        journal = folder / "driver/edgewise/journal/units-1.sqlite-wal"
        while process.poll() is None and not (journal.exists() and "/other/" in log.read_text()):
            time.sleep(0.02)
        # About eight more units, so that the other node has finished one.
        size = journal.stat().st_size
        while process.poll() is None and journal.stat().st_size < size + 160_000:
            time.sleep(0.02)
        cluster.remove_node(node, allow_graceful=False)
        errors = process.communicate()[1].decode()
        assert process.returncode == 0, errors
    finally:
        cluster.shutdown()

results = json.loads((folder / "results.json").read_text())
print(json.dumps({"local": local.results, "cluster": results, "errors": errors}))
