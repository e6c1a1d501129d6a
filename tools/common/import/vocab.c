#include "common/import/vocab.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "common/import/vocab_chat.h"
#include "common/import/vocab_pipeline.h"
#include "common/import/vocab_source.h"
#include "text/tokenizer/vocabulary.h"

typedef struct importer {
    gguf_writer *writer;
    infer_error *error;
    arena memory;
    json_t *tokenizer, *tokenizer_config, *special_tokens, *generation_config, *config; /* NULL if absent */
    json_t *sentence_config; /* likewise; sentence-transformers' */
    text_pipeline pipeline;
    int32_t n_tokens;
    str *spellings;     /* [n_tokens]; NULL data until a token takes the id */
    int32_t *types;     /* [n_tokens] */
    float *scores;      /* [n_tokens], for the SentencePiece style */
    string_index index; /* of the spellings */
} importer;

/* Below that of any merge, and exact as a float. */
#define UNMERGED_SCORE (-(float)STRING_INDEX_MAX)

static json_t *model_field(const importer *self, const char *key) {
    return json_object_get(json_object_get(self->tokenizer, "model"), key);
}

/* -1 unless `value` is an integer from 0 to below `limit`. */
static infer_token to_id(const json_t *value, int32_t limit) {
    json_int_t id = json_is_integer(value) ? json_integer_value(value) : -1;
    return id >= 0 && id < limit ? (infer_token)id : -1;
}

static infer_status join(str *out, importer *self, str left, const char *between, str right) {
    size_t n_between = strlen(between), length = left.length + n_between + right.length;
    char *bytes = infer_arena_alloc(&self->memory, length + 1, 1);
    if (!bytes)
        return FAIL_MEMORY(self->error, "the vocabulary");
    memcpy(mempcpy(mempcpy(bytes, left.data, left.length), between, n_between), right.data, right.length);
    *out = (str){bytes, length};
    return INFER_OK;
}

/* Replaces each `part` of `*text` with one byte. */
static infer_status replace_all(str *text, importer *self, const char *part, char byte) {
    if (!memmem(text->data, text->length, part, strlen(part)))
        return INFER_OK;
    char *bytes = infer_arena_alloc(&self->memory, text->length, 1);
    if (!bytes)
        return FAIL_MEMORY(self->error, "the vocabulary");
    size_t length = 0;
    for (size_t at = 0; at < text->length; length++) {
        bool matches = str_starts_with((str){text->data + at, text->length - at}, str_from(part));
        bytes[length] = matches ? byte : text->data[at];
        at += matches ? strlen(part) : 1;
    }
    *text = (str){bytes, length};
    return INFER_OK;
}

/* Some checkpoints list an added token in tokenizer_config.json alone. Copies those to tokenizer.json's list,
 * ahead of its own entries, which thus prevail. */
static infer_status unite_added_tokens(json_t **out, importer *self) {
    json_t *united = *out = json_array(), *token;
    const char *key;
    bool failed = !united;
    json_object_foreach(json_object_get(self->tokenizer_config, "added_tokens_decoder"), key, token) {
        char *end;
        long long id = strtoll(key, &end, 10);
        if (end > key && *end == '\0' && json_is_object(token))
            failed |= json_object_set_new(token, "id", json_integer(id)) != 0 ||
                      json_array_append(united, token) != 0;
    }
    json_t *own = json_object_get(self->tokenizer, "added_tokens");
    failed |= json_is_array(own) && json_array_extend(united, own) != 0;
    failed |= json_object_set_new(self->tokenizer, "added_tokens", united) != 0;
    return failed ? FAIL_MEMORY(self->error, "the vocabulary") : INFER_OK;
}

