"""NVFlare's simulator, with a `SecureSite` and a throwaway key at each site."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from nvflare.apis.fl_context import FLContext
from nvflare.job_config.api import FedJob
from nvflare.recipe.sim_env import WORKSPACE_ROOT, SimEnv

from secagg.errors import InputError
from secagg.fl.adapters.host.simulation import StoppedClock
from secagg.fl.adapters.host.site import Site
from secagg.fl.adapters.nvflare.aggregator import SecureModelAggregator
from secagg.fl.adapters.nvflare.internals import list_controllers
from secagg.fl.adapters.nvflare.site import SecureSite
from secagg.fl.keyfiles import save_identity, save_roster
from secagg.protocol.identity import Identity, Roster
from secagg.validation import validate_float

_KEY_DIRECTORY = "secagg-simulation"
_STEP_SECONDS = 3600.0


class SecureSimEnv(SimEnv):  # type: ignore[misc]
    """Replaces `SimEnv` for a recipe with `add_secure_aggregation`. Sites do not wait for a fixed reply time.

    Each site has its own process, since it must answer during the whole round.

    Args:
        num_clients: The number of sites, which are named `site-1`, `site-2` and so on.
        clients: The names of the sites, instead of `num_clients`.
        log_config: As in `SimEnv`.
        workspace_root: As in `SimEnv`.
        epsilon: Each site's budget. Required for a job with DP, and not allowed for another.
        delta: The δ at which `epsilon` holds.
        policy: The arguments of each site's `Policy`.

    Raises:
        InputError: `epsilon` or `delta` is not a positive number.
    """

    def __init__(
        self,
        *,
        num_clients: int = 0,
        clients: list[str] | None = None,
        log_config: str | None = None,
        workspace_root: str = WORKSPACE_ROOT,
        epsilon: float | None = None,
        delta: float = 1e-5,
        policy: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(num_clients=num_clients, clients=clients, log_config=log_config, workspace_root=workspace_root)
        self._policy = dict(policy or {})
        self._privacy_settings: dict[str, object] = {"secagg-privacy": "none"}
        if epsilon is not None:
            self._privacy_settings = {
                "secagg-epsilon": validate_float(epsilon, "epsilon"),
                "secagg-delta": validate_float(delta, "delta"),
                "secagg-step-seconds": _STEP_SECONDS,
            }

    def deploy(self, job: FedJob) -> str:
        """Write the sites' keys and settings to the workspace, and run the job. A recipe calls this method.

        Args:
            job: The recipe's job.

        Returns:
            The job's ID.

        Raises:
            InputError: The job has no secure aggregation, only one of it and this environment has DP, or the
                workspace has its own `privacy.json`.
        """
        aggregators = [getattr(controller, "aggregator", None) for controller in list_controllers(job)]
        aggregator = next((item for item in aggregators if isinstance(item, SecureModelAggregator)), None)
        if aggregator is None:
            raise InputError("SecureSimEnv needs a recipe with add_secure_aggregation")
        if (aggregator.options["clip"] is None) == ("secagg-epsilon" in self._privacy_settings):
            raise InputError("DP needs both `clip` in add_secure_aggregation and `epsilon` in SecureSimEnv")
        directory = Path(self.workspace_root, job.name, "local").resolve()
        privacy_path, key_directory = directory / "privacy.json", directory / _KEY_DIRECTORY
        if privacy_path.exists() and not key_directory.exists():
            raise InputError(f"SecureSimEnv would replace {privacy_path}: choose another workspace_root")
        deployed_roster = aggregator.roster
        aggregator.roster = f"{_KEY_DIRECTORY}/roster.yaml"
        try:
            self._write_keys(key_directory)
            privacy_path.write_text(json.dumps(self._create_privacy_config(aggregator.roster)))
            return str(super().deploy(job))
        finally:
            aggregator.roster = deployed_roster
            # The simulator keeps this directory, so a later plain run would find the files.
            privacy_path.unlink(missing_ok=True)
            shutil.rmtree(key_directory, ignore_errors=True)

    def _write_keys(self, key_directory: Path) -> None:
        shutil.rmtree(key_directory, ignore_errors=True)  # left by a run that was killed
        key_directory.mkdir(parents=True)
        names = self.clients or [f"site-{number}" for number in range(1, self.num_clients + 1)]
        roster = Roster.of(identities := list(map(Identity.generate, names)))
        save_roster(key_directory / "roster.yaml", roster)
        for identity in identities:
            save_identity(key_directory / f"{identity.name}.key", identity)

    def _create_privacy_config(self, roster_path: str) -> dict[str, object]:
        settings = {"secagg-roster": roster_path, "secagg-store": "site.db", **self._privacy_settings}
        component = {
            "id": "secagg",
            "path": f"{__name__}.{SimulatedSite.__name__}",
            "args": {"settings": settings, "policy": self._policy},
        }
        return {"scopes": [{"name": "secagg"}], "default_scope": "secagg", "components": [component]}


class SimulatedSite(SecureSite):
    """Finds its key by its name, since the simulator gives all sites the same files. It has no parent process."""

    def __init__(self, settings: Mapping[str, object], policy: Mapping[str, object]) -> None:
        super().__init__(settings, policy, StoppedClock())

    def _allows_log_streaming(self, fl_ctx: FLContext) -> bool:
        return False

    def _open_site(self, fl_ctx: FLContext) -> Site:
        identity_path = f"{_KEY_DIRECTORY}/{fl_ctx.get_identity_name()}.key"
        return self._open_files({**self._settings, "secagg-identity": identity_path}, fl_ctx)
