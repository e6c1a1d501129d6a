/* Gemma 4: Gemma 3's layer, with larger heads where there is no window. In E2B and E4B each layer also gets
 * an embedding of its own, and the last layers read earlier ones' caches. 26B-A4B has experts beside each
 * MLP. */
#include "models/config.h"
#include "models/families.h"

static const key_decl keys[] = {
    {"attention.sliding_window_pattern", KEY_PERIOD, FIELD(is_windowed), 6, "layer_types=sliding_attention"},
    {"attention.key_length", KEY_SIZE, FIELD(key_size), 0, "global_head_dim"},
    {"attention.value_length", KEY_SIZE, FIELD(value_size), 0, "global_head_dim"},
    {"attention.key_length_swa", KEY_SIZE, FIELD(in_window.key_size), 0, "head_dim"},
    {"attention.value_length_swa", KEY_SIZE, FIELD(in_window.value_size), 0, "head_dim"},
    {"rope.dimension_count_swa", KEY_SIZE, FIELD(in_window.rope_width), 0, "head_dim"},
    {"rope.freq_base_swa", KEY_POSITIVE, FIELD(in_window.rope_base), 10000, "rope_local_base_freq"},
    {"attention.shared_kv_layers", KEY_COUNT, FIELD(n_borrowing_layers), 0, "num_kv_shared_layers"},
    {"embedding_length_per_layer_input", KEY_COUNT, FIELD(layer_input_width), 0,
     "hidden_size_per_layer_input"},
    {"final_logit_softcapping", KEY_REAL, FIELD(logit_cap), 30, "final_logit_softcapping"},
    {0},
};

static const tensor_decl tensors[] = {
    {"rope_freqs", {DIM_ROPE_PAIRS}, ROLE_FLOAT, OPTIONAL},
    {"per_layer_token_embd",
     {DIM_LAYER_INPUTS, DIM_VOCAB},
     ROLE_TOKEN_EMBEDDING,
     0,
     "embed_tokens_per_layer"},
    {"per_layer_model_proj",
     {DIM_MODEL, DIM_LAYER_INPUTS},
     ROLE_FINE_MATRIX,
     0,
     "per_layer_model_projection"},
    {"per_layer_proj_norm", {DIM_LAYER_INPUT}, ROLE_FLOAT, 0, "per_layer_projection_norm"},
    {0},
};

static const tensor_decl attention_tensors[] = {
    {"attn_q", {DIM_MODEL, DIM_Q}, ROLE_MATRIX, 0, "self_attn.q_proj"},
    {"attn_k", {DIM_MODEL, DIM_K}, ROLE_ATTENTION_KEY, UNLESS_BORROWING, "self_attn.k_proj"},
    {"attn_v", {DIM_MODEL, DIM_V}, ROLE_ATTENTION_VALUE, OPTIONAL | UNLESS_BORROWING, "self_attn.v_proj"},
    {"attn_output", {DIM_ATTENDED, DIM_MODEL}, ROLE_ATTENTION_OUTPUT, 0, "self_attn.o_proj"},
    {0},
};

/* clang-format off */
static const tensor_decl mlp_tensors[] = {
    {"ffn_gate_inp.scale", {DIM_MODEL}, ROLE_FLOAT, FULL_NAME, "router.scale", .only_with = DIM_EXPERTS},
    {"ffn_down_exps.scale", {DIM_EXPERTS}, ROLE_FLOAT, FULL_NAME | OPTIONAL, "router.per_expert_scale"},
    {"post_ffw_norm_1", {DIM_MODEL}, ROLE_FLOAT, 0, "post_feedforward_layernorm_1", .only_with = DIM_EXPERTS},
    {"pre_ffw_norm_2", {DIM_MODEL}, ROLE_FLOAT, 0, "pre_feedforward_layernorm_2", .only_with = DIM_EXPERTS},
    {"post_ffw_norm_2", {DIM_MODEL}, ROLE_FLOAT, 0, "post_feedforward_layernorm_2", .only_with = DIM_EXPERTS},

    {"inp_gate", {DIM_MODEL, DIM_LAYER_INPUT}, ROLE_MATRIX, 0, "per_layer_input_gate"},
    {"proj", {DIM_LAYER_INPUT, DIM_MODEL}, ROLE_MATRIX, 0, "per_layer_projection"},
    {"post_norm", {DIM_MODEL}, ROLE_FLOAT, 0, "post_per_layer_input_norm", .only_with = DIM_LAYER_INPUT},
    {"layer_output_scale", {DIM_ONE}, ROLE_FLOAT, OPTIONAL, "layer_scalar"},
    {0},
};
/* clang-format on */

