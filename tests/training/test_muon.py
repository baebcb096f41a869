import pytest
import torch
from torch import nn

from otx.training.checkpoints import load_checkpoint
from otx.training.optimizer import Muon, orthogonalize, suits_muon


@pytest.mark.parametrize("seed", range(8))
def test_an_orthogonalized_matrix_keeps_its_directions_at_a_like_size(seed):
    random = torch.Generator().manual_seed(seed)
    rows, columns = torch.randint(32, 200, (2,), generator=random).tolist()
    left, _, right = torch.linalg.svd(torch.randn(rows, columns, generator=random), full_matrices=False)
    sizes = torch.logspace(0, -1.5, len(right)) * 10.0 ** (seed - 4)
    found = left.T @ orthogonalize(left * sizes @ right) @ right.T
    assert found.diagonal().min() > 0.6 and found.diagonal().max() < 1.25
    torch.testing.assert_close(found, found.diagonal().diag(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("shape", "suits"),
    [((64, 64, 3, 3), True), ((1536, 384), True), ((64,), False), ((7, 64, 1, 1), False), ((96, 1, 7, 7), False)],
)
def test_biases_output_layers_and_depthwise_filters_are_left_to_adamw(shape, suits):
    assert suits_muon(torch.empty(shape)) == suits


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_step_goes_down_the_gradient_as_far_as_adamw_usually_does(layout):
    torch.manual_seed(0)
    layer = nn.Conv2d(48, 64, 3).to(memory_format=layout)
    layer(torch.randn(8, 48, 12, 12)).square().mean().backward()
    before, gradient = layer.weight.detach().clone(), layer.weight.grad.clone()
    Muon(torch.float32).step([{"params": list(layer.parameters()), "lr": 0.01, "weight_decay": 0}])
    change = layer.weight.detach() - before
    assert change.square().mean().sqrt() == pytest.approx(0.002, rel=0.3)
    assert torch.cosine_similarity(change.flatten(), -gradient.flatten(), dim=0) > 0.8
    assert layer.weight.grad is None and layer.bias.grad is not None


def test_each_weight_has_one_optimizer_and_a_resumed_run_may_change_it(train):
    run = train(use_muon=True, num_iters=3)
    state = load_checkpoint(run.output / "checkpoints/last.pth")[1]["fine_tuning"]["optimizer"]
    assert state["momenta"] and state["moments"] and not state["momenta"].keys() & state["moments"].keys()
    resumed = train(name="resumed", flags={"resume_from": run.output}, use_muon=False, num_iters=4)
    later = load_checkpoint(resumed.output / "checkpoints/last.pth")[1]["fine_tuning"]["optimizer"]
    assert later["moments"].keys() == state["momenta"].keys() | state["moments"].keys()
