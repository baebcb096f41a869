"""Visual prompting: an image is encoded once, each prompt is decoded into a mask, and the masks are scored by Dice."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

import cv2
import numpy as np

from otx.algorithms.detection.error_analysis import ObjectReviewer
from otx.algorithms.detection.instance_pipeline import InstancePipeline
from otx.algorithms.detection.metrics import matches, reviewable
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.errors import InputError
from otx.runtime.evaluator import Evaluator
from otx.runtime.export_spec import ExportSpec
from otx.runtime.geometry import masks
from otx.runtime.geometry.input_sizes import AUTOMATIC
from otx.runtime.geometry.iou import mask_iou
from otx.runtime.geometry.tiling import View
from otx.runtime.items import Annotations, Array, Arrays, Item, Prediction, Prompt, Rle
from otx.runtime.pipeline import Graphs, Pipeline
from otx.runtime.prompts import box_prompt

if TYPE_CHECKING:  # a package carries no parameters
    from otx.algorithms.visual_prompting.parameters import PromptingParameters

# The names under which OTX 1.6 stores these graphs.
ENCODER, DECODER, FINDER = (f"visual_prompting_{name}" for name in ("image_encoder", "decoder", "prompt_getter"))
ZERO_SHOT = "Zeroshot"
MASK_STRIDE = 4
SIDE_STEP = 32

_SMALLEST_SIDE, _MAGNIFICATION = 512, 1.5
_NO_MASK = {"mask_input": np.zeros((1, 1, 256, 256), np.float32), "has_mask_input": np.zeros((1, 1), np.float32)}
_TOKEN_SIZE = np.array([[6, 8]])  # masks are pasted from `low_res_masks`, which costs less than `upscaled_masks`
_LEAST_LIKENESS = 0.25
_MOST_SHARED = 0.5  # of a found mask with those found before it


@dataclass(frozen=True, kw_only=True)
class PromptingPipeline(Pipeline["PromptingParameters"]):
    """Without prompts, a zero-shot model finds its own, and any other is prompted with the item's true objects."""

    zero_shot: bool = False
    prompt_type: str = "Box"
    object_limit: int = 100

    explainable: ClassVar[bool] = False
    takes_prompts: ClassVar[bool] = True

    @classmethod
    def plan(
        cls, settings: "PromptingParameters", schema: LabelSchemaEntity, items: Sequence[Item]
    ) -> dict[str, object]:
        if not any(len(true_objects(item)) for item in items):
            raise InputError("None of the training images has a mask. Give data with polygons or masks.")
        stated = settings.learning_parameters.input_size
        if stated in AUTOMATIC:
            wanted = _MAGNIFICATION * statistics.median(max(item.width, item.height) for item in items)
            side = min(max(_SMALLEST_SIDE, round(wanted / 256) * 256), settings.model.input_scale)
        else:
            side, other = map(int, stated.split("x"))
            if side != other:
                raise InputError(f"learning_parameters.input_size: SAM's input is square, not {stated}.")
        side = max(2, round(side / SIDE_STEP)) * SIDE_STEP
        return {"input_size": (side, side), "zero_shot": settings.algo_backend.train_type == ZERO_SHOT}

    def configured(self, settings: "PromptingParameters") -> Self:
        chosen = settings.postprocessing
        return replace(
            self,
            threshold=chosen.confidence_threshold,
            prompt_type=chosen.prompt_type,
            object_limit=chosen.max_num_detections,
        )

    @property
    def needs_prompts(self) -> bool:
        return not self.zero_shot

    def place(self, item: Item) -> View:
        """Padded with black, as Model API pads."""
        return View(np.array([0, 0, item.width, item.height]), self.input_size, padding=0)

    def predict(self, items: Sequence[Item], graphs: Graphs) -> list[Prediction]:
        return [self._predict_item(item, graphs) for item in items]

    def apply_threshold(self, found: Prediction, threshold: float | None = None) -> Prediction:
        """Each prompt gets its mask, however unsure, unless a threshold is given."""
        return found if threshold is None and "prompts" in found.tallies else super().apply_threshold(found, threshold)

    def record(self, item: Item, found: Prediction) -> dict[str, object]:
        record = super().record(item, found)
        if item.prompts:
            for entry, number in zip(record["annotations"], found.tallies["prompts"].tolist(), strict=False):
                entry |= {"label": item.prompts[number].label, "prompt": number}
        return record

    def reviewer(self) -> ObjectReviewer:
        return ObjectReviewer(self, thresholded=self.zero_shot)

    def evaluator(self) -> "PromptingEvaluator":
        return PromptingEvaluator(self)

    def export_spec(self) -> "PromptingExport":
        return PromptingExport(self)

    def _predict_item(self, item: Item, graphs: Graphs) -> Prediction:
        view = self.place(item)
        pixels = self.pixels(item)
        embeddings = graphs[ENCODER](self.stacked([view.input(pixels)]))
        if self.zero_shot and item.prompts is None:
            return Prediction(_rank_objects(list(self._find_objects(embeddings, view, graphs)))[0])
        rows = []
        for prompt in self._prompt_with_truth(item) if item.prompts is None else item.prompts:
            logits, quality = self._decode(embeddings, prompt, view, graphs)
            label = self.labels.index(prompt.label) if prompt.label in self.labels else 0
            rows.append((label, float(quality.max()), _paste_mask(logits[quality.argmax()], view)))
        annotations, order = _rank_objects(rows)
        return Prediction(annotations, tallies={"prompts": order})

    def _prompt_with_truth(self, item: Item) -> Iterator[Prompt]:
        truth = true_objects(item)
        for label, mask in zip(truth.labels, truth.masks or [], strict=True):
            if self.prompt_type == "Box":
                yield box_prompt(self.labels[label], masks.box(mask))
            else:
                yield Prompt(self.labels[label], masks.innermost_point(mask)[None], np.array([Prompt.ON_OBJECT]))

    def _decode(self, embeddings: Arrays, prompt: Prompt, view: View, graphs: Graphs) -> tuple[Array, Array]:
        """The three readings of a prompt, and how good the model thinks each is."""
        points = {
            "point_coords": (prompt.points * view.zoom)[None].astype(np.float32),
            "point_labels": prompt.roles[None].astype(np.float32),
        }
        outputs = graphs[DECODER](embeddings | points | _NO_MASK | {"orig_size": _TOKEN_SIZE})
        return outputs["low_res_masks"][0, 1:], outputs["iou_predictions"][0, 1:]

    def _find_objects(self, embeddings: Arrays, view: View, graphs: Graphs) -> Iterator[tuple[int, float, Rle]]:
        """Prompt with the places that are most like a reference, and keep the reading that covers such places best."""
        likeness = graphs[FINDER](embeddings)["likeness"][0]
        columns, rows = np.ceil(view.filled / MASK_STRIDE).astype(int)
        likeness[:, rows:], likeness[:, :, columns:] = 0, 0
        best = likeness.max(axis=0)
        peaks = np.argwhere((best == cv2.dilate(best, np.ones((5, 5)))) & (best >= min(_LEAST_LIKENESS, best.max())))
        taken, tried = np.zeros(best.shape, bool), 0
        for y, x in peaks[np.argsort(-best[tuple(peaks.T)], kind="stable")]:
            if taken[y, x]:
                continue
            if (tried := tried + 1) > self.object_limit:
                return
            label = int(likeness[:, y, x].argmax())
            point = (np.array([[x, y]]) + 0.5) * MASK_STRIDE / view.zoom
            logits, quality = self._decode(embeddings, Prompt("", point, np.array([Prompt.ON_OBJECT])), view, graphs)
            inside = logits > 0
            areas = inside.sum(axis=(1, 2)).clip(1)
            scores = ((inside & ~taken) * likeness[label].clip(0, 1)).sum(axis=(1, 2)) / areas
            chosen = (scores * quality).argmax()
            if scores[chosen] >= _LEAST_LIKENESS and (inside[chosen] & taken).sum() < _MOST_SHARED * areas[chosen]:
                taken |= inside[chosen]
                yield label, float(scores[chosen]), _paste_mask(logits[chosen], view)


