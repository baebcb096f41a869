#!/bin/sh
# Creates the environment of the mmdet backend in the folder given, with otx and its test tools.
# mmcv is compiled against one release of torch, and conda-forge has matching builds of both.
set -eu
folder=${1:?Give the folder to create, such as ../mmdet-env}
if [ ! -d "$folder/conda-meta" ]; then
    micromamba create --yes --prefix "$folder" --override-channels --channel conda-forge \
        python=3.11 "mmcv=2.2.0=${MMCV_BUILD:-cpu}*" mmdet=3.3.0 torchvision pip
fi
"$folder/bin/python" -m pip install --editable "$(dirname "$0")/..[mmdet,testing]" hypothesis pytest-xdist
