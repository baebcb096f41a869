"""Whether a subset is really there: exports make empty folders, and public test sets come without labels."""

from pathlib import Path

from otx.api.entities.task_type import TaskType
from otx.data.checks.problems import Findings
from otx.data.records import Part, Sample
from otx.runtime.inputs import walk_files

_PEEKED_BYTES = 1 << 20  # a larger file is not parsed twice


def is_present(part: Part, root: Path, task: TaskType | None) -> bool:
    """Whether it is labelled or faulty. Reads up to the first labelled sample, and decodes no image."""
    if part.subset not in ("val", "test"):
        return part.path.is_file() or any(walk_files(part.path))
    if part.path.is_file() and part.path.stat().st_size > _PEEKED_BYTES:
        return True
    findings = Findings(root, [])
    with findings.parsing(part.path):
        if any(_is_labelled(sample, part) for sample in part.read(findings, task or part.task).samples):
            return True
    return any(problem.severity == "error" for problem in findings.problems)


def _is_labelled(sample: Sample, part: Part) -> bool:
    """An annotation file that shows nothing in an image labels it too, except a mere list of the test images."""
    if sample.origin == part.path and (part.subset == "test" or part.path.is_dir()):
        return bool(sample.tags or sample.shapes or sample.mask)
    return bool(sample.tags) or sample.origin != sample.image
