"""A model file that is damaged, or far larger than it looks, is refused."""

import shutil
import struct
import tracemalloc
import zipfile
from dataclasses import replace

import onnx
import pytest

import otx
from otx.api.errors import InputError
from otx.exporting.formats import ONNX, OPENVINO, open_files
from otx.runtime.engines import MOST_UNPACKED_BYTES, unpacking_fault
from tests.support import python, quick

MIB = 1 << 20


@pytest.fixture(scope="module")
def onnx_export(colour_run, tmp_path_factory):
    return otx.export(load_weights=colour_run, export_type="onnx", output=tmp_path_factory.mktemp("onnx")).weights


def test_an_onnx_export_with_zeroed_weights_is_refused(onnx_export, cli, colours, tmp_path):
    weights = max((tensor.raw_data for tensor in onnx.load(onnx_export).graph.initializer), key=len)
    (tmp_path / "model.onnx").write_bytes(onnx_export.read_bytes().replace(weights, bytes(len(weights))))
    cli("predict", "--load-weights", "model.onnx", "-i", colours).assert_refused("model.onnx", "checksum")


def test_an_onnx_export_without_a_checksum_still_loads_and_none_needs_torch(onnx_export, colours, tmp_path):
    model = onnx.load(onnx_export)
    assert model.metadata_props.pop().key == "otx_file_crc32"
    onnx.save(model, tmp_path / "old.onnx")
    code = """
import sys, otx
old, new = (otx.load(path).predict(sys.argv[1]) for path in sys.argv[2:])
assert old == new and "torch" not in sys.modules and "onnx" not in sys.modules
"""
    python(code, colours / "test/青/0.png", tmp_path / "old.onnx", onnx_export)


@pytest.mark.parametrize("suffix", [".onnx", ".xml"])
def test_the_graphs_of_two_models_do_not_load_as_one(onnx_export, colour_export, suffix):
    model = otx.load(colour_export)

    def exported(seed):
        metadata = replace(model.spec.metadata, graphs=["encoder", "decoder"], seed=seed)
        spec = replace(model.spec, metadata=metadata)
        if suffix == ".onnx":
            return ONNX.pack({name: onnx.load(onnx_export) for name in metadata.graphs}, spec)
        return OPENVINO.pack({name: model.networks["model"].clone() for name in metadata.graphs}, spec)

    own, other = exported(0), exported(1)
    assert list(open_files(own, "export").graphs()) == ["encoder", "decoder"]
    with pytest.raises(InputError, match=f"decoder{suffix} belongs to another model"):
        open_files(own | {f"decoder{suffix}": other[f"decoder{suffix}"]}, "export")


def add_zeros(path, name, mebibytes, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "a", method, compresslevel=1) as archive, archive.open(name, "w") as member:
        for _ in range(mebibytes):
            member.write(bytes(MIB))


def assert_refused_with_little_memory(path, cause):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"{path.name}: .*{cause}"):
            otx.load(path)
        assert tracemalloc.get_traced_memory()[1] < 20 * MIB
    finally:
        tracemalloc.stop()


@pytest.fixture(params=["openvino.zip", "weights.pth"])
def archive_and_member(request, colour_run, colour_export, tmp_path):
    """A model's archive, and the name of a member that would be read from it."""
    path = tmp_path / request.param
    if path.suffix == ".pth":
        return shutil.copy(colour_run.weights, path), "archive/data/more"
    with zipfile.ZipFile(path, "w") as archive:
        for suffix in (".xml", ".bin"):
            archive.write(colour_export.weights.with_suffix(suffix), f"model/model{suffix}")
    return path, "model/more.bin"


def test_an_archive_that_unpacks_to_far_more_than_its_size_is_refused(archive_and_member):
    path, member = archive_and_member
    add_zeros(path, member, 60)
    otx.load(path)
    add_zeros(path, member.replace("more", "yet more"), 60)
    assert_refused_with_little_memory(path, "would unpack to 12. MiB.* 100 MiB")


def test_no_more_is_unpacked_than_a_header_states(archive_and_member):
    path, member = archive_and_member
    add_zeros(path, member, 120)
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, content.rindex(b"PK\x01\x02") + 24, 1000)  # the last member's unpacked size
    path.write_bytes(content)
    assert_refused_with_little_memory(path, "damaged")


def test_a_compression_that_cannot_be_limited_is_refused(archive_and_member):
    path, member = archive_and_member
    add_zeros(path, member, 1, zipfile.ZIP_BZIP2)
    assert_refused_with_little_memory(path, "other than deflate")


@pytest.mark.parametrize(("mebibytes", "fits"), [(2048, True), (2049, False)])
def test_real_weights_fit_up_to_the_limit_of_an_export(mebibytes, fits):
    member = zipfile.ZipInfo("model/model.bin")
    member.file_size = mebibytes * MIB
    fault = unpacking_fault([member], member.file_size // 2, MOST_UNPACKED_BYTES)
    assert (fault == "") == fits


def test_pretrained_weights_have_the_same_limit(colours, tmp_path):
    path = shutil.copy(quick()["model.pretrained_weights"], tmp_path / "tiny.pth")
    add_zeros(path, "tiny/data/more", 120)
    params = quick() | {"model.pretrained_weights": str(path)}
    with pytest.raises(InputError, match="would unpack"):
        otx.train("ConvNeXt-Atto", train_data_roots=colours, output=tmp_path / "run", params=params)
