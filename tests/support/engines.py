"""Real vLLM engines, each in a process that runs whatever function a test sends it."""

import contextlib
import functools
import hashlib
import json
import multiprocessing.connection
import os
import signal
import threading
import traceback
import types

import cloudpickle
import torch
import transformers
from safetensors.torch import save_file

QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
PROMPTS = [[5, 17, 42, 9], list(range(30, 70)), [7]]
SMALL = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 2048,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
}
OPTIONS = {
    "skip_tokenizer_init": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.05,
    "enable_prefix_caching": False,
    "load_format": "tensorshm",
}
ON_CPU = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
ON_GPU = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
BLOCK_SIZE = 32
UPDATABLE = {"weight_transfer_config": {"backend": "tensorshm"}}

# Importing vLLM is most of an engine's start, so that is done once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["vllm.entrypoints.llm", "vllm.v1.worker.gpu_worker", "vllm.v1.engine.core", __name__]
)


def random_model(kind="Qwen3", seed=0, **config):
    torch.manual_seed(seed)
    config = getattr(transformers, f"{kind}Config")(**SMALL | config)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    return model


class Checkpoints:
    def __init__(self, folder):
        self._folder = folder

    def __call__(self, kind="Qwen3", seed=0, **config):
        variant = hashlib.sha256(repr(config).encode()).hexdigest()[:6]
        folder = self._folder / variant / f"{kind}-{seed}"
        if not folder.exists():
            random_model(kind, seed, **config).save_pretrained(folder)
        return folder


