"""How a new run's conditions change the options that its user has left open."""

import logging
from collections import Counter

from trainer.config.condition import DEFAULT_ENCODER
from trainer.config.flags import Options
from trainer.config.run import Config
from trainer.data.image_set import ImageSet
from trainer.data.prepare import prepare
from trainer.data.sources.columns import SeveralColumnsError
from trainer.run.conditions import own_name
from trainer.run.pairs import names_a_source

logger = logging.getLogger(__name__)
FEW_VALUES, SHARE_LEFT_OPEN = 32, 0.2


def with_condition_defaults(config: Config, given: Options) -> Config:
    options, defaults = config.condition, Options()
    if options.text:
        config = config.filled({"condition.encoder": DEFAULT_ENCODER})
    elif given.get("condition.encoder"):
        logger.warning("--condition.encoder is not used without --condition.text.")
    if options.takes_image:
        defaults["eval.tune"] = ()  # the KID that it goes by does not see whether a sample is true to its input
    if not (config.dataset.label_column or config.dataset.balance or "dataset.labels" in given) and (
        options.takes_image or options.text or (options.columns and tells_the_class(config))
    ):
        # A model that is told the class learns to rely on it, and a user's input or prompt comes without one.
        defaults["dataset.labels"] = False
    config = config.updated({name: value for name, value in defaults.items() if name not in given})
    return with_other_image_column(config)


def with_upscaler_sampling(config: Config, given: Options) -> Config:
    """A few ancestral steps invent less detail, which stays nearer the truth at the same KID. See docs/steering.md."""
    is_left_open = config.sampling.sampler == "dpmpp-2m-half" and not {"sampling.sampler", "sampling.steps"} & {*given}
    return config.with_sampling({"sampler": "ddpm", "steps": 8}) if is_left_open else config


def tells_the_class(config: Config) -> bool:
    """Whether one of the attributes is, or nearly is, the class under another name."""
    images = prepare(config.data, config.image_size, config.dataset)
    if not images.classes:
        return False
    cells = images.cells([name for column in config.condition.columns if (name := own_name(images, column))])
    if name := next((name for name in cells if predicts_labels(images, cells[name])), None):
        logger.info("The column %r says what the classes say, so it takes their place.", name)
    return bool(name)


def predicts_labels(images: ImageSet, cells: list[str | None]) -> bool:
    labels = images.labels.tolist()
    likeliest = {cell: count for (cell, _), count in reversed(Counter(zip(cells, labels, strict=True)).most_common())}
    wrong, wrong_without = len(labels) - sum(likeliest.values()), len(labels) - max(Counter(labels).values())
    is_few = len(likeliest) <= max(len(images.classes) + 1, min(FEW_VALUES, len(images) // FEW_VALUES))
    return is_few and wrong <= SHARE_LEFT_OPEN * wrong_without


def with_other_image_column(config: Config) -> Config:
    """Of two columns of images, the one that --condition.image does not name is the data."""
    column = config.condition.image
    if column and not (names_a_source(column) or config.dataset.image_column):
        try:
            prepare(config.data, config.image_size, config.dataset)
        except SeveralColumnsError as error:
            if len(others := [name for name in error.columns if name != column]) != 1:
                raise
            return config.updated({"dataset.image_column": others[0]})
    return config
