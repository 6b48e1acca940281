"""A coordinator's settings, with the roster, the output directory and the TLS files that they refer to."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from secagg.errors import InputError
from secagg.fl.config.coordinator import load_config
from secagg.fl.keyfiles import load_roster
from secagg.protocol.identity import Roster
from secagg.transport import HubOptions, server_tls
from secagg.transport.tls import is_loopback


class CoordinatorFiles:
    """Loads the settings file at `path`. The roster is read on first use, since `secagg plan` works without one."""

    def __init__(self, path: Path, overrides: Iterable[str] = ()) -> None:
        self.config = load_config(path, overrides)
        self.roster_path = self.config.roster or path.parent / "roster.yaml"
        self.output_directory = self.config.output or path.parent / "output"

    @cached_property
    def roster(self) -> Roster:
        return load_roster(self.roster_path)

    def build_hub_options(self, fronts: list[str], spool_directory: Path) -> HubOptions:
        """Return keyword arguments for `Hub`. Raise `InputError` if TLS is required and not configured."""
        network = self.config.network
        options: HubOptions = {"fronts": fronts, "spool_directory": spool_directory}
        if network.certificate and network.key:
            options["tls"] = server_tls(network.certificate, network.key)
        elif network.certificate or network.key or not is_loopback(network.ip):
            raise InputError("set both network.certificate and network.key: TLS is optional only on a loopback address")
        return options
