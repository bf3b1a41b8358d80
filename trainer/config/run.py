"""The whole config of a run."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from trainer.config.dataset import DatasetConfig
from trainer.config.flags import Options, flatten, validate
from trainer.config.model import DiffusionConfig, ModelConfig, SamplingConfig
from trainer.config.section import Section, Size
from trainer.config.training import (
    CheckpointConfig,
    EvalConfig,
    LogConfig,
    OptimizerConfig,
    PreviewConfig,
    StopConfig,
    WandbConfig,
)

BUDGETS = ("steps", "epochs", "minutes")
PATH_OPTIONS = ("data", "held_out", "init", "model.autoencoder")
UNRECORDED = ("out", "stop", "trust_code", "dry_run", "self_test", "profile")


def without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_folders(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [without_folders(inner) for inner in value]
    return Path(value).name if isinstance(value, str) and value.startswith(("/", "~/")) else value


def without_retired(nested: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept the step of a second warm-up among the options. It is training state, which a checkpoint holds."""
    if not isinstance(optimizer := nested.get("optimizer"), dict):
        return nested
    return nested | {"optimizer": {name: value for name, value in optimizer.items() if name != "warmup_from"}}


class Config(Section):
    recipe: str = "default"
    """Named set of options to start from: default, blog, diffusers, latent, dit-s or dit-b."""
    data: Annotated[str, Field(min_length=1)] | None = None
    """A folder, zip, Parquet, WebDataset or Hub data set. Without it, butterflies drawn by code."""
    held_out: Annotated[NonNegativeInt | str, Field(union_mode="left_to_right")] | None = None
    """How many images to keep out of training, or a source of other images, for measuring the model."""
    size: Size | None = None
    """Image side, or height x width. By default 64, and 32 for the built-in butterflies."""
    batch: PositiveInt | None = None
    """Images in a step, over all ranks."""
    steps: PositiveInt | None = None
    """Budget in steps."""
    epochs: PositiveFloat | None = None
    """Budget in passes over the data."""
    minutes: PositiveFloat | None = None
    """Budget in minutes of training. Without any budget, the length follows from the number of images."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Fixes the first weights, the order of the images and all noise."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """`auto` takes the launcher's fp16 or bf16, else bf16 where the hardware has it, else fp32."""
    out: Annotated[str, Field(min_length=1)] | None = None
    """The run folder. By default under runs/, named from the data, recipe and size."""
    init: str | None = None
    """Fine-tune this run, checkpoint, export or diffusers pipeline: a folder or a Hub id."""
    regularize: bool = True
    """Watch for memorising, resist it by dropout and augmentation, and hand out a checkpoint that does not copy."""
    accumulate: PositiveInt | None = None
    """Split each rank's share of a batch into this many passes, to save memory. By default 1, or a few on a CPU."""
    compile: bool | None = None
    """Use torch.compile. By default on a GPU only."""
    cuda_graphs: bool = False
    """Replay the compiled network as CUDA graphs, which saves kernel launches. Not yet run on a GPU."""
    compress_gradients: bool = False
    """Exchange gradients between ranks in bf16, which halves the traffic."""
    deterministic: bool = False
    """Use deterministic GPU kernels, so that a resumed run is bit-identical there too."""
    trust_code: bool = False
    """Import the network that a stored model names."""
    dry_run: bool = False
    """Take a few steps, report the speed, memory, time and disk of the whole run, and leave no run behind."""
    self_test: bool = False
    """Check that the launch's ranks agree and resume, measure how they scale, and leave no run behind."""
    profile: NonNegativeInt = 0
    """Write a profiler trace of this many steps into the run's traces/ folder."""

    dataset: DatasetConfig = DatasetConfig()
    model: ModelConfig = ModelConfig()
    diffusion: DiffusionConfig = DiffusionConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    sampling: SamplingConfig = SamplingConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    preview: PreviewConfig = PreviewConfig()
    eval: EvalConfig = EvalConfig()
    stop: StopConfig = StopConfig()
    wandb: WandbConfig = WandbConfig()

    @model_validator(mode="after")
    def _names_its_network(self) -> Self:
        if (self.model.kind == "custom") != (self.model.target is not None):
            raise ValueError("--model.target and --model.kind custom go together")
        return self

    @property
    def image_size(self) -> tuple[int, int]:
        return self.size or ((64, 64) if self.data else (32, 32))

    @classmethod
    def stored(cls, nested: dict[str, Any]) -> "Config":
        """The way back from `recorded` and `shareable`."""
        return validate(cls, flatten(without_retired(nested), cls))

    @property
    def budget(self) -> Options:
        return {unit: getattr(self, unit) for unit in BUDGETS}

    @property
    def is_steered(self) -> bool:
        """Whether measured copying sets the regularisation."""
        return "auto" in (self.model.dropout, self.diffusion.augment)

    def options(self) -> Options:
        return flatten(self.model_dump(mode="json"), Config)

    def updated(self, options: Options) -> "Config":
        return validate(Config, self.options() | options)

    def filled(self, options: Options) -> "Config":
        """Sets only those options that have no value yet."""
        current = self.options()
        return self.updated({name: value for name, value in options.items() if current[name] is None})

    def recorded(self) -> dict[str, Any]:
        """What a run stores: everything but the options that belong to one launch."""
        return self.model_dump(mode="json", exclude=set(UNRECORDED))

    def shareable(self) -> dict[str, Any]:
        """What may leave the machine: each local path is cut to its last name, and the W&B account is left out."""
        return without_folders({name: value for name, value in self.recorded().items() if name != "wandb"})
