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
