"""The serving engines, as the tools and tests start them and talk to them. None is imported.

server.py starts and ends a server. vllm.py and sglang.py each describe one engine.
"""

from .server import RefusedError, Server, ServerError
from .sglang import SglangServer
from .vllm import VllmServer

__all__ = ["ENGINES", "RefusedError", "Server", "ServerError", "SglangServer", "VllmServer"]

ENGINES: dict[str, type[Server]] = {"vllm": VllmServer, "sglang": SglangServer}  # by package
