"""Folders in the published FP8 layouts. The files are written here, without fp8ext's writer."""

import json
import math
import struct

import pytest
import torch
from torch import nn

import fp8ext
from fp8ext.testing import experts
from fp8ext.testing.models import assert_same_state, batch, filled

KINDS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.uint8: "F8_E4M3"}
LAYOUTS = {
    "tensor": ("weight_scale", "tensor", ()),
    "tensor as a vector": ("weight_scale", "tensor", (1,)),
    "row": ("weight_scale", "row", (144, 1)),
    "block": ("weight_scale_inv", (128, 128), (2, 2)),
    "small block": ("weight_scale_inv", (32, 64), (5, 3)),
}


def new_model(device="cpu"):
    return filled(nn.Sequential(nn.Linear(160, 144), nn.Linear(144, 8, bias=False))).to(device)


def write_file(path, tensors, **metadata):
    header, data = {"__metadata__": metadata}, b""
    for name, tensor in tensors.items():
        if tensor.dtype == torch.uint8:
            own = bytes(tensor.flatten().tolist())
        else:
            words = (struct.pack("<f", value) for value in tensor.flatten().tolist())
            own = b"".join(word[-tensor.element_size() :] for word in words)
        offsets = [len(data), len(data := data + own)]
        kind, shape = KINDS[tensor.dtype], list(tensor.shape)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_folder(folder, layout="row", scale_type=torch.float32, change=lambda tensors: None):
    """Write two shards, with the scales apart from their data. Return the quantized weight."""
    key, granularity, shape = LAYOUTS[layout]
    tensors = {name: -tensor for name, tensor in new_model().state_dict().items()}
    q = fp8ext.quantize(tensors["0.weight"], granularity=granularity)
    scales = q.scale_inv.to(scale_type)
    q.scale_inv = scales.float()
    tensors.update({"0.weight": q.codes, f"0.{key}": scales.reshape(shape)})
    tensors["0.input_scale"] = torch.ones(())
    change(tensors)
    files = {name: "b.safetensors" if "scale" in name else "a.safetensors" for name in tensors}
    for file in set(files.values()):
        write_file(folder / file, {n: tensor for n, tensor in tensors.items() if files[n] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    block = granularity if isinstance(granularity, tuple) else None
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
    (folder / "config.json").write_text(json.dumps(config))
    return q


@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_keeps_its_fp8_data(device_type, tmp_path, layout, scale_type):
    q = write_folder(tmp_path, layout, scale_type)
    model = fp8ext.load_pretrained(tmp_path, new_model("meta"), device=device_type)
    assert torch.equal(model.state_dict()["0.weight"].cpu(), q.codes)
    assert torch.equal(model[1].weight.cpu(), -new_model()[1].weight)
    for tokens in (1, 20):
        x = batch([tokens, 160])
        expected = x @ q.dequantize().t() - new_model()[0].bias
        assert torch.allclose(model[0](x.to(device_type)).cpu(), expected, atol=1e-5)
    assert torch.equal(fp8ext.revert(model)[0].weight.cpu(), q.dequantize())


@pytest.mark.parametrize(
    ("most", "kind"), [(10**9, "fp8"), (1000, "fp8"), (1000, "compressed-tensors")]
)
@pytest.mark.parametrize("scaling", ["current", "rowwise", "blockwise"])
def test_an_export_loads_with_the_same_values(device_type, tmp_path, scaling, most, kind):
    model = fp8ext.convert(new_model(device_type), fp8ext.Recipe(scaling), weights="fp8")
    fp8ext.save_pretrained(model, tmp_path, format=kind, max_shard_bytes=most)
    assert len(list(tmp_path.glob("*.safetensors"))) == (3 if most == 1000 else 1)
    with pytest.raises(FileExistsError, match="is there already"):
        fp8ext.save_pretrained(model, tmp_path)
    loaded = fp8ext.load_pretrained(tmp_path, new_model("meta"), device=device_type)
    assert torch.equal(loaded.state_dict()["0.weight"], model.state_dict()["0.weight"])
    assert loaded[0].weight_scale_inv.numel() <= model[0].weight_scale_inv.numel()
    assert_same_state(fp8ext.revert(loaded), fp8ext.revert(model))


@pytest.mark.parametrize("layout", experts.LAYOUTS)
@pytest.mark.parametrize("granularity", ["tensor", "row", "column", (8, 16)], ids=str)
def test_stacked_experts_keep_their_fp8_data(device_type, tmp_path, layout, granularity):
    """The experts are a mock of those in transformers."""
    plain = experts.Mixture(layout)
    tensors = dict(plain.state_dict())
    for name, weight in plain.named_parameters():
        if weight.dim() == 3:
            found = [fp8ext.quantize(matrix, granularity=granularity) for matrix in weight]
            tensors[name] = torch.stack([q.codes for q in found])
            tensors[f"{name}_scale_inv"] = torch.stack([q.scale_inv for q in found])
            weight.data = torch.stack([q.dequantize() for q in found])
    write_file(tmp_path / "model.safetensors", tensors)
    model = fp8ext.load_pretrained(tmp_path, experts.Mixture(layout).to("meta"), device=device_type)
    assert len(fp8ext.stats(model).layers) == 2
    with pytest.raises(ValueError, match=r"no reader would take experts\.\w*up_proj"):
        fp8ext.save_pretrained(model, tmp_path / "again")
    assert_same_state(fp8ext.revert(model).cpu(), plain)


def test_a_tie_that_the_folder_lacks_is_refused(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    write_file(tmp_path / "model.safetensors", model.state_dict())
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match="which the model ties"):
        fp8ext.load_pretrained(tmp_path, model)


def test_format_1_opens(tmp_path):
    header = (
        b'{"__metadata__":{"format":"pt","fp8ext_format":"1"},'
        b'"weight_scale_inv":{"dtype":"F32","shape":[],"data_offsets":[0,4]},'
        b'"weight":{"dtype":"F8_E4M3","shape":[1,2],"data_offsets":[4,6]}} '
    )
    sample = struct.pack("<Q", len(header)) + header + b"\x00\x00\x00\x3f\x7e\xb8"
    (tmp_path / "model.safetensors").write_bytes(sample)
    layer = fp8ext.load_pretrained(tmp_path, nn.Linear(2, 1, bias=False))
    assert layer(torch.eye(2)).flatten().tolist() == [224, -0.5]
    fp8ext.save_pretrained(layer, tmp_path / "again")
    assert (tmp_path / "again/model.safetensors").read_bytes() == sample
    (tmp_path / "model.safetensors").write_bytes(sample.replace(b'"1"', b'"3"'))
    with pytest.raises(ValueError, match=r"has format 3.*Upgrade"):
        fp8ext.load_pretrained(tmp_path, layer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved.pop("1.weight"), r"lacks what the model needs: 1\.weight"),
        (lambda saved: saved.pop("0.weight_scale"), "has no weight_scale_inv or weight_scale"),
        (lambda saved: saved.update({"0.weight_scale": torch.ones(7, 1000)}), "fit neither"),
        (lambda saved: saved.update({"1.weight": torch.ones(8, 8)}), r"the model has \(8, 144\)"),
        (lambda saved: saved.update({"0.weight": torch.ones(144, 160)}), "no E4M3 matrix"),
    ],
    ids=["a weight", "its scales", "their shape", "its shape", "its type"],
)
def test_a_folder_that_does_not_fit_leaves_the_model_alone(tmp_path, change, message):
    write_folder(tmp_path, change=change)
    model = new_model()
    with pytest.raises(ValueError, match=message):
        fp8ext.load_pretrained(tmp_path, model)
    assert_same_state(model, new_model())


