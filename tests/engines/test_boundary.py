"""What is particular to an engine stands in its own package. import-linter holds the imports, and this the words."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
VLLM_WORDS = re.compile(
    r"return_token_ids|return_weight_versions|kv_transfer_params|include_reasoning|cache_salt|structured_outputs"
    r"|continue_final_message|add_generation_prompt|prompt_logprobs|data-parallel-rank|vllm:|-9999"
    r"|/(?:de)?tokenize|/reset_prefix_cache|/is_paused|/weight_info|/update_weight_version|/server_info"
)


def test_no_other_package_names_vllms_keys_or_routes():
    own = (ROOT / "gateway/engines/vllm", ROOT / "gateway/simulator")
    sources = [
        path
        for top in ("gateway", "storage")
        for path in (ROOT / top).rglob("*")
        if path.suffix in (".py", ".js")
    ]
    found = {path: set(VLLM_WORDS.findall(path.read_text())) for path in sources}
    assert any(words for path, words in found.items() if path.is_relative_to(own[0]))
    assert {
        path: words for path, words in found.items() if words and not any(map(path.is_relative_to, own))
    } == {}
