"""Describes what users can call, one line a name. Only a stored name depends on a module's path."""

import ast
import dataclasses
import enum
import inspect
import sys
import textwrap
import typing
from functools import cache, cached_property

from pydantic import BaseModel

from retinue.blackboard import values

PROTOCOLS = {
    f"__{name}__"
    for name in (
        *("aenter", "aexit", "aiter", "anext", "enter", "exit", "iter", "next", "await"),
        *("call", "contains", "getitem", "setitem", "delitem", "len", "bool", "add", "or"),
    )
}


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "retinue"


def source_of(value):
    """A default as an expression, or `...` for one that only stands for "not given"."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return source_of(value.value)
    if isinstance(value, type):
        return value.__name__
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        fields = {name: getattr(value, name) for name in names}
        usual = {name: each.default for name, each in inspect.signature(kind).parameters.items()}
        given = [f"{k}={source_of(v)}" for k, v in fields.items() if k in usual and v != usual[k]]
        return f"{kind.__name__}({', '.join(given)})"
    # A marked default is still its number.
    if isinstance(value, int | float) and repr(value).replace(".", "").isdigit():
        return repr(value)
    if kind.__module__ in ("builtins", "decimal") and "<" not in repr(value):
        return repr(value)
    return "..."


class _Source(str):
    __repr__ = str.__str__


def signature_of(function, *, is_bound=False):
    parameters = list(inspect.signature(function).parameters.values())[is_bound:]
    bare = [
        each.replace(
            annotation=each.empty,
            default=each.empty if each.default is each.empty else _Source(source_of(each.default)),
        )
        for each in parameters
    ]
    if (
        bare
        and bare[-1].kind is bare[-1].VAR_KEYWORD
        and (names := _options_of(function, parameters[-1]))
    ):
        bare[-1:] = [
            inspect.Parameter(name, bare[-1].KEYWORD_ONLY, default=_Source("...")) for name in names
        ]
    return str(inspect.Signature(bare))


def _options_of(function, rest):
    """The keywords that `**options: Unpack[...]` stands for."""
    module = (function.__init__ if inspect.isclass(function) else function).__module__
    hint = rest.annotation
    hint = eval(hint, _names_in(module)) if isinstance(hint, str) else hint
    if typing.get_origin(hint) is typing.Unpack:
        (options,) = typing.get_args(hint)
        return sorted((typing.get_origin(options) or options).__annotations__)
    return []


def describe_function(function, *, is_bound=False):
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    return f"{'async ' * is_async}def{signature_of(function, is_bound=is_bound)}"


def attributes_of(kind):
    """Fields and whatever `__init__` sets, each with its annotation and that one's module."""
    found = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        hints = dict(inspect.get_annotations(base))
        start = vars(base).get("__init__")
        if inspect.isfunction(start) and not start.__code__.co_filename.startswith("<"):
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(start)))):
                if isinstance(node, ast.AnnAssign) and _is_set_on_self(node.target):
                    hints[node.target.attr] = ast.unparse(node.annotation)
                elif _is_set_on_self(node):
                    hints.setdefault(node.attr, None)
        found |= {name: (hint, base.__module__) for name, hint in hints.items()}
    return found


def _is_set_on_self(node):
    is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    return is_set and ast.unparse(node.value) == "self"


def members_of(kind):
    """A field may become a property, so both are an attribute."""
    if issubclass(kind, enum.Enum):
        members = {name: repr(each.value) for name, each in kind.__members__.items()}
    else:
        members = dict.fromkeys(attributes_of(kind), "attribute")
    for base in filter(is_ours, reversed(kind.__mro__)):
        for name, member in vars(base).items():
            if isinstance(member, classmethod | staticmethod):
                members[name] = f"static {describe_function(getattr(kind, name))}"
            elif inspect.isfunction(member):
                members[name] = describe_function(member, is_bound=True)
            elif not isinstance(member, enum.Enum):
                members.setdefault(name, "attribute")
    if issubclass(kind, BaseModel):
        members = {name: each for name, each in members.items() if not hasattr(BaseModel, name)}
    return {k: v for k, v in sorted(members.items()) if not k.startswith("_") or k in PROTOCOLS}


def describe_class(label, kind, exported, *, is_made_by_users):
    has_own_start = is_ours(kind.__init__) or issubclass(kind, BaseModel | tuple)
    has_signature = is_made_by_users and has_own_start and not issubclass(kind, enum.Enum)
    yield label, f"class{signature_of(kind)}" if has_signature else "class"
    for base in kind.__mro__[1:-1]:
        if base in exported or base.__module__ in ("builtins", "collections.abc"):
            yield f"{label} is {base.__name__}", "base"
    if values._is_object(kind):
        yield f"{label} is stored as", values._name(kind)
    for name, text in members_of(kind).items():
        yield f"{label}.{name}", text


@cache
def _names_in(module_name):
    """A module's globals, with those that it imports for type checkers alone."""
    module = sys.modules[module_name]
    names = dict(vars(module))
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
            exec(compile(ast.Module(node.body, []), module_name, "exec"), names)
    return names


def _classes_in(hint, names):
    hint = getattr(hint, "__forward_arg__", hint)
    if isinstance(hint, str):
        yield from _classes_in(eval(hint, names), names)
    elif (origin := typing.get_origin(hint) or hint) is not typing.Literal:
        if isinstance(origin, type) and is_ours(origin):
            yield origin
        parts = hint if isinstance(hint, list) else typing.get_args(hint)
        for part in parts[:1] if origin is typing.Annotated else parts:
            yield from _classes_in(part, names)


def handed_by(owner, name):
    """Our classes in the annotation of a field, or of what a method or property returns."""
    hint, module = attributes_of(owner).get(name, (None, None))
    if hint is None:
        member = inspect.getattr_static(owner, name)
        if isinstance(member, property | cached_property):
            member = getattr(member, "fget", None) or member.func
        hint, module = inspect.get_annotations(member)["return"], member.__module__
    return list(_classes_in(hint, _names_in(module)))


def _parameters(text):
    """Those that go by position, in order, and the kind and default of each by name."""
    found = ast.parse(f"def f{text[text.index('(') :]}: ...").body[0].args
    ordered = [*found.posonlyargs, *found.args]
    defaults = [None] * (len(ordered) - len(found.defaults)) + found.defaults + found.kw_defaults
    named = {
        each.arg: (each in found.posonlyargs, each in ordered, default and ast.unparse(default))
        for each, default in zip([*ordered, *found.kwonlyargs], defaults, strict=True)
    }
    named |= {k: (False, False, "()") for k, v in (("*", found.vararg), ("**", found.kwarg)) if v}
    return [each.arg for each in ordered], named


def still_holds(old, new):
    """Whether `new` is `old`, or adds only parameters that no existing call would notice."""
    if old == new:
        return True
    if old == "class" and new is not None:
        return new.startswith("class")
    if (
        new is None
        or "(" not in old
        or "(" not in new
        or old.partition("(")[0] != new.partition("(")[0]
    ):
        return False
    (order, named), (new_order, new_named) = _parameters(old), _parameters(new)
    return (
        (new_order if "*" in named else new_order[: len(order)]) == order
        and named.items() <= new_named.items()
        and all(default for name, (*_, default) in new_named.items() if name not in named)
    )
