"""A backbone, and a light feature pyramid that turns its maps into a class for each pixel."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.common.backbones import Backbone, resize_maps
from otx.algorithms.parameters import ModelParameters

_DETAIL_STRIDES = (4, 8)
_DROPOUT = 0.1


class Encoder(Backbone):
    """The backbone's maps. Where all are coarse, as in a plain transformer, the shrunken image shows the edges."""

    detail_strides: Sequence[int] = ()

    def __init__(self, settings: ModelParameters, input_size: Sequence[int], pretrained: bool) -> None:
        super().__init__(settings, input_size, pretrained, levels=(-4, -3, -2, -1), blocks=(-7, -4, -1))
        if self.strides[0] > _DETAIL_STRIDES[-1]:
            self.detail_strides = _DETAIL_STRIDES
            self.strides = [*_DETAIL_STRIDES, *self.strides]
            self.channels = [3] * len(_DETAIL_STRIDES) + self.channels

    def forward(self, image: Tensor) -> list[Tensor]:
        details = [(functional.avg_pool2d(image, step) - self.mean) / self.deviation for step in self.detail_strides]
        return details + super().forward(image)


class Decoder(nn.Module):
    """Adds each map to the enlarged coarser one. Fine levels have the most pixels, so they get the fewest channels."""

    def __init__(self, channels: Sequence[int], width: int, classes: int) -> None:
        super().__init__()
        widths = [width * min(4, 2**level) for level in range(len(channels))]
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs), nn.Dropout2d(_DROPOUT))
            for inputs, outputs in zip(channels, widths, strict=True)
        )
        self.mixers = nn.ModuleList(
            nn.Sequential(nn.ReLU(), nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs))
            for inputs, outputs in zip(widths, [width, *widths], strict=False)
        )
        self.classifier = nn.Conv2d(width, classes, 1)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        mixed = self.mixers[-1](self.laterals[-1](maps[-1]))
        for level in reversed(range(len(maps) - 1)):
            lateral = self.laterals[level](maps[level])
            mixed = self.mixers[level](lateral + resize_maps(mixed, lateral.shape[2:]))
        return self.classifier(mixed.relu())


class SegmentationGraph(nn.Module):
    def __init__(self, encoder: nn.Module, decoder: Decoder, size: Sequence[int], with_features: bool) -> None:
        super().__init__()
        self.encoder, self.pyramid, self.with_features = encoder, decoder, with_features
        self.decode = nn.Sequential(nn.Upsample(tuple(size), mode="bilinear"), nn.Softmax(1))

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        maps = self.encoder(image)
        outputs = {"probabilities": self.decode(self.pyramid(maps))}
        # There is no `saliency_map`: the probabilities are one, and Model API refuses a further output.
        return outputs | {"feature_vector": maps[-1].mean((2, 3))} if self.with_features else outputs
