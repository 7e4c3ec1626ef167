import pytest
import torch
import torch.nn.functional as F

from autopart.ops.fixed_draws import FixedDraws


def test_fused_attention_is_scaled_as_the_unfused_is():
    """The CPU's kernel stands in for CUDA's, which `verify` would find off by 1 / 0.9."""
    operands = [torch.randn(2, 2, 5, 8, requires_grad=True) for _ in range(3)]
    seed = torch.randn(2, 2, 5, 8)
    with FixedDraws():
        unfused = F.scaled_dot_product_attention(*operands, dropout_p=0.1)
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*operands, 0.1)[0]
        gradients = [torch.autograd.grad(output, operands, seed) for output in (fused, unfused)]
    torch.testing.assert_close(fused, F.scaled_dot_product_attention(*operands) / 0.9)
    torch.testing.assert_close(fused, unfused)
    torch.testing.assert_close(*gradients)


DRAWS = {
    "normal": lambda x: torch.normal(x, 2.0),
    "uniform": lambda x: torch.empty_like(x).uniform_(-1, float(x.max())),
    "randint": lambda x: torch.randint(int(x.max()), 99, x.shape),
    "poisson": torch.poisson,
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "gamma": lambda x: x * torch.distributions.Gamma(x, 1.0).sample(),
    "dirichlet": lambda x: torch.distributions.Dirichlet(x + 1).sample(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_is_fixed_and_still_shows_a_wrong_argument(name):
    with FixedDraws():
        first, again, other = (DRAWS[name](n * torch.arange(1.0, 9)) for n in (1, 1, 3))
    assert first.equal(again)
    assert not first.equal(other)
