"""Locates an exception in the user's own code."""

import site
import sysconfig
import traceback
from pathlib import Path


def find_user_location(error: BaseException) -> str | None:
    """Return "FILE, line N" for the innermost frame of `error` in the user's code, or None if there is none."""
    locations = [
        (frame.f_code.co_filename, line_number)
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] != "secagg"
    ]
    if isinstance(error, SyntaxError) and error.filename:
        locations.append((error.filename, error.lineno or 1))
    return next((f"{name}, line {number}" for name, number in reversed(locations) if not _is_installed(name)), None)


def _is_installed(file_name: str) -> bool:
    """Whether `file_name` belongs to the standard library or an installed package, or is generated code."""
    directories = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    path = Path(file_name).resolve()
    return not path.is_file() or any(path.is_relative_to(Path(directory).resolve()) for directory in directories)
