/* DeepSeek V2, V3 and R1, Kimi K2 and GLM-4.7-Flash: latent attention, and experts after a few dense layers.
 *
 * Each head's key and value are linear in one latent vector, but for a short part of the key that RoPE turns
 * and all heads share. So the key's matrix can move to the query and the value's to the result, and the cache
 * holds only  turned part | latent vector. Files from before April 2025 have those matrices as one, in a
 * layout that serves only to make every head's key and value, which are then cached. */
#include "models/blocks.h"
#include "models/config.h"
#include "models/rope.h"

static const key_decl keys[] = {
    {"nextn_predict_layers", KEY_COUNT, FIELD(n_draft_layers)},
    {"attention.q_lora_rank", KEY_COUNT, FIELD(latent.query_rank), 0, "q_lora_rank"},
    {"attention.kv_lora_rank", KEY_SIZE, FIELD(latent.rank), REQUIRED, "kv_lora_rank"},
    {"attention.value_length", KEY_SIZE, FIELD(value_size), 0, "kv_lora_rank"},
    {"attention.key_length_mla", KEY_SIZE, FIELD(latent.key_size), 0, "qk_head_dim"},
    {"attention.value_length_mla", KEY_SIZE, FIELD(latent.value_size), 0, "v_head_dim"},
    {"attention.temperature_scale", KEY_REAL, FIELD(score_growth)},
    {"attention.temperature_length", KEY_COUNT, FIELD(score_growth_period)},
    {"rope.dimension_count", KEY_SIZE, FIELD(rope.width), REQUIRED, "qk_rope_head_dim"},
    {"rope.scaling.yarn_log_multiplier", KEY_REAL, FIELD(rope.yarn_log_multiplier), 0, "yarn_log_multiplier"},
    {"leading_dense_block_count", KEY_COUNT, FIELD(n_dense_layers), 0, "first_k_dense_replace"},
    {"expert_shared_count", KEY_COUNT, FIELD(n_shared_experts), 0, "n_shared_experts"},
    {"expert_gating_func", KEY_COUNT, FIELD(gating), 0, "expert_gating_func"},
    {"expert_group_count", KEY_COUNT, FIELD(n_expert_groups), 0, "n_group"},
    {"expert_group_used_count", KEY_COUNT, FIELD(n_expert_groups_used), 0, "topk_group"},
    {"expert_weights_norm", KEY_FLAG, FIELD(renormalizes_experts), CLEARED},
    {"expert_weights_scale", KEY_REAL, FIELD(expert_factor), 0, "routed_scaling_factor"},
    {0},
};

/* clang-format off */
static const tensor_decl attention_tensors[] = {
    {"attn_q", {DIM_MODEL, DIM_DIRECT_Q}, ROLE_MATRIX, 0, "self_attn.q_proj"},
    {"attn_q_a", {DIM_MODEL, DIM_QUERY_RANK}, ROLE_MATRIX, 0, "self_attn.q_a_proj"},
    {"attn_q_a_norm", {DIM_QUERY_RANK}, ROLE_FLOAT, 0, "self_attn.q_a_layernorm"},
    {"attn_q_b", {DIM_QUERY_RANK, DIM_LATENT_Q}, ROLE_MATRIX, 0, "self_attn.q_b_proj"},
    {"attn_kv_a_mqa", {DIM_MODEL, DIM_LATENT_AND_TURNED}, ROLE_MATRIX, 0, "self_attn.kv_a_proj_with_mqa"},
    {"attn_kv_a_norm", {DIM_LATENT}, ROLE_FLOAT, 0, "self_attn.kv_a_layernorm"},
    {"attn_k_b", {DIM_UNTURNED_HEAD, DIM_LATENT, DIM_ABSORBED_HEADS}, ROLE_MATRIX, 0,
     "self_attn.kv_b_proj", HEAD_KEYS | TRANSPOSE},
    {"attn_v_b", {DIM_LATENT, DIM_LATENT_VALUE_HEAD, DIM_ABSORBED_HEADS}, ROLE_MATRIX, 0,
     "self_attn.kv_b_proj", HEAD_VALUES},
    {"attn_kv_b", {DIM_LATENT, DIM_EXPANDED_KV}, ROLE_ATTENTION_VALUE},
    {"attn_output", {DIM_ATTENDED, DIM_MODEL}, ROLE_ATTENTION_OUTPUT, 0, "self_attn.o_proj"},
    {0},
};
/* clang-format on */