/* ---- Checkpoints ---- */

static const config_rule config_rules[] = {
    {"hidden_activation", MUST_BE, "gelu_pytorch_tanh"},
    {"use_bidirectional_attention", MUST_BE, "vision|false"},
    {"rope_type", MUST_BE, "proportional"},
    {"rope_type", DEFAULTS_TO, "proportional"},
    {"partial_rotary_factor", DEFAULTS_TO, "0.25"},
    {"rope_theta", DEFAULTS_TO, "1e6"},
    {"head_dim", DEFAULTS_TO, "256"},
    {"global_head_dim", DEFAULTS_TO, "512"},
    {"hidden_size_per_layer_input", DEFAULTS_TO, "0", "gemma4_unified_text"},
    {"hidden_size_per_layer_input", DEFAULTS_TO, "256"},
    {"final_logit_softcapping", DEFAULTS_TO, "0"},
    {"sliding_window", DEFAULTS_TO, "1024", "gemma4_unified_text"},
    {"sliding_window", DEFAULTS_TO, "512"},
    {"tie_word_embeddings", DEFAULTS_TO, "true"},
    {0},
};

/* Newer configs repeat the sizes of the layers without a window for each of them. */
static bool read_layer_overrides(json_t *config) {
    const json_t *overrides =
        json_object_iter_value(json_object_iter(json_object_get(config, "per_layer_config")));
    const double head_size = config_number(overrides, "head_dim");
    const double n_kv_heads = config_number(overrides, "num_key_value_heads");
    if (overrides || !config_flag(config, "attention_k_eq_v"))
        json_object_del(config, "num_global_key_value_heads");
    return (!overrides || set_config_number(config, "global_head_dim",
                                            head_size ? head_size : config_number(config, "head_dim"))) &&
           (!n_kv_heads || set_config_number(config, "num_global_key_value_heads", n_kv_heads));
}

/* Files have lists where a config has rules: the last layer has no window, those without one may have fewer
 * KV heads, and those that borrow a cache may have MLPs twice as wide. */
static bool list_layers(json_t *config) {
    const double n_layers = fmin(config_number(config, "num_hidden_layers"), MAX_LAYERS);
    const double n_lending = n_layers - config_number(config, "num_kv_shared_layers");
    const double n_window_heads = config_number(config, "num_key_value_heads");
    const double n_global_heads = config_number(config, "num_global_key_value_heads");
    const double width = config_number(config, "intermediate_size");
    const json_t *given = json_object_get(config, "layer_types");

    json_t *types = json_array(), *n_heads = json_array(), *widths = json_array();
    int fault = 0;
    for (int32_t i = 0; i < n_layers; i++) {
        const bool is_windowed =
            i + 1 < n_layers &&
            (json_is_array(given) ? is_config_word(json_array_get(given, (size_t)i), "sliding_attention")
                                  : (i + 1) % 6 != 0);
        const bool is_wide = i >= n_lending && config_flag(config, "use_double_wide_mlp");
        fault |=
            json_array_append_new(types, json_string(is_windowed ? "sliding_attention" : "full_attention"));
        fault |= json_array_append_new(
            n_heads, json_real(is_windowed || !n_global_heads ? n_window_heads : n_global_heads));
        fault |= json_array_append_new(widths, json_real(is_wide ? 2 * width : width));
    }
    fault |= json_object_set_new(config, "layer_types", types);
    fault |= json_object_set_new(config, "num_key_value_heads", n_heads);
    fault |= json_object_set_new(config, "intermediate_size", widths);
    return !fault;
}

static bool complete_config(json_t *config) {
    if (!config_flag(config, "enable_moe_block")) {
        json_object_del(config, "num_experts");
        json_object_del(config, "top_k_experts");
        json_object_del(config, "moe_intermediate_size");
    }
    return read_layer_overrides(config) && list_layers(config);
}

/* ---- The forward pass ---- */