def overwrite(folder, source):
    """With other values, in the same inode, with the same size and time of modification."""
    target, data = folder / "model.safetensors", (source / "model.safetensors").read_bytes()
    before = target.stat()
    assert len(data) == before.st_size
    target.write_bytes(data)
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_adapter(folder, seed=0):
    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    config = {"r": 8, "lora_alpha": 16, "target_modules": ["o_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    layer, width = "base_model.model.model.layers.0.self_attn.o_proj", SMALL["hidden_size"]
    shapes = {f"{layer}.lora_A.weight": (8, width), f"{layer}.lora_B.weight": (width, 8)}
    save_file(
        {key: torch.randn(it) for key, it in shapes.items()}, folder / "adapter_model.safetensors"
    )
    return folder


def _serve(connection, log, environment):
    os.setsid()
    for stream in 1, 2:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.update(environment)
    state = types.SimpleNamespace()
    while True:
        function = cloudpickle.loads(connection.recv_bytes())
        try:
            connection.send((True, function(state)))
        except Exception:
            connection.send((False, traceback.format_exc()))


class RemoteError(Exception):
    pass


class Process:
    def __init__(self, log, environment):
        self._log = log
        log.touch()
        self._connection, theirs = _context.Pipe()
        self._process = _context.Process(target=_serve, args=(theirs, log, environment))
        self._process.start()
        theirs.close()
        self.pid, self._pending = self._process.pid, 0

    def start(self, function):
        """Has it run `function(state)` once it has done what it was given before."""
        self._connection.send_bytes(cloudpickle.dumps(function))
        self._pending += 1
        return self

    def wait(self):
        result = None
        while self._pending:
            self._pending -= 1
            try:
                assert self._connection.poll(400), f"no answer: {self.log[-3000:]}"
                succeeded, result = self._connection.recv()
            except EOFError:
                raise RemoteError(f"{self.log[-3000:]}\nit died") from None
            if not succeeded:
                raise RemoteError(result)
        return result

    def run(self, function):
        return self.start(function).wait()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def is_alive(self):
        return self._process.is_alive()

    def kill(self):
        if self._process.exitcode is None:
            self._process.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.join()


def _generate(state, **options):
    import vllm

    greedy = vllm.SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    # One at a time, since a batch's make-up changes the rounding.
    outputs = [
        state.llm.generate({"prompt_token_ids": it}, greedy, use_tqdm=False, **options)[0]
        for it in PROMPTS
    ]
    return [list(it.outputs[0].token_ids) for it in outputs]


def _complete(state, prompts, max_tokens, extra, options):
    import vllm

    greedy = vllm.SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    inputs = [{"prompt_token_ids": it, **extra} for it in prompts]
    outputs = state.llm.generate(inputs, greedy, use_tqdm=False, **options)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # For the saves.
    return [(list(it.outputs[0].token_ids), it.num_cached_tokens) for it in outputs]


def _entries_of(model):
    from . import memory

    large = [it for it in model.parameters() if it.nbytes > 64 << 10]
    return set(map(memory.entry_of, large))


class Engine(Process):
    """It is also a client, as vLLM's trainers take them."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.lock, self.errors = threading.RLock(), []

    def run(self, function):
        with self.lock:
            return super().run(function)

    def call(self, method, *arguments, **options):
        return self.run(lambda state: getattr(state.llm, method)(*arguments, **options))

    def tokens(self, **options):
        return self.run(functools.partial(_generate, **options))

    def complete_all(self, prompts, max_tokens=8, extra=None, **options):
        """For each prompt, the new tokens, and how many of its own came from a cache."""
        return self.run(lambda state: _complete(state, prompts, max_tokens, extra or {}, options))

    def complete(self, prompt, max_tokens=8, **options):
        return self.complete_all([prompt], max_tokens, **options)[0]

    def result(self):
        """The tokens, and a hash of each parameter on each rank."""
        return self.tokens(), self.call("collective_rpc", "compute_weight_checksums")

    def entries(self):
        """For each rank, the name of the entry that has its weights, or None."""
        return [name for (name,) in self.call("apply_model", _entries_of)]

    def kv_blocks(self):
        return self.run(lambda state: state.llm.llm_engine.vllm_config.cache_config.num_gpu_blocks)

    def is_ready(self):
        return not any(self.call("collective_rpc", "has_incomplete_weight_update"))

    def init_weight_transfer_engine(self, init_info):
        self.call("init_weight_transfer_engine", {"init_info": init_info})

    def start_weight_update(self):
        self.call("start_weight_update")

    def update_weights(self, update_info):
        self.call("update_weights", {"update_info": update_info})

    def finish_weight_update(self, weight_version=None):
        self.call("finish_weight_update", weight_version)


class Relay:
    """A client of an engine for a trainer in another process."""

    def __init__(self, engine):
        listener = multiprocessing.connection.Listener()
        self._address = listener.address

        def serve():
            while True:
                with listener.accept() as trainer, contextlib.suppress(OSError, EOFError):
                    method, arguments = trainer.recv()
                    try:
                        getattr(engine, method)(*arguments)
                        trainer.send(None)
                    except (RemoteError, OSError) as error:
                        engine.errors.append(str(error).splitlines()[-1])
                        trainer.send(engine.errors[-1])

        threading.Thread(target=serve, daemon=True).start()

    def __getattr__(self, method):
        if method.startswith("_"):
            raise AttributeError(method)

        def call(*arguments):
            with multiprocessing.connection.Client(self._address) as engine:
                engine.send((method, arguments))
                if error := engine.recv():
                    raise RuntimeError(error)

        return call


def _start_trainer(state, clients, device, only, is_honest, options, config):
    from vllm.distributed.weight_transfer import ModuleSource, WeightTransferTrainerFactory

    import tensorshm.vllm

    class Source(ModuleSource):
        @functools.cached_property
        def metadata(self):
            declared = state.only if is_honest else ""
            return [it for it in ModuleSource(state.model).metadata if declared in it.name]

        def iter_full(self):
            chosen = [it for it in ModuleSource(state.model).iter_full() if state.only in it[0]]
            for position, (name, tensor) in enumerate(chosen):
                if position == len(chosen) * 2 // 3:
                    state.on_the_way()
                yield name, tensor.to(device)

    state.config = config
    state.model, state.only = random_model(**state.config), only
    info = tensorshm.vllm.TensorshmTrainerInitInfo(rank=0, **{"buffer_bytes": 1 << 20} | options)
    state.trainer = WeightTransferTrainerFactory.trainer_init(
        info, client=clients, source=Source(state.model)
    )


class Trainer(Process):
    def send(self, seed, on_the_way=lambda: None, **config):
        """The weights of the checkpoint with that seed."""

        def send(state):
            state.model, state.on_the_way = (
                random_model(seed=seed, **state.config | config),
                on_the_way,
            )
            state.trainer.send_weights()

        self.run(send)


def _start_engine(state, model, prepare, options):
    import vllm

    prepare()
    state.llm = vllm.LLM(str(model), **options)


class Processes(contextlib.ExitStack):
    def __init__(self, directory, is_gpu, logs):
        super().__init__()
        self.is_gpu, self._logs, self._count = is_gpu, logs, 0
        self.environment = {
            "TENSORSHM_DIR": str(directory),
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # For apply_model on several ranks.
        }

    def process(self, kind=Process, **environment):
        self._count += 1
        process = kind(self._logs / f"{self._count}.log", self.environment | environment)
        self.callback(process.kill)
        return process

    def engine(self, model, *, prepare=lambda: None, environment=None, **options):
        """It starts in the background."""
        options = OPTIONS | (ON_GPU if self.is_gpu else ON_CPU) | options
        start = functools.partial(_start_engine, model=model, prepare=prepare, options=options)
        return self.process(Engine, **environment or {}).start(start)

    def ordinary(self, model, **options):
        return self.engine(model, load_format="auto", **options)

    def connected(self, model, extra=None, **options):
        """With the KV connector, whose options are `extra`."""
        connector = {"kv_connector": "TensorshmConnector", "kv_role": "kv_both"}
        connector["kv_connector_extra_config"] = {"capacity": "64MiB"} if extra is None else extra
        options = {"load_format": "auto", "block_size": BLOCK_SIZE} | options
        return self.engine(model, kv_transfer_config=connector, **options)

    def trainer(self, *engines, only="", is_honest=True, environment=None, options=None, **config):
        """It sends the tensors that have `only` in their names, of a model with that `config`."""
        start = functools.partial(
            _start_trainer,
            clients=list(map(Relay, engines)),
            device="cuda" if self.is_gpu else "cpu",
            only=only,
            is_honest=is_honest,
            options=options or {},
            config=config,
        )
        trainer = self.process(Trainer, **environment or {})
        trainer.run(start)
        return trainer
