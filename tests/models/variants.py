"""The tiny models: one for each architecture, and one for each way in which its checkpoints differ."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

Config = dict[str, Any]

N_VOCAB = 288


@dataclass(frozen=True)
class Variant:
    name: str
    config: Config
    # Changes to the config that each take one feature away. The logits must then miss the oracle's.
    without: list[Config] = field(default_factory=list)
    n_tokens: int = 100
    context: int = 0  # the limit to run under; 0: as trained
    dtype: str = "BF16"
    n_shards: int = 1
    stacked_experts: bool = False  # as transformers holds them in memory, not as it saves them
    pooling: str = ""  # the mode of a sentence-transformers model
    ids: list[int] | None = None  # in place of the usual tokens

    @property
    def tokens(self) -> list[int]:
        return self.ids or [(i * i * 7 + i * 31 + 5) % 283 for i in range(self.n_tokens)]

    @property
    def positions(self) -> list[int]:
        """Those at which the oracle's logits are kept."""
        return [0, 2, 33, 65, self.n_tokens - 9, self.n_tokens - 1]


def decoder(model_type: str, architecture: str, **settings: Any) -> Config:
    return {
        "model_type": model_type,
        "architectures": [architecture],
        "vocab_size": N_VOCAB,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        **settings,
    }


def llama(**settings: Any) -> Config:
    return decoder("llama", "LlamaForCausalLM", **settings)


def mistral(**settings: Any) -> Config:
    return decoder("mistral", "MistralForCausalLM", **settings)


def mixtral(**settings: Any) -> Config:
    return decoder("mixtral", "MixtralForCausalLM", num_local_experts=4, num_experts_per_tok=2, **settings)


def qwen2(**settings: Any) -> Config:
    return decoder("qwen2", "Qwen2ForCausalLM", use_sliding_window=False, sliding_window=16, **settings)


def qwen3(**settings: Any) -> Config:
    return decoder("qwen3", "Qwen3ForCausalLM", head_dim=32, **settings)


def qwen3moe(**settings: Any) -> Config:
    experts = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
    return decoder("qwen3_moe", "Qwen3MoeForCausalLM", head_dim=32, **experts, **settings)


def gemma3(**settings: Any) -> Config:
    usual = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 24, "tie_word_embeddings": True}
    return decoder("gemma3_text", "Gemma3ForCausalLM", **{**usual, **settings})


def phi3(**settings: Any) -> Config:
    return decoder(
        "phi3", "Phi3ForCausalLM", pad_token_id=0, original_max_position_embeddings=256, **settings
    )


def gptneox(**settings: Any) -> Config:
    config = decoder("gpt_neox", "GPTNeoXForCausalLM", hidden_size=160, layer_norm_eps=1e-5, **settings)
    return {key: value for key, value in config.items() if key not in ("num_key_value_heads", "rms_norm_eps")}


def qwen35(**settings: Any) -> Config:
    usual = {
        "num_hidden_layers": 4,
        "head_dim": 64,
        "rms_norm_eps": 1e-6,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1000.0,
            "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2],
            "mrope_interleaved": True,
        },
    }
    return decoder("qwen3_5_text", "Qwen3_5ForCausalLM", **{**usual, **settings})


def qwen35moe(**settings: Any) -> Config:
    experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = qwen35(**experts, shared_expert_intermediate_size=64, **settings)
    del config["intermediate_size"]
    return config | {"model_type": "qwen3_5_moe_text", "architectures": ["Qwen3_5MoeForCausalLM"]}


def qwen2moe(**settings: Any) -> Config:
    experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    return decoder(
        "qwen2_moe", "Qwen2MoeForCausalLM", **experts, shared_expert_intermediate_size=64, **settings
    )


def gemma4(**settings: Any) -> Config:
    usual = {
        "head_dim": 32,
        "global_head_dim": 64,
        "sliding_window": 24,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": N_VOCAB,
        "final_logit_softcapping": 8.0,
        "tie_word_embeddings": True,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": gemma4_rope(0.25),
    }
    return decoder("gemma4_text", "Gemma4ForCausalLM", **{**usual, **settings})


