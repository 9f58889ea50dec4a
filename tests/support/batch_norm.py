"""One rank's comparison of GroupBatchNorm with BatchNorm2d on the joined batch."""

import itertools

import torch

import tensorshm.torch


def largest_errors(group, steps, dtype=torch.float32, **options):
    """Of outputs, gradients and running statistics, relative to their size, over all steps."""
    device, features = group.device.replace("hip", "cuda"), 6
    ours = tensorshm.torch.GroupBatchNorm(features, group, device=device, **options)
    plain = torch.nn.BatchNorm2d(features, device=device, dtype=torch.float64, **options)
    sizes, random = torch.Generator().manual_seed(1), torch.Generator(device).manual_seed(2)
    errors = {}

    def compare(what, own, wanted):
        error = (own - wanted).abs().flatten().double() / (1 + wanted.abs().flatten())
        worst = torch.cat([error, errors.get(what, error.new_zeros(1))]).max()
        errors[what] = worst.detach()[None]

    for step in range(steps):
        counts = torch.randint(0, 5, (group.size,), generator=sizes).tolist()
        counts[step % group.size] += 1
        own = slice(*[0, *itertools.accumulate(counts)][group.rank : group.rank + 2])
        x, dy = torch.randn(2, sum(counts), features, 5, 3, generator=random, device=device)
        x, dy = (
            (3 * x + torch.arange(features, device=device)[:, None, None]).to(dtype),
            dy.to(dtype),
        )
        if step % 2:
            x = x.contiguous(memory_format=torch.channels_last)
        part, whole = x[own].clone().requires_grad_(), x.double().requires_grad_()
        output, wanted = ours(part), plain(whole)
        output.backward(dy[own])
        wanted.backward(dy.double())
        compare("output", output, wanted[own])
        compare("input gradient", part.grad, whole.grad[own])
        with torch.no_grad():
            if ours.affine:
                totals = group.all_reduce(torch.stack([ours.weight.grad, ours.bias.grad]))
                compare(
                    "parameter gradient", totals, torch.stack([plain.weight.grad, plain.bias.grad])
                )
                for mine, theirs in zip(ours.parameters(), plain.parameters(), strict=True):
                    theirs.copy_(mine.sub_(theirs.grad, alpha=1e-3))
                    mine.grad = theirs.grad = None
            for mine, theirs in zip(ours.buffers(), plain.buffers(), strict=True):
                compare("running statistics", mine, theirs)
    if ours.track_running_stats:
        compare("evaluation", ours.eval()(x), plain.eval()(x.double()))
    group.check()
    return {what: error.item() for what, error in errors.items()}
