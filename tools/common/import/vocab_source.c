#include "common/import/vocab_source.h"

#include <nettle/base64.h>
#include <stdlib.h>

#include "base/utf8.h"
#include "common/import/vocab_pipeline.h"
#include "text/tokenizer/merge.h"
#include "text/tokenizer/vocabulary.h"

/* Takes the next line off `text`. No token of these files ends in a blank, but editors leave them. */
static str take_line(str *text) {
    const char *feed = memchr(text->data, '\n', text->length);
    str line = {text->data, feed ? (size_t)(feed - text->data) : text->length};
    size_t n_taken = line.length + (feed != NULL);
    *text = (str){text->data + n_taken, text->length - n_taken};
    return str_trim_end(line);
}

/* BERT's vocab.txt: a token on each line. */

/* Adds the token that `field` names, or else `usual`, to the special ones. Returns [spelling, id], or NULL if
 * the vocabulary lacks it. */
static json_t *add_bert_special(json_t *added, const json_t *vocab, const json_t *config, const char *field,
                                const char *usual) {
    str named = named_spelling(config, field);
    const char *spelling = named.length > 0 ? named.data : usual;
    json_t *id = json_object_get(vocab, spelling);
    if (json_array_append_new(added,
                              json_pack("{sO ss sb}", "id", id, "content", spelling, "special", true)) != 0)
        return NULL;
    return json_pack("[sO]", spelling, id);
}

static infer_status read_bert_lines(json_t *tokenizer, str text, const json_t *config, infer_error *error) {
    str class = json_text(json_object_get(config, "tokenizer_class"));
    if (class.length > 0 && !str_starts_with(class, str_from("BertTokenizer")))
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "the rules of %.*s are unknown, and there is no tokenizer.json", STR_ARGS(class));
    json_t *model = json_object_get(tokenizer, "model"), *vocab = json_object_get(model, "vocab");
    for (json_int_t id = 0; text.length > 0; id++) {
        str line = take_line(&text);
        if (json_object_setn_new(vocab, line.data, line.length, json_integer(id)) != 0)
            return FAIL(error, INFER_ERROR_FORMAT, "line %lld is not valid UTF-8", id + 1);
    }

    json_t *added = json_object_get(tokenizer, "added_tokens");
    json_decref(add_bert_special(added, vocab, config, "pad_token", "[PAD]"));
    json_decref(add_bert_special(added, vocab, config, "mask_token", "[MASK]"));
    json_decref(add_bert_special(added, vocab, config, "unk_token", "[UNK]"));
    json_t *frame =
        json_pack("{so* so*}", "cls", add_bert_special(added, vocab, config, "cls_token", "[CLS]"), "sep",
                  add_bert_special(added, vocab, config, "sep_token", "[SEP]"));
    json_t *steps = json_pack("{s{ss sO* sO* sO*} s{ss} so}", "normalizer", "type", "BertNormalizer",
                              "lowercase", json_object_get(config, "do_lower_case"), "strip_accents",
                              json_object_get(config, "strip_accents"), "handle_chinese_chars",
                              json_object_get(config, "tokenize_chinese_chars"), "pre_tokenizer", "type",
                              "BertPreTokenizer", "post_processor", frame);
    json_t *fields = json_pack("{ss ss ss}", "type", "WordPiece", "continuing_subword_prefix", WORD_CONTINUES,
                               "unk_token", "[UNK]");
    bool failed = json_object_update_new(tokenizer, steps) != 0;
    failed |= json_object_update_new(model, fields) != 0;
    return failed ? FAIL_MEMORY(error, "the vocabulary") : INFER_OK;
}

/* tiktoken.model: "BASE64 RANK" on each line. A rank is the token's id, and also when it is merged. */

enum {
    MAX_RANKED_BYTES = 1024
};

static bool add_ranked_token(json_t *vocab, str line, json_int_t rank) {
    const char *space = memchr(line.data, ' ', line.length);
    size_t n_digits = space ? (size_t)(space - line.data) : 0;
    uint8_t bytes[MAX_RANKED_BYTES + 2]; /* the decoder wants room for the padding too */
    size_t n_bytes = sizeof bytes;
    struct base64_decode_ctx decoder;
    base64_decode_init(&decoder);
    if (n_digits == 0 || BASE64_DECODE_LENGTH(n_digits) > sizeof bytes || strtoll(space, NULL, 10) != rank ||
        !base64_decode_update(&decoder, &n_bytes, bytes, n_digits, line.data) ||
        !base64_decode_final(&decoder) || n_bytes > MAX_RANKED_BYTES)
        return false;
    char spelling[2 * MAX_RANKED_BYTES + 4];
    size_t length = 0;
    for (size_t i = 0; i < n_bytes; i++)
        length += infer_utf8_encode(spelling + length, letter_of_byte(bytes[i]));
    return length > 0 && json_object_setn_new(vocab, spelling, length, json_integer(rank)) == 0;
}

typedef struct ranks_below {
    const json_t *vocab;
    json_int_t limit;
} ranks_below;

static uint32_t rank_below(void *user, str pair, size_t n_left) {
    (void)n_left;
    const ranks_below *ranks = user;
    const json_t *rank = json_object_getn(ranks->vocab, pair.data, pair.length);
    return rank && json_integer_value(rank) < ranks->limit ? (uint32_t)json_integer_value(rank) : NO_MERGE;
}

