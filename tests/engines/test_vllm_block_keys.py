"""All that vLLM tells requests apart by is in their blocks' hashes, and all of a weight's bytes."""

import pytest

pytest.importorskip("vllm")

import torch


@pytest.fixture
def hashes(vllm_environment):
    from vllm import SamplingParams
    from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
    from vllm.v1.request import Request

    from tensorshm.vllm._kv.hashes import BlockHashes

    def hashes(tokens=range(17), image=None, lookahead=0, **options):
        if image is not None:
            name, offset = image
            place = PlaceholderRange(offset=offset, length=2)
            options["mm_features"] = [MultiModalFeatureSpec(None, "image", name, place)]
        request = Request("id", tokens and list(tokens), SamplingParams(), None, **options)
        at_once, stepwise = (BlockHashes(request, 4, lookahead) for _ in range(2))
        found = at_once.between(0, len(at_once))
        assert found == [stepwise.between(it, it + 1)[0] for it in range(len(found))]
        return found

    return hashes


def shared(first, second):
    assert len(first) == len(second) == 4
    return sum(one == other for one, other in zip(first, second, strict=True))


def test_blocks_differ_from_the_first_thing_that_differs(hashes):
    from vllm.lora.request import LoRARequest

    other = [*range(8), 99, *range(9, 17)]
    assert shared(hashes(), hashes()) == 4
    assert shared(hashes(), hashes(other)) == 2
    assert shared(hashes(lookahead=1), hashes(other, lookahead=1)) == 1
    assert shared(hashes(), hashes(cache_salt="a")) == 0
    assert shared(hashes(), hashes(lora_request=LoRARequest("a", 1, "path"))) == 0
    assert shared(hashes(image=("cat", 9)), hashes(image=("cat", 9))) == 4
    for image in ("dog", 9), ("cat", 10), None:
        assert shared(hashes(image=("cat", 9)), hashes(image=image)) == 2
    embeds = torch.zeros(17, 3)
    changed = embeds.index_fill(0, torch.tensor([13]), 1)
    assert shared(hashes(None, prompt_embeds=embeds), hashes(None, prompt_embeds=changed)) == 3


def test_any_change_to_a_weight_changes_its_hash(vllm_environment):
    from tensorshm.vllm._kv.identity import _hash_tensors

    torch.manual_seed(0)
    for weight in torch.randn(3), torch.randn(700, 401).bfloat16().T, torch.randn(9).half()[1:8]:
        seen = {_hash_tensors([weight])}
        assert _hash_tensors([weight.clone()]) in seen
        corners = [(0,) * weight.dim(), (1,) * weight.dim(), (-1,) * weight.dim()]
        for corner in corners:
            weight[corner] *= -1
            seen.add(_hash_tensors([weight]))
        weight[corners[0]], weight[corners[1]] = (
            weight[corners[1]].item(),
            weight[corners[0]].item(),
        )
        assert len(seen | {_hash_tensors([weight])}) == 5
