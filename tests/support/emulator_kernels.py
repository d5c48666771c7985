"""A Triton kernel that is not the product's, for testing the emulator. Its compiler imports it."""

import triton
import triton.language as tl


@triton.jit
def product_kernel(a, b, out, SIZE: tl.constexpr):
    """out = a @ b, for square matrices."""
    index = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    tl.store(out + index, tl.dot(tl.load(a + index), tl.load(b + index), input_precision="ieee"))


@triton.jit
def counting_kernel(values, counts, at_least, SIZE: tl.constexpr, BINS: tl.constexpr):
    """Count the values in each bin, and those in that bin or a higher one."""
    histogram = tl.histogram(tl.load(values + tl.arange(0, SIZE)), BINS)
    tl.store(counts + tl.arange(0, BINS), histogram)
    tl.store(at_least + tl.arange(0, BINS), tl.cumsum(histogram, reverse=True))
