"""`vllm serve` itself, with a published model."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import pytest

transformers = pytest.importorskip("transformers")

from support.models import download  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"
ON_CPU = ["--enforce-eager", "--compilation-config", '{"custom_ops":["none"]}']


class Server:
    def __init__(self, model, log, directory, *options):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self._log = f"http://127.0.0.1:{port}", log
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *options]
        command += ["--host=127.0.0.1", f"--port={port}", "--max-model-len=256"]
        command += ["--no-enable-prefix-caching"]
        command += [f"--kv-cache-memory-bytes={64 << 20}", "--gpu-memory-utilization=0.05"]
        environment = os.environ | {"TENSORSHM_DIR": str(directory), "VLLM_SERVER_DEV_MODE": "1"}
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command, stdout=output, stderr=output, env=environment, start_new_session=True
            )

    @property
    def log(self):
        return self._log.read_text()

    def answer(self):
        body = {"prompt": "The capital of France is", "max_tokens": 12, "temperature": 0}
        request = urllib.request.Request(
            f"{self.url}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        while "startup complete" not in self.log:
            assert self._process.poll() is None, self.log[-3000:]
            time.sleep(0.2)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)["choices"][0]["text"]

    def kill(self):
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


@pytest.fixture
def serve(vllm_environment, directory, tmp_path, rig):
    if rig.is_gpu:
        pytest.skip("its options are the CPU's")
    with contextlib.ExitStack() as stack:

        def serve(model, *options):
            log = tmp_path / f"{time.monotonic_ns()}.log"
            server = Server(model, log, directory, *ON_CPU, *options)
            stack.callback(server.kill)
            return server

        yield serve


def test_a_server_answers_the_same_after_a_kill_and_a_restart(serve, store):
    download(MODEL, *FILES)
    ordinary, first = serve(MODEL), serve(MODEL, "--load-format", "tensorshm")
    expected = ordinary.answer()
    assert first.answer() == expected and "Paris" in expected
    first.kill()
    second = serve(MODEL, "--load-format", "tensorshm")
    assert second.answer() == expected
    (entry,) = store.list()
    assert entry.name.startswith(f"vllm/{MODEL}") and (entry.version, len(entry.holders)) == (1, 1)
    assert f"attached to {entry.name}" in second.log and "Loading weights took" not in second.log


def test_a_server_tells_two_checkpoints_apart_and_takes_weights_over_http(
    serve, store, tmp_path, monkeypatch
):
    from safetensors.torch import load_file, save_file
    from vllm.distributed import weight_transfer

    import tensorshm.vllm
    from support.engines import overwrite

    published = download(MODEL, *FILES)
    folder, tuned = (shutil.copytree(published, tmp_path / it) for it in ("model", "tuned"))
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.mlp.down_proj.weight"] = -tensors["model.layers.0.mlp.down_proj.weight"]
    save_file(tensors, tuned / "model.safetensors", {"format": "pt"})
    options = "--load-format=tensorshm", '--weight-transfer-config={"backend": "tensorshm"}'
    first, ordinary = serve(folder, *options), serve(tuned)
    before = first.answer()
    first.kill()
    overwrite(folder, tuned)
    second = serve(folder, *options)
    assert second.answer() == ordinary.answer() != before and len(store.list()) == 1

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    trainer = weight_transfer.WeightTransferTrainerFactory.trainer_init(
        tensorshm.vllm.TensorshmTrainerInitInfo(rank=0, directory=store.directory),
        client=weight_transfer.HTTPVLLMWeightSyncClient(second.url),
        source=weight_transfer.ModuleSource(
            transformers.AutoModelForCausalLM.from_pretrained(published)
        ),
    )
    trainer.send_weights()
    assert second.answer() == before
