"""The CPU's fast path: trace the function, backward pass included, and compile it into one C++ call."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch as th
from torch import fx, nn

_TRACING = ContextVar("tracing", default=False)
_COMPILED: dict[tuple, Callable[..., Any]] = {}

_INDUCTOR_OPTIONS = {
    "cpp_wrapper": True,
    "size_asserts": False,
    # Starting threads for a loop smaller than this costs more than the loop.
    "cpp.min_chunk_size": 32_768,
    # For two small files, compile workers, a precompiled header and trial builds for each instruction set
    # would double the time to compile.
    "compile_threads": 1,
    "cpp_cache_precompile_headers": False,
    "cpp.vec_isa_ok": True,
}


def is_tracing() -> bool:
    """Whether the calling code is being traced for Inductor, which fuses elementwise operations."""
    return _TRACING.get()


@functools.cache
def has_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, RuntimeError):
        return False
    return True


def trace(function: Callable[[], th.Tensor]) -> tuple[fx.GraphModule, list[th.Tensor]]:
    """Return the function's ATen graph, and the tensors that it closes over, which become the graph's inputs.

    The trace runs on fake tensors: it changes nothing, and it fails if the function reads a value on the host.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    token = _TRACING.set(True)
    try:
        traced = make_fx(lambda: (function(),), tracing_mode="fake", _allow_non_fake_inputs=True)()
    finally:
        _TRACING.reset(token)

    graph = traced.graph
    attributes = [node for node in graph.nodes if node.op == "get_attr"]
    first = next(iter(graph.nodes))
    tensors: list[th.Tensor] = []
    placeholders: dict[int, fx.Node] = {}
    for node in attributes:
        tensor = getattr(traced, node.target)
        if id(tensor) not in placeholders:
            with graph.inserting_before(first):
                placeholders[id(tensor)] = graph.placeholder(f"input_{len(tensors)}")
            tensors.append(tensor)
        node.replace_all_uses_with(placeholders[id(tensor)])
    for node in attributes:
        graph.erase_node(node)
    return fx.GraphModule(nn.Module(), graph), tensors


def compile_function(function: Callable[[], th.Tensor]) -> Callable[[], th.Tensor]:
    """Compile without Dynamo, whose guards would cost as much per call as a small update does."""
    import torch._inductor

    module, tensors = trace(function)
    threads = th.get_num_threads()
    key = (module.code, threads, *((tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors))
    if key not in _COMPILED:
        with th.no_grad(), th.random.fork_rng(devices=[]):
            examples: list[Any] = [tensor.detach() for tensor in tensors]
            _COMPILED[key] = torch._inductor.compile(module, examples, {**_INDUCTOR_OPTIONS, "cpp.threads": threads})
    compiled = _COMPILED[key]
    return lambda: compiled(*tensors)[0]
