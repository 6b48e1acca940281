"""Renders the HTML templates of this package. Every value is escaped."""

from base64 import b64encode
from collections.abc import Callable, Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from secagg.dp.budget.costs import format_upper_bound
from secagg.fl.storage.files import FilePath, write_result


def write_page(path: FilePath, template_name: str, filters: Mapping[str, Callable[..., str]], /, **values: Any) -> None:
    """Render a template to `path`. A different existing file is kept, with its digest in the name."""
    environment = Environment(
        loader=PackageLoader("secagg.fl.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        filters, format_upper_bound=format_upper_bound, base64=lambda data: b64encode(data).decode()
    )
    write_result(path, environment.get_template(template_name).render(values).encode(errors="replace"))