/* A token's merge joins the two parts that the tokens before it leave of it. False if memory ran out. */
static bool list_merges(json_t *merges, json_t *vocab, merger *merger) {
    const char *key;
    json_t *rank;
    json_object_foreach(vocab, key, rank) {
        str token = str_from(key);
        if (!infer_merge(merger, token, rank_below, &(ranks_below){vocab, json_integer_value(rank)}))
            return false;
        size_t middle = merger->symbols[0].end;
        if (middle < token.length && merger->symbols[middle].end == token.length &&
            json_array_append_new(merges, json_sprintf("%.*s %s", (int)middle, key, key + middle)) != 0)
            return false;
    }
    return true;
}

static infer_status read_ranks(json_t *tokenizer, str text, const json_t *config, infer_error *error) {
    /* The pattern stands only in the checkpoint's Python code. */
    str code =
        json_text(json_array_get(json_object_get(json_object_get(config, "auto_map"), "AutoTokenizer"), 0));
    if (!str_ends_with(code, str_from("tokenization_kimi.TikTokenTokenizer")) &&
        !str_ends_with(code, str_from("tokenization_moonshot.TikTokenTokenizer")))
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "only Kimi's and Moonlight's pre-tokenizer is known, and there is no tokenizer.json");
    json_t *model = json_object_get(tokenizer, "model"), *vocab = json_object_get(model, "vocab");
    for (json_int_t rank = 0; text.length > 0; rank++)
        if (!add_ranked_token(vocab, take_line(&text), rank))
            return FAIL(error, INFER_ERROR_FORMAT,
                        "line %lld: expected a token of at most %d bytes in base64, and the rank %lld",
                        rank + 1, MAX_RANKED_BYTES, rank);

    merger merger = {0};
    bool has_memory = list_merges(json_object_get(model, "merges"), vocab, &merger);
    infer_merger_release(&merger);
    json_t *steps = json_pack("{ss s[{ss ss s{ss}} {ss sb}]}", "type", "Sequence", "pretokenizers", "type",
                              "Split", "behavior", "Isolated", "pattern", "Regex", infer_kimi_pattern, "type",
                              "ByteLevel", "use_regex", false);
    has_memory &= json_object_set_new(tokenizer, "pre_tokenizer", steps) == 0;
    return has_memory ? INFER_OK : FAIL_MEMORY(error, "the vocabulary");
}

static const struct source {
    const char *name;
    /* Fills a tokenizer that has no tokens yet from the file's text, which lies in a C string. */
    infer_status (*read)(json_t *tokenizer, str text, const json_t *config, infer_error *error);
} sources[] = {{"tokenizer.json"}, {"vocab.txt", read_bert_lines}, {"tiktoken.model", read_ranks}};

const char *infer_tokenizer_file_name(size_t index) {
    return index < COUNT(sources) ? sources[index].name : NULL;
}

/* Checkpoints that are older than tokenizer.json keep these apart, as {spelling: id}. */
static infer_status read_added_tokens(json_t *added, const char *folder, const json_t *config,
                                      infer_error *error) {
    if (json_object_get(config, "added_tokens_decoder")) /* says more about the same tokens */
        return INFER_OK;
    json_t *ids, *id;
    TRY(infer_json_file_load(&ids, folder, "added_tokens.json", FILE_OPTIONAL, error));
    const char *spelling;
    bool failed = false;
    json_object_foreach(ids, spelling, id) {
        failed |= json_array_append_new(
                      added, json_pack("{sO ss sb}", "id", id, "content", spelling, "normalized", true)) != 0;
    }
    json_decref(ids);
    return failed ? FAIL_MEMORY(error, "the vocabulary") : INFER_OK;
}

static infer_status convert(json_t **out, const struct source *source, str text, const char *folder,
                            const json_t *config, infer_error *error) {
    *out = json_pack("{s{s{} s[]} s[]}", "model", "vocab", "merges", "added_tokens");
    if (!*out)
        return FAIL_MEMORY(error, "the vocabulary");
    TRY(read_added_tokens(json_object_get(*out, "added_tokens"), folder, config, error));
    infer_status status = source->read(*out, str_trim_end(text), config, error);
    if (status != INFER_OK)
        infer_error_prefix(error, "%s/%s", folder, source->name);
    return status;
}

/* `*out` is NULL if the file is absent. */
static infer_status load(json_t **out, const struct source *source, const char *folder, const json_t *config,
                         infer_error *error) {
    if (!source->read)
        return infer_json_file_load(out, folder, source->name, FILE_OPTIONAL, error);
    str_buffer text;
    infer_status status = infer_text_file_load(&text, folder, source->name, FILE_OPTIONAL, error);
    if (status == INFER_OK && text.data)
        status = convert(out, source, (str){text.data, text.length}, folder, config, error);
    infer_str_release(&text);
    return status;
}

infer_status infer_import_tokenizer_file(json_t **out, const char **name, const char *folder,
                                         const json_t *config, infer_error *error) {
    *out = NULL;
    for (size_t i = 0; i < COUNT(sources) && !*out; i++) {
        *name = sources[i].name;
        TRY(load(out, &sources[i], folder, config, error));
    }
    return *out ? INFER_OK
                : FAIL(error, INFER_ERROR_IO,
                       "%s has no tokenizer.json; transformers' save_pretrained writes one", folder);
}
