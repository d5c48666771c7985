"""A worker extension that tests load into a server."""

import psutil
import torch

from nsa_vllm.stats import WorkerStats


class Probe(WorkerStats):
    def memory_bytes(self):
        return {
            "allocated": torch.cuda.memory_allocated(),
            "reserved": torch.cuda.memory_reserved(),
            "host": psutil.Process().memory_info().rss,
        }

    def end_warm_up(self):
        self.model_runner.speculator.reset_state()

    def accept_every_draft(self):
        sampler = self.model_runner.rejection_sampler
        sampler.synthetic_conditional_rates = torch.ones(sampler.num_speculative_steps)
