"""Names a rank's weights by everything that decides their bytes."""

import dataclasses
import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
import vllm
from vllm.model_executor.model_loader import get_model_cls
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled

from .. import Unsupported
from ._entries import PREFIX

_FORMAT = 1
WEIGHT_FILES = ".safetensors", ".bin", ".pt", ".pth", ".index.json"
_TOKENIZER_FILES = ".json", ".txt", ".model", ".tiktoken", ".py"
_SAMPLES = 64
#: Settings that leave the weights alone. Any other counts, also one that a later vLLM adds.
_IRRELEVANT = re.compile(
    r"model|served_model_name|hf_(token|overrides|config_path)|seed"
    r"|(spec_target_)?max_model_len|enforce_eager|.*(tokenizer|logprobs|generation_config).*"
    r"|.*(sleep|cumem|warmup|autotune).*|enable_nccl_comm_suspend|allowed_.*|logits_processors"
    r"|renderer_.*|mm_(processor|shm)_.*|media_io_kwargs|ir_op_priority"
    r"|.*_(PORT|HOST|HOSTNAME|DIR|TIMEOUT|LOG|LOGGING|DP_RANK|SERIALIZATION|NOSET|NCCL)(_.*)?"
)
_CACHE_SETTINGS = "cache_dtype", "kv_cache_dtype_skip_layers", "sliding_window_cache_dtype"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class Checkpoint(NamedTuple):
    #: A real path, or a hub's id and revision.
    source: str
    folder: Path
    #: Those that vLLM reads. A model may read others from the folder by itself.
    files: list[str]

    def state(self) -> str:
        nearby = (*self.folder.glob("*"), *self.folder.glob("*/*"))
        others = [str(it) for it in nearby if it.name.endswith(WEIGHT_FILES)]
        return digest(
            [file_stats(self.folder, [*self.files, *others]), _samples(sorted(self.files))]
        )


def file_stats(folder: Path, paths: Iterable[str | Path]) -> dict[str, list[int]]:
    """A write changes an inode's time of change, which a program cannot set back."""
    stats = {os.path.relpath(it, folder): os.stat(it) for it in paths if os.path.isfile(it)}
    return {
        key: [it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns] for key, it in stats.items()
    }


def _samples(files: list[str]) -> str:
    """A write through a mapping that is open already may leave a file's times as they were."""
    hashed, count = hashlib.sha256(), -(-_SAMPLES // len(files))
    for path in files[:_SAMPLES]:
        with open(path, "rb", buffering=0) as file:
            step = os.fstat(file.fileno()).st_size // (count + 1)
            for position in range(1, count + 1):
                hashed.update(os.pread(file.fileno(), 512, position * step))
    return hashed.hexdigest()


class Fingerprint(NamedTuple):
    name: str
    #: For people, and for telling which entries are superseded.
    metadata: dict[str, str]
    checkpoint: Checkpoint


def as_json(value: Any) -> Any:
    """What has no stable text gets a name of its own, and so is never taken for another."""
    if isinstance(value, transformers.PreTrainedConfig):
        value = value.to_dict()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {it.name: getattr(value, it.name, None) for it in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): as_json(it) for key, it in value.items()}
    if isinstance(value, (set, frozenset)):
        return sorted(map(repr, value))
    return list(map(as_json, value)) if isinstance(value, (list, tuple)) else repr(value)


def _relevant(config: Any) -> Any:
    fields = as_json(config)
    if not isinstance(fields, dict):
        return fields
    return {key: it for key, it in fields.items() if not _IRRELEVANT.fullmatch(key)}


def _without_paths(fields: Any) -> Any:
    if not isinstance(fields, dict):
        return fields
    return {key: _without_paths(it) for key, it in fields.items() if key != "_name_or_path"}


def _code_of(model_class: type) -> list[str]:
    """A plugin's or a checkpoint's own code changes without vLLM's version."""
    modules = {it.__module__ for it in model_class.__mro__ if issubclass(it, torch.nn.Module)}
    foreign = sorted(it for it in modules if not it.startswith(("vllm.", "torch.")))
    files = [getattr(sys.modules.get(it), "__file__", "") for it in foreign]
    if not all(files):
        raise Unsupported(f"{model_class.__name__} has no source file to tell its version by")
    return [Path(it).read_bytes().hex() for it in files]


def _tokenizer_of(model: Any) -> Any:
    """vLLM makes a reranker's head from the rows of some tokens, which it looks up as it loads."""
    if model.runner_type == "generate":
        return None
    if not os.path.isdir(model.tokenizer):
        revision = model.tokenizer_revision
        return [model.tokenizer, model.tokenizer_mode, getattr(revision, "resolved", revision)]
    folder = Path(model.tokenizer)
    files = [it for it in folder.iterdir() if it.suffix in _TOKENIZER_FILES]
    return [model.tokenizer_mode, file_stats(folder, files)]


def settings_of(config: Any) -> dict[str, Any]:
    model, parallel = config.model_config, config.parallel_config
    return {
        "versions": [_FORMAT, vllm.__version__, torch.__version__, transformers.__version__],
        "model": _without_paths(_relevant(model)) | {"multimodal_config": None},
        "multimodal": _relevant(model.multimodal_config),
        "tokenizer": _tokenizer_of(model),
        "code": _code_of(get_model_cls(model)),
        "parallel": as_json(parallel.compile_factors()),
        "experts": parallel.data_parallel_rank if model.is_moe else 0,
        "kernels": _relevant(config.kernel_config),
        "attention": as_json(config.attention_config),
        "cache": [as_json(getattr(config.cache_config, it)) for it in _CACHE_SETTINGS],
        "lora": config.lora_config is not None,
        "additional": as_json(config.additional_config),
        "environment": _relevant(vllm.envs.compile_factors()),
        "direct reload": direct_reload_enabled(),
    }


def _variant(config: Any, processor: str) -> str:
    model = config.model_config
    words = [str(model.dtype).removeprefix("torch."), model.quantization]
    words += [model.runner_type != "generate" and model.runner_type, config.lora_config and "lora"]
    for kind in "tp", "pcp", "pp":
        if (group := getattr(vllm.distributed, f"get_{kind}_group")()).world_size > 1:
            words.append(f"{kind}{group.rank_in_group}of{group.world_size}")
    return "-".join([*filter(None, words), processor])


def fingerprint(config: Any, checkpoint: Checkpoint, device: torch.device) -> Fingerprint:
    """Take it before the model is built, which changes the configuration."""
    if device.type == "cpu":
        processor, hardware = "cpu", torch.backends.cpu.get_cpu_capability()
    else:
        gpu = torch.cuda.get_device_properties(device)
        processor, hardware = f"gpu-{str(gpu.uuid)[:4]}", f"{gpu.name} {gpu.uuid}"
    metadata = {
        "model": os.fsencode(checkpoint.source).decode(errors="backslashreplace"),
        "files": checkpoint.state(),
        "variant": _variant(config, processor),
        "hardware": hardware,
        "vllm": vllm.__version__,
    }
    # The last two parts of a path, as of a hub's id, since many a folder is just called "final".
    label = re.sub(r"[^\w./@-]+", "_", "/".join(metadata["model"].strip("/").split("/")[-2:]))
    label = label.encode()[-100:].decode(errors="ignore")
    name = f"{PREFIX}{label}/{metadata['variant']}/{digest([metadata, settings_of(config)])}"
    return Fingerprint(name, metadata | {"checkpoint": name}, checkpoint)
