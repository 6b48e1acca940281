"""On a real local Ray, which is started twice: once for the docs page and once for the rest."""

import ipaddress
import itertools
import os
from unittest import mock

import numpy as np
import pytest
import ray

from secagg import InputError, Primitives, RoundAborted, simulate_round
from secagg.crypto.masks import Mask, add_masks, should_parallelize
from secagg.fl.adapters import ray_internals
from secagg.fl.adapters.ray import RayExecutor, local_ray
from tests.support.docs import run_page
from tests.support.ray_token import RAY_AUTH_TOKEN


@pytest.fixture(scope="module", autouse=True)
def set_auth_token():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("RAY_AUTH_TOKEN", RAY_AUTH_TOKEN)
        yield


def test_executor_does_not_start_ray():
    with pytest.raises(InputError, match="not running"):
        RayExecutor()
    assert not ray.is_initialized()


def test_untested_ray_release_warns_and_overrides_last_only_during_init(monkeypatch):
    def assert_overrides(*_, **options):
        assert options["_node_ip_address"] == "127.0.0.1"
        assert ray._private.ray_constants.ENABLE_RAY_CLUSTER is False
        assert ray._private.node.Node.start_api_server is not start_api_server
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"

    start_api_server = ray._private.node.Node.start_api_server
    assert ray.__version__.rpartition(".")[0] in (ray_internals.TESTED_RELEASE, *ray_internals.OLDER_RELEASES)
    monkeypatch.setattr(ray, "__version__", "3.0.0")
    monkeypatch.setattr(ray, "init", mock.Mock(side_effect=assert_overrides))
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "original")
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", raising=False)
    original_environment = dict(os.environ)
    with pytest.warns(RuntimeWarning, match=r"ray .* 3\.0\.0 is installed"):
        ray_internals.start_on_loopback(1)
    ray.init.assert_called_once()
    assert os.environ == original_environment
    assert ray._private.node.Node.start_api_server is start_api_server
    assert ray._private.ray_constants.ENABLE_RAY_CLUSTER is True


@pytest.mark.parametrize("target", ["ray_constants.ENABLE_RAY_CLUSTER", "node.Node.start_api_server"])
def test_local_ray_does_not_start_without_private_attribute(monkeypatch, target):
    monkeypatch.setattr(ray, "init", mock.Mock())
    monkeypatch.delattr(f"ray._private.{target}")
    with pytest.raises(InputError, match="cannot restrict it to loopback"), local_ray(1):
        pass
    ray.init.assert_not_called()


def test_docs_page_runs_and_stops_ray():
    page = run_page("docs/ray.md")
    assert page["result"].included == list(range(9))
    np.testing.assert_allclose(page["result"].mean, 0.4, atol=1e-6)
    with pytest.raises(InputError, match="not running"):
        list(page["executor"].map(abs, [1]))


class TestOnRay:
    @pytest.fixture(scope="class")
    @staticmethod
    def executor():
        with local_ray(2) as executor:
            yield executor

    def test_map_runs_in_workers_and_preserves_order(self, executor):
        numbers, process_ids = zip(*executor.map(lambda number: (number, os.getpid()), range(30)), strict=True)
        assert numbers == tuple(range(30))
        assert os.getpid() not in process_ids
        assert RayExecutor().workers == 2

    def test_map_limits_pending_tasks(self, executor):
        tasks = itertools.count()
        assert next(executor.map(abs, tasks)) == 0
        assert next(tasks) <= 4

    def test_round_with_dropouts_matches_threads(self, executor):
        inputs = list(np.random.default_rng(0).uniform(-1, 1, (40, 50)))
        dropouts = {3: "advertise", 8: "share", 17: "upload", 20: "confirm", 39: "unmask"}
        remote = simulate_round(inputs, dropouts=dropouts, executor=executor)
        local = simulate_round(inputs, dropouts=dropouts)
        assert remote.included == local.included and len(local.included) == 37
        np.testing.assert_array_equal(remote.sum, local.sum)

    @pytest.mark.parametrize("lane_count", [100_000, 1_000_001])  # divided by keys, and by segments
    def test_masks_match_calling_thread(self, executor, lane_count):
        masks = [Mask(bytes([index]) * 32, added=index % 3 > 0) for index in range(50)]
        remote = np.arange(lane_count, dtype="<u4")
        local = remote.copy()
        assert should_parallelize(remote.nbytes, len(masks))
        Primitives(executor=executor).add_masks(remote, masks)
        add_masks(local, masks)
        np.testing.assert_array_equal(remote, local)

    def test_errors_keep_their_type(self, executor):
        def abort_round(phase):
            raise RoundAborted(phase, 1, 2)

        with pytest.raises(InputError, match=r"^client 1: .*NaN"):
            simulate_round([np.ones(2), np.full(2, np.nan), np.ones(2)], executor=executor)
        with pytest.raises(RoundAborted) as caught:
            list(executor.map(abort_round, ["share"]))
        assert (type(caught.value), caught.value.phase) == (RoundAborted, "share")

    def test_nested_local_ray_is_rejected_and_keeps_first_running(self, executor):
        with pytest.raises(InputError, match="already"), local_ray():
            pass
        assert list(executor.map(abs, [-1])) == [1]

    def test_local_ray_uses_only_loopback_and_no_api_server(self, executor):
        psutil = pytest.importorskip("psutil")  # vendored by Ray
        processes_by_type = ray._private.worker._global_node.all_processes
        assert "raylet" in processes_by_type and "dashboard" not in processes_by_type
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        ray_processes = [psutil.Process(info.process.pid) for infos in processes_by_type.values() for info in infos]
        pids = {process.pid for parent in ray_processes for process in (parent, *parent.children(recursive=True))}
        addresses = [
            address
            for connection in psutil.net_connections()
            if connection.pid in pids
            for address in (connection.laddr, connection.raddr)
            if address
        ]
        assert addresses and all(
            ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback for address in addresses
        )
