"""The model as its own draft: it runs on its own weights and cache, with sparse attention.

A draft writes its keys and values past the request's verified tokens. The verify step writes them
again, exactly, before anything else can read them, and vLLM shares or offloads only what that step
has computed.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import BatchDescriptor, set_forward_context
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from nsa_backend._serving import lossless_refusal
from nsa_vllm._metadata import NSARocmMetadataBuilder

from .adapters import Adapters
from .inputs import DraftInputs
from .shaping import Shaper
from .warm_up import verify_with_temperature_alone


class SelfDrafter(DraftModelSpeculator):
    """vLLM calls `propose` after each verify step, for the next drafts.

    A CUDA graph holds one pass of the model, and is replayed for each draft. Sampling stays outside
    the graph, since what it launches depends on the requests. The graphs hold no LoRA kernels, so a
    batch with an adapter drafts outside them.
    """

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self._next_positions = torch.zeros(self.max_num_reqs, dtype=torch.int64, device=device)
        self._columns = list(map(torch.clone, torch.arange(self.num_speculative_steps).to(device)))
        self._hidden: torch.Tensor | None = None
        self._last_batch: InputBatch | None = None
        self.input_buffers.query_start_loc.copy_(torch.arange(self.max_num_reqs + 1))

    def load_draft_model(self, target_model: torch.nn.Module, _: set[str]) -> torch.nn.Module:
        return target_model

    def load_model(self, target_model: torch.nn.Module) -> None:
        super().load_model(target_model)
        self.supports_mm_inputs = False  # drafts are text, and read images through the cache
        self._adapters = Adapters(self.model, self.max_num_reqs)

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        self._adapters.add_request(req_index, new_req_data.lora_request)

    def set_attn(self, model_state: Any, kv_cache_config: Any, *others: Any) -> None:
        """Make a second set of metadata builders for the model's layers, which are for drafts."""
        own, groups = self.draft_attn_layer_names, kv_cache_config.kv_cache_groups  # type: ignore[has-type]
        self.draft_attn_layer_names = {name for group in groups for name in group.layer_names}
        super().set_attn(model_state, kv_cache_config, *others)
        self.draft_attn_layer_names = own
        self._inputs = DraftInputs(self.model, model_state, self.max_num_reqs)
        for group in (group for groups in self.attn_groups for group in groups):
            if type(builder := group.get_metadata_builder(0)) is not NSARocmMetadataBuilder:
                raise lossless_refusal(f"layers that run on {group.backend.__name__}")
            builder.is_for_drafts = True

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        full = cudagraph_mode.decode_mode() == CUDAGraphMode.FULL
        self._graphs = CudaGraphManager(
            self.vllm_config,
            self.device,
            CUDAGraphMode.FULL_DECODE_ONLY if full else CUDAGraphMode.NONE,
            decode_query_lens={1: self.max_num_reqs},
            decode_request_sizes=self.vllm_config.get_draft_decode_cudagraph_request_sizes()
            or None,
        )

    def capture(self) -> None:
        def prepare(batch: BatchExecutionDescriptor) -> Callable[[CUDAGraphMode], None]:
            self.idx_mapping.fill_(-1)
            self._adapters.turn_off(batch.num_reqs)
            self.block_tables.get_dummy_block_tables(batch.num_reqs)
            return self._pass_for(batch, torch.ones(batch.num_reqs, dtype=torch.int32))

        if self._graphs.needs_capture():
            self._graphs.capture(prepare, "Capturing CUDA graphs of drafts")

    def _pass_for(
        self, batch: BatchExecutionDescriptor, lengths: torch.Tensor
    ) -> Callable[[CUDAGraphMode], None]:
        """A function that runs the model on each row's token, and leaves the result in `_hidden`.

        A row is idle if it is padding, is still in its prompt, or has reached the length limit.
        It then has no keys and no slot.
        """
        rows, buffers = batch.num_reqs, self.input_buffers
        metadata = self._build_uniform_attn_metadata(batch, rows, 1, lengths, 0)
        tokens, positions = buffers.input_ids[:rows], buffers.positions[:rows]
        wanted, requests = self._next_positions[:rows], self.idx_mapping[:rows]

        def run(mode: CUDAGraphMode) -> None:
            idle = (requests < 0) | (wanted >= self.max_model_len_gpu)
            tokens.masked_fill_(idle, 0)
            positions.copy_(wanted).masked_fill_(idle, 0)
            buffers.seq_lens[:rows] = (positions + 1).masked_fill_(idle, 0)
            slots = self.block_tables.compute_slot_mappings(
                requests.masked_fill(idle, -1), buffers.query_start_loc[: rows + 1], positions, rows
            )
            inputs = self._inputs.of(tokens, positions, idle)
            with set_forward_context(
                metadata,
                self.vllm_config,
                num_tokens=rows,
                cudagraph_runtime_mode=mode,
                batch_descriptor=BatchDescriptor(num_tokens=rows),
                slot_mapping=build_slot_mappings_by_layer(slots, self.kv_cache_config),
                is_padding=buffers.is_padding[:rows],
            ):
                hidden = self.model(**inputs)
            if self._hidden is None:  # a pass runs once before it is captured
                self._hidden = hidden.new_empty((self.max_num_reqs, *hidden.shape[1:]))
            self._hidden[:rows] = hidden
            wanted.add_(1)

        return run

    def prepare_propose(
        self, batch: InputBatch, num_sampled: torch.Tensor, num_rejected: torch.Tensor, sampler: Any
    ) -> None:
        super().prepare_propose(batch, num_sampled, num_rejected, sampler)
        self._sampler, self._last_batch = sampler, batch

    def reset_state(self) -> None:
        """Finish vLLM's warm-up, at whose end it calls this once."""
        if self._last_batch is not None:
            verify_with_temperature_alone(self, self._last_batch)

    def compute_draft_logits(self, hidden_states: torch.Tensor, spec_step_idx: int) -> torch.Tensor:
        count, buffers = len(hidden_states), self.input_buffers
        logits = self.model.compute_logits(hidden_states)
        with self._shaper.counting(self.draft_tokens[:count, :spec_step_idx]):
            return self._shaper.shaped(logits, buffers.input_ids[:count], buffers.positions[:count])

    @torch.inference_mode()
    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Any,
        aux_hidden_states: Any,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        last_sampled: torch.Tensor,
        next_prefill_tokens: Any,
        temperature: torch.Tensor,
        seeds: torch.Tensor,
        *,
        dummy_run: bool = False,
        num_speculative_tokens: int | None = None,
        **unused: Any,
    ) -> torch.Tensor:
        """Draft from each request's last sampled token. A dummy run has no cache to draft on."""
        count, buffers = input_batch.num_reqs, self.input_buffers
        drafts = self.draft_tokens[:count]
        if dummy_run or num_speculative_tokens == 0:
            return drafts
        self._shaper = Shaper(self._sampler, input_batch)
        self._copy_request_inputs(count, input_batch.idx_mapping, temperature, seeds)
        requests = self.idx_mapping[:count].masked_fill_(num_sampled[:count] == 0, -1)
        buffers.input_ids[:count] = last_sampled[input_batch.idx_mapping].view(count)
        self._next_positions[:count] = input_batch.seq_lens[:count] - num_rejected[:count]
        self._inputs.start_round(input_batch.idx_mapping)

        run_model = self._model_pass(input_batch)
        for step, column in enumerate(self._columns[:num_speculative_tokens]):
            run_model()
            assert self._hidden is not None
            drafts[:, step] = buffers.input_ids[:count] = self.sample_draft(
                self._hidden[:count],
                buffers.positions[:count],
                requests,
                self.temperature,
                self.seeds,
                column,
                self.draft_logits,
                step,
            )
        return drafts

    def _model_pass(self, input_batch: InputBatch) -> Callable[[], None]:
        count, loras = input_batch.num_reqs, self._adapters.apply(input_batch.idx_mapping_np)
        batch = self._graphs.dispatch(count, count, uniform_token_count=1, num_active_loras=loras)
        if batch.cg_mode == CUDAGraphMode.FULL:
            self._map_kernel_block_tables()
            return lambda: self._graphs.run_fullgraph(batch)
        run = self._pass_for(batch, input_batch.seq_lens_cpu_upper_bound)
        return lambda: run(CUDAGraphMode.NONE)