/* Added tokens past the last row are left out: text-only Gemma 3 keeps its image token there. */
static infer_status count_tokens(importer *self, const json_t *added, int32_t n_rows) {
    int32_t n_own = 0, n_all = 0;
    const char *key;
    json_t *value;
    json_object_foreach(model_field(self, "vocab"), key, value) {
        infer_token id = to_id(value, STRING_INDEX_MAX);
        if (id < 0)
            return FAIL(self->error, INFER_ERROR_FORMAT, "the token \"%.200s\" has no valid id", key);
        n_own = id >= n_own ? id + 1 : n_own;
    }
    for (size_t i = 0; i < json_array_size(added); i++) {
        const json_t *token = json_array_get(added, i);
        infer_token id = to_id(json_object_get(token, "id"), STRING_INDEX_MAX);
        if (id < 0 || json_text(json_object_get(token, "content")).length == 0)
            return FAIL(self->error, INFER_ERROR_FORMAT, "an added token lacks a valid id or content");
        n_all = id >= n_all ? id + 1 : n_all;
    }
    if (n_own == 0)
        return FAIL(self->error, INFER_ERROR_FORMAT, "the vocabulary is empty");
    if (n_rows != 0 && (n_rows < n_own || n_rows > STRING_INDEX_MAX))
        return FAIL(self->error, INFER_ERROR_FORMAT, "%d tokens do not fit an embedding of %d rows", n_own,
                    n_rows);
    self->n_tokens = n_rows != 0 ? n_rows : n_all > n_own ? n_all : n_own;
    return INFER_OK;
}

static infer_status read_spellings(importer *self, const json_t *added) {
    const char *key;
    json_t *value;
    json_object_foreach(model_field(self, "vocab"), key, value) {
        infer_token id = to_id(value, self->n_tokens);
        if (self->spellings[id].data)
            return FAIL(self->error, INFER_ERROR_FORMAT, "two tokens have the id %d", id);
        self->spellings[id] = str_from(key);
        TRY(replace_all(&self->spellings[id], self, JSON_KEY_NUL, '\0'));
        bool is_byte = self->pipeline.model == TEXT_PIECE_BPE && infer_spelled_byte(self->spellings[id]) >= 0;
        self->types[id] = is_byte ? TOKEN_BYTE : TOKEN_NORMAL;
    }
    for (size_t i = 0; i < json_array_size(added); i++) {
        const json_t *token = json_array_get(added, i);
        infer_token id = to_id(json_object_get(token, "id"), self->n_tokens);
        if (id >= 0)
            self->spellings[id] = json_text(json_object_get(token, "content"));
    }
    for (infer_token id = 0; id < self->n_tokens; id++) {
        self->scores[id] = UNMERGED_SCORE;
        if (self->spellings[id].data)
            continue;
        char number[16];
        snprintf(number, sizeof number, "%d", id);
        TRY(join(&self->spellings[id], self, str_from("[PAD"), number, str_from("]")));
        self->types[id] = TOKEN_UNUSED;
    }
    if (!infer_string_index_build(&self->index, self->spellings, (size_t)self->n_tokens, &self->memory))
        return FAIL_MEMORY(self->error, "the vocabulary");
    return INFER_OK;
}

/* A merge is "LEFT RIGHT", or ["LEFT", "RIGHT"]. */
static bool split_merge(str *left, str *right, const json_t *merge) {
    if (json_array_size(merge) == 2) {
        *left = json_text(json_array_get(merge, 0));
        *right = json_text(json_array_get(merge, 1));
        return left->length > 0 && right->length > 0;
    }
    str text = json_text(merge);
    const char *space = text.length > 2 ? memchr(text.data + 1, ' ', text.length - 2) : NULL;
    if (!space)
        return false;
    *left = (str){text.data, (size_t)(space - text.data)};
    *right = (str){space + 1, text.length - left->length - 1};
    return true;
}

/* Such merges were listed from SentencePiece's scores, best first, so a token's first merge gives its place.
 */
static infer_status score_merge(importer *self, str left, str right, size_t rank) {
    str joined;
    TRY(join(&joined, self, left, "", right));
    infer_token token = infer_string_index_find(&self->index, joined);
    if (token < 0)
        return FAIL(self->error, INFER_ERROR_FORMAT, "merge %zu makes \"%.*s\", which is no token", rank,
                    STR_ARGS(joined));
    if (self->pipeline.splits_at_spaces && str_starts_with(right, str_from(SPACE_MARK)))
        return FAIL(self->error, INFER_ERROR_UNSUPPORTED,
                    "GGUF has no equivalent of a Metaspace split before merges that join words");
    if (self->scores[token] == UNMERGED_SCORE)
        self->scores[token] = -(float)rank;
    return INFER_OK;
}

