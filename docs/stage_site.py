"""Copies the site's sources to build/site-source, which `make docs` then builds.

The copy keeps the repository's layout, so a relative link resolves in the same way in the site and in the repository.
"""

import io
import os
import re
import shutil
from contextlib import redirect_stdout
from pathlib import Path

from secagg.fl import cli

ROOT = Path(__file__).resolve().parents[1]
SOURCE_DIRECTORY = ROOT / "build/site-source"  # `docs_dir` in mkdocs.yml
PAGE_PATTERNS = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md", "docs/*.md", "specs/*.md")
_CODE_BLOCK = re.compile(r"```.*?```", re.DOTALL)
_RELATIVE_LINK = re.compile(r"\]\((?!https?:)([^)#]+)")
_HELP_MARKER = re.compile(r"^<!-- help: (\w+) -->$", re.MULTILINE)


def format_command_help(command: str) -> str:
    """Return the output of `secagg COMMAND --help` as a Markdown code block."""
    with redirect_stdout(io.StringIO()) as output:
        try:
            exit_status = cli.main([command, "--help"])
        except SystemExit as error:
            exit_status = error.code
    if exit_status:
        raise SystemExit(f"`secagg {command} --help` exited with status {exit_status}")
    return f"```text\n{output.getvalue()}```"


def find_linked_files(page: Path) -> list[Path]:
    """Return the targets of the relative links and images in `page`."""
    prose = _CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))
    return [(page.parent / target).resolve() for target in _RELATIVE_LINK.findall(prose)]


def main() -> None:
    os.environ.update(COLUMNS="80", PYTHON_COLORS="0")  # The help text must not depend on the terminal.
    pages = {page for pattern in PAGE_PATTERNS for page in ROOT.glob(pattern)}
    linked_files = {path for page in pages for path in find_linked_files(page)}
    shutil.rmtree(SOURCE_DIRECTORY, ignore_errors=True)
    # Zensical validates only links to pages. A broken link to any other file raises here.
    for source in pages | linked_files:
        destination = SOURCE_DIRECTORY / source.relative_to(ROOT)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, destination)

    commands_page = SOURCE_DIRECTORY / "docs/commands.md"
    markdown = commands_page.read_text(encoding="utf-8")
    markdown = _HELP_MARKER.sub(lambda marker: format_command_help(marker[1]), markdown)
    commands_page.write_text(markdown, encoding="utf-8")


if __name__ == "__main__":
    main()
