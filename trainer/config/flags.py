"""Command-line flags made from the fields of a section, and their values read back into one."""

import argparse
import difflib
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from trainer.config.section import Mark, Section
from trainer.errors import UserError

S = TypeVar("S", bound=Section)
Options = dict[str, Any]
"""Values by dotted name, such as `{"log.every": 10}`."""
EVERYDAY = "everyday options"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every option of a section and of the sections inside it, by dotted name."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


@cache
def option_names(section: type[Section]) -> frozenset[str]:
    return frozenset(name for name, _ in fields(section))


def marked(section: type[Section], *marks: Mark) -> tuple[str, ...]:
    """The options that carry any of these marks."""
    return tuple(
        name
        for name, field in fields(section)
        if any(mark in (*field.metadata, *section.model_fields[name.partition(".")[0]].metadata) for mark in marks)
    )


def flatten(nested: Mapping[Any, Any], section: type[Section]) -> Options:
    """Dotted names from nested or dotted keys, spelled with dashes or underscores. An unknown key is an error."""
    known = option_names(section)
    flat: Options = {}
    for key, value in nested.items():
        name = str(key).strip().replace("-", "_").lower()
        if name in known:
            found = {name: value}
        elif any(option.startswith(f"{name}.") for option in known):
            if not isinstance(value, Mapping | None):
                raise UserError(f"`{key}` is a section, so it needs options under it, not the value {value!r}")
            found = flatten({f"{name}.{inner}": each for inner, each in (value or {}).items()}, section)
        else:
            close = difflib.get_close_matches(name, known, n=1)
            raise UserError(f"unknown option `{key}`" + (f"; did you mean `{close[0]}`?" if close else ""))
        if repeated := found.keys() & flat.keys():
            raise UserError(f"`{repeated.pop()}` is given twice")
        flat |= found
    return flat


def choices(annotation: Any) -> list[str]:
    if annotation is bool:
        return ["on", "off"]
    if get_origin(annotation) is Literal:
        return [str(value) for value in get_args(annotation)]
    alternatives = [choices(inner) for inner in get_args(annotation) if inner is not type(None)]
    is_open = get_origin(annotation) is Union and not all(alternatives)
    return [] if is_open else [choice for inner in alternatives for choice in inner]


def describe_default(field: FieldInfo) -> str:
    if isinstance(field.default, bool):
        return "on" if field.default else "off"
    if isinstance(field.default, tuple):
        return ",".join(map(str, field.default))
    return "" if field.default in (None, {}) else str(field.default)


def add_flags(
    parser: argparse.ArgumentParser, section: type[Section], prefix: str = "", show_defaults: bool = True
) -> None:
    """Values stay text, and absent flags stay absent, so that `validate` sees just what was typed."""
    groups: dict[str, Any] = {"": parser}
    if everyday := marked(section, Mark.EVERYDAY):
        parser.usage = "%(prog)s [OPTION ...]"  # argparse's own names every flag, which fills the first screen
        groups = {EVERYDAY: parser.add_argument_group(EVERYDAY), "": parser.add_argument_group("other options")}
    for name, field in fields(section, prefix):
        if Mark.FOUND in field.metadata:
            continue
        title, _, last = name.rpartition(".")
        title = EVERYDAY if name in everyday else title
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        allowed = choices(field.annotation)
        default = describe_default(field) if show_defaults else ""
        description = f"{field.description} [{default}]" if default else str(field.description)
        groups[title].add_argument(
            *dict.fromkeys([flag(name), f"--{name}"]),
            dest=name,
            default=argparse.SUPPRESS,
            metavar="|".join(allowed) or last.upper(),
            help=" ".join(description.split()).replace("%", "%%"),
            **({"nargs": "?", "const": "on"} if allowed == ["on", "off"] else {}),
        )


def given_flags(arguments: argparse.Namespace, section: type[Section], prefix: str = "") -> Options:
    given = vars(arguments)
    return {name: given[name] for name, _ in fields(section, prefix) if name in given}


def validate(section: type[S], options: Mapping[str, Any], prefix: str = "") -> S:
    nested: dict[str, Any] = {}
    for name, value in options.items():
        title, _, last = name.removeprefix(prefix).rpartition(".")
        (nested.setdefault(title, {}) if title else nested)[last] = value
    try:
        return section.model_validate(nested)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        location = prefix + ".".join(map(str, problem["loc"])) + "."
        culprits = [f"{flag(name)} {value!r}: " for name, value in options.items() if location.startswith(f"{name}.")]
        raise UserError("".join(culprits) + reason) from None


def read_flags(arguments: argparse.Namespace, section: type[S], prefix: str = "") -> S:
    return validate(section, given_flags(arguments, section, prefix), prefix)
