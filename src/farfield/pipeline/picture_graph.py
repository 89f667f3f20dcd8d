# mypy: ignore-errors
"""What `predict` does around the networks, as ONNX operators, so that an exported file takes a picture of any size.

ONNX Script compiles these functions and never runs them. They follow `geometry`, and tests hold them to it.
"""

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper
from onnxscript import opset18 as op
from onnxscript import script, values

from farfield.data.cleaning import EVEN_DEVIATION, EVEN_MEAN, PLAIN, SAME_COLOUR, Cleaning
from farfield.geometry.closer_look import MAIN, MARGIN, NARROWEST
from farfield.geometry.sliding_window import OVERLAP
from farfield.pipeline.card import ModelCard
from farfield.tasks.steps import CloserLook, DropUnsure, RemoveSmall

OURS = values.Opset("farfield", 1)  # its `Networks` stands for the exported predictor
FLOAT, DOUBLE, INT64, BOOL = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64, TensorProto.BOOL
# In double precision, which a number written within a script is not.
STRIDE, LEAST_EXTENT = np.array(1 - OVERLAP), np.array(NARROWEST)


@script(OURS)
def resized(images, sides):
    sizes = op.Concat(op.Shape(images, end=2), sides, axis=0)
    return op.Resize(images, None, None, sizes, mode="linear", antialias=1, exclude_outside=1)


@script(OURS)
def in_8_bits(images, sides):
    """One of Pillow's two passes. It rounds a half upwards."""
    if op.ReduceMax(op.Abs(op.Shape(images, start=2) - sides), keepdims=0) > 0:
        result = op.Floor(resized(images, sides) * 255.0 + 0.5001) / 255.0
    else:
        result = op.Identity(images)
    return result


@script(OURS)
def as_pillow_resizes(images, sides):
    narrowed = in_8_bits(images, op.Concat(op.Shape(images, start=2, end=3), sides[1:], axis=0))
    return in_8_bits(narrowed, sides)


@script(OURS)
def whole_picture(images, batch_shape):
    return OURS.Networks(op.Reshape(as_pillow_resizes(images, batch_shape[2:]), batch_shape))


@script(OURS)
def by_modality(images):
    """(N × modalities, 3, H, W), in levels from 0 to 255."""
    return op.Round(op.Reshape(images, op.Concat([-1, 3], op.Shape(images, start=2), axis=0)) * 255.0)


@script(OURS)
def rim(images):
    rows, columns = op.Gather(images, [0, -1], axis=2), op.Gather(images, [0, -1], axis=3)
    return op.Concat(op.Reshape(rows, [0, 0, 1, -1]), op.Reshape(columns, [0, 0, 1, -1]), axis=3)


@script(OURS)
def without_background(images, same_colour, plain):
    levels = by_modality(images)
    outermost = rim(levels)
    darker, _ = op.TopK(outermost, op.Div(op.Shape(outermost, start=3), 2) + 1, largest=0)
    alike = op.Cast(op.ReduceMax(op.Abs(levels - op.ReduceMax(darker, [3])), [1]) <= same_colour, to=FLOAT)
    hidden = alike * op.Cast(op.ReduceMean(op.Cast(rim(alike), to=DOUBLE), [3]) >= plain, to=FLOAT)
    return op.Reshape(levels * (1.0 - hidden) / 255.0, op.Shape(images))


@script(OURS)
def touched(length, starts, ends):
    """(boxes, length): 1 for each pixel that a box's range touches."""
    extent, places = op.Cast(length, to=DOUBLE), op.Cast(op.Range(0, op.Squeeze(length), 1), to=DOUBLE)
    return op.Cast(op.And(places >= op.Floor(starts * extent), places < op.Ceil(ends * extent)), to=FLOAT)


@script(OURS)
def without_boxes(images, lefts, tops, rights, bottoms):
    rows = touched(op.Shape(images, start=2, end=3), tops, bottoms)
    columns = touched(op.Shape(images, start=3), lefts, rights)
    return images * op.Cast(op.MatMul(op.Transpose(rows), columns) < 0.5, to=FLOAT)


