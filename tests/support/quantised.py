"""Copies of a checkpoint in the forms that quantisation tools save."""

import json

import torch
from safetensors.torch import load_file, save_file

GROUP = 128


def _fp8(weight):
    scale = weight.float().abs().max() / 448
    return {"weight": (weight / scale).to(torch.float8_e4m3fn), "weight_scale": scale}


def _gptq(weight):
    rows, columns = weight.shape
    groups = weight.float().t().reshape(columns // GROUP, GROUP, rows)
    scales = groups.abs().amax(1) / 7
    levels = ((groups / scales[:, None]).round() + 8).long().reshape(columns // 8, 8, rows)
    return {
        "qweight": (levels << torch.arange(0, 32, 4)[:, None]).sum(1).int(),
        "scales": scales.bfloat16(),
        "qzeros": torch.full((columns // GROUP, rows // 8), 0x77777777, dtype=torch.int32),
        "g_idx": (torch.arange(columns) // GROUP).int(),
    }


FORMS = {
    "fp8": (_fp8, {"activation_scheme": "dynamic"}),
    "gptq": (_gptq, {"bits": 4, "group_size": GROUP, "desc_act": False, "sym": True}),
}


def quantised(source, method):
    """With scales for the KV cache, which differ from checkpoint to checkpoint."""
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
