"""How the text of a table's cell is interpreted."""

import math
import re

from secagg.fl.config.table import TableSettings, normalize_text

MISSING_WORDS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", ".")
EVENT_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")


def get_censored_value(settings: TableSettings) -> int:
    """Return the number that marks a censored row in an event column. The next integer marks an event."""
    return 1 if settings.event_coding == "1/2" else 0


def get_category_key(text: str, has_decimal_comma: bool = False) -> str | float:
    """Return the key by which a cell matches a category. "2" and "2.0" are equal, as an export may write either."""
    key = normalize_text(text)
    try:
        number = float(key.replace(",", ".") if has_decimal_comma and _DECIMAL_COMMA.fullmatch(key) else key)
    except ValueError:
        return key
    return number if math.isfinite(number) and abs(number) < 2**53 and "_" not in key else key
