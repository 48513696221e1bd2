"""What safetensors tells only in the text of its errors."""

import re


def os_error_number(error: Exception) -> int | None:
    """The `errno` behind a SafetensorError, if a call to the system failed."""
    found = re.search(r"(?:\(os error |Os \{ code: )(\d+)", str(error))  # the latter in 0.5
    return int(found[1]) if found else None