static const tensor_decl routing_tensors[] = {
    {"exp_probs_b.bias", {DIM_EXPERTS}, ROLE_FLOAT, FULL_NAME | OPTIONAL, "mlp.gate.e_score_correction_bias"},
    {0},
};

/* ---- Checkpoints ---- */

#define WITH_SIGMOIDS "deepseek_v3|glm4_moe_lite|kimi_k2"

static const config_rule config_rules[] = {
    {"hidden_act", MUST_BE, "silu|swish"},
    {"moe_layer_freq", MUST_BE, "1"},
    {"rope_interleave", MUST_BE, "true"},
    {"partial_rotary_factor", MUST_BE, "1"},
    {"scoring_func", MUST_BE, "softmax", "deepseek_v2"},
    {"topk_method", MUST_BE, "greedy|group_limited_greedy", "deepseek_v2"},
    {"norm_topk_prob", MUST_BE, "false", "deepseek_v2"},
    {"expert_gating_func", DEFAULTS_TO, "1", "deepseek_v2"},
    {"scoring_func", MUST_BE, "sigmoid", WITH_SIGMOIDS},
    {"topk_method", DEFAULTS_TO, "noaux_tc", WITH_SIGMOIDS},
    {"norm_topk_prob", DEFAULTS_TO, "true", WITH_SIGMOIDS},
    {"expert_gating_func", DEFAULTS_TO, "2", WITH_SIGMOIDS},
    {"n_group", DEFAULTS_TO, "8", "deepseek_v3"},
    {"topk_group", DEFAULTS_TO, "4", "deepseek_v3"},
    {"routed_scaling_factor", DEFAULTS_TO, "2.5", "deepseek_v3"},
    {"routed_scaling_factor", DEFAULTS_TO, "1.8", "glm4_moe_lite"},
    {"first_k_dense_replace", DEFAULTS_TO, "1", "glm4_moe_lite"},
    {0},
};

static bool complete_config(json_t *config) {
    const json_t *method = json_object_get(config, "topk_method");
    if (!json_is_string(method) || is_config_word(method, "greedy")) {
        json_object_del(config, "n_group");
        json_object_del(config, "topk_group");
    }
    const double turned = config_number(config, "qk_rope_head_dim");
    return set_config_number(config, "num_key_value_heads", 1) &&
           set_config_number(config, "q_lora_rank",
                             config_number(config, "q_lora_rank")) && /* not null, for llama.cpp */

           set_config_number(config, "head_dim", turned + config_number(config, "kv_lora_rank")) &&
           set_config_number(config, "qk_head_dim", turned + config_number(config, "qk_nope_head_dim")) &&
           set_config_number(config, "yarn_log_multiplier",
                             YARN_LOG_MULTIPLIER * config_number(config, "mscale_all_dim"));
}

/* ---- The forward pass ---- */

static void shape_attention(hparams *hp) {
    latent_hparams *latent = &hp->latent;
    latent->is_cached = latent->key_size > 0;
    if (!latent->is_cached) {
        latent->key_size = hp->key_size;
        latent->value_size = hp->value_size;
    }
    /* With a multiplier, YaRN's magnitude acts on whole scores instead of on their turned part. */
    const double log_factor = hp->rope.yarn_log_multiplier > 0 ? infer_models_yarn_log(&hp->rope) : 0;
    hp->rope.magnitude /= (float)(1 + YARN_LOG_MULTIPLIER * log_factor);
    hp->query_divisor = (float)(latent->key_size / pow(1 + hp->rope.yarn_log_multiplier * log_factor, 4));
}

