"""Durations as text. JSON and CSV have no duration type, and the standard library has no parser."""

import re
from datetime import timedelta

_SECONDS = r"(?P<seconds>\d+(?:\.\d+)?)"
# Years and months are not accepted, because they have no fixed length. As in pandas, `days` may have its own sign.
_ISO_PATTERN = re.compile(
    rf"(?P<sign>-)?P(?=.*\d)(?:(?P<weeks>\d+)W)?(?:(?P<days>-?\d+)D)?"
    rf"(?:T(?:(?P<hours>\d+)H)?(?:(?P<minutes>\d+)M)?(?:{_SECONDS}S)?)?"
)
_CLOCK_PATTERN = re.compile(rf"(?=.)(?:(?P<days>-?\d+) days?,? ?\+?)?(?:(?P<hours>\d+):(?P<minutes>\d\d):{_SECONDS})?")


def parse_duration(text: str) -> timedelta:
    """Parse ISO 8601, such as "P3DT4H5.5S", or the text of a Python or pandas timedelta, such as "3 days, 4:00:05"."""
    match = _ISO_PATTERN.fullmatch(text) or _CLOCK_PATTERN.fullmatch(text)
    if match is None:
        raise ValueError(f"text must be an ISO 8601 duration, got {text!r}.")
    fields = {name: value for name, value in match.groupdict().items() if value is not None}
    sign = -1 if fields.pop("sign", None) else 1
    try:
        return sign * timedelta(**{unit: float(value) for unit, value in fields.items()})
    except OverflowError:
        raise ValueError(f"The duration {text!r} is out of range.") from None
