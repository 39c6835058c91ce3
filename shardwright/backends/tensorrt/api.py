"""Every part of TensorRT that Shardwright uses, so that a library can be checked before any work.

A call is listed with the arguments that we pass, by the bindings' names. We pass them by position.
"""

import re
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

COMMON = (
    "ILogger.Severity",
    "IProgressMonitor",
    "Builder(logger)",
    "Builder.create_network(flags)",
    "Builder.create_builder_config()",
    "Builder.create_optimization_profile()",
    "Builder.build_serialized_network(network, config)",
    "NetworkDefinitionCreationFlag.STRONGLY_TYPED",
    "INetworkDefinition.num_inputs",
    "INetworkDefinition.get_input(index)",
    "OnnxParser.parse(model)",
    "OnnxParser(network, logger)",
    "OnnxParser.get_error(index)",
    "ParserError.desc()",
    "BuilderFlag.TF32",
    "MemoryPoolType.WORKSPACE",
    "IBuilderConfig.clear_flag(flag)",
    "IBuilderConfig.max_aux_streams",
    "IBuilderConfig.progress_monitor",
    "IBuilderConfig.set_memory_pool_limit(pool, pool_size)",
    "IBuilderConfig.add_optimization_profile(profile)",
    "IOptimizationProfile.set_shape(input, min, opt, max)",
    "Runtime(logger)",
    "Runtime.deserialize_cuda_engine(serialized_engine)",
    "ICudaEngine.device_memory_size_v2",
    "ICudaEngine.create_runtime_config()",
    "ICudaEngine.create_execution_context(runtime_config)",
    "ExecutionContextAllocationStrategy.USER_MANAGED",
    "IRuntimeConfig.set_execution_context_allocation_strategy(strategy)",
    "IExecutionContext.set_optimization_profile_async(profile_index, stream_handle)",
    "IExecutionContext.set_device_memory(memory, size)",
    "IExecutionContext.set_input_shape(name, shape)",
    "IExecutionContext.set_tensor_address(name, memory)",
    "IExecutionContext.execute_async_v3(stream_handle)",
)
DATA_CENTRE = (
    "IBuilderConfig.create_timing_cache(serialized_timing_cache)",
    "IBuilderConfig.set_timing_cache(cache, ignore_mismatch)",
    "ITimingCache.serialize()",
)
RTX = (
    "ComputeCapability",
    "BuilderFlag.REQUIRE_USER_ALLOCATION",
    "IBuilderConfig.set_flag(flag)",
    "IBuilderConfig.num_compute_capabilities",
    "IBuilderConfig.set_compute_capability(compute_capability, index)",
    "DynamicShapesKernelSpecializationStrategy.EAGER",
    "IRuntimeConfig.dynamic_shapes_kernel_specialization_strategy",
    "IRuntimeConfig.create_runtime_cache()",
    "IRuntimeConfig.set_runtime_cache(cache)",
    "IRuntimeCache.deserialize(blob)",
    "IRuntimeCache.serialize()",
)


def parse(use: str) -> tuple[str, list[str] | None]:
    """The dotted name, and the arguments if it is a call."""
    name, bracket, arguments = use.partition("(")
    return name, re.findall(r"\w+", arguments) if bracket else None


def offers(module: Any, use: str) -> bool:
    """Whether the name exists and, where the bindings state signatures, one fits our call."""
    name, arguments = parse(use)
    try:
        member = attrgetter(name)(module)
    except AttributeError:
        return False
    if arguments is None or not (stated := list(signatures(member))):
        return True
    return any(required <= len(arguments) <= len(names) for names, required in stated)


def signatures(member: Any) -> Iterator[tuple[list[str], int]]:
    """Each overload's parameters and how many are required. pybind11 has them only as text."""
    function = vars(member).get("__init__") if isinstance(member, type) else member
    lines = re.findall(r"^(?:\d+\. )?\w+\(self: (.*)\) -> ", function.__doc__ or "", re.MULTILINE)
    for line in lines:
        _, *parameters = re.split(r", (?=\w+: )", line)
        names = [parameter.partition(":")[0] for parameter in parameters]
        yield names, sum(" = " not in parameter for parameter in parameters)
