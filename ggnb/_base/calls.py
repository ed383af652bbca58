"""Public functions say what was wrong with a call. That is worked out only once it has failed."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ggnb._base.errors import Error

F = TypeVar("F", bound=Callable[..., Any])


def explained(function: F) -> F:
    """`function`, with a gg.Error in place of Python's own complaint about an argument."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except (TypeError, AttributeError, ValueError) as error:
            from ggnb._base.signatures import explanation  # `inspect` is slow to import

            if isinstance(error, Error):
                raise
            if (better := explanation(function, arguments, keywords, error)) is None:
                raise
            raise better from None

    return cast(F, call)


def exported(function: F) -> F:
    """`explained`, and put in the function's place in its module, where pickle looks for it."""
    home, public = vars(sys.modules[function.__module__]), explained(function)
    if home.get(function.__name__) is function:
        home[function.__name__] = public
    return public
