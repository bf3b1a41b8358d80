"""Builds a user's own network. A mistyped option gets one line, and a bug in their code keeps its traceback."""

import importlib
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from torch import nn

from trainer.config.run import Config
from trainer.errors import FROM_NETWORK, UserError

DOTTED = r"(?!\d)\w+(?:\.(?!\d)\w+)*"


def build_custom_network(config: Config, **arguments: int) -> nn.Module:
    target = config.model.target
    assert target
    if not config.trust_code:
        raise UserError(f"this model's network is the code at {target!r}; pass --trust-code if you want that imported")
    sys.path.insert(0, "")  # the current folder, which `python -m` would have put there
    try:
        network = construct(target, resolve(target), arguments, config.model.options)
    except SystemExit as error:  # as when the module parses our command line
        raise RuntimeError(f"{target} called exit()") from error
    except Exception as error:
        if not isinstance(error, UserError):
            error.add_note(FROM_NETWORK)
        raise
    if not isinstance(network, nn.Module):
        raise UserError(f"--model.target {target!r} gives a {type(network).__name__}, not a torch.nn.Module")
    return network


def mistyped(target: str, reason: object) -> UserError:
    return UserError(f"cannot build --model.target {target!r}: {reason}")


def resolve(target: str) -> Any:
    """`package.module:Name` or `package.module.Name`. pkgutil's resolve_name hides a module's own ImportError."""
    if not re.fullmatch(rf"{DOTTED}(:{DOTTED})?", target):
        raise mistyped(target, "expected an import path such as my_package.networks:Tiny")
    path, colon, attributes = target.partition(":")
    modules, names = path.split("."), attributes.split(".") if colon else []
    for depth in range(1, len(modules) + 1):
        name = ".".join(modules[:depth])
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name != name:  # the module is there, and something that it imports is not
                raise
            if colon or depth == 1:
                raise mistyped(target, error) from None
            names = modules[depth - 1 :]
            break
    try:
        return reduce(getattr, names, module)
    except AttributeError as error:
        if error.name not in (None, *names):  # met while a lazy module was importing
            raise
        raise mistyped(target, error) from None


def construct(
    target: str, network: Callable[..., Any], arguments: Mapping[str, int], options: Mapping[str, Any]
) -> Any:
    if repeated := arguments.keys() & options.keys():
        raise mistyped(target, f"--model.options cannot set {', '.join(sorted(repeated))}")
    try:
        inspect.signature(network, follow_wrapped=False).bind(**arguments, **options)
    except (TypeError, ValueError) as error:
        raise mistyped(target, error) from None
    try:
        return network(**arguments, **options)
    except TypeError as error:
        # A constructor that takes **options passes a mistyped one on to its base class.
        if any(f"unexpected keyword argument {name!r}" in str(error) for name in options):
            raise mistyped(target, error) from None
        raise
