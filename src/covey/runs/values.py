"""Checks one setting's value, whether it was typed as text or came typed from TOML or Python."""

import os
import types
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError

from covey.errors import InputError, unknown

_UNSET = ("", "none", "null")
Heading = Annotated[str, "may hold spaces"]


def checked(name: str, annotation: Any, value: Any) -> Any:
    forms, choices, given = list(_forms(annotation)), choices_of(annotation), value
    if isinstance(value, int) and choices and int not in forms:
        value = str(value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, str):
        value = _from_text(value.strip(), forms, choices)
    if any(get_origin(form) is tuple for form in forms) and isinstance(value, str | int | float):
        value = value if value in choices else [value]
    if isinstance(value, bool) and bool not in forms:
        raise InputError(f"{name} cannot be {str(value).lower()}: it is not a switch.")
    try:
        return TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
    except ValidationError as error:
        if choices and isinstance(value, str):
            raise unknown(name, value, choices) from None
        wishes = dict.fromkeys(problem["msg"].removeprefix("Input should ") for problem in error.errors())
        raise InputError(f"{name} cannot be {given!r}: it should {', or '.join(wishes)}.") from None


def choices_of(annotation: Any) -> list[str]:
    return [choice for form in _forms(annotation) if get_origin(form) is Literal for choice in get_args(form)]


def _from_text(text: str, forms: list[Any], choices: list[str]) -> Any:
    if (word := text.lower().replace("_", "-")) in choices:
        return word
    if word in _UNSET and type(None) in forms:
        return None
    if tuple[Heading, ...] in forms:
        items = text[1:-1] if text.startswith("[") and text.endswith("]") else text
        return [name for item in items.split(",") if (name := item.strip(" '\""))]
    if any(get_origin(form) is tuple for form in forms):
        return [item.strip("'\"") for item in text.strip("[]()").replace(",", " ").split()]
    if float in forms:
        try:
            if text.endswith("%"):
                return round(float(text[:-1]) / 100, 15)
            # Where both are allowed, 1 is a count and 1.0 is a share.
            return int(text) if int in forms and text.isdigit() else float(text)
        except ValueError:
            pass
    return text


def _forms(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Annotated:
        yield from _forms(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, types.UnionType):
        for member in get_args(annotation):
            yield from _forms(member)
    else:
        yield annotation
