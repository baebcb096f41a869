"""Libraries that only some inputs need. Their wheels hold GPL code, so a deployment package goes without them."""

from importlib.util import find_spec

from otx.api.errors import InputError

REQUIREMENTS = {"av": "av>=17.1,<20", "pillow_heif": "pillow-heif>=1.8.1"}


class MissingLibrary(InputError):
    """Unlike an unreadable file, which is skipped, this stops the work."""


def require(module: str, subject: str) -> None:
    if find_spec(module) is None:
        raise MissingLibrary(
            f'{subject} needs a library that is not installed. Run: pip install "{REQUIREMENTS[module]}"'
        )
