"""What a simulated worker can be told at start. Each field is also a command-line flag."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    port: int = 0  # 0 picks a free one
    engine: str = "vllm"  # or "sglang"
    model: str = "sim"
    max_model_len: int = 131_072
    weights: str = "base"  # the name that logprobs depend on; reload_weights replaces it with weights_path
    weight_version: str = "default"
    adapters: tuple[str, ...] = ()  # LoRA adapters, each as NAME=PATH
    # What each adapter's path holds, as PATH=WEIGHTS. By default the weights are named after the path.
    adapter_contents: tuple[str, ...] = ()
    nan_logprobs: bool = False  # True makes scoring fail, as it does when the weights hold NaN

    chat_template: str | None = None  # Jinja source; None is ChatML with hermes tool calls
    bos_token: str = ""
    eos_token: str = "<|im_end|>"
    stop_tokens: tuple[str, ...] = ()  # further tokens that end a turn
    special_tokens: tuple[str, ...] = ("<|im_start|>", "<tool_call>", "</tool_call>", "<think>", "</think>")

    tool_turns: int = 2
    reply_words: int = 12
    thinking: bool = False  # replies start with <think>...</think>
    noncanonical: float = 0.0  # chance that a token is sampled as two smaller ones

    expert_layers: int = 0  # above 0, it is a mixture of experts that returns its routing
    experts_per_token: int = 2
    sampling_masks: bool = False  # True is vLLM's --return-sampling-mask, with processed logprobs
    vision: bool = False  # True expands each image to a range of tokens
    surplus_image_tokens: int = 0  # by which the token route expands an image further than the chat route

    block_size: int = 16
    kv_blocks: int = 65_536
    stale_cache_spoils: bool = False  # True lowers the logprobs of a call that hits other weights' cache
    prefill_s_per_token: float = 0.0
    token_delay_s: float = 0.0
    keep_alive_s: int = 5
    ranks: int = 1  # data-parallel ranks in /metrics, each with its own requests; behind them is one engine

    api_key: str | None = None  # guards /v1 alone, as in vLLM
    healthy: bool = True
    failing: bool = False  # True answers every model call with 500, while /health passes
    unreachable_path: str | None = None  # a request for this path has its connection reset
    forbidden_path: str | None = None  # a request for this path gets 403, as from a proxy
    dev_mode: bool = True
    metrics: bool = True
    start_time_metric: bool = True  # False leaves it out of /metrics, as a server with several ranks does
    tokenize: bool = True  # False answers 404 to /tokenize and /detokenize
    tap: bool = True
    accept_prompt_token_ids: bool = True  # False ignores kv_transfer_params.prompt_token_ids
    return_weight_versions: bool = False  # True honours the request key, as vLLM does from 0.33
    scale_out: bool = False  # True serves the token route: render, generate and derender
    limit_must_fit: bool = False  # True refuses a max_tokens that the prompt leaves no room for (to 0.31)
    streams_hide_cuts: bool = False  # True ends a stream with "tool_calls" after a cut or an abort (to 0.30)
    parser_scans_prompt: bool = False  # True streams reasoning as content if the prompt holds a </think>
    leaks_opening_mark: bool = False  # True streams <think> as part of the reasoning, as a busy vLLM may
    tokenize_always_prompts: bool = False  # True ignores add_generation_prompt there (gpt-oss from 0.33)
    events_name_transfer: bool = False  # True puts "kv_transfer_params":null in each token event (from 0.33)
    parsers: bool = True  # False is an SGLang with neither a tool parser nor a reasoning parser

    @property
    def is_sglang(self) -> bool:
        return self.engine == "sglang"

    def adapter_path(self, model: str | None) -> str | None:
        return _by_name(self.adapters).get(model or "")

    def weights_of(self, model: str | None) -> str:
        """The name that this model's logprobs depend on."""
        if (path := self.adapter_path(model)) is None:
            return self.weights
        return f"{self.weights}+{_by_name(self.adapter_contents).get(path, path)}"

    def __post_init__(self) -> None:
        for name in ("max_model_len", "block_size", "kv_blocks", "ranks", "reply_words", "experts_per_token"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1")
        if self.engine not in ("vllm", "sglang"):
            raise ValueError("engine must be vllm or sglang")
        if not 0 <= self.noncanonical <= 1:
            raise ValueError("noncanonical must be between 0 and 1")
        if not self.eos_token:
            raise ValueError("eos_token must not be empty")


def _by_name(entries: tuple[str, ...]) -> dict[str, str]:
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}
