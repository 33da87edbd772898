import torch
from hypothesis import given
from hypothesis import strategies as st

from unmask.models.conv_gradient import ImageTensor

IMAGE_SIZES = st.integers(7, 12)
PADDINGS = st.integers(0, 3)


@given(
    channels=st.sampled_from([1, 3]),
    image_size=st.tuples(IMAGE_SIZES, IMAGE_SIZES),
    kernel_size=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    stride=st.integers(1, 4),
    padding=st.tuples(PADDINGS, PADDINGS),
)
def test_image_tensor_gradient_matches_pytorch(channels, image_size, kernel_size, stride, padding):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(channels, 5, kernel_size, stride, padding)
    images = torch.rand(2, channels, *image_size, requires_grad=True)
    standard_output = layer((images - 0.5) / 0.2)
    fast_output = layer((images.as_subclass(ImageTensor) - 0.5) / 0.2)
    assert type(fast_output) is torch.Tensor
    assert "InputConvolution" in fast_output.grad_fn.name()
    (expected,) = torch.autograd.grad(standard_output.sin().sum(), images)
    (actual,) = torch.autograd.grad(fast_output.sin().sum(), images)
    assert torch.allclose(actual, expected, atol=1e-4)
