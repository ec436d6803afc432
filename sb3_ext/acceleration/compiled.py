"""The CPU's path for long runs: the traced function, compiled into one C++ call."""

import functools
from collections.abc import Callable
from typing import Any

import torch as th

_COMPILED: dict[tuple, Callable[..., Any]] = {}

_INDUCTOR_OPTIONS = {
    "cpp_wrapper": True,
    "size_asserts": False,
    # It would put the biases back into the matrix products, see rewrites.py.
    "pattern_matcher": False,
    "cpp.enable_floating_point_contract_flag": "fast",
    # Starting threads for a loop smaller than this costs more than the loop.
    "cpp.min_chunk_size": 131_072,
    # For two small files, compile workers, a precompiled header and trial builds for each instruction set
    # would double the time to compile.
    "compile_threads": 1,
    "cpp_cache_precompile_headers": False,
    "cpp.vec_isa_ok": True,
}


@functools.cache
def has_compiler() -> bool:
    """Whether Inductor is there, and finds a C++ compiler."""
    try:
        from torch._inductor import cpp_builder

        cpp_builder.get_cpp_compiler()
    except Exception:
        return False
    return True


def compile_function(function: Callable[[], th.Tensor]) -> Callable[[], th.Tensor]:
    """Compile without Dynamo, whose guards would cost as much per call as a small update does."""
    # These use private parts of torch, which only a fast path may need.
    from sb3_ext.acceleration.rewrites import FOR_COMPILING, limit_inlining
    from sb3_ext.acceleration.tracing import PATCHING, trace

    module, tensors = trace(function, FOR_COMPILING, fusing=True)
    limit_inlining(module)
    threads = th.get_num_threads()
    key = (module.code, threads, *((tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors))
    if key not in _COMPILED:
        with PATCHING, th.no_grad(), th.random.fork_rng(devices=[]):
            examples = [tensor.detach() for tensor in tensors]
            _COMPILED[key] = _compile(module, examples, {**_INDUCTOR_OPTIONS, "cpp.threads": threads})
    compiled = _COMPILED[key]
    return lambda: compiled(list(tensors))[0]


def _compile(module: th.fx.GraphModule, examples: list[Any], options: dict[str, Any]) -> Callable[[list], Any]:
    """Inductor's own entry point, if the wrappers around it have nothing to do. They take longer than acting does."""
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    entries = []

    def compile_inner(graph: th.fx.GraphModule, inputs: list, **settings: Any) -> Any:
        # The wrappers merge inputs that share memory, and take writes that the graph cannot make as further outputs.
        is_plain = len(inputs) == len(examples) and len(graph.graph.output_node().args[0]) == 1  # type: ignore[arg-type]
        compiled: Any = compile_fx_inner(graph, inputs, **settings)
        entries.append(compiled.current_callable if is_plain else None)
        return compiled

    # That cache would skip ``compile_inner``. The one of compiled code stays on.
    with config.patch(enable_autograd_cache=False):
        whole: Any = compile_fx(module, examples, compile_inner, options)  # type: ignore[arg-type]
    return entries[0] if len(entries) == 1 and entries[0] else lambda tensors: whole(*tensors)
