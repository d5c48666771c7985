"""Spares Triton's interpreter work that cannot change a result."""

from dataclasses import replace
from functools import cache
from unittest import mock

from triton.runtime import interpreter


def speed_up():
    # It computes an overflow check for each integer operation, and drops it unless debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches `triton.language` at each call of a helper. Once in a launch is enough.
    launch, patch = interpreter.GridExecutor.__call__, interpreter._patch_lang

    def launch_patching_once(*arguments, **options):
        with mock.patch.object(interpreter, "_patch_lang", cache(patch)):
            return launch(*arguments, **options)

    interpreter.GridExecutor.__call__ = launch_patching_once
