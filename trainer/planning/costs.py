"""What previews, evaluations and checks cost, counted in passes of the network over one image.

A training step takes three for each image of a rank.
"""

import math

from trainer.config.flags import Options
from trainer.config.run import Plan
from trainer.evaluation.copies import MOST_IMAGES_IN_MEMORY, SIDE
from trainer.evaluation.features import dinov2_side
from trainer.planning.sizing import Workload, step_seconds
from trainer.sampling.conditions import takes_guidance
from trainer.sampling.pipeline import sampling_batch

MOST_CHECK_STEPS = 50  # of a sampler
MOST_REFERENCE_IMAGES = 1024
ERROR_CALLS = 3 * 6  # three sets of weights or images, at six noise levels
DINOV2_LOADING_SECONDS = 5
DINOV2_FLOPS = {112: 2.5e9, 224: 10e9}  # by its side
GUIDED_SHARE = 0.6  # of a sampler's steps
DECODER_FLOPS_PER_PIXEL = 1e7  # of Stable Diffusion's autoencoder
EAGER_CALL_SECONDS = 0.004  # an estimate for a GPU, however small the network is
# Measured on one core: the KID and recall of a sample, and the pixels that are read and shrunk in a second.
SCORING_SECONDS, SEARCHED_BYTES_PER_SECOND = 4e-4, 1e9
# The search for copies compares a sample with each image and aligns it with a few. A GPU waits for the launches.
COMPARING_FLOPS, ALIGNING_FLOPS, SEARCH_SECONDS = 5e4, 1.5e8, 0.05


def step_cost(config: Plan, workload: Workload) -> float:
    return 3 * config.batch / workload.ranks


def cost_of_seconds(config: Plan, workload: Workload, seconds: float) -> float:
    return seconds / step_seconds(config, workload) * step_cost(config, workload)


def cost_of_flops(config: Plan, workload: Workload, flops: float) -> float:
    """On one rank, while the others wait."""
    return cost_of_seconds(config, workload, flops * workload.ranks / workload.flops)


def gpu_overhead(config: Plan, workload: Workload, seconds: float) -> float:
    return cost_of_seconds(config, workload, seconds) if workload.on_gpu else 0


def passes_per_call(config: Plan, workload: Workload, count: int) -> float:
    return max(count, gpu_overhead(config, workload, EAGER_CALL_SECONDS)) if count else 0


def largest_share(workload: Workload, count: int) -> int:
    """Of so many samples, which ranks take in whole batches."""
    size = sampling_batch("cuda" if workload.on_gpu else "cpu", workload.shape)
    rounds, rest = divmod(count, size * workload.ranks)
    return rounds * size + min(size, rest)


def preview_cost(config: Plan, workload: Workload, count: int) -> float:
    sampling, count = config.sampling, largest_share(workload, count)
    is_guided = takes_guidance(config, workload.classes) and sampling.guidance != 1
    passes = 1 + is_guided + GUIDED_SHARE * (sampling.autoguidance != 1)
    calls = sampling.steps * passes * (1 + (sampling.sampler == "heun"))
    decoding = DECODER_FLOPS_PER_PIXEL * math.prod(config.image_size) if config.model.autoencoder else 0
    return calls * passes_per_call(config, workload, count) + cost_of_flops(config, workload, count * decoding)


def check_sampling(config: Plan) -> Options:
    """Copies are sought in what users will draw, since fewer steps hide half of them. Only a slow sampler gives way."""
    return {"sampler": "dpmpp-2m-sde", "steps": 24} if config.sampling.steps > MOST_CHECK_STEPS else {}


def drawing_cost(config: Plan, workload: Workload, count: int) -> float:
    return preview_cost(config.with_sampling(check_sampling(config)), workload, count)


def is_searched_quickly(workload: Workload) -> bool:
    """A search of a larger set costs many steps, and it is not copied in a few passes."""
    return workload.distinct_images <= MOST_IMAGES_IN_MEMORY


def search_cost(config: Plan, workload: Workload, count: int) -> float:
    if not count:
        return 0
    images, pixels = workload.distinct_images, math.prod(config.image_size)
    share = min(1, pixels / SIDE**2)
    read = images * config.channels * (share * SIDE**2 if is_searched_quickly(workload) else pixels)
    seconds = read / SEARCHED_BYTES_PER_SECOND + SEARCH_SECONDS * workload.on_gpu
    flops = count * share * (images * COMPARING_FLOPS + ALIGNING_FLOPS)
    return cost_of_seconds(config, workload, seconds) + cost_of_flops(config, workload, flops)


def check_cost(config: Plan, workload: Workload, count: int) -> float:
    return drawing_cost(config, workload, count) + search_cost(config, workload, count)


def evaluation_cost(config: Plan, workload: Workload, count: int) -> float:
    errors = math.ceil(ERROR_CALLS / workload.ranks) * passes_per_call(config, workload, count)
    is_searched = is_searched_quickly(workload) and not config.condition.takes_image
    return errors + (check_cost(config, workload, count) if is_searched else 0)


def features_cost(config: Plan, workload: Workload, count: int) -> float:
    return cost_of_flops(config, workload, count * DINOV2_FLOPS[dinov2_side(config.image_size)])


def scoring_cost(config: Plan, workload: Workload, count: int) -> float:
    return features_cost(config, workload, count) + cost_of_seconds(config, workload, count * SCORING_SECONDS)


def reference_count(workload: Workload, samples: int) -> int:
    """Of the training images that so many samples are scored against."""
    return min(workload.distinct_images, MOST_REFERENCE_IMAGES, 2 * samples)


def setup_cost(config: Plan, workload: Workload, count: int) -> float:
    """Of loading the feature network, and of the real images' features."""
    loading = cost_of_seconds(config, workload, DINOV2_LOADING_SECONDS)
    return loading + features_cost(config, workload, reference_count(workload, count))


def quality_cost(config: Plan, workload: Workload, count: int) -> float:
    return drawing_cost(config, workload, count) + scoring_cost(config, workload, count)
