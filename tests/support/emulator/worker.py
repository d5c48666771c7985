"""vLLM's worker on the CPU, with every launch of nsa-rocm's running in the emulator.

It starts as a worker on a GPU does: it profiles on a small cache, and warms up on the real one.
vLLM's own kernels, which prepare inputs and sample, stay in Triton's interpreter.
"""

from nsa_vllm._host.worker import HostWorker  # isort: skip  # it must precede vLLM's workers

import pickle
from contextlib import ExitStack

from vllm.config import set_current_vllm_config
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.gpu.warmup import warmup_kernels

from nsa_backend._serving import expansion

from .device import emulating


class _EmulatedWorker(HostWorker):
    arch: str

    def init_device(self):
        self._for_life, self._phases = ExitStack(), {}
        self._runs = self._for_life.enter_context(emulating(self.arch))
        expansion.EXPANDED_BYTES = 1 << 20  # since MLA's warm-up fills that much
        super().init_device()

    def determine_available_memory(self):
        """vLLM's two profiles: one with no cache, and one for graphs with the smallest cache.

        A CPU captures no graphs, so the second runs the steps that a capture would.
        """
        runner = self.model_runner
        self.compilation_config.max_cudagraph_capture_size = runner.max_num_reqs  # sizes the cache
        with set_current_vllm_config(self.vllm_config):
            runner.profile_run()
            cudagraph_utils._init_minimal_kv_cache_for_profiling(runner)
        for requests in runner.max_num_reqs, 1:
            runner._dummy_run(requests * runner.decode_query_len, uniform_decode=True)
        cudagraph_utils._teardown_profiling_state(runner)
        self._end_phase("profiling")
        return super().determine_available_memory()

    def compile_or_warm_up_model(self):
        warmup_kernels(self.model_runner, self.execute_model, self.sample_tokens)
        self._end_phase("warm-up")
        return super().compile_or_warm_up_model()

    def _end_phase(self, name):
        self._phases.setdefault(name, []).extend(self._runs)
        self._runs.clear()

    def pickled_runs(self):
        """For `collective_rpc`, which carries only JSON. See `engine.runs_of`."""
        self._end_phase("serving")
        return pickle.dumps(self._phases).hex()


class Gfx942Worker(_EmulatedWorker):
    arch = "gfx942"


class Gfx950Worker(_EmulatedWorker):
    arch = "gfx950"