class PromptingExport(ExportSpec[PromptingPipeline]):
    dynamic_batch: ClassVar[bool] = False

    def model_info(self, graph: str, schema: LabelSchemaEntity) -> dict[str, object]:
        info = {
            "task_type": "visual_prompting",
            "labels": list(self.pipeline.labels),
            "image_size": self.pipeline.input_size[0],
            "resize_type": "fit_to_window",
        }
        wrappers = {ENCODER: "sam_image_encoder", DECODER: "sam_decoder"}
        return info | {"model_type": wrappers[graph]} if graph in wrappers else info

    def example_inputs(self) -> list[Item]:
        prompts = None if self.pipeline.zero_shot else (box_prompt("", np.array([20, 10, 80, 70])),)
        return [replace(item, prompts=prompts) for item in super().example_inputs()]

    def free_axes(self, graph: str) -> dict[str, list[int]]:
        return {"point_coords": [1], "point_labels": [1], "upscaled_masks": [2, 3]} if graph == DECODER else {}


def _rank_objects(rows: Sequence[tuple[int, float, Rle]]) -> tuple[Annotations, Array]:
    """Labels, scores and masks by falling score, and where each of them stood before."""
    labels, scores, drawn = zip(*rows, strict=True) if rows else ((), (), ())
    boxes = np.array([masks.box(mask) for mask in drawn], np.float32).reshape(-1, 4)
    order = np.argsort(np.negative(scores), kind="stable")
    return Annotations(np.array(labels, np.int64), np.array(scores), boxes, masks=list(drawn))[order], order