static void shape_layer(hparams *hp) {
    shape_attention(hp);
    if (hp->layer < hp->n_dense_layers) {
        hp->n_experts = hp->expert_width = 0;
    } else {
        hp->ffn_width = 0;
        hp->shared_expert_width = (int32_t)fmin((double)hp->n_shared_experts * hp->expert_width, INT32_MAX);
    }
}

/* A query or a key in its two parts, each with all its heads. */
typedef struct parted {
    value turned, rest;
} parted;

static parted project_queries(const builder *b, value x) {
    const int32_t size = b->hp->latent.key_size, n_unturned = size_of(b, DIM_UNTURNED_HEAD);
    const char *matrix = b->hp->latent.query_rank ? "attn_q_b" : "attn_q";
    if (b->hp->latent.query_rank)
        x = rms_norm(b, linear(b, x, "attn_q_a"), "attn_q_a_norm");
    value turned = linear_part(b, x, matrix, n_unturned, size - n_unturned, size);
    return (parted){turned, linear_part(b, x, matrix, 0, n_unturned, size)};
}

static parted project_latent(const builder *b, value x) {
    const int32_t size = size_of(b, DIM_LATENT_AND_TURNED), rank = b->hp->latent.rank;
    value turned = linear_part(b, x, "attn_kv_a_mqa", rank, size - rank, size);
    return (parted){turned, rms_norm(b, linear_part(b, x, "attn_kv_a_mqa", 0, rank, size), "attn_kv_a_norm")};
}

static value join_and_turn(const builder *b, parted heads, int32_t n_heads) {
    return rope(b, infer_op_join_heads(b->g, heads.turned, heads.rest, n_heads));
}

static value attend_to_latents(const builder *b, parted q, parted latent) {
    q.rest = infer_op_linear_by_head(b->g, q.rest, tensor(b, "attn_k_b").weight);
    qkv heads = {join_and_turn(b, q, b->hp->n_heads)};
    heads.k = join_and_turn(b, latent, 1);
    return infer_op_linear_by_head(b->g, infer_models_attend(b, heads), tensor(b, "attn_v_b").weight);
}

static value attend_to_heads(const builder *b, parted q, parted latent) {
    const int32_t n_heads = b->hp->n_heads, n_unturned = size_of(b, DIM_UNTURNED_HEAD);
    const int32_t n_values = b->hp->value_size, period = n_unturned + n_values;
    parted k = {infer_op_repeat(b->g, latent.turned, n_heads)};
    k.rest = linear_part(b, latent.rest, "attn_kv_b", 0, n_unturned, period);
    qkv heads = {.v = linear_part(b, latent.rest, "attn_kv_b", n_unturned, n_values, period)};
    heads.q = join_and_turn(b, q, n_heads);
    heads.k = join_and_turn(b, k, n_heads);
    return infer_models_attend(b, heads);
}

static value attention(const builder *b, value x) {
    value h = rms_norm(b, x, "attn_norm");
    parted q = project_queries(b, h);
    parted latent = project_latent(b, h);
    value attended =
        b->hp->latent.is_cached ? attend_to_latents(b, q, latent) : attend_to_heads(b, q, latent);
    return linear(b, attended, "attn_output");
}

const architecture infer_models_deepseek2 = {
    .name = "deepseek2",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys,
             infer_models_expert_keys, keys},
    .tensors = {infer_models_decoder_tensors},
    .pairing = ROPE_ADJACENT,
    .checkpoint = {"deepseek_v2|" WITH_SIGMOIDS, "layers", "rotary_emb.", config_rules,
                   .complete = complete_config},
    .shape_layer = shape_layer,
    .embed = infer_models_embed_tokens,
    .sublayers[SUBLAYER_ATTENTION] = {attention,
                                      .tensors = {infer_models_attention_norm_tensors, attention_tensors}},
    .sublayers[SUBLAYER_MLP] = {infer_models_mlp_sublayer,
                                .tensors = {infer_models_mlp_norm_tensors, infer_models_gated_mlp_tensors,
                                            infer_models_expert_tensors, routing_tensors,
                                            infer_models_shared_expert_tensors}},
    .last_norm = infer_models_last_rms_norm,
};
