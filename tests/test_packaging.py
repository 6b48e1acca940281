"""The wheel holds exactly the source, under one import name, and each dependency has a pinned version."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from itertools import chain

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.docs import ROOT, read_python_blocks

PACKAGE_BY_DIRECTORY = {"secagg": "secagg", "dp": "secagg/dp", "transport": "secagg/transport", "fl": "secagg/fl"}


def test_wheel_built_from_sdist_matches_source_and_runs_readme_example(tmp_path):
    source = tmp_path / "source"
    expected = set()
    for directory, package in PACKAGE_BY_DIRECTORY.items():
        shutil.copytree(
            ROOT / directory, source / directory, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
        files = [path for path in (source / directory).rglob("*") if path.resolve() == path and path.is_file()]
        expected |= {f"{package}/{path.relative_to(source / directory).as_posix()}" for path in files}
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)

    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=source, check=True, capture_output=True)
    [wheel] = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert {"secagg/py.typed", "secagg/fl/cli/simulate.py", "secagg/fl/report/report.html"} <= expected

    program = f"{read_python_blocks('README.md')[0]}print(secagg.__file__, result.mean)"
    environment = os.environ | {"PYTHONPATH": str(wheel)}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment, encoding="utf-8")
    assert output == f"{wheel / 'secagg/__init__.py'} [2. 2. 2.]\n"


def read_requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = map(Requirement, chain(project["dependencies"], *project["optional-dependencies"].values()))
    return [requirement for requirement in requirements if requirement.name != project["name"]]


def read_pinned_versions(python_version):
    lines = (line.partition("#")[0] for line in (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines())
    return {
        canonicalize_name(pin.name): str(pin.specifier).removeprefix("==")
        for pin in map(Requirement, filter(None, lines))
        if not pin.marker or pin.marker.evaluate({"python_version": python_version})
    }


@pytest.mark.parametrize("python_version", ["3.14", "3.15"])
def test_each_dependency_is_pinned_within_its_range(python_version):
    pinned_versions = read_pinned_versions(python_version)
    for requirement in read_requirements():
        assert pinned_versions[canonicalize_name(requirement.name)] in requirement.specifier, requirement