@script(OURS)
def in_grey(images):
    levels = by_modality(images)
    grey = op.Floor((op.ReduceSum(levels, [1]) + 0.5) / 3.0) / 255.0
    return op.Reshape(op.Expand(grey, op.Shape(levels)), op.Shape(images))


@script(OURS)
def in_even_colours(images, mean, deviation):
    levels = op.Cast(op.Round(images * 255.0), to=DOUBLE)
    centred = levels - op.ReduceMean(levels, [2, 3])
    scores = centred / op.Max(op.Sqrt(op.ReduceMean(centred * centred, [2, 3])), op.Cast(1, to=DOUBLE))
    return op.Clip(op.Cast(op.Round(mean + deviation * scores), to=FLOAT), 0.0, 255.0) / 255.0


@script(OURS)
def placed(part, corner, sides):
    """Amid zeros."""
    return op.Pad(part, op.Concat(corner, sides - corner - op.Shape(part, start=2), axis=0), None, [2, 3])


@script(OURS)
def blended(image, sides, weight, zeros, batch_shape):
    """The probabilities of overlapping windows, with the image scaled to `sides`."""
    window = batch_shape[2:]
    room = op.Max(sides, window)
    padded = op.Pad(resized(image, sides), op.Concat(room * 0, room - sides, axis=0), None, [2, 3], mode="edge")
    slack = op.Cast(room - window, to=DOUBLE)
    gaps = op.Cast(op.Ceil(slack / (op.Cast(window, to=DOUBLE) * STRIDE)), to=INT64)
    across = gaps[1:] + 1
    total = placed(zeros, room * 0, room)
    for number in range(op.ReduceProd(gaps + 1, keepdims=0)):
        place = op.Cast(op.Concat(op.Div(number, across), op.Mod(number, across), axis=0), to=DOUBLE)
        corner = op.Cast(op.Round(place * slack / op.Cast(op.Max(gaps, 1), to=DOUBLE)), to=INT64)
        cut = op.Reshape(op.Slice(padded, corner, corner + window, [2, 3]), batch_shape)
        total = total + placed(OURS.Networks(cut) * weight, corner, room)
    inside = op.Slice(total, room * 0, sides, [2, 3])
    return resized(inside / op.ReduceSum(inside, [1]), op.Shape(image, start=2))


@script(OURS)
def object_areas(regions, corners_connect):
    """For each pixel of boolean (N, K, H, W), its object's area and the largest in its plane. The background has 0."""
    inside = op.Reshape(op.Cast(regions, to=INT64), [-1])
    names = (op.Range(0, op.Size(regions), 1) + 1) * inside  # an object ends up under its last pixel's
    changing = op.Size(regions) > 0
    while changing:
        grid = op.Cast(op.Reshape(names, op.Shape(regions)), to=DOUBLE)
        down = op.MaxPool(grid, kernel_shape=[3, 1], pads=[1, 0, 1, 0])
        around = op.MaxPool(op.Where(corners_connect, down, grid), kernel_shape=[1, 3], pads=[0, 1, 0, 1])
        nearby = op.Reshape(op.Cast(op.Max(down, around), to=INT64), [-1]) * inside
        # Following names as links takes far fewer rounds than spreading them pixel by pixel.
        links = op.ScatterElements(op.Pad(names, [1, 0]), names, nearby, reduction="max")
        renamed = op.Gather(links, op.Gather(links, nearby))
        changing = op.ReduceMax(renamed - names, keepdims=0) > 0
        names = renamed
    counts = op.ScatterElements(op.Pad(names * 0, [1, 0]), names, inside, reduction="add")
    areas = op.Cast(op.Reshape(op.Gather(counts, names), op.Shape(regions)), to=DOUBLE)
    return areas, op.ReduceMax(areas, [2, 3])