/* Scores can only imitate the merges, but every reader of GGUF takes them. Gemma 4's tokenizer, known by its
 * turn marker, was published without scores, and has a model of its own that takes the merges. */
static bool is_scored(const importer *self) {
    return self->pipeline.model == TEXT_PIECE_BPE &&
           (self->pipeline.adds_space_prefix ||
            infer_string_index_find(&self->index, str_from("<|turn>")) < 0);
}

static infer_status convert_merges(importer *self) {
    bool keeps_list = !is_scored(self);
    const json_t *list = model_field(self, "merges");
    size_t n_merges = json_array_size(list);
    str *merges = infer_arena_alloc(&self->memory, n_merges, sizeof *merges);
    if (!merges)
        return FAIL_MEMORY(self->error, "the merges");
    for (size_t i = 0; i < n_merges; i++) {
        str left, right;
        if (!split_merge(&left, &right, json_array_get(list, i)))
            return FAIL(self->error, INFER_ERROR_FORMAT, "merge %zu is not a pair of tokens", i);
        if (self->pipeline.model == TEXT_PIECE_BPE)
            TRY(score_merge(self, left, right, i));
        if (keeps_list)
            TRY(join(&merges[i], self, left, " ", right));
    }
    if (keeps_list)
        infer_gguf_set_array(self->writer, "tokenizer.ggml.merges", GGUF_STRING, merges, n_merges);
    else
        infer_gguf_set_array(self->writer, "tokenizer.ggml.scores", GGUF_F32, self->scores,
                             (size_t)self->n_tokens);
    return INFER_OK;
}

/* Whether the model finds this added token unaided, and in more spellings than a search of the text would. */
static bool is_ordinary(const importer *self, infer_token id, bool is_normalized) {
    str spelling = self->spellings[id];
    if (self->pipeline.model == TEXT_WORDPIECE)
        return is_normalized &&
               strspn(spelling.data, "abcdefghijklmnopqrstuvwxyz0123456789") == spelling.length;
    /* Gemma lists its runs of space marks as added tokens, but spaces reach them only through merges. */
    return !is_normalized && self->scores[id] != UNMERGED_SCORE &&
           str_starts_with(spelling, str_from(SPACE_MARK));
}

static void assign_added_types(importer *self, const json_t *added) {
    for (size_t i = 0; i < json_array_size(added); i++) {
        const json_t *token = json_array_get(added, i);
        infer_token id = to_id(json_object_get(token, "id"), self->n_tokens);
        if (id < 0 || (self->types[id] == TOKEN_BYTE && infer_spelled_byte(self->spellings[id]) >= 0))
            continue;
        str spelling = self->spellings[id];
        /* Checkpoints often leave `special` off tokens that are plainly not text. */
        bool is_control =
            json_is_true(json_object_get(token, "special")) || infer_is_control_spelling(spelling);
        if (is_control && !infer_is_markup_spelling(spelling))
            self->types[id] = TOKEN_CONTROL;
        else if (is_ordinary(self, id, json_is_true(json_object_get(token, "normalized"))))
            self->types[id] = TOKEN_NORMAL;
        else
            self->types[id] = TOKEN_USER_DEFINED;
    }
}

/* The token that a field such as `bos_token` spells; -1 if none does. */
static infer_token named_token(const importer *self, const char *field) {
    const json_t *sources[] = {self->tokenizer_config, self->special_tokens,
                               json_object_get(self->tokenizer, "model")};
    for (size_t i = 0; i < COUNT(sources); i++) {
        str spelling = named_spelling(sources[i], field);
        infer_token token = spelling.length > 0 ? infer_string_index_find(&self->index, spelling) : -1;
        if (token >= 0)
            return token;
    }
    return -1;
}

enum {
    MAX_LISTED = 32
};

