"""What a model keeps of its training images, to notice unfamiliar input and drift.

Each best epoch gets it from the feature vectors that its validation has computed, so that a run which is cut short
has it too. The last one adds a few training images.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from otx.runtime.items import Array, Item, Prediction
from otx.runtime.novelty import FamiliarFeatures
from otx.runtime.pipeline import Pipeline
from otx.runtime.seen_images import SeenImages
from otx.training.job import Job
from otx.training.learner import Learner
from otx.training.loaders import sample_stratified
from otx.training.ranks import Ranks
from otx.training.validation import embedded_part, predict_on_ranks, torch_graphs

TRAINING_IMAGES = 32  # three times as many gain next to nothing
_FEWEST_TILED = 4


class Familiarity:
    """Fits the pipeline's `familiar_features` and `training_profile`. Every rank makes the same calls."""

    def __init__(self, job: Job, train: Sequence[Item], val: Sequence[Item], learner: Learner, ranks: Ranks) -> None:
        self.job, self.learner, self.ranks = job, learner, ranks
        count = min(TRAINING_IMAGES, max(len(val), _FEWEST_TILED)) if job.pipeline.tile_size else TRAINING_IMAGES
        self.train, self.val = sample_stratified(train, count / len(train), job.seed), embedded_part(val)
        at_hand = SeenImages().extended([*train, *val, *job.unlabeled]).learned
        absent = (job.metadata.seen_images or SeenImages()).learned - at_hand
        self.lacks_old_images = len(absent) > len(at_hand) / 10  # that a starting model learned

    def fit(self, pipeline: Pipeline, held_out: Sequence[Array], learned: Sequence[Array] = ()) -> Pipeline:
        """The pipeline for the learner's present weights, which gave these vectors."""
        vectors = np.array([*learned, *held_out])
        earlier = self.job.pipeline.familiar if self.lacks_old_images else None
        only_adds = self.job.remembered or not any(weight.requires_grad for weight in self.learner.parameters())
        if self.lacks_old_images and only_adds and not earlier:  # these few images would make all others unfamiliar
            return pipeline
        if not vectors.size or not np.isfinite(vectors).all():
            return pipeline
        graphs = torch_graphs(self.learner, self.ranks.device, with_embedding=True)
        frames = pipeline.blank_items()
        blanks = pipeline.embed(frames if learned else frames[: len(frames) // 2], graphs)
        earlier = earlier if earlier and len(earlier.centre) == vectors.shape[1] else None
        familiar = FamiliarFeatures.fit(
            vectors[: len(learned)], vectors[len(learned) :], blanks, pipeline.novelty_margin, earlier
        )
        profile = self.job.pipeline.training_profile if earlier else None
        return replace(pipeline, familiar_features=familiar.to_json(), training_profile=profile or self._profile)

    def complete(self, pipeline: Pipeline, held_out: Sequence[Array] | None) -> Pipeline:
        """As `fit`, with training images. `held_out` is computed again if a resumed run no longer has it."""
        learned = self._embed(pipeline, self.train)
        return self.fit(pipeline, self._embed(pipeline, self.val) if held_out is None else held_out, learned)

    def _embed(self, pipeline: Pipeline, items: Sequence[Item]) -> list[Array]:
        def keep(_: Item, found: Prediction) -> Prediction:
            return Prediction(embedding=found.embedding)

        activity = "Summarising the training images"
        answers = predict_on_ranks(self.learner, pipeline.for_embedding(), items, self.ranks, keep, activity)
        return [found.embedding for _, found in answers if found.embedding is not None]

    @cached_property
    def _profile(self) -> dict[str, Any]:
        pipeline, train = self.job.pipeline, self.job.train
        looks = [pipeline.measure_look(item) for item in (*self.train, *self.val[::2])]
        shown = Counter(label for item in train for label in set(item.truth.labels.tolist()))
        shares = {name: round(shown[label] / len(train), 4) for label, name in enumerate(pipeline.labels)}
        return {name: [look[name] for look in looks] for name in looks[0]} | {"labels": shares}
