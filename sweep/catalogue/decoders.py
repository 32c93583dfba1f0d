"""Language models from transformers: dense ones, mixtures of experts, and those with a recurrent state."""

from catalogue.architecture import (
    DECODER,
    ENCODER,
    SPECIAL_TOKENS,
    VOCABULARY,
    from_transformers,
    padded_on_the_left,
)

TOKENS = {"vocab_size": VOCABULARY, **SPECIAL_TOKENS}
GPT = {**TOKENS, "n_embd": 32, "n_layer": 2, "n_head": 4}
STATE_SPACE = {**TOKENS, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 8}
LOCAL_THEN_GLOBAL = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
TWO_EXPERTS_EACH = {**DECODER, "num_experts_per_tok": 2}


def decoder(name, class_name, base=DECODER, **settings):
    return from_transformers(name, class_name, base | settings, padded_on_the_left, padded_on_the_left)


DENSE = [
    decoder("GPT-2", "GPT2LMHeadModel", GPT),
    decoder("GPT-J", "GPTJForCausalLM", GPT, rotary_dim=4),
    decoder("GPT-NeoX", "GPTNeoXForCausalLM", ENCODER, rotary_pct=0.5),
    decoder("OPT", "OPTForCausalLM", ENCODER, ffn_dim=48, word_embed_proj_dim=32),
    decoder("BLOOM", "BloomForCausalLM", TOKENS, hidden_size=32, n_layer=2, n_head=4),
    decoder("Falcon", "FalconForCausalLM", ENCODER),
    decoder("Llama", "LlamaForCausalLM"),
    decoder("Mistral", "MistralForCausalLM", sliding_window=8),
    decoder("Qwen2", "Qwen2ForCausalLM"),
    decoder("Qwen3", "Qwen3ForCausalLM"),
    decoder("Gemma 2", "Gemma2ForCausalLM", **LOCAL_THEN_GLOBAL),
    decoder("Gemma 3", "Gemma3ForCausalLM", **LOCAL_THEN_GLOBAL),
    decoder("Phi-2", "PhiForCausalLM"),
    decoder("Phi-3", "Phi3ForCausalLM"),
    decoder("OLMo 2", "Olmo2ForCausalLM"),
    decoder("StarCoder2", "Starcoder2ForCausalLM"),
    decoder("Command R", "CohereForCausalLM"),
]

MIXTURES = [
    decoder("Mixtral", "MixtralForCausalLM", TWO_EXPERTS_EACH, num_local_experts=4),
    decoder(
        "Qwen2-MoE",
        "Qwen2MoeForCausalLM",
        TWO_EXPERTS_EACH,
        num_experts=4,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
    ),
    decoder("Qwen3-MoE", "Qwen3MoeForCausalLM", TWO_EXPERTS_EACH, num_experts=4, moe_intermediate_size=16),
    decoder("OLMoE", "OlmoeForCausalLM", TWO_EXPERTS_EACH, num_experts=4),
    decoder("gpt-oss", "GptOssForCausalLM", TWO_EXPERTS_EACH, num_local_experts=4, **LOCAL_THEN_GLOBAL),
    decoder(
        "DeepSeek-V3",
        "DeepseekV3ForCausalLM",
        ENCODER,
        num_key_value_heads=4,
        n_routed_experts=4,
        num_experts_per_tok=2,
        n_group=2,
        topk_group=1,
        first_k_dense_replace=1,
        moe_intermediate_size=16,
        kv_lora_rank=16,
        q_lora_rank=16,
        qk_rope_head_dim=4,
        qk_nope_head_dim=8,
        v_head_dim=8,
    ),
]

RECURRENT = [
    decoder("Mamba", "MambaForCausalLM", STATE_SPACE),
    decoder("Mamba-2", "Mamba2ForCausalLM", STATE_SPACE, num_heads=8, head_dim=8, n_groups=2, chunk_size=4),
    decoder("LFM2", "Lfm2ForCausalLM", layer_types=["conv", "full_attention"], block_multiple_of=16),
]
