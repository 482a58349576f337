"""What an architecture graph may contain. Checking it needs no torch; `flaudit.model` runs it."""

from collections.abc import Container, Iterator

from pydantic import JsonValue

from flaudit.errors import RuleError
from flaudit.roundlog.arrays import DATA_TYPES
from flaudit.roundlog.schema import Graph, Node

INPUT = "input"
"""The name under which nodes refer to the batch of inputs."""

_ATEN = """
    __and__.Tensor __or__.Tensor _upsample_bicubic2d_aa.vec _upsample_bilinear2d_aa.vec _upsample_nearest_exact1d.vec
    _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec abs.default adaptive_avg_pool1d.default
    adaptive_avg_pool2d.default adaptive_avg_pool3d.default adaptive_max_pool1d.default adaptive_max_pool2d.default
    adaptive_max_pool3d.default add.Scalar add.Tensor addcmul.default addmm.default alias.default all.dim amax.default
    amin.default any.default any.dim any.dims arange.default arange.start arange.start_step argmax.default
    argmin.default atan.default atan2.default avg_pool1d.default avg_pool2d.default avg_pool3d.default baddbmm.default
    batch_norm.default bitwise_and.Tensor bitwise_not.default bitwise_or.Tensor bmm.default cat.default ceil.default
    celu.default chunk.default clamp.Tensor clamp.default clamp_max.default clamp_min.default clone.default
    contiguous.default conv1d.default conv1d.padding conv2d.default conv2d.padding conv3d.default conv3d.padding
    conv_transpose1d.default conv_transpose2d.input conv_transpose3d.input cos.default cumprod.default cumsum.default
    detach.default diagonal.default diff.default div.Scalar div.Tensor div.Tensor_mode einsum.default elu.default
    embedding.default eq.Scalar eq.Tensor erf.default exp.default expand.default expand_as.default expm1.default
    flatten.using_ints flip.default floor.default full.default full_like.default gather.default ge.Scalar ge.Tensor
    gelu.default glu.default group_norm.default gru.input gt.Scalar gt.Tensor hardsigmoid.default hardswish.default
    hardtanh.default index.Tensor index_put.default index_select.default instance_norm.default isinf.default
    isnan.default layer_norm.default le.Scalar le.Tensor leaky_relu.default linalg_vector_norm.default linear.default
    log.default log10.default log1p.default log2.default log_sigmoid.default log_softmax.int logical_and.default
    logical_not.default logical_or.default logsumexp.default lstm.input lt.Scalar lt.Tensor mT.default
    masked_fill.Scalar masked_fill.Tensor matmul.default max.default max.dim max.other max_pool1d.default
    max_pool2d.default max_pool2d_with_indices.default max_pool3d.default max_pool3d_with_indices.default
    maximum.default mean.default mean.dim min.default min.dim min.other minimum.default mish.default mm.default
    movedim.int mul.Scalar mul.Tensor narrow.default ne.Scalar ne.Tensor neg.default new_full.default new_ones.default
    new_zeros.default numpy_T.default ones.default ones_like.default pad.default permute.default pixel_shuffle.default
    pixel_unshuffle.default pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor prelu.default prod.dim_int reciprocal.default
    relu.default relu6.default remainder.Scalar repeat.default repeat_interleave.self_int reshape.default
    reshape_as.default rms_norm.default rnn_relu.input rnn_tanh.input roll.default round.default rsqrt.default
    rsub.Scalar scalar_tensor.default scaled_dot_product_attention.default scatter.src scatter.value scatter_add.default
    select.int select_scatter.default selu.default sigmoid.default sign.default silu.default sin.default slice.Tensor
    slice_scatter.default softmax.int softplus.default split.Tensor split_with_sizes.default sqrt.default square.default
    squeeze.default squeeze.dim squeeze.dims stack.default std.correction std.dim sub.Tensor sum.default sum.dim_IntList
    swapaxes.default sym_size.int t.default tanh.default tile.default to.dtype to.dtype_layout topk.default
    transpose.int tril.default triu.default type_as.default unbind.int unflatten.int unfold.default unsqueeze.default
    upsample_bicubic2d.vec upsample_bilinear2d.vec upsample_linear1d.vec upsample_nearest1d.vec upsample_nearest2d.vec
    upsample_nearest3d.vec upsample_trilinear3d.vec var.correction var.dim var_mean.correction var_mean.dim view.default
    view_as.default where.Scalar where.ScalarOther where.ScalarSelf where.self zeros.default zeros_like.default
"""
PYTHON_OPERATORS = frozenset({"python.add", "python.floordiv", "python.getitem", "python.mul", "python.sub"})
"""Arithmetic on sizes, and picking one result of several."""
OPERATORS = frozenset(f"aten.{name}" for name in _ATEN.split()) | PYTHON_OPERATORS
"""The allow-list. Each is a pure function of its arguments."""
RECURRENT_OPERATORS = frozenset(f"aten.{name}.input" for name in ("gru", "lstm", "rnn_relu", "rnn_tanh"))
_DROPOUT_SWITCHES = dict.fromkeys(RECURRENT_OPERATORS, (6, "train")) | {
    "aten.scaled_dot_product_attention.default": (4, "dropout_p")
}


def check_graph(graph: Graph, tensor_names: Container[str]) -> None:
    """Refuse a graph with an unknown operator, a malformed argument or a dangling reference."""
    defined = {INPUT}
    known: dict[str, Container[object]] = {
        "node": defined,
        "tensor": tensor_names,
        "constant": range(len(graph.constants)),
        "dtype": DATA_TYPES,
        "float": ("inf", "-inf"),
    }
    for node in graph.nodes:
        if node.op not in OPERATORS:
            raise RuleError("RL-017", f"graph node {node.name!r}: operator {node.op!r} is not allowed")
        for reference in references(node):
            kind, target = next(iter(reference.items()), ("", None))
            if len(reference) != 1 or type(target) not in (str, int) or target not in known.get(kind, ()):
                raise RuleError("RL-017", f"graph node {node.name!r}: {reference!r} refers to nothing")
        if _updates_statistics(node):
            raise RuleError("RL-017", f"graph node {node.name!r} would change its running statistics")
        if _draws_random_numbers(node):
            raise RuleError("RL-017", f"graph node {node.name!r} would apply dropout")
        if node.name in defined:
            raise RuleError("RL-017", f"graph node {node.name!r} is defined twice")
        defined.add(node.name)
    if graph.output not in defined:
        raise RuleError("RL-017", f"the graph's output {graph.output!r} is not a node")


def _updates_statistics(node: Node) -> bool:
    if node.op not in ("aten.batch_norm.default", "aten.instance_norm.default"):
        return False
    given = dict(zip(("running_mean", "running_var", "training"), node.args[3:], strict=False)) | node.kwargs
    has_statistics = given.get("running_mean") is not None or given.get("running_var") is not None
    return has_statistics and (given.get("training") is not False or node.op == "aten.instance_norm.default")


def _draws_random_numbers(node: Node) -> bool:
    if node.op not in _DROPOUT_SWITCHES:
        return False
    position, name = _DROPOUT_SWITCHES[node.op]
    return (node.args[position] if position < len(node.args) else node.kwargs.get(name, 0)) != 0


def references(node: Node) -> Iterator[dict[str, JsonValue]]:
    """Yield each argument that is not a plain JSON value."""
    pending = [*node.args, *node.kwargs.values()]
    while pending:
        argument = pending.pop()
        if isinstance(argument, list):
            pending.extend(argument)
        elif isinstance(argument, dict):
            yield argument
