/* Ops are emitted in separate statements, because C leaves the order of a call's arguments open. */
#include "models/blocks.h"

/* ---- Attention ---- */

value infer_models_attend(const builder *b, qkv heads) {
    const hparams *hp = b->hp;
    const float divisor = hp->query_divisor > 0 ? hp->query_divisor : (float)hp->key_size;
    const score_step scores = {1 / sqrtf(divisor), hp->score_cap, hp->score_growth,
                               hp->score_growth > 0 ? hp->score_growth_period : 0};
    return infer_op_attention(b->g, &(attention_spec){heads.q, heads.k, heads.v, hp->lender, scores,
                                                      tensor(b, "attn_sinks").weight});
}

static qkv fused_qkv(const builder *b, value x) {
    int32_t n_q = size_of(b, DIM_Q), n_k = size_of(b, DIM_K), n_all = size_of(b, DIM_QKV);
    value q = linear_part(b, x, "attn_qkv", 0, n_q, n_all);
    value k = linear_part(b, x, "attn_qkv", n_q, n_k, n_all);
    value v = linear_part(b, x, "attn_qkv", n_q + n_k, size_of(b, DIM_V), n_all);
    return (qkv){q, k, v};
}

qkv infer_models_project_heads(const builder *b, value x) {
    if (has(b, "attn_qkv"))
        return fused_qkv(b, x);
    value q = linear(b, x, "attn_q");
    value k = linear(b, x, "attn_k");
    value v = linear(b, x, "attn_v");
    return (qkv){q, k, v};
}

value infer_models_rotary_heads(const builder *b, value x) {
    qkv heads = infer_models_project_heads(b, x);
    if (has(b, "attn_q_norm")) {
        heads.q = rms_norm(b, heads.q, "attn_q_norm");
        heads.k = rms_norm(b, heads.k, "attn_k_norm");
    }
    heads.q = rope(b, heads.q);
    heads.k = rope(b, heads.k);
    return infer_models_attend(b, heads);
}

value infer_models_rotary_attention(const builder *b, value x) {
    return linear(b, infer_models_rotary_heads(b, x), "attn_output");
}

value infer_models_attention_sublayer(const builder *b, value x) {
    return infer_models_rotary_attention(b, rms_norm(b, x, "attn_norm"));
}

/* ---- MLPs and experts ---- */

value infer_models_mlp(const builder *b, value x, activation function) {
    return linear(b, activate(b, linear(b, x, "ffn_up"), function), "ffn_down");
}

static value gated(const builder *b, value x, const char *gate_name, const char *up_name,
                   activation function) {
    value gate = linear(b, x, gate_name);
    value up = linear(b, x, up_name);
    return mul(b, activate(b, gate, function), up);
}

value infer_models_gated_neurons(const builder *b, value x, activation function) {
    return gated(b, x, "ffn_gate", "ffn_up", function);
}

value infer_models_gated_mlp(const builder *b, value x, activation function) {
    return linear(b, infer_models_gated_neurons(b, x, function), "ffn_down");
}

/* Only sigmoid scores come with a bias, and some files say no more than that. As DeepSeek's models were
 * trained, a group is worth its best softmax score, or its best two sigmoids. */
static routing_step routing_of(const builder *b) {
    const hparams *hp = b->hp;
    routing_step routing = {hp->n_experts_used, hp->renormalizes_experts, .factor = hp->expert_factor};
    routing.is_sigmoid = hp->gating ? hp->gating == GATING_SIGMOID : has(b, "exp_probs_b.bias");
    if (hp->n_expert_groups > 1) {
        routing.n_groups = hp->n_expert_groups;
        routing.n_groups_used = hp->n_expert_groups_used;
        routing.n_voters = routing.is_sigmoid ? 2 : 1;
    }
    return routing;
}

experts_spec infer_models_expert_bank(const builder *b, activation function) {
    const parameter gate = tensor(b, "ffn_gate_exps"), up = tensor(b, "ffn_up_exps"),
                    down = tensor(b, "ffn_down_exps");
    return (experts_spec){{gate.weight, gate.bias, function},
                          {up.weight, up.bias},
                          {down.weight, down.bias},
                          routing_of(b),
                          tensor(b, "exp_probs_b.bias").weight};
}

/* Every token meets it, and ffn_gate_inp_shexp may say how much it counts. */
static value shared_expert(const builder *b, value x, activation function) {
    value out = linear(b, gated(b, x, "ffn_gate_shexp", "ffn_up_shexp", function), "ffn_down_shexp");
    if (!has(b, "ffn_gate_inp_shexp"))
        return out;
    value share = activate(b, linear(b, x, "ffn_gate_inp_shexp"), ACTIVATION_SIGMOID);
    return mul(b, out, infer_op_repeat(b->g, share, out.width));
}

static value experts(const builder *b, value x, activation function) {
    const experts_spec bank = infer_models_expert_bank(b, function);
    value router = linear(b, x, "ffn_gate_inp");
    if (!b->hp->shared_expert_width)
        return infer_op_experts(b->g, x, router, &bank);
    value shared = shared_expert(b, x, function);
    return add(b, shared, infer_op_experts(b->g, x, router, &bank));
}

value infer_models_experts_or_mlp(const builder *b, value x) {
    return b->hp->n_experts ? experts(b, x, ACTIVATION_SILU) : infer_models_gated_mlp(b, x, ACTIVATION_SILU);
}

value infer_models_mlp_sublayer(const builder *b, value x) {
    return infer_models_experts_or_mlp(b, rms_norm(b, x, "ffn_norm"));
}

/* ---- Outside the layers ---- */

value infer_models_embed_tokens(const builder *b) {
    return infer_op_embed(b->g, tensor(b, "token_embd").weight, BY_TOKEN);
}

value infer_models_last_rms_norm(const builder *b, value x) {
    return rms_norm(b, x, "output_norm");
}

value infer_models_last_layer_norm(const builder *b, value x) {
    return layer_norm(b, x, "output_norm");
}

value infer_models_logits(const builder *b, value states) {
    const float cap = b->hp->logit_cap;
    weight matrix = tensor(b, has(b, "output") ? "output" : "token_embd").weight;
    value logits = infer_op_linear(b->g, states, matrix, infer_models_parameter(&b->model, "output").bias);
    return cap > 0 ? scale(b, activate(b, scale(b, logits, 1 / cap), ACTIVATION_TANH), cap) : logits;
}

value infer_models_classify(const builder *b, value states) {
    value x = has(b, "cls") ? activate(b, linear(b, states, "cls"), b->hp->classifier_activation) : states;
    return has(b, "cls.output") ? linear(b, x, "cls.output") : x;
}