def _paste_mask(logits: Array, view: View) -> Rle:
    """Only the part of the image around the mask is computed."""
    width, height = view.window[2:].tolist()
    left, top, columns, rows = cv2.boundingRect((logits > 0).view(np.uint8))
    step = view.zoom / MASK_STRIDE
    around = np.array([[left - 1, top - 1], [left + columns + 1, top + rows + 1]]) / step
    if not columns:
        return masks.empty(height, width)
    within = np.rint(around).clip(0, (width, height)).astype(int).ravel().tolist()
    return masks.from_grid(logits, 0, step, np.zeros(2), within, (height, width))


class PromptingEvaluator(Evaluator[Pipeline]):
    def condense(self, item: Item, found: Prediction) -> Prediction:
        """Each true object's Dice, and for each label the pixels that are shared, true and predicted."""
        truth, drawn = true_objects(item), self.pipeline.apply_threshold(found).annotations
        wanted, given = truth.masks or [], drawn.masks or []
        shared = np.array([[masks.shared_area(one, other) for other in given] for one in wanted], float)
        areas = np.add.outer([masks.area(one) for one in wanted], [masks.area(one) for one in given])
        dice = 2 * shared.reshape(areas.shape) / areas.clip(1) * (truth.labels[:, None] == drawn.labels)
        if "prompts" in found.tallies:  # an object is judged by the answer to its own prompt
            dice *= np.arange(len(truth))[:, None] == found.tallies["prompts"]
        pixels = np.zeros((len(self.pipeline.labels), 3), np.int64)
        nothing = masks.empty(item.height, item.width)
        for label in {*truth.labels.tolist(), *drawn.labels.tolist()}:
            one, other = (masks.union([nothing, *(rows[rows.labels == label].masks or [])]) for rows in (truth, drawn))
            pixels[label] = masks.shared_area(one, other), masks.area(one), masks.area(other)
        ranked = found.annotations[~np.isin(found.annotations.labels, item.ignored_labels)]
        with_crowds = InstancePipeline.truth_of(item)
        tallies = {"objects": dice.max(axis=1, initial=0), "pixels": pixels}
        return reviewable(ranked, with_crowds, {"": matches(ranked, with_crowds, mask_iou)}, tallies)

    def score(self, truth: Sequence[Item], found: Sequence[Prediction]) -> dict[str, float]:
        objects = np.concatenate([prediction.tallies["objects"] for prediction in found])
        if not len(objects):
            raise InputError("None of the images has a mask, so there is nothing to score. Give labelled data.")
        shared, true, drawn = np.sum([prediction.tallies["pixels"] for prediction in found], axis=0).T
        occurring = true + drawn > 0
        scores = {
            "Dice": (2 * shared[occurring] / (true + drawn)[occurring]).mean(),
            "object_Dice": objects.mean(),
            "object_IoU": (objects / (2 - objects)).mean(),
        }
        return {name: float(value) for name, value in scores.items()}


def true_objects(item: Item) -> Annotations:
    return InstancePipeline.truth_of(item).without_crowds()
