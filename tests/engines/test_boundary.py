"""What is particular to an engine stands in its own package. import-linter holds the imports, and this the words."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
WORDS = {
    (
        "vllm",
    ): r"return_weight_versions|kv_transfer_params|include_reasoning|structured_outputs|prompt_logprobs"
    r"|\bvllm:|-9999|/reset_prefix_cache|/is_paused|/weight_info|/inference/v1|derender\W*\"",
    (
        "sglang",
    ): r"sglext|matched_stop|lora_path|logprob_start_len|meta_info|/model_info|/v1/loads|/flush_cache"
    r"|/pause_generation|/continue_generation|/update_weights_from_disk",
    ("vllm", "sglang"): r"return_token_ids|cache_salt|continue_final_message|add_generation_prompt"
    r"|data-parallel-rank|/(?:de)?tokenize|/update_weight_version|/server_info",
}


@pytest.mark.parametrize("engines", WORDS, ids="+".join)
def test_no_other_package_names_an_engines_keys_or_routes(engines):
    packages = [ROOT / "gateway/engines" / name for name in engines]
    own = (*packages, ROOT / "gateway/simulator")
    if "sglang" in engines:  # slime runs no other engine, and its plug-in may import no server code
        own += (ROOT / "gateway/client/trainers/slime/engines.py",)
    sources = [
        path
        for top in ("gateway", "storage")
        for path in (ROOT / top).rglob("*")
        if path.suffix in (".py", ".js")
    ]
    found = {path: set(re.findall(WORDS[engines], path.read_text())) for path in sources}
    for package in packages:
        assert any(words for path, words in found.items() if path.is_relative_to(package))
    assert {
        path: words for path, words in found.items() if words and not any(map(path.is_relative_to, own))
    } == {}