def gemma4_rope(share: float) -> Config:
    return {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": share, "rope_theta": 1000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    }


def gpt_oss(**settings: Any) -> Config:
    experts = {"num_local_experts": 6, "num_experts_per_tok": 2}
    return decoder("gpt_oss", "GptOssForCausalLM", head_dim=32, sliding_window=24, **experts, **settings)


def deepseek(version: int, **settings: Any) -> Config:
    usual = {
        "num_key_value_heads": 4,
        "rms_norm_eps": 1e-6,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 32,
        "v_head_dim": 24,
        "first_k_dense_replace": 1,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "n_shared_experts": 2,
        "moe_intermediate_size": 32,
        "routed_scaling_factor": 1.5,
        "n_group": 4,
        "topk_group": 2,
    }
    return decoder(f"deepseek_v{version}", f"DeepseekV{version}ForCausalLM", **{**usual, **settings})


def bitnet(**settings: Any) -> Config:
    usual = {"bos_token_id": 0, "eos_token_id": 1, "tie_word_embeddings": True, "rope_theta": 1000.0}
    return decoder("bitnet", "BitNetForCausalLM", **{**usual, **settings})


def bert(architecture: str, **settings: Any) -> Config:
    config = decoder("bert", architecture, max_position_embeddings=128, layer_norm_eps=1e-12, **settings)
    return {key: value for key, value in config.items() if key not in ("num_key_value_heads", "rms_norm_eps")}


# Rows of 256 values can be quantized to the K types.
K_SIZES = {"hidden_size": 256, "intermediate_size": 256}

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1000.0}
TUNED_YARN = {**YARN, "beta_fast": 8.0, "beta_slow": 3.0, "truncate": False, "attention_factor": 0.9}
FP8_BLOCK = [40, 24]  # which divides no matrix
DEEPSEEK_YARN = {**YARN, "mscale": 0.707, "mscale_all_dim": 0.707}
MINISTRAL_YARN = {
    **YARN,
    "original_max_position_embeddings": 32,
    "factor": 64.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
    "long_factor": [1.5, 2.0, 3.0, 4.5, 6.0, 8.0],
}
PHI3_LONGROPE = phi3(rope_theta=10000.0, rope_scaling=LONGROPE, partial_rotary_factor=0.75)

GPT2 = {
    "model_type": "gpt2",
    "architectures": ["GPT2LMHeadModel"],
    "vocab_size": N_VOCAB,
    "n_embd": 96,
    "n_head": 3,
    "n_layer": 2,
    "n_ctx": 1024,
    "n_positions": 1024,
    "n_inner": None,
    "layer_norm_epsilon": 1e-2,
    "activation_function": "gelu_new",
}

