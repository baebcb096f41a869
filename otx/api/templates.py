"""Finding templates: those that are installed, and those that a user names."""

import filecmp
import logging
import os
from pathlib import Path

from otx.api.entities.model_template import ModelTemplate, TaskType, parse_model_template
from otx.api.errors import InputError, choices_hint, nearest_hint
from otx.api.plugins import add_import_path, plugin_folders

logger = logging.getLogger(__name__)

TEMPLATE_FILE = "template.yaml"


def shipped_folder() -> Path:
    """`otx/templates` of a wheel, or else `templates` of the checkout, which an editable install also runs from."""
    package = Path(__file__).parents[1]
    return package / "templates" if (package / "templates").is_dir() else package.parent / "templates"


def installed_templates() -> list[ModelTemplate]:
    """The shipped ones, then those of plugins. Read afresh on each call, because a caller may edit what it gets."""
    paths = sorted(shipped_folder().glob(f"*/{TEMPLATE_FILE}"))
    for folder in plugin_folders():
        paths += _find_plugin_templates(folder)
    by_id: dict[str, ModelTemplate] = {}
    for template in map(parse_model_template, dict.fromkeys(paths)):
        first = by_id.setdefault(template.model_template_id, template)
        # An exact copy, such as the one that travels with a job, is the same template.
        if first is not template and not filecmp.cmp(first.model_template_path, template.model_template_path, False):
            raise InputError(
                f"{template.model_template_path}: has the id of {first.model_template_path}. "
                "Give it a model_template_id of its own."
            )
    return list(by_id.values())


def _find_plugin_templates(folder: Path, depth: int = 2) -> list[Path]:
    """The templates in a folder and its subfolders. Workspaces are skipped, since theirs are copies."""
    entries = sorted(entry for entry in folder.glob("*") if not entry.name.startswith("."))
    if (folder / "data.yaml").exists() and (folder / "configuration.yaml").exists():
        return []
    own = [entry for entry in entries if entry.name.lower() in (TEMPLATE_FILE, "template.yml")]
    inner = (entry for entry in entries if depth and entry.is_dir())
    return own + [path for entry in inner for path in _find_plugin_templates(entry, depth - 1)]


def installed_template(template_id: str) -> ModelTemplate:
    """The installed template with exactly this id. Model files name theirs, so it is never taken for a path."""
    by_id = {template.model_template_id: template for template in installed_templates()}
    if template_id not in by_id:
        raise InputError(
            f"The template '{template_id}' is not installed. "
            "Give its template.yaml or its --extra-code-directory, or install its package."
        )
    return by_id[template_id]


def find_template(reference: str | os.PathLike[str], task: TaskType | str | None = None) -> ModelTemplate:
    """The template with this id, name or alias in any letter case, or at this path. `task` tells namesakes apart."""
    task = parse_task_type(task) if isinstance(task, str) else task
    candidates = (_find_by_name(reference) if isinstance(reference, str) else []) or [_read_at_path(reference)]
    matches = [template for template in candidates if task in (None, template.task_type)]
    if not matches:
        tasks = " and ".join(sorted({str(template.task_type) for template in candidates}))
        raise InputError(f"The template '{reference}' is for {tasks}, not {task}. 'otx find' lists the templates.")
    if len(matches) > 1:
        ids = ", ".join(template.model_template_id for template in matches)
        raise InputError(f"Several templates are called '{reference}'. Give the task, or one of these ids: {ids}.")
    (template,) = matches
    if isinstance(reference, str) and reference.casefold() in map(str.casefold, template.stands_in_for):
        message = "%s of OTX 1.6 is not available. Using another network in its place: %s (%s)."
        logger.warning(message, reference, template.name, template.model_template_id)
    return template


def default_template(task: TaskType, device: str) -> ModelTemplate:
    """The template to train with when the user names none. `device` is "CPU" or "GPU"."""
    candidates = [template for template in installed_templates() if template.task_type == task]
    if not candidates:
        raise InputError(f"No template for {task} is installed. 'otx find' lists the templates.")
    defaults = [each for each in candidates if device.upper() in each.default_on]
    defaults += [each for each in candidates if each.is_default_for_task]
    if not defaults:
        ids = ", ".join(template.model_template_id for template in candidates)
        raise InputError(f"No template is the default for {task}. Name one of these: {ids}.")
    return defaults[0]


def parse_task_type(text: str) -> TaskType:
    """The trainable task of this name, in any letter case."""
    tasks = {task.name.lower(): task for task in TaskType if task.is_trainable}
    name = text.strip().lower().replace("-", "_")
    if name not in tasks:
        raise InputError(f"There is no task '{text}'. {choices_hint(name, tasks)}")
    return tasks[name]


def _find_by_name(name: str) -> list[ModelTemplate]:
    templates, name = installed_templates(), name.casefold()
    by_id = [template for template in templates if template.model_template_id.casefold() == name]
    return by_id or [template for template in templates if name in map(str.casefold, _list_names(template))]


def _list_names(template: ModelTemplate) -> list[str]:
    return [template.model_template_id, template.name, *template.aliases, *template.stands_in_for]


def _read_at_path(reference: str | os.PathLike[str]) -> ModelTemplate:
    path = Path(reference)
    is_bare_name = isinstance(reference, str) and path.name == reference and path.suffix not in (".yaml", ".yml")
    if reference == "" or (is_bare_name and not os.path.lexists(path)):
        hint = nearest_hint(str(reference), (name for each in installed_templates() for name in _list_names(each)))
        raise InputError(f"There is no template '{reference}'. {hint} 'otx find' lists the templates.")
    template = parse_model_template(path / TEMPLATE_FILE if path.is_dir() else path)
    if code := find_code_beside(template):
        add_import_path(code)
    return template


def find_code_beside(template: ModelTemplate) -> Path | None:
    """The folder from which the classes that a template names are imported, if they lie with the template."""
    folder = Path(template.model_template_path).resolve().parent
    packages = {path.partition(".")[0] for path in vars(template.entrypoints).values() if path} - {"otx"}
    for root in (folder, *folder.parents[:2]):
        if any((root / name).is_dir() or (root / f"{name}.py").is_file() for name in packages):
            return root
    return None
