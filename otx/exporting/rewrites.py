"""Changes to a traced graph that keep its results, and make it convert or run better."""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

aten = torch.ops.aten

# Each position's result depends on its own channels alone, if those are the last axis.
_POSITION_WISE = (aten.linear.default, aten.gelu.default, aten.dropout.default)


def rewrite(graph: fx.Graph) -> None:
    _remove_assertions(graph)
    _remove_needless_reshapes(graph)
    _generalise_3d_convolutions(graph)
    _flatten_positions(graph)


def _remove_assertions(graph: fx.Graph) -> None:
    """No export runs them, and the ONNX exporter fails on the code that only feeds one, as in D-FINE."""
    for assertion in (aten._assert_scalar.default, aten._assert_tensor_metadata.default):
        for node in graph.find_nodes(op="call_function", target=assertion):
            graph.erase_node(node)
    graph.eliminate_dead_code()


def _remove_needless_reshapes(graph: fx.Graph) -> None:
    """transformers reshapes the result of attention to the shape that it has, and OpenVINO converts that wrongly."""
    for node in graph.find_nodes(op="call_function", target=aten.reshape.default):
        source = node.args[0]
        same_shape = statically_known_true(sym_eq(tuple(node.meta["val"].shape), tuple(source.meta["val"].shape)))
        if same_shape and all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _generalise_3d_convolutions(graph: fx.Graph) -> None:
    """The ONNX exporter gives a `conv3d` without a bias one of the wrong shape. It writes `convolution` correctly."""
    # A traced call leaves out the last arguments where they have these values.
    defaults: list[Any] = [None, None, None, [1, 1, 1], [0, 0, 0], [1, 1, 1], 1]
    for node in graph.find_nodes(op="call_function", target=aten.conv3d.default):
        clip, weight, bias, stride, padding, dilation, groups = list(node.args) + defaults[len(node.args) :]
        if bias is None:
            node.target = aten.convolution.default
            node.args = (clip, weight, None, stride, padding, dilation, False, [0, 0, 0], groups)


def _flatten_positions(graph: fx.Graph) -> None:
    """Run each layer norm of a channels-last map, and the MLP after it, on batch x positions x channels.

    With four axes, OpenVINO's CPU plugin changes the memory layout around the norm and fuses nothing into the
    MLP. That takes two fifths of an INT8 ConvNeXt's time.
    """
    for norm in graph.find_nodes(op="call_function", target=aten.layer_norm.default):
        source, normalised_axes = norm.args[:2]
        shape = source.meta["val"].shape
        if len(shape) != 4 or len(normalised_axes) != 1 or not all(isinstance(side, int) for side in shape[1:3]):
            continue
        chain = _position_wise_chain(norm)
        if any(user.op == "output" for user in chain[-1].users):  # the program knows its outputs by their names
            continue

        with graph.inserting_before(norm):
            flat = graph.call_function(aten.flatten.using_ints, (source, 1, 2))
        flat.meta = norm.meta | {"val": source.meta["val"]}
        norm.replace_input_with(source, flat)

        last = chain[-1]
        readers = list(last.users)
        with graph.inserting_after(last):
            restored = graph.call_function(aten.unflatten.int, (last, 1, list(shape[1:3])))
        restored.meta = dict(last.meta)
        for reader in readers:
            reader.replace_input_with(last, restored)

        for node in (flat, *chain):
            node.meta["val"] = node.meta["val"].flatten(1, 2)


def _position_wise_chain(first: fx.Node) -> list[fx.Node]:
    """The node, and those that follow it one by one without mixing positions."""
    chain = [first]
    while len(chain[-1].users) == 1:
        (user,) = chain[-1].users
        if user.target not in _POSITION_WISE or user.args[0] is not chain[-1]:
            break
        chain.append(user)
    return chain
