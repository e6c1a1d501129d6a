/* BERT, as embedders and rerankers use it: every token sees the whole text, and a norm follows each sum. */
#include "models/blocks.h"

static const key_decl keys[] = {
    {"tokenizer.ggml.token_type_count", KEY_COUNT, FIELD(n_token_types), 2, "type_vocab_size"},
    {"hidden_activation", KEY_ACTIVATION, FIELD(activation), ACTIVATION_GELU_ERF, "hidden_act"},
    {0},
};

static const tensor_decl tensors[] = {
    {"token_embd", {DIM_MODEL, DIM_VOCAB}, ROLE_TOKEN_EMBEDDING, 0, "embeddings.word_embeddings"},
    {"position_embd", {DIM_MODEL, DIM_CONTEXT}, ROLE_FLOAT, 0, "embeddings.position_embeddings"},
    {"token_types", {DIM_MODEL, DIM_TOKEN_TYPES}, ROLE_FLOAT, OPTIONAL, "embeddings.token_type_embeddings"},
    {"token_embd_norm", {DIM_MODEL}, ROLE_FLOAT, BIAS, "embeddings.LayerNorm"},
    {"cls", {DIM_MODEL, DIM_MODEL}, ROLE_FLOAT, OPTIONAL | ANY_BIAS | CLASSIFIER, "pooler.dense"},
    {"cls.output", {DIM_MODEL, DIM_CLASSES}, ROLE_FLOAT, OPTIONAL | ANY_BIAS | CLASSIFIER, "classifier"},
    {0},
};

static const tensor_decl attention_tensors[] = {
    {"attn_q", {DIM_MODEL, DIM_Q}, ROLE_MATRIX, ANY_BIAS, "attention.self.query"},
    {"attn_k", {DIM_MODEL, DIM_K}, ROLE_ATTENTION_KEY, ANY_BIAS, "attention.self.key"},
    {"attn_v", {DIM_MODEL, DIM_V}, ROLE_ATTENTION_VALUE, ANY_BIAS, "attention.self.value"},
    {"attn_output", {DIM_ATTENDED, DIM_MODEL}, ROLE_ATTENTION_OUTPUT, ANY_BIAS, "attention.output.dense"},
    {"attn_output_norm", {DIM_MODEL}, ROLE_FLOAT, BIAS, "attention.output.LayerNorm"},
    {0},
};

static const tensor_decl mlp_tensors[] = {
    {"ffn_up", {DIM_MODEL, DIM_FFN}, ROLE_MATRIX, ANY_BIAS, "intermediate.dense"},
    {"ffn_down", {DIM_FFN, DIM_MODEL}, ROLE_FFN_DOWN, ANY_BIAS, "output.dense"},
    {"layer_output_norm", {DIM_MODEL}, ROLE_FLOAT, BIAS, "output.LayerNorm"},
    {0},
};

static const config_rule config_rules[] = {
    {"position_embedding_type", MUST_BE, "absolute"},
    {"is_decoder", MUST_BE, "false"},
    {"is_causal", DEFAULTS_TO, "false"},
    {"layer_norm_eps", DEFAULTS_TO, "1e-12"},
    {"type_vocab_size", DEFAULTS_TO, "2"},
    {0},
};

static void shape_layer(hparams *hp) {
    hp->is_causal = false;
}

static value embed(const builder *b) {
    value x = infer_models_embed_tokens(b);
    if (has(b, "token_types"))
        x = add(b, x, infer_op_embed(b->g, tensor(b, "token_types").weight, BY_TOKEN_TYPE));
    x = add(b, x, infer_op_embed(b->g, tensor(b, "position_embd").weight, BY_POSITION));
    return layer_norm(b, x, "token_embd_norm");
}

static value attention(const builder *b, value x) {
    return linear(b, infer_models_attend(b, infer_models_project_heads(b, x)), "attn_output");
}

static value norm_after_attention(const builder *b, value x) {
    return layer_norm(b, x, "attn_output_norm");
}

static value mlp(const builder *b, value x) {
    return infer_models_mlp(b, x, b->hp->activation);
}

static value norm_after_mlp(const builder *b, value x) {
    return layer_norm(b, x, "layer_output_norm");
}

const architecture infer_models_bert = {
    .name = "bert",
    .keys = {infer_models_common_keys, infer_models_layer_norm_keys, infer_models_classifier_keys, keys},
    .tensors = {tensors},
    .checkpoint = {"bert", "encoder.layer", "position_ids|pooler.|cls.predictions.|cls.seq_relationship.",
                   config_rules},
    .shape_layer = shape_layer,
    .embed = embed,
    .sublayers[SUBLAYER_ATTENTION] = {attention, norm_after_attention, .tensors = {attention_tensors}},
    .sublayers[SUBLAYER_MLP] = {mlp, norm_after_mlp, .tensors = {mlp_tensors}},
};
