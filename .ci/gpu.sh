#!/usr/bin/env bash
# The tests that need a GPU, and then training beside a bare loop, with the machine's own Python and torch. It installs
# and fetches nothing, and ends within nine minutes. `tox -e gpu` runs it too.
# Beside torch's usual companions it needs the packages in gpu-requirements.txt. Without OpenVINO, only ONNX is exported.
set -uo pipefail
cd "$(dirname "$0")/.."

PATH=${PATH#"${TOX_ENV_DIR:-}/bin:"}  # tox's own environment is empty
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} OMP_NUM_THREADS=1 OTX_TEST_GPU=1 HF_HUB_OFFLINE=1
python3 -c 'from otx.training.devices import check_gpu; check_gpu(0)' || exit

left_out="fp16 or deployment or model_api or int8"
python3 -c 'import otx, openvino' 2>/dev/null || left_out+=" or openvino or through_entities"
# NCCL comes first, since nothing else tests it. A run that is cut short still reports what it has found.
timeout --signal=INT --kill-after=10 400 python3 -m pytest --numprocesses auto --maxprocesses 8 --dist load \
    tests/cluster/test_nccl.py tests/training/test_cuda.py tests/test_contract.py -k "not ($left_out)" "$@"
tested=$?

output=$(mktemp -d)
trap 'rm -rf "$output"' EXIT
timeout 120 python3 -m benchmarks.gpu "$output" && exit $tested
