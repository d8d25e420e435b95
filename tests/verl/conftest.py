from tests.real_engines.conftest import loopback, vllm_url

__all__ = ["loopback", "vllm_url"]
