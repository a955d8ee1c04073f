"""Refusing a job on the launch side."""

import contextlib
from collections.abc import Iterator

from torchx.specs.finder import ComponentValidationException

from stagerun.common.errors import JobError


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """`torchx run` prints this exception, unlike others, without a traceback."""
    try:
        yield
    except JobError as error:
        raise ComponentValidationException(str(error)) from None
