"""The version check for libraries whose private API an adapter uses."""

import warnings


def warn_if_untested(
    library: str, installed_version: str, tested_release: str, risk: str, older_releases: tuple[str, ...] = ()
) -> None:
    """Issue a `RuntimeWarning` that states `risk`, unless `installed_version` is a patch of a tested release (X.Y)."""
    if ".".join(installed_version.split(".")[:2]) not in (tested_release, *older_releases):
        warnings.warn(
            f"secagg uses private APIs of {library} and is tested with {tested_release}.x, but {installed_version} is "
            f"installed: {risk}. Install '{library}=={tested_release}.*'",
            RuntimeWarning,
            stacklevel=2,
        )
