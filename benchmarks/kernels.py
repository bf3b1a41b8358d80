"""The code that Inductor writes for a GPU, without one: the step's graphs are traced on the CPU and retargeted."""

import re
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface, caching_worker_current_devices
from torch._dynamo.device_interface import caching_worker_device_properties as known_properties
from torch._inductor import compile_fx
from torch._inductor.codecache import PyCodeCache
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._triton import has_triton

from benchmarks.fake_cuda import properties_of

CUDA = torch.device("cuda", 0)


class Recorder:
    """Takes Inductor's place. It keeps each graph and answers for it with constants, which leaves the host's time."""

    def __init__(self) -> None:
        self.graphs: list[tuple[torch.fx.GraphModule, bool]] = []
        self.seconds = self.seconds_in_calls = 0.0
        """In the graphs' place; and with torch's guards, wrappers and autograd around them."""
        self.real_compile = torch.compile

    def compile(self, function, options, **others):
        backend = partial(compile_fx.compile_fx, inner_compile=self.record)
        return self.timed(self.real_compile(function, backend=backend, fullgraph=True, **others))

    def timed(self, function):
        def call(*arguments, **keywords):
            started = time.thread_time()
            result = function(*arguments, **keywords)
            self.seconds_in_calls += time.thread_time() - started
            return result

        return call

    def record(self, graph: torch.fx.GraphModule, inputs, is_backward=False, **others):
        self.graphs.append((graph, is_backward))
        values = [node and node.meta["val"] for node in graph.graph.output_node().args[0]]

        def constants() -> list:
            return [
                v if v is None else torch.empty_strided(v.shape, v.stride(), dtype=v.dtype).fill_(1) for v in values
            ]

        results = []

        def run(arguments: list) -> list:
            started = time.thread_time()
            results[:] = results or constants()
            arguments.clear()
            aliases = [each if each is None else each.detach() for each in results]
            self.seconds += time.thread_time() - started
            return aliases

        run._boxed_call = True
        return run


class WrittenError(Exception):
    """Ends a compilation once its code is written."""


@contextmanager
def targeting(gpu: str):
    properties = SimpleNamespace(
        **vars(properties_of(gpu)),
        regs_per_multiprocessor=2**16,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        gcnArchName="",
        shared_memory_per_block_optin=2**16,
        L2_cache_size=2**22,
    )
    answers = {
        "torch.cuda.get_device_properties": properties,
        "torch.cuda.get_device_capability": (properties.major, properties.minor),
        "torch.cuda.current_device": 0,
        "torch.utils._triton.triton_hash_with_backend": "",
        "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": None,
    }
    interface = {"get_device_properties": properties, "is_available": True, "current_device": 0}
    interface["is_bf16_supported"] = properties.major >= 8
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(name, return_value=answer))
        for name, answer in interface.items():
            stack.enter_context(mock.patch.object(CudaInterface, name, return_value=answer))
        stack.enter_context(mock.patch.dict(known_properties, cuda=[properties]))
        stack.enter_context(mock.patch.dict(caching_worker_current_devices, cuda=0))
        stack.enter_context(mock.patch("torch._C._conv_determine_backend_memory_format", cudnn_layout))
        stack.enter_context(torch._inductor.config.patch(fx_graph_cache=False))
        has_triton.cache_clear()
        yield
    has_triton.cache_clear()


def cudnn_layout(input: torch.Tensor, weight: torch.Tensor, backend: object) -> torch.memory_format:
    is_last = torch.channels_last in map(suggest_memory_format, (input, weight))
    return torch.channels_last if is_last else torch.contiguous_format


def code_of(graph: torch.fx.GraphModule, is_backward: bool) -> str:
    for node in graph.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", CUDA)
    view_to_reshape(graph)  # attention's result has other strides there
    graph.recompile()
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())

    def write(lowering: GraphLowering) -> None:
        written.append(lowering.codegen()[0].value)
        raise WrittenError

    written: list[str] = []
    with mode, V.set_fake_mode(mode), torch._guards.tracing(torch._guards.TracingContext(mode)):
        values = (node.meta["val"] for node in graph.graph.find_nodes(op="placeholder"))
        inputs = [torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=CUDA) for each in values]
        # Again, because some operators are taken apart only for a GPU.
        graph = make_fx(graph, select_decomp_table())(*inputs)
        try:
            with mock.patch.object(GraphLowering, "compile_to_module", write):
                compile_fx.compile_fx_inner(graph, inputs, is_backward=is_backward)
        except Exception:
            if not written:
                raise
    return written[0]


def launches_in(code: str) -> int:
    """Triton's kernels, and one for each call of a library, though that may launch several."""
    return len(re.findall(r"^\s+(?:buf\d+ = )?(?:triton_\w+\.run\(|extern_kernels\.|torch\.ops\.aten\.)", code, re.M))


def build(code: str) -> int:
    """Has Triton and ptxas compile each kernel, and returns how many there are."""
    sources = re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)''', device_str", code, re.S)
    for name, source in sources:
        kernel = getattr(PyCodeCache.load(source), name)
        kernel._precompile_config(kernel.configs[0])
    return len(sources)
