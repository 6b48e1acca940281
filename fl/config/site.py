"""The schema of a site's settings file. No setting in it comes from the coordinator."""

from collections.abc import Iterable
from pathlib import Path

from pydantic import Field

from secagg.fl.config.loader import Count, LocalPath, Positive, Section, load_settings
from secagg.fl.config.sections import TaskSettings
from secagg.fl.config.site_policy import SitePolicy
from secagg.fl.config.table import TableSettings
from secagg.fl.storage.files import FilePath
from secagg.transport import Limits


class SiteLimits(Section):
    """The keys under `site.limits`, which set the fields of `Limits` with the same names."""

    give_up_seconds: Positive = Limits.give_up_seconds
    backoff_seconds: Positive = Limits.backoff_seconds
    silence_seconds: Positive = Limits.silence_seconds
    max_context_bytes: Count = Limits.max_context_bytes


class SiteSettings(Section):
    """The keys under `site`."""

    identity: LocalPath
    roster: LocalPath = Field(Path("roster.yaml"), validate_default=True)
    state: LocalPath = Field(Path("state.db"), validate_default=True)
    output: LocalPath = Field(Path("output"), validate_default=True)
    ca: LocalPath | None = None
    proxy: str | None = Field(None, repr=False)  # The URL may contain a password.
    task: TaskSettings = TaskSettings()
    table: TableSettings = TableSettings()
    policy: SitePolicy = SitePolicy()
    limits: SiteLimits = SiteLimits()


def load_site_settings(path: FilePath, overrides: Iterable[str] = ()) -> SiteSettings:
    """Read a site's settings file, and apply the `key.path=value` assignments in `overrides`."""
    return load_settings(SiteSettings, "site", path, overrides)
