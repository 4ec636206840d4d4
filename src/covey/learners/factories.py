"""Calls a user's model factory with the arguments that it asks for."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

from covey.core.schema import Shape
from covey.errors import InputError, describe


def built_by(factory: Callable[..., Any], input_shape: Shape, outputs: int, **more: Any) -> Any:
    arguments = _arguments(factory, input_shape, outputs, **more)
    with building():
        return factory(**arguments)


@contextmanager
def building() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"Building the model failed with {describe(error)}") from error


def _arguments(factory: Callable[..., Any], input_shape: Shape, outputs: int, **more: Any) -> dict[str, Any]:
    offered = {"input_shape": input_shape, "num_classes": outputs, **more}
    arguments = {}
    # A metaclass, such as Flax's, hides a class's own signature behind *args.
    hidden = inspect.isclass(factory) and type(factory).__call__ is not type.__call__
    signature = inspect.signature(partial(cast(Any, factory).__init__, None) if hidden else factory)
    for name, parameter in signature.parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name in offered:
            arguments[name] = offered[name]
        elif parameter.default is parameter.empty and not variadic:
            raise InputError(
                f"The model's factory needs the argument {name!r}. Give it a default: Covey passes "
                f"only {', '.join(offered)}, to a factory that names them."
            )
    return arguments
