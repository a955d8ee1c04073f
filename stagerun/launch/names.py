"""Names for jobs that every scheduler takes."""

import re

from torchx.schedulers.ids import random_id

# A DNS label has at most 63 letters, and a pod's has its Job's name, its index and a suffix.
_LONGEST_STEM = 36


def slug(name: str) -> str:
    """Lower case, starting with a letter, and fit for a file, a host name or a command line."""
    words = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    return (words if words[:1].isalpha() else f"job-{words}")[:_LONGEST_STEM].rstrip("-")


def unique(name: str) -> str:
    return f"{slug(name)}-{random_id(10)}"
