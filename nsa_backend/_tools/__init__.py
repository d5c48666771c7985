"""The tools of the `nsa-rocm` command."""