@script(OURS)
def around_objects(probabilities):
    """The corner and side of a closer look, and whether it would show more."""
    extent, found = op.Shape(probabilities, start=2), op.ArgMax(probabilities, axis=1) > 0
    areas, largest = object_areas(found, op.Cast(0, to=BOOL))
    places = op.NonZero(areas >= largest * MAIN)[2:]  # everywhere, if nothing was found
    first, last = op.ReduceMin(places, [1], keepdims=0), op.ReduceMax(places, [1], keepdims=0)
    least = op.Cast(op.ReduceMin(extent), to=DOUBLE) * LEAST_EXTENT
    side = op.Cast(op.Max(op.Cast(op.Max(op.ReduceMax(last - first), 1), to=DOUBLE), least) * MARGIN, to=INT64)
    corner = op.Max(op.Min(op.Div(first + last - side, 2), extent - side), 0)
    return corner, side, op.Squeeze(side < op.ReduceMax(extent))


@script(OURS)
def segmented(images, batch_shape, weight, zeros, scale, whole, looks):
    extent, window = op.Shape(images, start=2), batch_shape[2:]
    is_window = op.ReduceMax(op.Abs(extent - window)) == 0  # whoever cuts their own windows has scaled them too
    scaled = op.Max(op.Cast(op.Round(op.Cast(extent, to=DOUBLE) * scale), to=INT64), 1)
    sides = op.Where(op.Or(whole, is_window), window, scaled)
    blank = op.Expand(op.Slice(zeros, [0, 0], [1, 1], [2, 3]), extent)
    results = op.Slice(blank, [0], [0])
    for number in range(op.Squeeze(op.Shape(images, end=1))):
        image = op.Gather(images, op.Unsqueeze(number, [0]))
        result = op.Identity(blank)
        corner = extent * 0
        end = op.Identity(extent)
        look = looks * 0
        again = look < looks
        while again:
            part = blended(op.Slice(image, corner, end, [2, 3]), sides, weight, zeros, batch_shape)
            look = look + 1
            change = (part - op.Slice(result, corner, end, [2, 3])) / op.Cast(look, to=FLOAT)  # a running mean
            result = result + placed(change, corner, extent)
            again = look < looks
            if again:
                corner, side, again = around_objects(result)
                end = corner + side
        results = op.Concat(results, result, axis=0)
    return results


@script(OURS)
def without_small_objects(probabilities, share, across_classes):
    """They become certain background."""
    found = op.ArgMax(probabilities, axis=1)
    classes = op.Unsqueeze(op.Range(0, op.Squeeze(op.Shape(probabilities, start=1, end=2)), 1), [1, 2])
    regions = op.Where(across_classes, op.Min(found, 1), found) == classes[1:]
    areas, largest = object_areas(regions, op.Cast(1, to=BOOL))
    small = op.ReduceMax(op.Cast(op.And(regions, areas < largest * share), to=FLOAT), [1]) > 0.0
    return op.Where(small, op.Cast(classes == 0, to=FLOAT), probabilities)


@script(OURS)
def empty_if_unsure(probabilities, least):
    """The foreground of such a picture becomes certain background."""
    found = op.Cast(op.ArgMax(probabilities, axis=1) > 0, to=FLOAT)
    classes = op.Unsqueeze(op.Range(0, op.Squeeze(op.Shape(probabilities, start=1, end=2)), 1), [1, 2])
    confidence = op.ReduceSum(op.ReduceMax(probabilities, [1]) * found, [2, 3])
    unsure = op.And(found > 0.0, confidence < op.ReduceSum(found, [2, 3]) * least)
    return op.Where(unsure, op.Cast(classes == 0, to=FLOAT), probabilities)


FUNCTIONS = [
    resized,
    in_8_bits,
    as_pillow_resizes,
    whole_picture,
    by_modality,
    rim,
    without_background,
    touched,
    without_boxes,
    in_grey,
    in_even_colours,
    placed,
    blended,
    object_areas,
    around_objects,
    segmented,
    without_small_objects,
    empty_if_unsure,
]