/* The ids that a field such as `eos_token_id` holds, alone or in a list, in all configurations. */
static size_t numbered_tokens(infer_token out[MAX_LISTED], const importer *self, const char *field) {
    const json_t *sources[] = {self->config, json_object_get(self->config, "text_config"),
                               self->generation_config};
    size_t n_found = 0;
    for (size_t i = 0; i < COUNT(sources); i++) {
        const json_t *value = json_object_get(sources[i], field);
        for (size_t j = 0; j < (json_is_array(value) ? json_array_size(value) : 1) && n_found < MAX_LISTED;
             j++) {
            out[n_found] = to_id(json_is_array(value) ? json_array_get(value, j) : value, self->n_tokens);
            n_found += out[n_found] >= 0;
        }
    }
    return n_found;
}

static infer_token find_token(const importer *self, const char *name_field, const char *id_field) {
    infer_token token = named_token(self, name_field), listed[MAX_LISTED];
    return token < 0 && numbered_tokens(listed, self, id_field) > 0 ? listed[0] : token;
}

static void set_token(importer *self, const char *key, infer_token token) {
    if (token >= 0)
        infer_gguf_set_u32(self->writer, key, (uint32_t)token);
}

/* The post-processor that says which tokens surround a text, or NULL. It has a template, or else BERT's or
 * RoBERTa's fixed form. */
static const json_t *find_frame(const json_t *processor) {
    const json_t *list = json_object_get(processor, "processors");
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *frame = find_frame(json_array_get(list, i));
        if (frame)
            return frame;
    }
    return json_object_get(processor, "single") || json_object_get(processor, "cls") ? processor : NULL;
}

/* Those of one item of the frame's template. NULL for the item that stands for the text. */
static const json_t *framing_ids(const json_t *frame, size_t index) {
    const json_t *item = json_array_get(json_object_get(frame, "single"), index);
    str name = json_text(json_object_get(json_object_get(item, "SpecialToken"), "id"));
    return json_object_get(json_object_get(json_object_get(frame, "special_tokens"), name.data), "ids");
}

static size_t count_framing_ids(const json_t *frame) {
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(json_object_get(frame, "single")); i++)
        count += json_array_size(framing_ids(frame, i));
    return count;
}

/* The token that the frame puts at one end of a text, or -1. */
static infer_token framing_token(const importer *self, const json_t *frame, bool at_end) {
    const json_t *items = json_object_get(frame, "single");
    if (!items) /* [spelling, id] */
        return to_id(json_array_get(json_object_get(frame, at_end ? "sep" : "cls"), 1), self->n_tokens);
    const json_t *ids = framing_ids(frame, at_end ? json_array_size(items) - 1 : 0);
    return to_id(json_array_get(ids, 0), self->n_tokens);
}

/* GGUF has two more keys for tokens that end a reply. They go to those that spelling does not give away. */
static void set_further_ends(importer *self, infer_token eos) {
    infer_token eot = named_token(self, "eot_token"), eom = named_token(self, "eom_token"), ends[MAX_LISTED];
    size_t n_ends = numbered_tokens(ends, self, "eos_token_id");
    for (size_t i = 0; i < n_ends && (eot < 0 || eom < 0); i++)
        if (ends[i] != eos && ends[i] != eot && ends[i] != eom &&
            !infer_is_end_spelling(self->spellings[ends[i]]))
            *(eot < 0 ? &eot : &eom) = ends[i];
    set_token(self, "tokenizer.ggml.eot_token_id", eot);
    set_token(self, "tokenizer.ggml.eom_token_id", eom);
}

/* What BERT needs besides. Its [SEP] also serves as EOS, which is all that stands between two texts. */
static infer_status set_wordpiece_keys(importer *self, infer_token first, infer_token last,
                                       infer_token unknown) {
    if (first < 0 || last < 0)
        return FAIL(self->error, INFER_ERROR_UNSUPPORTED,
                    "WordPiece needs a post-processor that puts [CLS] and [SEP] around a text");
    if (unknown < 0)
        return FAIL(self->error, INFER_ERROR_FORMAT, "model.unk_token is not in the vocabulary");
    self->types[first] = self->types[last] = TOKEN_CONTROL;
    set_token(self, "tokenizer.ggml.seperator_token_id", last);
    set_token(self, "tokenizer.ggml.mask_token_id", named_token(self, "mask_token"));
    infer_gguf_set_bool(self->writer, "tokenizer.ggml.add_sep_token", false);
    infer_gguf_set_bool(self->writer, "tokenizer.ggml.normalizer.lowercase", self->pipeline.lowercases);
    infer_gguf_set_bool(self->writer, "tokenizer.ggml.normalizer.strip_accents",
                        self->pipeline.strips_accents);
    return INFER_OK;
}