def test_damaged_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="has neither"):
        fp8ext.load_pretrained(tmp_path, new_model())
    write_folder(tmp_path)
    shard = tmp_path / "b.safetensors"
    for content, message in [(shard.read_bytes()[:-1], "cut short"), (b"version https", "git lfs")]:
        shard.write_bytes(content)
        with pytest.raises(ValueError, match=rf"b\.safetensors.*{message}"):
            fp8ext.load_pretrained(tmp_path, new_model())
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=r"lists b\.safetensors"):
        fp8ext.load_pretrained(tmp_path, new_model())


def record(start, end, shape=None, dtype="F32"):
    shape = [(end - start) // 4] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def file_with(more=(), size=8, encoding="utf-8", text=lambda text: text):
    header = {"weight": record(0, 4, [1, 1]), "bias": record(4, 8), **dict(more)}
    encoded = text(json.dumps(header)).encode(encoding)
    return struct.pack("<Q", len(encoded)) + encoded + bytes(size)


# The file, and what is said of it. The safetensors library refuses them too.
BAD_FILES = {
    "a restarted download": (file_with()[:-3] + file_with(), "bytes after its last tensor"),
    "one byte more": (file_with(size=9), "has 1 bytes after"),
    "the same bytes": (file_with({"bias": record(0, 4)}, 4), "weight and bias lie on the same"),
    "an overlap": (file_with({"bias": record(2, 6)}, 6), "weight and bias lie on the same"),
    "a gap": (file_with({"bias": record(8, 12)}, 12), "a gap between weight and bias"),
    "an unused tensor's size": (file_with({"x": record(8, 12, [2])}, 12), "bytes of x do not fit"),
    "an unused tensor's type": (file_with({"x": record(8, 8, dtype="F7")}), "unknown dtype 'F7'"),
    "offsets backwards": (file_with({"bias": record(8, 4, [1])}), "bytes of bias do not fit"),
    "a shape that is no list": (file_with({"bias": record(4, 8, {})}), "bias needs a shape"),
    "a fraction": (file_with({"bias": record(4, 8, [1.0])}), "bias has a size or offset"),
    "metadata": (file_with({"__metadata__": {"step": 1}}), "must map names to strings"),
    "NaN": (file_with({"bias": {**record(4, 8), "x": math.nan}}), "NaN is not JSON"),
    "UTF-16": (file_with(encoding="utf-16"), "bad safetensors header"),
    "a name twice": (file_with(text=lambda text: text.replace("bias", "weight")), "weight twice"),
    "deep nesting": (file_with(text=lambda text: "[" * 100_000), "bad safetensors header"),
}


@pytest.mark.parametrize("fault", BAD_FILES)
def test_a_file_is_checked_whole(tmp_path, fault):
    path, (content, message) = tmp_path / "model.safetensors", BAD_FILES[fault]
    path.write_bytes(file_with())
    assert not fp8ext.load_pretrained(tmp_path, nn.Linear(1, 1)).weight
    path.write_bytes(content)
    with pytest.raises(ValueError, match=rf"model\.safetensors.*{message}"):
        fp8ext.load_pretrained(tmp_path, nn.Linear(1, 1))


@pytest.mark.parametrize("scale", [math.nan, 0.0, -1.0, math.inf])
def test_a_bad_scale_is_refused_wherever_it_comes_from(tmp_path, scale):
    message = rf"0\.weight.* holds {scale}, but a scale must be positive and finite"
    write_folder(tmp_path, change=lambda saved: saved["0.weight_scale"][77].fill_(scale))
    model = new_model()
    with pytest.raises(ValueError, match=message):
        fp8ext.load_pretrained(tmp_path, model)
    assert_same_state(model, new_model())
    fp8ext.convert(model, weights="fp8")
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict({**model.state_dict(), "0.weight_scale_inv": torch.tensor(scale)})
    model[0].weight_scale_inv.fill_(scale)
    with pytest.raises(ValueError, match=message):
        fp8ext.save_pretrained(model, tmp_path / "again")


def test_the_files_are_those_that_transformers_takes(tmp_path):
    write_folder(tmp_path)
    write_file(tmp_path / "model.safetensors", new_model().state_dict())
    assert_same_state(fp8ext.load_pretrained(tmp_path, new_model("meta")), new_model())
    config = {"transformers_weights": "model.safetensors.index.json"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert torch.equal(fp8ext.load_pretrained(tmp_path, new_model())[0].bias, -new_model()[0].bias)
    write_file(tmp_path / "b.safetensors", {"0.bias": torch.ones(144)})
    with pytest.raises(ValueError, match=r"0\.bias is in both .*a\.safetensors and .*b\.safe"):
        fp8ext.load_pretrained(tmp_path, new_model())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("fp8", "quantization_config must be a JSON object, not 'fp8'"),
        ([], "quantization_config must be a JSON object"),
        ({"config_groups": ["a"]}, "config_groups must be a JSON object"),
        ({"config_groups": {"FP8": ["Linear"], "a": 1}}, "a must be a JSON object"),
        ({"config_groups": {"a": {"weights": "fp8"}}}, "weights must be a JSON object"),
        ({"weight_block_size": "128"}, "the block size must be two positive numbers"),
    ],
)
def test_a_bad_quantization_config_is_named(tmp_path, settings, message):
    write_folder(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    with pytest.raises(ValueError, match=rf"config\.json: {message}"):
        fp8ext.load_pretrained(tmp_path, new_model())
