"""Label help for classification. With few or wrong labels, an image's neighbours know more than the model's head."""

from dataclasses import replace

import numpy as np

from otx.algorithms.classification.metrics import LabelGroups
from otx.runtime.items import Annotations, Array, Item, Prediction
from otx.runtime.pseudo_labels import Answers, LabelIssue, PseudoLabeller, at_unit_length

_NEIGHBOURS, _SPREAD, _ROUNDS = 6, 0.9, 30
_DIRECTIONS, _REFINEMENTS = 128, 3
_KEPT_SHARE = 0.7  # of the images guessed to be of each class
_SURE = 0.85  # of a label that excludes no other
_RIDGE = 1.0
_ROWS_AT_ONCE = 2048


class ClassLabeller(PseudoLabeller):
    uses_features = True
    fine_tunes = False  # a backbone that learns the wrong guesses does worse than the head alone

    def __init__(self, pipeline: LabelGroups) -> None:
        self.pipeline = pipeline

    def kept(self, item: Item, found: Prediction) -> Prediction:
        assert found.feature_vector is not None
        return Prediction(probabilities=found.probabilities, feature_vector=found.feature_vector.copy())

    def pseudo_labelled(self, known: Answers, unknown: Answers) -> list[Item]:
        """Beliefs spread between images that look alike, and each class takes about its share of the labelled ones."""
        present = np.array([self.pipeline.present(item) for item, _ in known])
        beliefs = np.array([found.probabilities for _, found in unknown])
        vectors = _whiten(_normalize_features([*known, *unknown]), max(_DIRECTIONS, 2 * beliefs.shape[1]))
        spread = _propagate(vectors, present, beliefs)
        chosen = np.zeros(beliefs.shape, bool)
        for group in map(list, self.pipeline.exclusive):
            balanced = _balance_classes(spread[:, group], present[:, group].sum(0) + 1)
            winners, sureness = balanced.argmax(1), balanced.max(1)
            for place in np.unique(winners):
                own = winners == place
                chosen[:, group[place]] = own & (sureness >= np.quantile(sureness[own], 1 - _KEPT_SHARE))
        independent = np.isin(np.arange(beliefs.shape[1]), self.pipeline.independent)
        chosen |= independent & (spread >= _SURE)
        unsure = independent & (spread > 1 - _SURE) & (spread < _SURE)
        return [
            replace(item, truth=Annotations(np.flatnonzero(own)), ignored_labels=tuple(np.flatnonzero(open_).tolist()))
            for (item, _), own, open_ in zip(unknown, map(self.pipeline.without_orphans, chosen), unsure, strict=True)
            if own.any() or (independent & ~open_).any()
        ]

    def label_issues(self, known: Answers) -> list[LabelIssue]:
        """Each label against a linear model that was fitted on all other images, and so cannot have learned it."""
        names, present = self.pipeline.labels, np.array([self.pipeline.present(item) for item, _ in known])
        left_out, issues = _predict_left_out(_normalize_features(known), present), []
        for (item, _), own, fitted in zip(known, present, left_out, strict=True):
            options = []
            for group in (np.array(group) for group in self.pipeline.exclusive if own[list(group)].any()):
                given, others = group[own[group]][0], group[~own[group]]
                rival = others[fitted[others].argmax()]
                options.append((fitted[rival] - fitted[given], names[given], names[rival]))
            for label in set(self.pipeline.independent) - set(item.ignored_labels):
                change = (names[label], "") if own[label] else ("", names[label])
                options.append(((1 - 2 * fitted[label]) * (1 if own[label] else -1), *change))
            if options:
                lead, given_name, suggested = max(options)
                issues.append(LabelIssue(item.name, float(1 + np.tanh(2 * lead)) / 2, given_name, suggested))
        return issues

    def uncertainty(self, found: Prediction) -> float:
        assert found.probabilities is not None
        pairs = [np.sort(found.probabilities[list(group)])[-2:] for group in self.pipeline.exclusive]
        margins = [best - second for second, best in pairs]
        return 1 - float(min([*margins, *np.abs(2 * found.probabilities[list(self.pipeline.independent)] - 1)]))


def _normalize_features(answers: Answers) -> Array:
    """Standardised, so that all layers count, and at a length of 1."""
    vectors = np.array([found.feature_vector for _, found in answers], np.float32)
    vectors -= vectors.mean(0)
    deviation = vectors.std(0)
    vectors /= deviation.clip(0.1 * deviation.mean() + 1e-9)
    return at_unit_length(vectors)


def _whiten(vectors: Array, directions: int) -> Array:
    """The main directions, half whitened. Else a few strong ones, such as lighting, decide which images are alike."""
    basis = np.random.default_rng(0).standard_normal((vectors.shape[1], directions), np.float32)
    for _ in range(_REFINEMENTS):
        basis = np.linalg.qr(vectors.T @ (vectors @ basis))[0]
    places, strengths, _ = np.linalg.svd(vectors @ basis, full_matrices=False)
    return at_unit_length(places * np.sqrt(strengths))


def _propagate(vectors: Array, present: Array, beliefs: Array) -> Array:
    """Each unlabelled image's belief, mixed again and again with its neighbours'. The labelled ones stay fixed."""
    known, count = len(present), min(_NEIGHBOURS, len(vectors) - 1)
    likeness = vectors[known:] @ vectors.T
    likeness[np.arange(len(beliefs)), known + np.arange(len(beliefs))] = -1
    nearest = np.argpartition(-likeness, count - 1, axis=1)[:, :count]
    weights = np.take_along_axis(likeness, nearest, axis=1).clip(1e-3) ** 3
    weights /= weights.sum(1, keepdims=True)
    mixed = np.concatenate([present, beliefs])
    for _ in range(_ROUNDS):
        mixed[known:] = (1 - _SPREAD) * beliefs + _SPREAD * np.einsum("nk,nkc->nc", weights, mixed[nearest])
    return mixed[known:]


def _balance_classes(beliefs: Array, counts: Array) -> Array:
    """Sinkhorn's scaling. Without it, the class that a few labels happen to describe best takes over."""
    balanced = beliefs.astype(np.float64) + 1e-9
    for _ in range(_ROUNDS):
        balanced *= counts / balanced.sum(0)
        balanced /= balanced.sum(1, keepdims=True)
    return balanced


def _predict_left_out(vectors: Array, present: Array) -> Array:
    """Ridge regression's leave-one-out predictions, which have a closed form."""
    mean = present.mean(0)
    targets = (present - mean).astype(np.float32)
    inverse = np.linalg.inv(vectors.T @ vectors + _RIDGE * np.eye(vectors.shape[1], dtype=np.float32))
    blocks = np.array_split(vectors, -(-len(vectors) // _ROWS_AT_ONCE))
    own_share = np.concatenate([((block @ inverse) * block).sum(1, keepdims=True) for block in blocks])
    return mean + (vectors @ (inverse @ (vectors.T @ targets)) - own_share * targets) / (1 - own_share)