static infer_status convert_special_ids(importer *self) {
    const json_t *frame = find_frame(json_object_get(self->tokenizer, "post_processor"));
    infer_token first = framing_token(self, frame, false), last = framing_token(self, frame, true);
    if (count_framing_ids(frame) > (size_t)(first >= 0) + (last >= 0))
        return FAIL(self->error, INFER_ERROR_UNSUPPORTED,
                    "the post-processor adds more than GGUF can, which is one token of the vocabulary at "
                    "each end of a text");
    infer_token bos = first >= 0 ? first : find_token(self, "bos_token", "bos_token_id");
    infer_token eos = last >= 0 ? last : find_token(self, "eos_token", "eos_token_id");
    infer_token unknown = named_token(self, "unk_token");
    bool adds_bos =
        frame ? first >= 0 : json_is_true(json_object_get(self->tokenizer_config, "add_bos_token"));
    bool adds_eos =
        frame ? last >= 0 : json_is_true(json_object_get(self->tokenizer_config, "add_eos_token"));

    set_token(self, "tokenizer.ggml.bos_token_id", bos);
    set_token(self, "tokenizer.ggml.eos_token_id", eos);
    set_further_ends(self, eos);
    set_token(self, "tokenizer.ggml.unknown_token_id", unknown);
    set_token(self, "tokenizer.ggml.padding_token_id", find_token(self, "pad_token", "pad_token_id"));
    infer_gguf_set_bool(self->writer, "tokenizer.ggml.add_bos_token", adds_bos && bos >= 0);
    infer_gguf_set_bool(self->writer, "tokenizer.ggml.add_eos_token", adds_eos && eos >= 0);

    /* transformers makes the tokens that it is given by name special, whatever tokenizer.json says. */
    const infer_token named[] = {named_token(self, "bos_token"), named_token(self, "eos_token")};
    for (size_t i = 0; i < COUNT(named); i++)
        if (named[i] >= 0)
            self->types[named[i]] = TOKEN_CONTROL;
    if (unknown >= 0 && self->pipeline.model != TEXT_BYTE_BPE && unknown != bos && unknown != eos)
        self->types[unknown] = TOKEN_UNKNOWN;
    return self->pipeline.model == TEXT_WORDPIECE ? set_wordpiece_keys(self, first, last, unknown) : INFER_OK;
}

/* From the checkpoint's spelling of a token to GGUF's. */
static infer_status respell(importer *self, str *spelling, token_type type) {
    /* A user-defined token is looked for in the text as it is, before spaces become marks. */
    if (self->pipeline.model == TEXT_PIECE_BPE && type == TOKEN_USER_DEFINED)
        return replace_all(spelling, self, SPACE_MARK, ' ');
    if (self->pipeline.model != TEXT_WORDPIECE || type != TOKEN_NORMAL)
        return INFER_OK;
    str prefix = str_from(WORD_CONTINUES);
    if (spelling->length <= prefix.length || !str_starts_with(*spelling, prefix))
        return join(spelling, self, str_from(SPACE_MARK), "", *spelling);
    *spelling = (str){spelling->data + prefix.length, spelling->length - prefix.length};
    return INFER_OK;
}

static void set_model_keys(importer *self) {
    static const char *const names[] = {
        [TEXT_BYTE_BPE] = "gpt2", [TEXT_PIECE_BPE] = "gemma4", [TEXT_WORDPIECE] = "bert"};
    const text_pipeline *pipeline = &self->pipeline;
    infer_gguf_set_string(self->writer, "tokenizer.ggml.model",
                          str_from(is_scored(self) ? "llama" : names[pipeline->model]));
    infer_gguf_set_string(self->writer, "tokenizer.ggml.pre", str_from(pipeline->pre));
    infer_gguf_set_bool(self->writer, "tokenizer.ggml.add_space_prefix", pipeline->adds_space_prefix);
}

