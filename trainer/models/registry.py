"""Finds and builds the network that options name. A mistyped name gets one line, and a bug keeps its traceback."""

import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeGuard

from torch import nn

from trainer.errors import FROM_NETWORK, UserError
from trainer.models.network import Network, Options

DOTTED = r"(?!\d)\w+(?:\.(?!\d)\w+)*"
Constructor = Callable[..., nn.Module]


@dataclass(frozen=True)
class NetworkType:
    name: str
    constructor: Constructor

    @classmethod
    def named(cls, kind: str, target: str | None, trust_code: bool) -> "NetworkType":
        if target is None:
            module = importlib.import_module(f"trainer.models.networks.{kind}")
            (found,) = (
                each for each in vars(module).values() if is_network(each) and each.__module__ == module.__name__
            )
            return cls(kind, found)
        if not trust_code:
            raise UserError(
                f"this model's network is the code at {target!r}; pass --trust-code if you want that imported"
            )
        if "" not in sys.path:
            sys.path.insert(0, "")  # the current folder, which `python -m` would have put there
        with keeping_traceback(target):
            return cls(target, resolve(target))

    @property
    def rules(self) -> type[Network]:
        """Its sizes, checks and cost. A plain module gets the base class's."""
        return self.constructor if is_network(self.constructor) else Network

    def takes(self, option: str) -> bool:
        """Whether it is given this one of the options that networks share. A plain module is given none."""
        return is_network(self.constructor) and option in inspect.signature(self.constructor).parameters

    def build(self, shape: Options, shared: Options, own: Options) -> nn.Module:
        given = {**shape, **{name: value for name, value in shared.items() if self.takes(name) and name not in own}}
        with keeping_traceback(self.name):
            network = construct(self.name, self.constructor, given, own)
        if not isinstance(network, nn.Module):
            raise UserError(f"--model.target {self.name!r} gives a {type(network).__name__}, not a torch.nn.Module")
        return network


def is_network(value: object) -> TypeGuard[type[Network]]:
    return isinstance(value, type) and issubclass(value, Network)


@contextmanager
def keeping_traceback(target: str) -> Iterator[None]:
    try:
        yield
    except SystemExit as error:  # as when the module parses our command line
        raise RuntimeError(f"{target} called exit()") from error
    except Exception as error:
        if not isinstance(error, UserError):
            error.add_note(FROM_NETWORK)
        raise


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


def construct(target: str, network: Constructor, arguments: Options, options: Options) -> Any:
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
