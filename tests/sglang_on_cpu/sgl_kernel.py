"""Stands in for SGLang's compiled kernels, which it imports even where it calls none."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*arguments, **options):
        raise RuntimeError(f"sgl_kernel.{name} is not installed")

    return missing