static void shape_layer(hparams *hp) {
    hp->query_divisor = 1;
    infer_models_shape_gemma3_window(hp);
}

/* Half from a table of their own and half from the token's embedding, scaled to keep the variance. */
static value embed_layer_inputs(const builder *b, value embedded) {
    value looked_up = infer_op_embed(b->g, tensor(b, "per_layer_token_embd").weight, BY_TOKEN);
    looked_up = scale(b, looked_up, sqrtf((float)b->hp->layer_input_width));
    value projected = scale(b, linear(b, embedded, "per_layer_model_proj"), 1 / sqrtf((float)b->hp->width));
    return scale(b, add(b, looked_up, rms_norm(b, projected, "per_layer_proj_norm")), (float)M_SQRT1_2);
}

static value attention(const builder *b, value x) {
    value h = rms_norm(b, x, "attn_norm");
    qkv heads = {linear(b, h, "attn_q")};
    if (!is_borrower(b->hp)) {
        value k = linear(b, h, "attn_k");
        value v = has(b, "attn_v") ? linear(b, h, "attn_v") : k;
        heads.v = infer_op_rms_norm(b->g, v, infer_weight_ones(b->g, b->hp->value_size), b->hp->epsilon);
        heads.k = rope(b, rms_norm(b, k, "attn_k_norm"));
    }
    heads.q = rope(b, rms_norm(b, heads.q, "attn_q_norm"));
    return rms_norm(b, linear(b, infer_models_attend(b, heads), "attn_output"), "post_attention_norm");
}

static value experts(const builder *b, value x) {
    const experts_spec bank = infer_models_expert_bank(b, ACTIVATION_GELU);
    value router = linear(b, rms_norm(b, x, "ffn_gate_inp.scale"), "ffn_gate_inp");
    router = scale(b, router, 1 / sqrtf((float)b->hp->width));
    return rms_norm(b, infer_op_experts(b->g, rms_norm(b, x, "pre_ffw_norm_2"), router, &bank),
                    "post_ffw_norm_2");
}

static value mlp(const builder *b, value x) {
    if (!b->hp->n_experts)
        return infer_models_gemma_mlp(b, x);
    value dense = infer_models_gated_mlp(b, rms_norm(b, x, "ffn_norm"), ACTIVATION_GELU);
    dense = rms_norm(b, dense, "post_ffw_norm_1");
    return rms_norm(b, add(b, dense, experts(b, x)), "post_ffw_norm");
}

static value add_layer_input(const builder *b, value x) {
    const int32_t width = b->hp->layer_input_width;
    value input = infer_op_slice(b->g, b->layer_inputs, b->hp->layer * width, width);
    value gate = activate(b, linear(b, x, "inp_gate"), ACTIVATION_GELU);
    return add(b, x, rms_norm(b, linear(b, mul(b, gate, input), "proj"), "post_norm"));
}

static value end_layer(const builder *b, value x) {
    if (b->hp->layer_input_width)
        x = add_layer_input(b, x);
    const weight factor = tensor(b, "layer_output_scale").weight;
    return weight_present(factor) ? scale(b, x, vector_item(factor, 0)) : x;
}

const architecture infer_models_gemma4 = {
    .name = "gemma4",
    .keys = {infer_models_common_keys, infer_models_rope_keys, infer_models_rms_norm_keys,
             infer_models_expert_keys, infer_models_gemma_keys, keys},
    .tensors = {infer_models_decoder_tensors, tensors},
    .pairing = ROPE_HALVES,
    .checkpoint = {"gemma4_text|gemma4|gemma4_unified_text", "layers", "rotary_emb.", config_rules,
                   .complete = complete_config},
    .shape_layer = shape_layer,
    .embed = infer_models_gemma_embed,
    .embed_layer_inputs = embed_layer_inputs,
    .sublayers[SUBLAYER_ATTENTION] = {attention,
                                      .tensors = {infer_models_gemma_attention_norm_tensors,
                                                  attention_tensors, infer_models_head_norm_tensors}},
    .sublayers[SUBLAYER_MLP] = {mlp, end_layer,
                                .tensors = {infer_models_gemma_mlp_norm_tensors,
                                            infer_models_gated_mlp_tensors, infer_models_expert_tensors,
                                            mlp_tensors}},
    .last_norm = infer_models_last_rms_norm,
};
