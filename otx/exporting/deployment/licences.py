"""The terms of pretrained weights and of a package's libraries, for `otx find` and the package's documents."""

import importlib.metadata
import re

_GCC = "libquadmath (LGPL-2.1-or-later), libgfortran (GPL-3.0-or-later with the GCC exception)"
# A wheel's metadata names only the licence of its own code. These add what the wheels for x86-64 Linux bundle.
_BUNDLING = {
    "av": "BSD-3-Clause, with **x264 and x265 (GPL-2.0-or-later)**, FFmpeg (LGPL-3.0-or-later), GnuTLS (LGPL) and more",
    "numpy": f"BSD-3-Clause and other permissive licences, with OpenBLAS (BSD-3-Clause), {_GCC}",
    "onnxruntime": "MIT, with Eigen (MPL-2.0) and code under permissive licences",
    "opencv-python-headless": "Apache-2.0, with FFmpeg (LGPL-2.1-or-later), Intel IPP (Intel Simplified Software "
    f"License), OpenSSL, {_GCC} and more",
    "openvino": "Apache-2.0, with oneTBB, oneDNN and more",
    "openvino-telemetry": "Apache-2.0",
    "pillow": "MIT-CMU, with FreeType (FTL) and codecs under permissive licences",
    "pillow-heif": "**GPL-2.0** as a wheel, with x265 (GPL-2.0), libheif and libde265 (LGPL-3.0)",
    "pycocotools": "BSD-2-Clause",
}

_NOTES = {
    "ImageNet": "ImageNet was released for non-commercial research only. timm's authors say that it is unclear what "
    "this means for weights trained on it, that one should assume that its terms apply to them, and that commercial "
    "use calls for legal advice.",
    "Kinetics-400": "torchvision's authors say that its pretrained weights, such as those from Kinetics-400, may be "
    "under terms that come from their training data, and that it is for you to find out whether your use is allowed.",
}
_IMAGENET_TAG = re.compile(r"inw?\d+k|^(mae|fcmae|dino|fb_dino)$")  # the named methods were run on ImageNet too


def timm_licence(name: str, stated: str | None) -> str:
    """Of a timm model, whose name ends in a tag that tells what it was trained on."""
    is_imagenet = _IMAGENET_TAG.search(name.partition(".")[2])
    terms = "ImageNet's non-commercial terms" if is_imagenet else "its training data's terms"
    return f"{stated or 'not stated'}, but {terms} may apply"


def library_licence(name: str) -> str:
    """Of a distribution, with what its wheel bundles where that is known."""
    if name in _BUNDLING:
        return _BUNDLING[name]
    stated = importlib.metadata.metadata(name)
    classes = [line.rpartition(" :: ")[2] for line in stated.get_all("Classifier", []) if line.startswith("License")]
    named = stated.get_all("License-Expression") or classes or stated.get_all("License") or ["Not stated"]
    return ", ".join(text.strip().partition("\n")[0] for text in named)


def notes_on(licences: str) -> list[str]:
    """On each dataset that the text names."""
    return [note for dataset, note in _NOTES.items() if dataset in licences]
