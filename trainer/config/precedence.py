"""From a recipe, a file and flags, in rising precedence, to one config and the folder that it trains in."""

import os
import re
from importlib.resources import files
from pathlib import Path

from ruamel.yaml import YAML, YAMLError

from trainer.config.flags import Options, flag, flatten, validate
from trainer.config.run import BUDGETS, FOUND_OPTIONS, PATH_OPTIONS, PLANNED, Config, without_retired
from trainer.config.section import format_size
from trainer.errors import UserError
from trainer.files import expanded
from trainer.text import without_secrets

RECIPES = {path.name.removesuffix(".yaml"): path for path in (files("trainer") / "recipes").iterdir()}


def read_yaml(path: Path) -> Options:
    try:
        # Unlike PyYAML, this parser refuses a repeated key. From bytes it reads UTF-8 and UTF-16, BOM or not.
        content = YAML(typ="safe").load(path.read_bytes())
        if not isinstance(content, dict | None):
            raise UserError("expected lines of the form `option: value`")
        planned = content.pop(PLANNED, None) if content else None
        options = flatten(current := without_retired(content or {}), Config)
        if content and (planned or current != content):
            options.setdefault("sampling.autoguidance", 1)  # a run's own config from before format 3
        if isinstance(planned, dict):
            return options | as_edited(options, planned)
        if options.get("epochs") and options.get("minutes"):
            raise UserError("give one budget, not epochs and minutes")
        return options
    except (OSError, YAMLError, UserError) as error:
        raise UserError(f"cannot read the config {path}: {error}") from None


def as_edited(options: Options, planned: Options) -> Options:
    """The budget of a run's config.yaml: the value that someone has edited, or else what the run was asked for."""
    edited = {unit: options[unit] for unit in BUDGETS if options.get(unit) not in (None, planned.get(unit))}
    if len(edited) > 1:
        raise UserError(f"give one budget, not {' and '.join(edited)}")
    if edited:
        return dict.fromkeys(BUDGETS) | edited
    return {"steps": None} if options.get("epochs") and not options.get("minutes") else {}


def asked_for(budget: Options) -> Options:
    """Without the steps, where they only follow from epochs or minutes. With both of those, the first to end counts."""
    return {unit: budget[unit] for unit in ("epochs", "minutes") if budget.get(unit)} or {"steps": budget.get("steps")}


def overlaid(lower: Options, upper: Options) -> Options:
    """A budget replaces the one below it, whatever its unit."""
    if any(upper.get(name) is not None for name in BUDGETS):
        lower = lower | dict.fromkeys(BUDGETS)
    return lower | upper


def given_options(flags: Options, file: Path | None) -> Options:
    """What the user asked for, validated, with local paths made absolute so that a run continues from anywhere."""
    if len(budgets := [flag(name) for name in BUDGETS if name in flags]) > 1:
        raise UserError(f"give one budget, not {' and '.join(budgets)}")
    given = overlaid(read_yaml(file) if file else {}, flags)
    if given.get("model.target"):
        given.setdefault("model.kind", "custom")
    for name in PATH_OPTIONS:
        if isinstance(source := given.get(name), str) and source and not (name == "held_out" and source.isdigit()):
            path = expanded(source)
            given[name] = os.path.abspath(path) if os.path.exists(path) else without_secrets(source)  # noqa: PTH100, PTH110
    normalised = new_config(given).options()
    return {name: normalised[name] for name in given if name not in FOUND_OPTIONS}


def recipe_options(name: str) -> Options:
    if name not in RECIPES:
        raise UserError(f"there is no recipe {name!r}; choose from {', '.join(sorted(RECIPES))}")
    return read_yaml(Path(str(RECIPES[name])))


def new_config(given: Options, inherited: Options | None = None) -> Config:
    """`inherited` holds the options of a model to fine-tune, which outrank the recipe."""
    recipe = recipe_options(str(given.get("recipe", "default")))
    return validate(Config, overlaid(recipe | (inherited or {}), given))


def run_path(config: Config) -> Path:
    if config.out:
        return expanded(config.out)
    size = f"from-{Path(config.init).name}" if config.init and not config.size else format_size(config.image_size)
    name = f"{Path(config.data or 'drawn-butterflies').name}-{config.recipe}-{size}"
    return Path("runs", re.sub(r"[^\w.-]+", "-", name).strip("-."))
