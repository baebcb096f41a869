"""INT8 during training: trainable quantizers inside a torch network, and a frozen backbone that OpenVINO runs."""

import copy
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from otx.exporting.formats.openvino import OPENVINO, convert_directly
from otx.exporting.options import QuantizationParameters
from otx.exporting.recipes import build_advanced_parameters, find_first_layers, quiet_nncf
from otx.exporting.tracing import Tracer
from otx.runtime.engines.openvino import OpenVINOGraph

if TYPE_CHECKING:
    from nncf.torch.quantization.layers import BaseQuantizer

logger = logging.getLogger(__name__)

Encoder = Callable[[Tensor], list[Tensor]]

QUANTIZERS = "quantizers"  # the key of their layout in a model's architecture
_LARGEST_ERROR = 0.4  # of a map's variation. ConvNeXt and DINOv2 have up to 0.3, which costs their heads nothing.


def calibrate(
    network: nn.Module,
    inputs: Sequence[Tensor],
    is_like_a_transformer: bool,
    float_modules: Collection[nn.Module],
    clip_activations: bool,
) -> dict[str, object]:
    """Insert quantizers into a network that takes one tensor, in place. Return their layout, as JSON for `restore`.

    They get their ranges from the inputs: with `clip_activations` a typical one's, else those of all. The layers of
    `float_modules` get none. A network is like a transformer if it has layer norms, and so a few very large channels.
    """
    with _import_nncf() as nncf:
        ignored = _find_readers(float_modules, network, inputs[0], nncf)
        advanced = build_advanced_parameters(nncf, clip_activations)
        advanced.disable_bias_correction = True  # training does it better
        advanced.smooth_quant_alphas = nncf.AdvancedSmoothQuantParameters(matmul=-1)
        calibrated = nncf.quantize(
            network,
            nncf.Dataset(inputs),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(inputs),
            model_type=nncf.ModelType.TRANSFORMER if is_like_a_transformer else None,
            ignored_scope=nncf.IgnoredScope(names=ignored),
            advanced_parameters=advanced,
        )
        layout = nncf.torch.get_config(calibrated)
    restore(network, layout)
    network.load_state_dict(calibrated.state_dict())
    return layout


def restore(network: nn.Module, layout: dict[str, object]) -> None:
    """Insert the quantizers of an earlier `calibrate`, in place. Their ranges come with the weights."""
    with _import_nncf() as nncf:
        nncf.torch.load_from_config(network, layout, allowed_modules=("nncf.torch.quantization.layers",))


def freeze_for_export(graph: nn.Module) -> None:
    """Replace each quantizer by OpenVINO's FakeQuantize operator, which NNCF writes only through TorchScript.

    Afterwards the graph can be exported to ONNX, but no longer run.
    """
    with _import_nncf() as nncf:
        for path, module in list(graph.named_modules(remove_duplicate=False)):
            if isinstance(module, nncf.torch.quantization.layers.BaseQuantizer):
                graph.set_submodule(path, _FakeQuantize(module))


def build_int8_encoder(backbone: nn.Module, images: Tensor) -> Encoder:
    """The backbone in INT8, calibrated on the images; or the backbone itself, if that fails or distorts its maps.

    On a CPU, it computes the head warm-up's features 2.5 times as fast as torch does.
    """
    module, first = _NamedMaps(backbone).eval(), images[:1]
    with torch.no_grad():
        expected = module(first)
    tracer = Tracer(module, {"image": first}, {name: level.numpy() for name, level in expected.items()}, {})
    if (network := convert_directly(tracer)) is None:
        return backbone
    inputs = [{"image": image[None].numpy()} for image in images]
    in_float = find_first_layers(OPENVINO.list_layers(network))
    quantized = OPENVINO.quantize_layers(network, inputs, in_float, QuantizationParameters())
    graph = OpenVINOGraph(quantized, threads=torch.get_num_threads())

    def encode(batch: Tensor) -> list[Tensor]:
        return [torch.from_numpy(level) for level in graph({"image": batch.numpy()}).values()]

    pairs = zip(encode(first), expected.values(), strict=True)
    errors = [float((own - level).norm() / (level - level.mean()).norm()) for own, level in pairs]
    logger.debug("In INT8, the backbone's maps are off by %s.", errors)
    return encode if max(errors) <= _LARGEST_ERROR else backbone


class _NamedMaps(nn.Module):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        return {f"level{number}": level for number, level in enumerate(self.backbone(image))}


def _find_readers(modules: Collection[nn.Module], network: nn.Module, example: Tensor, nncf: ModuleType) -> list[str]:
    """NNCF's names for the operations that read these modules' weights. Those names do not tell the module."""
    weights = {
        name
        for path, module in network.named_modules()
        if module in modules
        for name, _ in module.named_parameters(path, recurse=False)
    }
    if not weights:
        return []
    graph = nncf.torch.wrap_model(copy.deepcopy(network), example, trace_parameters=True).get_graph()
    constants = [node for node in graph.get_all_nodes() if node.node_name in weights]
    return sorted({reader.node_name for node in constants for reader in graph.get_next_nodes(node)})


class _FakeQuantize(nn.Module):
    @torch.no_grad()
    def __init__(self, quantizer: "BaseQuantizer") -> None:
        super().__init__()
        lowest, highest, scale, zero_point = quantizer.get_parameters_for_torch_fq()
        self.levels = highest - lowest + 1
        self.low = nn.Buffer(((lowest - zero_point) * scale).view(quantizer.scale_shape))
        self.high = nn.Buffer(((highest - zero_point) * scale).view(quantizer.scale_shape))
        # OpenVINO runs only 8-bit ranges in INT8, so 7-bit weights are clamped to the middle half of one.
        self.clamps = quantizer.is_half_range or quantizer.narrow_range
        trained_low, trained_high = quantizer.get_input_low_input_high()
        self.trained_low = nn.Buffer(trained_low.clone())
        self.trained_high = nn.Buffer(trained_high.clone())

    def forward(self, values: Tensor) -> Tensor:
        if self.clamps:
            values = values.maximum(self.trained_low).minimum(self.trained_high)
        return torch.onnx.ops.symbolic(
            "org.openvinotoolkit::FakeQuantize",
            (values, self.low, self.high, self.low, self.high),
            {"levels": self.levels},
            dtype=values.dtype,
            shape=values.shape,
            version=1,
        )


@contextmanager
def _import_nncf() -> Iterator[ModuleType]:
    """With its plain kernels. By default it compiles C++, which needs a compiler and times out on a small machine."""
    with quiet_nncf() as nncf:
        from nncf.torch.quantization import extensions, reference

        plain = SimpleNamespace(
            Quantize_forward=reference.torch_executor.forward, Quantize_backward=reference.torch_executor.backward
        )
        for kernels in (extensions.QuantizedFunctionsCPU, extensions.QuantizedFunctionsCUDA):
            if vars(kernels).get("_loaded_namespace", plain) is None:
                kernels._loaded_namespace = plain
        yield nncf
