"""One file for each way to attend. Importing a file registers its method with `method_of`."""

from . import dsa, exact, given, infllm, mla, nsa, sketch
