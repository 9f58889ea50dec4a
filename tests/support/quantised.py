"""Copies of a checkpoint in the forms that quantisation tools save."""

import json

import torch
from safetensors.torch import load_file, save_file


def _fp8(weight):
    scale = weight.float().abs().max() / 448
    return {"weight": (weight / scale).to(torch.float8_e4m3fn), "weight_scale": scale}


def _int8(weight):
    scale = weight.float().abs().amax(1, keepdim=True) / 127
    return {"weight": (weight / scale).round().to(torch.int8), "weight_scale": scale}


_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
_W8A8 = {
    "targets": ["Linear"],
    "weights": _INT8 | {"strategy": "channel"},
    "input_activations": _INT8 | {"strategy": "token", "dynamic": True},
}
FORMS = {
    "fp8": (_fp8, {"activation_scheme": "dynamic"}),
    "compressed-tensors": (
        _int8,
        {"format": "int-quantized", "config_groups": {"all": _W8A8}, "ignore": ["lm_head"]},
    ),
}


def quantised(source, method):
    """fp8 comes with scales for the KV cache, which differ from checkpoint to checkpoint."""
    convert, options = FORMS[method]
    tensors = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        layer = name.removesuffix(".weight")
        if not layer.endswith("_proj"):
            tensors[name] = tensor
            continue
        tensors |= {f"{layer}.{key}": it.contiguous() for key, it in convert(tensor).items()}
        if method == "fp8" and layer.endswith(("k_proj", "v_proj")):
            tensors[f"{layer[:-5]}_scale"] = tensor.float().abs().max()
    folder = source.with_name(f"{source.name}-{method}")
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method, **options}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
