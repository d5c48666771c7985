"""A backend of vLLM's disk offload for a cache in host memory. vLLM's own needs GPUDirect."""

import ctypes
import os

from vllm.v1.kv_offload.fs.worker import ThreadPoolFSWorker


class HostFiles(ThreadPoolFSWorker):
    def __init__(self, file_mapper, blocks_per_file, **_):
        super().__init__(file_mapper, blocks_per_file, max_io_threads=1)

    def write_block(self, file_path, ops):
        os.makedirs(os.path.dirname(file_path), exist_ok=True)
        with open(f"{file_path}.part", "wb") as file:
            for op in ops:
                file.seek(op.file_offset)
                file.write(ctypes.string_at(op.device_ptr, op.size_bytes))
        os.rename(file.name, file_path)

    def read_block(self, file_path, ops):
        with open(file_path, "rb") as file:
            for op in ops:
                file.seek(op.file_offset)
                file.readinto((ctypes.c_char * op.size_bytes).from_address(op.device_ptr))
