"""`nsa-rocm bench`: our kernels beside their peers, in one run."""
