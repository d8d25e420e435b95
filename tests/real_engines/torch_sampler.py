"""A plug-in for vLLM. Its top-k and top-p kernel fails in Triton's interpreter, so this picks the PyTorch version."""


def select():
    from vllm.v1.sample.ops import topk_topp_sampler

    topk_topp_sampler.HAS_TRITON = False
