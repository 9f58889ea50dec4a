"""vLLM models whose loading leaves more behind than parameters."""

import types

import torch

KEPT = []


def ordinary_state(model, weight):
    model.view = weight[1:].t()
    model.derived = weight.float().sum(0)
    model.table.copy_(weight[0, :8])
    model.scale, model.flags = weight[0, 0].item(), {"loaded": (1, 2)}
    del model.temporary


def hidden_write(model, weight):
    model.helper.own.copy_(weight[0, :8])


def address_table(model, weight):
    model.addresses = torch.tensor([weight.data_ptr()], device=weight.device)


def outside_reference(model, weight):
    KEPT.append(weight[1])


def register(after_loading):
    from vllm import ModelRegistry
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

    class Model(Qwen3ForCausalLM):
        def __init__(self, *, vllm_config, prefix=""):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            self.register_buffer("table", torch.zeros(8), persistent=False)
            self.counter, self.temporary = torch.zeros(()), torch.ones(2)
            self.scratch = torch.zeros(vllm_config.model_config.max_model_len, 1024)
            self.helper = types.SimpleNamespace(
                head=self.lm_head.weight.data[3],
                norm=self.model.norm.weight.data,
                own=torch.zeros(8),
            )

        def load_weights(self, weights):
            loaded = super().load_weights(weights)
            after_loading(self, self.lm_head.weight.data)
            return loaded

        def process_weights_after_loading(self):
            self.lm_head.weight.data.mul_(2)

        def compute_logits(self, *arguments, **options):
            self.counter += 1
            self.table += 0
            self.scratch += 1
            return super().compute_logits(*arguments, **options)

    ModelRegistry.register_model("Qwen3ForCausalLM", Model)


def state_of(model):
    own = vars(model) | model._buffers | vars(model.helper)
    names = "view", "derived", "table", "scale", "flags", "temporary", "head", "norm", "own"
    return {it: own[it].tolist() if torch.is_tensor(own.get(it)) else own.get(it) for it in names}
