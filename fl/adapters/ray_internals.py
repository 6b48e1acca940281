"""Every use of Ray's private API: starting Ray on loopback only, for which it has no public option."""

import os
import pkgutil
from contextlib import ExitStack

import ray

from secagg.errors import InputError
from secagg.fl.adapters.versions import warn_if_untested

TESTED_RELEASE = "2.61"
OLDER_RELEASES = ("2.56",)  # flwr[simulation] pins an older Ray
# Ray's child processes inherit these.
_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def start_on_loopback(cpu_count: int) -> None:
    """Start a local Ray that binds and connects to loopback only. The overrides last only until it has started.

    Raises:
        InputError: The installed Ray lacks an attribute that must be overridden. Ray has not been started.
    """
    risk = "local_ray may contact addresses other than loopback"
    warn_if_untested("ray", ray.__version__, TESTED_RELEASE, risk, OLDER_RELEASES)
    with ExitStack() as overrides:
        # Otherwise Ray replaces 127.0.0.1 with an address that it finds by opening a socket to a public DNS server.
        # It reads the matching environment variable on import, which may already have happened.
        _override_attribute(overrides, "ray._private.ray_constants", "ENABLE_RAY_CLUSTER", False)
        # The API server queries cloud metadata addresses, even with the dashboard and usage statistics disabled.
        _override_attribute(overrides, "ray._private.node:Node", "start_api_server", lambda *_, **__: None)
        overrides.callback(_restore_environment, dict(os.environ))  # also undoes what `ray.init` sets
        os.environ.update(_ENVIRONMENT)
        ray.init("local", num_cpus=cpu_count, num_gpus=0, include_dashboard=False, _node_ip_address="127.0.0.1")


def _override_attribute(overrides: ExitStack, owner_path: str, name: str, value: object) -> None:
    try:
        owner = pkgutil.resolve_name(owner_path)
        original = getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"ray {ray.__version__} has no {owner_path}.{name}, so local_ray cannot restrict it to loopback. "
            f"Install 'ray=={TESTED_RELEASE}.*'"
        ) from error
    overrides.callback(setattr, owner, name, original)
    setattr(owner, name, value)


def _restore_environment(original: dict[str, str]) -> None:
    for name in os.environ.keys() - original.keys():
        del os.environ[name]
    os.environ.update(original)