# As in the published checkpoints, text_config has only what differs from the defaults.
GEMMA3_VISION: Config = {
    "model_type": "gemma3",
    "architectures": ["Gemma3ForConditionalGeneration"],
    "mm_tokens_per_image": 1,
    "text_config": {
        "model_type": "gemma3_text",
        "vocab_size": N_VOCAB,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 6,
        "sliding_window": 24,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "vision_config": {
        "model_type": "siglip_vision_model",
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 0,
        "num_attention_heads": 1,
        "image_size": 4,
        "patch_size": 4,
        "vision_use_head": False,
    },
}

QWEN35_VISION = {
    "model_type": "qwen3_5",
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "tie_word_embeddings": True,
    "text_config": qwen35(
        architectures=None,
        num_hidden_layers=3,
        layer_types=["linear_attention", "full_attention", "linear_attention"],
        linear_num_value_heads=2,
        tie_word_embeddings=True,
    ),
    "vision_config": {
        "depth": 0,
        "hidden_size": 8,
        "num_heads": 1,
        "patch_size": 2,
        "out_hidden_size": 64,
        "num_position_embeddings": 4,
    },
}

VARIANTS = [
    Variant("llama", llama(**K_SIZES, rope_theta=500.0), [{"rope_theta": 10000.0}]),
    Variant(
        "llama-tied-biases",
        llama(tie_word_embeddings=True, attention_bias=True, mlp_bias=True, rms_norm_eps=0.02),
        [{"rms_norm_eps": 1e-5}],
        dtype="F32",
    ),
    Variant("llama-linear", llama(rope_scaling={"type": "linear", "factor": 4.0}), [{"rope_scaling": None}]),
    Variant(
        "llama-rope-freqs",
        llama(head_dim=32, rope_theta=500.0, rope_scaling=LLAMA3_ROPE),
        [{"rope_scaling": None}, {"rope_scaling": {**LLAMA3_ROPE, "high_freq_factor": 1.01}}],
    ),
    Variant("mistral", mistral(head_dim=24, sliding_window=None, num_key_value_heads=1), dtype="F16"),
    Variant("mistral-window", mistral(sliding_window=24), [{"sliding_window": 25}]),
    Variant("mixtral", mixtral(**K_SIZES, rope_theta=1e6), [{"num_experts_per_tok": 3}]),
    Variant("mixtral-stacked", mixtral(rope_parameters={"rope_theta": 1e4}), stacked_experts=True),
    Variant("qwen2", qwen2(rope_theta=1e6, tie_word_embeddings=True), n_shards=3),
    Variant(
        "qwen2-yarn",
        qwen2(rope_parameters=YARN),
        [
            {"rope_parameters": {**YARN, "attention_factor": 1.0}},
            {"rope_parameters": {**YARN, "original_max_position_embeddings": 2048}},
        ],
    ),
    Variant("qwen3", qwen3(rope_theta=1e6)),
    Variant(
        "qwen3-tuned-yarn",
        qwen3(rope_parameters=TUNED_YARN),
        [
            {"rope_parameters": {**TUNED_YARN, key: None}}
            for key in ("beta_fast", "beta_slow", "truncate", "attention_factor")
        ],
    ),
    Variant("qwen3moe", qwen3moe(norm_topk_prob=True), [{"norm_topk_prob": False}]),
    Variant("qwen3moe-stacked-unnormalized", qwen3moe(), [{"norm_topk_prob": True}], stacked_experts=True),
    Variant(
        "gemma3",
        gemma3(
            num_hidden_layers=3,
            layer_types=["sliding_attention", "full_attention", "sliding_attention"],
            final_logit_softcapping=8.0,
            rope_parameters={
                "full_attention": {"rope_type": "default", "rope_theta": 1e5},
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            },
        ),
        [
            {"sliding_window": 25},
            {"final_logit_softcapping": None},
            {"layer_types": ["sliding_attention"] * 3},
            {"rope_parameters": {"rope_theta": 1e5}},
        ],
        n_tokens=150,
    ),
    Variant(
        "gemma3-query-scale",
        gemma3(query_pre_attn_scalar=16, sliding_window_pattern=2, rope_local_base_freq=100.0),
        [{"query_pre_attn_scalar": 32}, {"sliding_window_pattern": 6}, {"rope_local_base_freq": 1e4}],
    ),
    Variant(
        "gemma3-vision",
        GEMMA3_VISION,
        [{"text_config": {**GEMMA3_VISION["text_config"], "rope_scaling": None}}],
    ),
    Variant("phi3", phi3(rope_theta=10000.0)),
    Variant("phi3-window", phi3(rope_theta=10000.0, sliding_window=24), [{"sliding_window": None}]),
    Variant(
        "phi3-longrope-long",
        PHI3_LONGROPE,
        [
            {"rope_scaling": {**LONGROPE, "long_factor": LONGROPE["short_factor"]}},
            {"rope_scaling": {**LONGROPE, "attention_factor": 1.0}},
        ],
        n_tokens=260,
    ),
    Variant(
        "phi3-longrope-short",
        PHI3_LONGROPE,
        [{"rope_scaling": {**LONGROPE, "short_factor": LONGROPE["long_factor"]}}],
        context=256,
    ),
    Variant("gpt2", GPT2, [{"layer_norm_epsilon": 1e-5}, {"activation_function": "silu"}], dtype="F32"),
    Variant(
        "gptneox",
        gptneox(rotary_pct=0.25, rotary_emb_base=10000, use_parallel_residual=True, hidden_act="gelu"),
        [{"use_parallel_residual": False}, {"rotary_pct": 1.0}],
        dtype="F16",
    ),
    Variant(
        "gptneox-sequential",
        gptneox(
            rope_parameters={"rope_theta": 500.0, "partial_rotary_factor": 0.5},
            use_parallel_residual=False,
            hidden_act="gelu_fast",
            tie_word_embeddings=True,
        ),
        [{"use_parallel_residual": True}],
    ),
    Variant("qwen35", qwen35(), [{"rope_parameters": {"rope_theta": 1000.0, "partial_rotary_factor": 1.0}}]),
    Variant("qwen35-vision", QWEN35_VISION),
    Variant("qwen35moe", qwen35moe(), [{"num_experts_per_tok": 3}], stacked_experts=True),
    Variant("qwen2moe", qwen2moe(), [{"norm_topk_prob": True}]),
    Variant(
        "gemma2",
        decoder(
            "gemma2",
            "Gemma2ForCausalLM",
            head_dim=32,
            query_pre_attn_scalar=32,
            sliding_window=24,
            attn_logit_softcapping=3.0,
            final_logit_softcapping=8.0,
            tie_word_embeddings=True,
        ),
        [
            {"sliding_window": 25},
            {"attn_logit_softcapping": None},
            {"final_logit_softcapping": None},
            {"query_pre_attn_scalar": 16},
        ],
    ),
    Variant(
        "gemma4",
        gemma4(attention_k_eq_v=True, num_global_key_value_heads=1),
        [{"sliding_window": 25}, {"rope_parameters": gemma4_rope(1.0)}],
    ),
    Variant(
        "gemma4-shared",
        gemma4(
            num_hidden_layers=6,
            layer_types=["sliding_attention", "sliding_attention", "full_attention"] * 2,
            num_kv_shared_layers=3,
            use_double_wide_mlp=True,
            hidden_size_per_layer_input=32,
        ),
        [{"sliding_window": 25}],
    ),
    Variant(
        "gemma4-experts",
        gemma4(enable_moe_block=True, num_experts=6, top_k_experts=2, moe_intermediate_size=32),
        [{"top_k_experts": 3}],
    ),
    Variant(
        "gpt-oss",
        gpt_oss(rope_parameters=YARN),
        [{"sliding_window": 25}, {"rope_parameters": {**YARN, "truncate": False}}],
    ),
    Variant(
        "gpt-oss-mxfp4",
        gpt_oss(rope_parameters={**YARN, "truncate": False}, quantization_config={"quant_method": "mxfp4"}),
    ),
    Variant(
        "deepseek2-lite",
        deepseek(2, q_lora_rank=None, topk_method="greedy", rope_parameters=DEEPSEEK_YARN),
        [{"topk_method": "group_limited_greedy"}, {"routed_scaling_factor": 1.0}, {"rope_parameters": YARN}],
    ),
    Variant(
        "deepseek2-groups",
        deepseek(2, q_lora_rank=32, topk_method="group_limited_greedy"),
        [{"topk_method": "greedy"}],
    ),
    Variant(
        "deepseek2-v3",
        deepseek(
            3,
            q_lora_rank=64,
            norm_topk_prob=True,
            rope_parameters={**YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
        ),
        [{"topk_group": 4}, {"norm_topk_prob": False}],
    ),
    Variant(
        "deepseek2-glm-fp8",
        deepseek(
            3,
            q_lora_rank=32,
            n_group=1,
            topk_group=1,
            quantization_config={"quant_method": "fp8", "weight_block_size": FP8_BLOCK},
        )
        | {"model_type": "glm4_moe_lite", "architectures": ["Glm4MoeLiteForCausalLM"]},
    ),
    Variant(
        "mistral3",
        decoder("ministral3", "Ministral3ForCausalLM", head_dim=32, rope_parameters=MINISTRAL_YARN),
        [
            {"rope_parameters": {**MINISTRAL_YARN, key: None}}
            for key in ("llama_4_scaling_beta", "mscale_all_dim")
        ],
    ),
    Variant(
        "smollm3",
        decoder(
            "smollm3",
            "SmolLM3ForCausalLM",
            num_hidden_layers=4,
            pad_token_id=0,
            bos_token_id=0,
            eos_token_id=1,
            no_rope_layers=[1, 1, 1, 0],
        ),
        [{"no_rope_layers": [1, 1, 1, 1]}, {"no_rope_layers": None, "no_rope_layer_interval": 2}],
    ),
    Variant(
        "bitnet",
        bitnet(
            hidden_act="silu",
            quantization_config={
                "quant_method": "bitnet",
                "linear_class": "autobitlinear",
                "quantization_mode": "online",
            },
        ),
        [{"quantization_config": None}],
    ),
    Variant(
        "bitnet-packed",
        bitnet(**K_SIZES, quantization_config={"quant_method": "bitnet", "linear_class": "autobitlinear"}),
        [{"hidden_act": "silu"}, {"quantization_config": {"quant_method": "bitnet"}}],
    ),
]

# These give no logits. The oracle has an embedder's last states at the positions, and a ranker's scores.
# In BERT's vocabulary the word "w100" is token 100, and in the other each digit and capital is its own byte.
CLS, SEP, FIRST_WORD = 2, 3, 57
WORDS = [FIRST_WORD + (i * i * 7 + i * 31) % (N_VOCAB - FIRST_WORD) for i in range(98)]
QUERY, DOCUMENT = " ".join(f"w{word}" for word in WORDS[:28]), " ".join(f"w{word}" for word in WORDS[28:])
DIGITS = ("31415", "2718281828")
RERANK_TEMPLATE = "Q{query}D{document}A"
EMBEDDERS = [Variant("bert", bert("BertModel"), pooling="mean", dtype="F32", ids=[CLS, *WORDS, SEP])]
RANKERS = [
    Variant(
        "bert-reranker",
        bert("BertForSequenceClassification", id2label={"0": "LABEL_0"}),
        ids=[CLS, *WORDS[:28], SEP, *WORDS[28:], SEP],
    ),
    Variant(
        "qwen3-reranker",
        qwen3(architectures=["Qwen3ForSequenceClassification"], id2label={"0": "yes", "1": "no"}),
        ids=list(RERANK_TEMPLATE.format(query=DIGITS[0], document=DIGITS[1]).encode()),
    ),
]

BY_NAME = {variant.name: variant for variant in VARIANTS + EMBEDDERS + RANKERS}
