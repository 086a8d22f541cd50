"""The private names of PyTorch that this package uses. No other module spells one.

A release of PyTorch may drop any of them. The optional ones are then None, and their users take a slower
path. A required one is an error that names it.
"""

import pkgutil
from typing import Any

import torch
from torch import fx

from tensorgraft.errors import ModelError


def _optional(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return None


def _required(name: str) -> Any:
    if (found := _optional(name)) is None:
        raise _missing(name.replace(":", "."))
    return found


def _attribute(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise _missing(f"{type(owner).__name__}.{name}")
    return getattr(owner, name)


def _missing(name: str) -> ModelError:
    return ModelError(
        f"PyTorch {torch.__version__} has no {name}, which tensorgraft needs. Install PyTorch 2.11 to 2.14, "
        "or export the model with torch.onnx.export and compile that file."
    )


pytree = _required("torch.utils._pytree")
PythonPrinter = _required("torch.utils._sympy.printers:PythonPrinter")
OpOverload = _required("torch._ops:OpOverload")
assume = _required("torch:_check")  # states a fact about sizes to the tracer
set_grad_enabled = _required("torch._C:_set_grad_enabled")  # as Dynamo records `torch.no_grad()`
unbacked_symbols = _required("torch.fx.experimental.symbolic_shapes:free_unbacked_symbols")
DataDependentError = _required("torch.fx.experimental.symbolic_shapes:GuardOnDataDependentSymNode")
COMPILE_ERRORS = tuple(
    _required(f"torch._dynamo.exc:{name}") for name in ("TorchDynamoException", "FailOnRecompileLimitHit")
)

# Without these, weights are compared by value on every call.
is_copy_on_write = _optional("torch._C:_is_cow_tensor")
lazy_clone = _optional("torch:_lazy_clone")
_storage_use_count = _optional("torch._C:_storage_Use_Count")
# Without these, a call spends longer in Python.
TensorGuards = _optional("torch._C._dynamo.guards:TensorGuards")
dict_version = _optional("torch._C._dynamo.guards:dict_version")  # Dynamo's own guards rely on it
_sources = _optional("torch._dynamo.source")
# Without this, Dynamo breaks some graphs.
TensorVariable = _optional("torch._dynamo.variables.tensor:TensorVariable")
VariableBuilder = _optional("torch._dynamo.variables.builder:VariableBuilder")
dynamo_config = _optional("torch._dynamo.config")


def operators(*names: str) -> tuple[Any, ...]:
    """Those of these ATen operators that exist. One that does not cannot occur in a graph."""
    return tuple(op for name in names if (op := _optional(f"torch:ops.aten.{name}")) is not None)


def dynamo_sources(*names: str) -> tuple[type, ...]:
    """Those of these classes of `torch._dynamo.source` that exist."""
    return tuple(getattr(_sources, name) for name in names if hasattr(_sources, name))


def backend_of(builder: Any) -> object:
    """The function that a `VariableBuilder`'s graph will be given to, inside Dynamo's wrappers."""
    backend = builder.tx.output.compiler_fn
    while inner := getattr(backend, "_torchdynamo_orig_backend", getattr(backend, "compiler_fn", None)):
        backend = inner
    return backend


def graph_argument(placeholder: fx.Node) -> Any:
    """Dynamo's record of where it fetches an argument of its graph from, or None."""
    return placeholder.meta.get("grapharg")


def ends_at_graph_break(graph: fx.GraphModule) -> bool:
    return _attribute(_attribute(graph, "compile_subgraph_reason"), "graph_break")


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments of a call to an operator, by the names in its schema and with their defaults."""
    schema = _attribute(node.target, "_schema").arguments
    given = {argument.name: item for argument, item in zip(schema, node.args, strict=False)}
    return {argument.name: argument.default_value for argument in schema} | given | dict(node.kwargs)


def tensor_parameters(node: fx.Node) -> list[str]:
    """The names of those arguments that are single tensors, or optional ones."""
    schema = _attribute(node.target, "_schema").arguments
    return [argument.name for argument in schema if str(argument.type) in ("Tensor", "Optional[Tensor]")]


def symbolic(size: torch.SymInt, part: str) -> Any:
    """The `expr`, `hint` or `shape_env` of a traced size."""
    return _attribute(_attribute(size, "node"), part)


def guards(shape_env: Any) -> list[Any]:
    """What a trace assumed about its sizes, as SymPy expressions."""
    deferred = _attribute(shape_env, "deferred_runtime_asserts").get(None, ())
    return [shape_env.replace(guard.expr) for guard in (*_attribute(shape_env, "guards"), *deferred)]


def value_range(shape_env: Any, symbol: Any) -> Any:
    return _attribute(shape_env, "var_to_range")[symbol]


def version(tensor: torch.Tensor) -> int | None:
    """The count of in-place updates that autograd knows of. Inference tensors have none."""
    return None if tensor.is_inference() else _attribute(tensor, "_version")


def tensors_sharing(storage: torch.UntypedStorage) -> int | None:
    """How many tensors use the storage, those behind NumPy views included. None if that is not known."""
    return _storage_use_count and _storage_use_count(_attribute(storage, "_cdata")) - 1


def registries(module: torch.nn.Module) -> dict[str, Any]:
    """The containers in which a module registers its submodules and tensors, by attribute name."""
    names = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
    return {name: _attribute(module, name) for name in names}


def forward_hooks(module: torch.nn.Module) -> list[dict[int, Any]]:
    return [_attribute(module, name) for name in ("_forward_pre_hooks", "_forward_hooks")]
