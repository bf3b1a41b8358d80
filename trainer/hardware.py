"""What the machine can do, and the settings that get the most from it."""

import ctypes
import logging
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from trainer.errors import RankError, UserError
from trainer.launcher import has_launchers_default_threads
from trainer.text import counted

logger = logging.getLogger(__name__)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
TURING_WITHOUT_TENSOR_CORES = re.compile(r"GTX 16|\bMX\d|\bT\d{3}")  # such as the GTX 1660, MX450 and T1000


def default_device(asked: str = "auto") -> torch.device:
    wants_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    if asked == "auto":
        asked = "cuda" if torch.cuda.is_available() and not wants_cpu else "cpu"
    elif asked != "cpu" and wants_cpu:
        raise UserError(f"--device {asked} contradicts the launcher, whose --cpu or saved config asks for the CPU")
    elif not torch.get_device_module(asked).is_available():
        raise UserError(f"--device {asked} was asked for, but torch {torch.__version__} finds no such GPU here")
    if asked == "mps" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("--device mps takes one rank; launch with --num_processes 1")
    return torch.device(asked)


def global_generator(device: torch.device) -> torch.Generator:
    if device.type == "mps":
        return torch.mps._get_default_mps_generator()
    return torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def has_fp16_tensor_cores(device: torch.device) -> bool:
    """Without them fp16 gains little, and some cards give NaNs in it."""
    if device.type != "cuda":
        return False
    gpu = torch.cuda.get_device_properties(device)
    return gpu.major >= 7 and not TURING_WITHOUT_TENSOR_CORES.search(gpu.name)


def resolved_precision(asked: str, device: torch.device) -> str:
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if asked == "fp16" and device.type == "cpu":
        raise UserError("--precision fp16 needs a GPU; on a CPU use bf16 or fp32")
    if asked != "auto":
        return asked
    if launched == "fp16" and device.type == "cpu":
        logger.warning("The launcher asks for fp16, which a CPU cannot train in; ignoring that.")
    elif launched in ("fp16", "bf16"):
        return launched
    return "bf16" if has_native_bf16(device) else "fp16" if has_fp16_tensor_cores(device) else "fp32"


def suits(precision: str, device: torch.device) -> bool:
    """Whether a precision that a run recorded elsewhere is still sensible here."""
    return precision != "fp16" if device.type == "cpu" else precision != "bf16" or has_native_bf16(device)


def tune(device: torch.device, deterministic: bool = False) -> None:
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = not deterministic
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        return
    keep_freed_memory()
    if has_launchers_default_threads():
        cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
        if hasattr(os, "sched_getaffinity"):  # which macOS lacks
            cores = min(cores, len(os.sched_getaffinity(0)))
        torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def keep_freed_memory() -> None:
    """Otherwise every large activation on a CPU goes back to the kernel, and returns page by page in the next pass."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(M_MMAP_MAX, 0)


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        is_told = "can't allocate memory" in str(error) or "MPS backend out of memory" in str(error)
        if is_told or isinstance(error, torch.OutOfMemoryError | MemoryError):
            raise RankError(f"out of memory while {advice}") from None
        raise


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if platform.system() == "Linux":  # where getrusage would count the parent's peak too
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    import resource  # which Windows lacks

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def nominal_flops(device: torch.device, precision: str) -> float:
    """What one rank roughly sustains on the lean U-Net. It picks a network for --minutes; real steps are then timed."""
    if device.type == "cuda":
        multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        return multiprocessors * (0.2e12 if precision == "fp32" else 0.6e12)
    return torch.get_num_threads() * (120e9 if precision == "bf16" and has_native_bf16(device) else 50e9)


def gpu_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def launch_flops(device: torch.device, precision: str) -> float:
    """The arithmetic that a GPU does in large matrix products while the host launches one, in about 10 µs."""
    return 10e-6 * nominal_flops(device, precision) if device.type == "cuda" else 0


def describe(device: torch.device, ranks: int) -> str:
    if device.type == "mps":
        return "Apple GPU"
    each = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"CPU ({counted(torch.get_num_threads(), 'thread')})"
    )
    return each if ranks == 1 else f"{ranks} ranks, each: {each}"
