"""Every family's graphs as an NPU computes them: each result is rounded to float16, and the smallest become 0."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import otx
from otx.algorithms.detection.decoding import Peaks, RotatedOutputs, UprightOutputs
from otx.algorithms.detection.geometry import Rotated, Upright
from otx.algorithms.detection.network import Grid
from otx.exporting.quantize import record_inputs
from otx.testing.bench import Bench
from tests.test_contract import ON_A_TINY_NETWORK, quick_parameters


class InFloat16(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        def round_off(value):
            if value.dtype != torch.float32:
                return value
            return value.half().float().masked_fill(value.abs() < torch.finfo(torch.float16).tiny, 0)

        result = function(*args, **kwargs or {})
        return result if function.is_view else tree_map_only(torch.Tensor, round_off, result)


@pytest.mark.parametrize("side", [6, 40, 300, 1800])
@pytest.mark.parametrize("geometry", [Upright(), Rotated()], ids=["upright", "rotated"])
def test_an_object_of_any_size_is_decoded_once_and_in_its_place(geometry, side):
    stride = 8 if side < 100 else 32
    grid, random = Grid((64 * stride, 64 * stride), [stride]), torch.Generator().manual_seed(0)
    logits = torch.randn(1, 2, 64, 64, generator=random) - 7
    codes = 0.02 * torch.randn(1, geometry.code_size, 64, 64, generator=random)
    codes[:, 2 : 4 if geometry.code_size == 4 else 3] += np.log(side / 4 / stride)
    logits[0, 1, 30, 30], logits[0, 1, 30, 32] = 3, 2
    codes[0, 0, 30, 32] = -4 * stride / side  # a second peak for the same object
    peaks = Peaks(grid, geometry, 50)
    decode = UprightOutputs(peaks) if geometry.code_size == 4 else RotatedOutputs(peaks, 0.5)

    expected = decode([logits], [codes])[0]["boxes"][0]
    with InFloat16():
        outputs, _ = decode([logits], [codes])
    assert all(value.isfinite().all() for value in outputs.values())
    torch.testing.assert_close(outputs["boxes"][0, :2, :4], expected[:2, :4], rtol=0, atol=0.5 + side / 150)
    torch.testing.assert_close(outputs["boxes"][0, :2, 4], expected[:2, 4], rtol=0, atol=0.01)
    assert (expected[1, 4] < 0.1) == (geometry.code_size != 4)


@pytest.mark.parametrize("template", ON_A_TINY_NETWORK)
def test_every_graph_stays_finite_and_near_its_answers(template, tmp_path):
    large = {} if template.startswith(("action", "prompting")) else {"learning_parameters.input_size": "320x320"}
    brief = {"learning_parameters.num_iters": 1, "learning_parameters.head_steps": 2}
    model = otx.load(Bench(template, quick_parameters(template) | large | brief, tmp_path).run)
    graphs, export = model.graphs(), model.pipeline.export_spec()
    for name, (inputs,) in record_inputs(model.pipeline, graphs, export.example_inputs(), most=1).items():
        with InFloat16():
            outputs = graphs[name](inputs)
        assert all(np.isfinite(value).all() for value in outputs.values())
        assert export.mismatch(name, graphs[name](inputs), outputs) < 0.05
