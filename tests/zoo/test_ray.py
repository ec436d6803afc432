import tempfile

import pytest

from sb3_ext.zoo.errors import UsageError
from sb3_ext.zoo.records import read_records
from tests.zoo.commands import run, write_tiny


@pytest.fixture(scope="module", autouse=True)
def loopback_only():
    """Ray reads these on import. Without the first it swaps 127.0.0.1 for the address of its route to the internet."""
    # Not tmp_path, which is too long for a socket's name.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        ray = pytest.importorskip("ray")
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
        yield


@pytest.fixture
def address(monkeypatch):
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with no dashboard and no usage stats, this process would ask the clouds' metadata addresses where it is.
    monkeypatch.setattr(Node, "start_api_server", lambda *_, **__: None)
    # A shared test machine may be short of memory without our doing.
    monkeypatch.setenv("RAY_memory_monitor_refresh_ms", "0")
    cluster = Cluster()
    try:
        cluster.add_node(num_cpus=2, node_ip_address="127.0.0.1", include_dashboard=False, no_monitor=True)
        yield cluster.address
    finally:
        cluster.shutdown()


def test_a_sweep_runs_on_a_cluster(address, monkeypatch):
    monkeypatch.setattr("sb3_ext.zoo.sweeps.children.Children.run", lambda *_, **__: pytest.fail("ran in the driver"))
    write_tiny("rainbow")
    sweep = f"sweep --algos rainbow --envs CartPole-v1 -f out -conf tiny --final-episodes 1 --ray {address}"
    assert address.startswith("127.0.0.1:")
    run(f"{sweep} --seeds 0 1")
    # With one run left there is one job, which joblib would keep on this machine.
    run(f"{sweep} --seeds 0 1 2")
    assert [record.seed for record in read_records("out")] == [0, 1, 2]


@pytest.mark.parametrize(
    ("nodes", "n_jobs", "use_gpus", "expected"),
    [
        ([{"CPU": 4}, {"CPU": 8}], None, True, (12, 1, 0)),
        ([{"CPU": 4}, {"CPU": 8}], 2, True, (2, 4, 0)),
        ([{"CPU": 32}, {"CPU": 8, "GPU": 2}], None, True, (2, 4, 1)),
        ([{"CPU": 32}, {"CPU": 8, "GPU": 2}], 6, True, (6, 1, 0.3333)),
        ([{}, {"CPU": 8, "GPU": 2}], None, False, (8, 1, 0)),
    ],
)
def test_all_workers_fit_on_the_nodes_at_once(nodes, n_jobs, use_gpus, expected):
    from sb3_ext.zoo.sweeps.cluster import shares

    n_workers, resources = shares(nodes, n_jobs, use_gpus)
    assert (n_workers, resources["num_cpus"], resources["num_gpus"]) == expected
    with pytest.raises(UsageError, match="--jobs"):
        shares(nodes, 41, use_gpus)
