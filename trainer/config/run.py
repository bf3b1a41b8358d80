"""The whole config of a run."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from trainer.config.condition import ConditionConfig
from trainer.config.dataset import DatasetConfig
from trainer.config.flags import Options, flatten, marked, validate
from trainer.config.model import DiffusionConfig, ModelConfig, SamplingConfig
from trainer.config.section import Mark, Section, Size
from trainer.config.training import (
    CheckpointConfig,
    EvalConfig,
    LogConfig,
    OptimizerConfig,
    OptimizerPlan,
    PreviewConfig,
    StopConfig,
    WandbConfig,
)

PLANNED = "planned"
"""The key under which a run's config.yaml repeats its budget, so that an edit can be told from the rest."""


def without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_folders(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [without_folders(inner) for inner in value]
    return Path(value).name if isinstance(value, str) and value.startswith(("/", "~/")) else value


def without_retired(nested: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept the step of a second warm-up among the options, and `model.options` that no network read."""
    optimizer, model = nested.get("optimizer"), nested.get("model")
    if not (isinstance(optimizer, dict) and "warmup_from" in optimizer):
        return nested
    if isinstance(model, dict) and model.get("kind") in ("unet", "blog", "dit"):
        nested = nested | {"model": model | {"options": {}}}
    return nested | {"optimizer": {name: value for name, value in optimizer.items() if name != "warmup_from"}}


class Config(Section):
    recipe: str = "default"
    """Named set of options to start from: default, blog, diffusers, latent, dit-s or dit-b."""
    data: Annotated[Annotated[str, Field(min_length=1)] | None, Mark.LOCATES, Mark.PATH, Mark.EVERYDAY] = None
    """A folder, zip, tar, array file, Parquet or Hub data set. Without it, butterflies drawn by code."""
    held_out: Annotated[Annotated[NonNegativeInt | str, Field(union_mode="left_to_right")] | None, Mark.PATH] = None
    """How many images to keep out of training to measure the model, a source of others, or split:NAME of the data."""
    size: Annotated[Size | None, Mark.INHERITED, Mark.EVERYDAY] = None
    """Image side, or height x width. By default 64, and 32 for the built-in butterflies."""
    batch: PositiveInt | None = None
    """Images in a step, over all ranks."""
    steps: Annotated[PositiveInt | None, Mark.BUDGET, Mark.EVERYDAY] = None
    """Budget in steps."""
    epochs: Annotated[PositiveFloat | None, Mark.BUDGET, Mark.EVERYDAY] = None
    """Budget in passes over the data."""
    minutes: Annotated[PositiveFloat | None, Mark.BUDGET, Mark.EVERYDAY] = None
    """Budget in minutes of training. Without any budget, the length follows from the number of images."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Fixes the first weights, the order of the images and all noise."""
    precision: Annotated[Literal["auto", "bf16", "fp16", "fp32"], Mark.EXECUTION] = "auto"
    """`auto` takes the launcher's fp16 or bf16, else bf16 where the device has it, fp16 on a T4 or V100, else fp32."""
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], Mark.UNRECORDED] = "auto"
    """`auto` takes CUDA if there is any, else the CPU. `mps` is Apple's GPU, which is first checked against the CPU."""
    out: Annotated[Annotated[str, Field(min_length=1)] | None, Mark.UNRECORDED, Mark.EVERYDAY] = None
    """The run folder. By default under runs/, named from the data, recipe and size."""
    init: Annotated[str | None, Mark.LOCATES, Mark.PATH, Mark.EVERYDAY] = None
    """Fine-tune this run, checkpoint, export or diffusers pipeline: a folder or a Hub id."""
    regularize: bool = True
    """Watch for memorising, resist it by dropout and augmentation, and hand out a checkpoint that does not copy."""
    accumulate: Annotated[PositiveInt | None, Mark.EXECUTION] = None
    """Split each rank's share of a batch into this many passes, to save memory. By default 1, or a few on a CPU."""
    compile: Annotated[bool | None, Mark.EXECUTION] = None
    """Use torch.compile. By default on a GPU only, and only if the budget is long enough to repay it."""
    cuda_graphs: Annotated[bool, Mark.EXECUTION] = False
    """Record the step once and replay it, which saves its kernel launches. Not yet run on a GPU."""
    compress_gradients: Annotated[bool, Mark.EXECUTION] = False
    """Exchange gradients between ranks in bf16, which halves the traffic."""
    deterministic: Annotated[bool, Mark.EXECUTION] = False
    """Use deterministic GPU kernels, which should make a resume bit-identical there too. Not yet run on a GPU."""
    trust_code: Annotated[bool, Mark.UNRECORDED] = False
    """Import the network that a stored model names."""
    dry_run: Annotated[bool, Mark.UNRECORDED, Mark.EVERYDAY] = False
    """Take a few steps, report the speed, memory, time and disk of the whole run, and leave no run behind."""
    self_test: Annotated[bool, Mark.UNRECORDED] = False
    """Check that the launch's ranks agree and resume, measure how they scale, and leave no run behind."""
    profile: Annotated[NonNegativeInt, Mark.UNRECORDED] = 0
    """Write a profiler trace of this many steps into the run's traces/ folder."""

    dataset: DatasetConfig = DatasetConfig()
    condition: ConditionConfig = ConditionConfig()
    model: ModelConfig = ModelConfig()
    diffusion: DiffusionConfig = DiffusionConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    sampling: Annotated[SamplingConfig, Mark.WATCHING] = SamplingConfig()
    checkpoint: Annotated[CheckpointConfig, Mark.WATCHING] = CheckpointConfig()
    log: Annotated[LogConfig, Mark.WATCHING] = LogConfig()
    preview: Annotated[PreviewConfig, Mark.WATCHING] = PreviewConfig()
    eval: Annotated[EvalConfig, Mark.WATCHING] = EvalConfig()
    stop: Annotated[StopConfig, Mark.UNRECORDED] = StopConfig()
    wandb: Annotated[WandbConfig, Mark.WATCHING] = WandbConfig()

    @model_validator(mode="after")
    def _names_its_network(self) -> Self:
        if (self.model.kind == "custom") != (self.model.target is not None):
            raise ValueError("--model.target and --model.kind custom go together")
        return self

    @model_validator(mode="after")
    def _can_be_shrunk(self) -> Self:
        if (factor := self.condition.upscale) and self.size and any(side % factor for side in self.size):
            raise ValueError(f"--condition.upscale {factor} needs a --size whose sides are multiples of {factor}")
        return self

    @property
    def image_size(self) -> tuple[int, int]:
        return self.size or ((64, 64) if self.data else (32, 32))

    @property
    def channels(self) -> int:
        """Once the data has settled them."""
        return self.dataset.channels or 3

    @classmethod
    def stored(cls, nested: dict[str, Any]) -> "Config":
        """The way back from `recorded` and `shareable`."""
        options = {name: value for name, value in nested.items() if name != PLANNED}
        return validate(cls, flatten(without_retired(options), cls))

    @property
    def budget(self) -> Options:
        return {unit: getattr(self, unit) for unit in BUDGETS}

    @property
    def is_steered(self) -> bool:
        """Whether measured copying sets the regularisation."""
        return self.model.dropout == "auto" or self.diffusion.is_steered

    @property
    def shares_previews(self) -> bool:
        """Those of a model that is given an image show the user's own."""
        return self.wandb.upload_data or not self.condition.takes_image

    def options(self) -> Options:
        return flatten(self.model_dump(mode="json"), Config)

    def updated(self, options: Options) -> Self:
        return validate(type(self), self.options() | options)

    def with_sampling(self, options: Options) -> Self:
        return self.updated({f"sampling.{name}": value for name, value in options.items()}) if options else self

    def filled(self, options: Options) -> Self:
        """Sets only those options that have no value yet."""
        current = self.options()
        return self.updated({name: value for name, value in options.items() if current[name] is None})

    def recorded(self) -> dict[str, Any]:
        """What a run stores: everything but the options that belong to one launch."""
        return self.model_dump(
            mode="json", exclude={name.partition(".")[0] for name in marked(Config, Mark.UNRECORDED)}
        )

    def as_file(self) -> dict[str, Any]:
        return self.recorded() | {PLANNED: self.budget}

    def shareable(self) -> dict[str, Any]:
        """What may leave the machine: each local path is cut to its last name, and the W&B account is left out."""
        shared = without_folders({name: value for name, value in self.recorded().items() if name != "wandb"})
        shared["condition"]["attributes"] = self.condition.attributes  # a category is no path, whatever it looks like
        return shared

    def tracked(self) -> dict[str, Any]:
        """For W&B and MLflow. A column's values are cells of the user's table, which only the model needs."""
        return self.updated({"condition.attributes": {}}).shareable()


class Plan(Config):
    """A config with its open options settled. Only the steps of a budget in minutes are left, until they are timed."""

    size: Size
    batch: PositiveInt
    optimizer: OptimizerPlan


BUDGETS, PATH_OPTIONS, FOUND_OPTIONS = (marked(Config, mark) for mark in (Mark.BUDGET, Mark.PATH, Mark.FOUND))
