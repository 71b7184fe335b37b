"""Checks a request against an official SDK's type. Unlike the SDKs, it refuses unknown keys."""

import collections.abc
import types
from functools import cache
from typing import Annotated, Any, Literal, Required, Union, get_args, get_origin

from typing_extensions import NotRequired, get_type_hints, is_typeddict  # noqa: UP035


@cache
def _fields(kind):
    return get_type_hints(kind, include_extras=True)


def problems(value, kind, path="body"):
    """Every way in which `value` is not a `kind`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in (object, Any):
        return []
    if origin in (Annotated, Required, NotRequired):
        return problems(value, arguments[0], path)
    if origin in (Union, types.UnionType):
        return min((problems(value, option, path) for option in arguments), key=len)
    if origin is Literal:
        fits = any(value == option and type(value) is type(option) for option in arguments)
    elif is_typeddict(kind):
        if isinstance(value, dict):
            return _object_problems(value, _fields(kind), path)
        fits = False
    elif origin in (dict, collections.abc.Mapping):
        if isinstance(value, dict):
            return [p for k, v in value.items() for p in problems(v, arguments[1], f"{path}.{k}")]
        fits = False
    elif origin is not None:  # the SDKs' several kinds of list
        if isinstance(value, list):
            return [p for v in value for p in problems(v, arguments[0], f"{path}[]")]
        fits = False
    else:
        fits = type(value) is kind or (kind is float and type(value) is int)
    return [] if fits else [f"{path} cannot be {value!r}"]


def _object_problems(value, fields, path):
    found = [f"{path}.{key} is unknown" for key in value if key not in fields]
    for key, kind in fields.items():
        if key in value:
            found += problems(value[key], kind, f"{path}.{key}")
        elif get_origin(kind) is Required:
            found.append(f"{path}.{key} is missing")
    return found