def _cleaning_steps(cleaning: Cleaning) -> list[tuple]:
    """In the order of `Cleaning.apply`."""
    steps = [
        (cleaning.hide_background, (without_background, np.float32(SAME_COLOUR), PLAIN)),
        (cleaning.boxes, (without_boxes, *np.array(cleaning.boxes, float).T[..., None])),
        (cleaning.grey, (in_grey,)),
        (cleaning.even_colours, (in_even_colours, float(EVEN_MEAN), float(EVEN_DEVIATION))),
        (cleaning.detail, (as_pillow_resizes, [cleaning.detail] * 2)),
    ]
    return [step for is_set, step in steps if is_set]


def for_any_picture(networks: onnx.ModelProto, card: ModelCard) -> onnx.ModelProto:
    """The input and the output keep their names, and an input of the networks' own size is not resized."""
    given, wanted = networks.graph.input[0], networks.graph.output[0]
    channels, *window = card.architecture.input_shape
    windows, dense = card.preprocessing.windows, len(wanted.type.tensor_type.shape.dim) == 4
    batch_shape, steps = [-1, channels, *window], _cleaning_steps(card.preprocessing.cleaning or Cleaning())
    if dense:
        weight = np.outer(*(np.minimum(np.arange(1, side + 1), np.arange(side, 0, -1)) for side in window))
        zeros, looks = np.zeros((1, len(card.classes), 1, 1), np.float32), 1 + (CloserLook() in card.steps)
        steps.append((segmented, batch_shape, np.float32(weight), zeros, float(windows.scale), windows.whole, looks))
        steps += [(empty_if_unsure, np.float32(e.confidence)) for e in card.steps if isinstance(e, DropUnsure)]
        removals = [step for step in card.steps if isinstance(step, RemoveSmall)]
        steps += [(without_small_objects, float(step.share), step.across_classes) for step in removals]
    else:
        steps.append((whole_picture, batch_shape))

    nodes, constants, names = [], [], [given.name, *(f"step{n}" for n in range(1, len(steps))), wanted.name]
    for number, (function, *arguments) in enumerate(steps):
        own = [numpy_helper.from_array(np.array(each), f"step{number}_{n}") for n, each in enumerate(arguments)]
        inputs = [names[number], *(each.name for each in own)]
        nodes.append(helper.make_node(function.name, inputs, [names[number + 1]], domain=OURS.domain))
        constants += own
    sides = ["height", "width"]
    graph = helper.make_graph(
        nodes,
        "farfield",
        [helper.make_tensor_value_info(given.name, FLOAT, ["batch", channels, *sides])],
        [helper.make_tensor_value_info(wanted.name, FLOAT, ["batch", len(card.classes), *sides[: 2 * dense]])],
        constants,
    )
    functions = [each.to_function_proto() for each in FUNCTIONS]
    opsets = [*networks.opset_import, helper.make_opsetid(OURS.domain, 1)]
    model = helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=networks.ir_version)
    model = onnx.inliner.inline_local_functions(model)
    inner = onnx.compose.add_prefix_graph(networks.graph, "networks/")
    _splice(model.graph, inner)
    model.graph.initializer.extend(inner.initializer)
    model.metadata_props.extend(networks.metadata_props)
    del model.opset_import[:]
    model.opset_import.extend(networks.opset_import)
    return model


def _splice(graph: onnx.GraphProto, networks: onnx.GraphProto) -> None:
    """Put the networks where `Networks` stands, at any depth."""
    nodes = []
    for node in graph.node:
        del node.metadata_props[:]  # they name this machine's source files
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _splice(attribute.g, networks)
        if node.op_type == "Networks":
            nodes.append(helper.make_node("Identity", node.input, [networks.input[0].name]))
            nodes += [*networks.node, helper.make_node("Identity", [networks.output[0].name], node.output)]
        else:
            nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)