/* sentence-transformers may lower a text before the tokenizer sees it. That strips no accents. */
static infer_status add_lowering(importer *self) {
    if (!json_is_true(json_object_get(self->sentence_config, "do_lower_case")))
        return INFER_OK;
    if (self->pipeline.model != TEXT_WORDPIECE)
        return FAIL(self->error, INFER_ERROR_UNSUPPORTED,
                    "only WordPiece can follow the do_lower_case of sentence_bert_config.json; "
                    "set it to false, and lower the texts yourself");
    self->pipeline.lowercases = true;
    return INFER_OK;
}

static infer_status convert_tokenizer(importer *self, int32_t n_rows) {
    json_t *added;
    TRY(infer_import_pipeline(&self->pipeline, self->tokenizer, self->error));
    TRY(add_lowering(self));
    TRY(unite_added_tokens(&added, self));
    TRY(count_tokens(self, added, n_rows));
    size_t n_tokens = (size_t)self->n_tokens;
    self->spellings = infer_arena_alloc(&self->memory, n_tokens, sizeof *self->spellings);
    self->types = infer_arena_alloc(&self->memory, n_tokens, sizeof *self->types);
    self->scores = infer_arena_alloc(&self->memory, n_tokens, sizeof *self->scores);
    if (!self->spellings || !self->types || !self->scores)
        return FAIL_MEMORY(self->error, "the vocabulary");

    TRY(read_spellings(self, added));
    set_model_keys(self);
    if (self->pipeline.model != TEXT_WORDPIECE)
        TRY(convert_merges(self));
    assign_added_types(self, added);
    TRY(convert_special_ids(self));

    for (size_t i = 0; i < n_tokens; i++)
        TRY(respell(self, &self->spellings[i], (token_type)self->types[i]));
    infer_gguf_set_array(self->writer, "tokenizer.ggml.tokens", GGUF_STRING, self->spellings, n_tokens);
    infer_gguf_set_array(self->writer, "tokenizer.ggml.token_type", GGUF_I32, self->types, n_tokens);
    return INFER_OK;
}

static infer_status import(importer *self, const char *folder, int32_t n_rows) {
    infer_error *error = self->error;
    TRY(infer_json_file_load(&self->tokenizer_config, folder, "tokenizer_config.json", FILE_OPTIONAL, error));
    const char *name;
    TRY(infer_import_tokenizer_file(&self->tokenizer, &name, folder, self->tokenizer_config, error));
    TRY(infer_json_file_load(&self->special_tokens, folder, "special_tokens_map.json", FILE_OPTIONAL, error));
    TRY(infer_json_file_load(&self->generation_config, folder, "generation_config.json", FILE_OPTIONAL,
                             error));
    TRY(infer_json_file_load(&self->config, folder, "config.json", FILE_OPTIONAL, error));
    TRY(infer_json_file_load(&self->sentence_config, folder, "sentence_bert_config.json", FILE_OPTIONAL,
                             error));

    infer_status status = convert_tokenizer(self, n_rows);
    if (status != INFER_OK) {
        infer_error_prefix(error, "%s/%s", folder, name);
        return status;
    }
    TRY(infer_import_chat_templates(self->writer, folder, self->tokenizer_config, error));
    return infer_gguf_writer_status(self->writer, error);
}

infer_status infer_import_vocab(gguf_writer *writer, const char *folder, int32_t n_rows, infer_error *error) {
    importer self = {.writer = writer, .error = error};
    infer_status status = import(&self, folder, n_rows);
    json_decref(self.tokenizer);
    json_decref(self.tokenizer_config);
    json_decref(self.special_tokens);
    json_decref(self.generation_config);
    json_decref(self.config);
    json_decref(self.sentence_config);
    infer_arena_release(&self.memory);
    return status;
}
