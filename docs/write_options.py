"""Rewrites options.md from the config: python -m docs.write_options"""

from pathlib import Path

from trainer.config.flags import choices, describe_default, fields, flag
from trainer.config.run import FOUND_OPTIONS, Config

PAGE = Path(__file__).with_name("options.md")
INTRODUCTION = """# Options

The options of `imago train` and `trainer/train.py`. A recipe comes first, then `--config FILE`, then the flags. In a
file, sections nest (`log: {every: 10}`) or keep their dot (`log.every: 10`). Where no default is shown, the option is
unset or [derived](recipes.md#what-is-derived). `python -m docs.write_options` writes this page.

| option | default | meaning |
| --- | --- | --- |
"""


def page() -> str:
    rows = []
    for name, field in fields(Config):
        if name in FOUND_OPTIONS:
            continue
        allowed = ", ".join(f"`{choice}`" for choice in choices(field.annotation) if choice not in ("on", "off"))
        meaning = " ".join(field.description.split()) + f" One of {allowed}." * bool(allowed)
        rows.append(f"| `{flag(name)}` | {describe_default(field)} | {meaning} |\n")
    return INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
