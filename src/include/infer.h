/* libinfer: runs language models from GGUF files.
 *
 * A model holds weights and a tokenizer. It is immutable once loaded, so any number of threads may share it.
 * An engine holds the requests in flight and their caches; one thread at a time may use it. The host owns
 * the loop: it submits requests, calls infer_engine_step and reads the events. infer_generate does all of
 * that for one prompt, as infer_embed and infer_rerank do for a list of texts.
 *
 * Conventions
 * - The library never aborts, exits or prints. A call that can fail returns a status and, if it has failed
 *   and `error` is not NULL, leaves one line there that names the cause.
 * - An object returned through `out` is the caller's to free. On failure `*out` is NULL. The free functions
 *   accept NULL. Pointers from getters are borrowed. Inputs are copied unless their comment says otherwise.
 * - Callbacks run on the thread that called the library, and must return, without throwing or jumping out.
 * - The host's floating-point mode changes no result, and is as it was when a call returns. Callbacks
 *   may run in the default mode.
 * - A count of threads may be lowered to what can run at once.
 * - On a processor with AMX, loading a model asks Linux for that unit, for the whole process and for good.
 *   From then on, sigaltstack needs sysconf(_SC_MINSIGSTKSZ) bytes. An `isa` of "avx512" avoids this.
 * - Text is UTF-8. With a length, which is in bytes, it need not end in NUL; without one it does.
 *
 * Later versions keep what is here working, and only add to it. docs/api.md has the promise in full.
 * - A struct that starts with `size` may grow at its end. The others are final.
 * - In one that the host fills, `size` is its sizeof, or the offset of a field to stop before, if that is a
 *   multiple of 8. Zero means default in every other field, and a NULL pointer to options means all defaults.
 *   A default that decides only speed or memory may be retuned.
 * - In one that the library owns, `size` tells a host with a newer header which fields are there.
 * - `reserved` fields, and `flags` that have no constants yet, must be 0. A field, flag or constant that the
 *   library in use does not know is refused with INFER_ERROR_UNSUPPORTED. An unknown name in a string, or a
 *   number out of range, is INFER_ERROR_ARGUMENT.
 * - The INFER_MAX_* stay as they are, though a later library may accept more.
 * - The library may give new constants. Take an unknown status as a failure and an unknown finish reason as
 *   an end, and pass over an event or a delta of an unknown kind. */
#ifndef INFER_H
#define INFER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define INFER_API __attribute__((visibility("default")))
#else
#define INFER_API
#endif

#define INFER_VERSION        "1.0.0"
#define INFER_VERSION_NUMBER 1000000 /* major * 1000000 + minor * 1000 + patch */

/* The version of the library in use, which may differ from the header's. */
INFER_API const char *infer_version(void);
INFER_API int32_t infer_version_number(void);

/* ---- Errors and hooks ---- */

typedef int32_t infer_status;
enum {
    INFER_OK = 0,
    INFER_ERROR_ARGUMENT = 1,    /* the caller passed something invalid */
    INFER_ERROR_MEMORY = 2,      /* an allocation failed, or a memory limit is too small */
    INFER_ERROR_IO = 3,          /* a file could not be opened, read or written */
    INFER_ERROR_FORMAT = 4,      /* a file is damaged, or is not what it should be */
    INFER_ERROR_UNSUPPORTED = 5, /* valid input that this version cannot run */
    INFER_ERROR_CONTEXT = 6,     /* the prompt is longer than the context */
    INFER_ERROR_TEMPLATE = 7,    /* the chat template is faulty, or refused the messages */
    INFER_ERROR_CANCELLED = 8,   /* a callback asked to stop */
    INFER_ERROR_DEVICE = 9       /* a GPU failed, one that was named cannot be used, or a rank was lost */
};

typedef struct infer_error {
    infer_status status;
    char message[508]; /* one line for people to read, which may change between versions */
} infer_error;

/* Serves the library's allocations. It is called on the threads that call the library, several at once if
 * they share a model, and never on its workers. What `user` points to must outlive the model. */
typedef struct infer_allocator {
    /* `size` is not 0 and `alignment` is a power of two. Returns NULL on failure. */
    void *(*allocate)(void *user, size_t size, size_t alignment);
    void (*release)(void *user, void *memory);
    void *user;
} infer_allocator;

typedef int32_t infer_log_level;
enum {
    INFER_LOG_INFO = 0,
    INFER_LOG_WARNING = 1
};

typedef void infer_log_fn(void *user, infer_log_level level, const char *message);

/* `fraction` rises from 0 to 1. Return nonzero to stop the call with INFER_ERROR_CANCELLED. */
typedef int infer_progress_fn(void *user, float fraction);

/* ---- Models ---- */

typedef struct infer_model infer_model;
typedef struct infer_cluster infer_cluster;
typedef int32_t infer_token;

enum {
    INFER_MODEL_VOCABULARY_ONLY = 1 << 0, /* load the tokenizer and template, but no weights */
    INFER_MODEL_NO_REPACK = 1 << 1,       /* run from the file's layout: same results, slower, no copy */
    INFER_MODEL_NO_MMAP = 1 << 2,         /* read the file instead of mapping it */
    INFER_MODEL_MLOCK = 1 << 3            /* keep the weights out of swap; a refusal is a logged warning */
};

#define INFER_ALL_LAYERS INT32_MAX

/* What a model computes. It is chosen at loading, which leaves out the weights that only the others need. */
typedef int32_t infer_output;
enum {
    INFER_OUTPUT_DEFAULT = 0,    /* what the file was made for */
    INFER_OUTPUT_LOGITS = 1,     /* for generating */
    INFER_OUTPUT_EMBEDDINGS = 2, /* the last hidden states, which every model has */
    INFER_OUTPUT_SCORES = 3      /* of a reranker's classifier */
};

/* How the states of a text's tokens become its embedding. */
typedef int32_t infer_pooling;
enum {
    INFER_POOLING_DEFAULT = 0, /* the model's */
    INFER_POOLING_MEAN = 1,
    INFER_POOLING_FIRST = 2, /* also known as CLS */
    INFER_POOLING_LAST = 3,
    INFER_POOLING_RANK = 4, /* the classifier's outputs; the one choice under INFER_OUTPUT_SCORES */
    INFER_POOLING_NONE = 5  /* a row for each token */
};

typedef struct infer_model_options {
    size_t size;
    const infer_allocator *allocator; /* for the model and all that is made from it; NULL: the system's */
    infer_log_fn *log;                /* may be called for as long as the model lives */
    infer_progress_fn *progress;      /* called during infer_model_load */
    void *user;                       /* passed to both callbacks */
    const char *isa;                  /* highest CPU kernel layer, such as "generic"; NULL: the best here */
    const char *const *overrides;     /* metadata as "KEY=TYPE:VALUE"; TYPE is int, float, bool or str */
    size_t n_overrides;
    uint32_t flags;      /* INFER_MODEL_* */
    infer_output output; /* loading fails if the model cannot give it */
    /* The most tokens in one request, reply included. 0: as the model was trained, but lowered, to no less
     * than 8192, where that lets more layers fit on the GPUs. */
    int32_t context_length;
    int32_t n_threads; /* for loading, and the default of its engines; 0: one per core */
    /* Lossy: the share of each dense MLP's neurons, from 0 to 1, that a token after its request's context
     * skips. docs/sparsity.md prices it. */
    float mlp_sparsity;
    uint32_t reserved;

    /* Placement. By default the GPUs take as many of the last layers as fit beside one request's cache and
     * one engine's buffers, and the CPU takes the rest. Without a GPU, the counts are ignored. */
    int32_t n_gpu_layers;        /* exactly so many, with the output as one, or INFER_ALL_LAYERS */
    int32_t n_cpu_expert_layers; /* the first so many keep their experts on the CPU, or INFER_ALL_LAYERS */
    const char *devices;         /* the GPUs to use, such as "CUDA0,CUDA2", or "none"; NULL: all that work */
    const struct infer_engine_options *engine_options; /* of the engine to leave room for */
    /* On rank 0: the ranks over whose CPUs the model is spread, or NULL. It must outlive the model. */
    infer_cluster *cluster;
} infer_model_options;

/* Loads a GGUF file; for a split model, name the first part. The file must not change while the model
 * lives. Fails with INFER_ERROR_MEMORY if the placement that was asked for does not fit. */
INFER_API infer_status infer_model_load(infer_model **out, const char *path,
                                        const infer_model_options *options, infer_error *error);

/* Refuses values and combinations, in the options and their engine_options, that suit no model. It opens no
 * file or device, so a host can ask before it fetches one. `isa` and `overrides` are left to loading. */
INFER_API infer_status infer_model_check_options(const infer_model_options *options, infer_error *error);

/* Free the model's engines, prompts, reply parsers, grammars and adapters first. */
INFER_API void infer_model_free(infer_model *model);

/* With INFER_MODEL_VOCABULARY_ONLY, what describes the weights is zero or empty. */
typedef struct infer_model_info {
    size_t size;
    const char *name;          /* never NULL, but may be empty */
    const char *architecture;  /* as the file names it, such as "llama" */
    const char *chat_template; /* NULL if the file has none */
    const char *kernel_layer;  /* the CPU layer in use, such as "avx2" */
    const char *placement;     /* one line for people to read, that says what runs where */
    uint64_t n_parameters;
    uint64_t weight_bytes; /* of all tensors, as the file stores them */
    int32_t n_vocab;       /* tokens in the vocabulary, and values in a row of logits */
    int32_t n_layers;
    int32_t n_gpu_layers;   /* up to n_layers + 1, for the output */
    int32_t context_length; /* the limit in force */
    int32_t trained_context_length;
    int32_t n_threads;
    infer_token bos_token; /* -1 if there is none */
    infer_token eos_token; /* likewise */
    int32_t adds_bos;      /* nonzero if text is to start with bos_token */
    infer_output output;   /* never INFER_OUTPUT_DEFAULT */
    int32_t output_width;  /* the values in a row of logits, in an embedding, or from the classifier */
    /* RANK for scores, or else the file's. If it names none, MEAN for a bidirectional model and LAST for the
     * rest. */
    infer_pooling pooling;
    int32_t is_bidirectional; /* nonzero if tokens see later ones too, so that a text must fit in one step */
    int32_t n_token_types;    /* above 1 if the model marks the tokens of a pair's second text */
} infer_model_info;

/* Valid as long as the model. */
INFER_API const infer_model_info *infer_model_get_info(const infer_model *model);

/* The texts are for people to read, and all but the name may change between versions. */
typedef struct infer_device_info {
    size_t size;
    const char *name;        /* "CPU", "CUDA0" */
    const char *description; /* the CPU's kernel layer, or the GPU's model */
    const char *work;        /* such as "layers 8-31, output"; empty if it has none */
    uint64_t weight_bytes;   /* that it holds, besides those that the CPU reads from the file */
    int32_t first_layer, n_layers;
} infer_device_info;

/* The CPU, then each GPU that the model uses; NULL past the last. Valid as long as the model. */
INFER_API const infer_device_info *infer_model_get_device(const infer_model *model, size_t index);

/* The bytes that a token stands for, which may be part of a character; a control token gives its spelling.
 * Valid as long as the model. Returns NULL for a token outside the vocabulary. */
INFER_API const char *infer_token_text(size_t *length, const infer_model *model, infer_token token);

/* ---- Clusters: one model across the processes of an MPI job. docs/mpi.md has the details. ----
 *
 * Every rank joins. Rank 0 names the cluster in infer_model_options, for one model at a time, and then uses
 * that model like any other and to the same bits; steps from several threads take turns. The other ranks
 * follow. What a device or an adapter is said to hold is rank 0's share, while the bytes of caches are those
 * of all ranks. Once a rank is lost, all that needs the cluster fails with INFER_ERROR_DEVICE. The host
 * should then end the process with a failure and without a further call to MPI, so that the launcher ends the
 * job. */

typedef struct infer_cluster_options {
    size_t size;
    const infer_allocator *allocator; /* NULL: the system's */
    /* The address of an MPI_Comm, of the MPI that the plug-in was built for. Joining duplicates it. NULL:
     * MPI_COMM_WORLD. */
    const void *communicator;
    double timeout_seconds; /* a rank that owes an answer for so long is lost; 0: 60; INFINITY: never */
} infer_cluster_options;

/* Waits for all ranks of the communicator. Fails with INFER_ERROR_UNSUPPORTED without the MPI plug-in, or if
 * the ranks run different versions. Unless the host has initialized MPI, this does so, and infer_cluster_free
 * finalizes it, so the process can join only once; MPI itself ends the process if it cannot start. A cluster
 * calls MPI on the threads that call the library, one at a time, which beyond the main one needs
 * MPI_THREAD_SERIALIZED. */
INFER_API infer_status infer_cluster_join(infer_cluster **out, const infer_cluster_options *options,
                                          infer_error *error);

/* Free its model first. It may wait for the other ranks to free theirs. */
INFER_API void infer_cluster_free(infer_cluster *cluster);

typedef struct infer_cluster_info {
    size_t size;
    int32_t rank, n_ranks;
} infer_cluster_info;

/* Valid as long as the cluster. */
INFER_API const infer_cluster_info *infer_cluster_get_info(const infer_cluster *cluster);

/* On any rank but 0: works for rank 0, until that frees the cluster. Between rank 0's calls it waits without
 * a timeout. Whenever rank 0 loads a model, this loads its share from `path`, which must hold the same file;
 * a failure of that is reported to rank 0. The options are this rank's own and name no cluster, but
 * context_length, mlp_sparsity and output are replaced by rank 0's. */
INFER_API infer_status infer_cluster_follow(infer_cluster *cluster, const char *path,
                                            const infer_model_options *options, infer_error *error);

/* ---- Prompts: text and the tokens that it becomes. Any thread may make and read them. ---- */

typedef struct infer_prompt infer_prompt;

enum {
    INFER_TEXT_NO_BOS = 1 << 0,        /* omit the BOS and EOS tokens that the vocabulary would add */
    INFER_TEXT_PARSE_CONTROL = 1 << 1, /* a control token spelled in the text becomes that token */
    INFER_TEXT_TRUNCATE = 1 << 2,      /* drop what the context cannot hold, but keep a closing EOS */
    INFER_TEXT_MUST_FIT = 1 << 3       /* or fail with INFER_ERROR_CONTEXT, without reading to the end */
};

/* Tokenizes text as it is, without a template. Invalid UTF-8 is accepted. */
INFER_API infer_status infer_prompt_from_text(infer_prompt **out, const infer_model *model, const char *text,
                                              size_t length, uint32_t flags, infer_error *error);

/* Detokenizes. The text spells control tokens, lacks the spaces that tokenizing would add, and may be invalid
 * UTF-8. A token outside the vocabulary is INFER_ERROR_ARGUMENT. */
INFER_API infer_status infer_prompt_from_tokens(infer_prompt **out, const infer_model *model,
                                                const infer_token *tokens, size_t n_tokens, uint32_t flags,
                                                infer_error *error);

/* Joins a query and a document for a reranker: by the file's rerank template, or else by the vocabulary's
 * separators. INFER_TEXT_TRUNCATE cuts the end of what fills a template, and otherwise the longer text. */
INFER_API infer_status infer_prompt_from_pair(infer_prompt **out, const infer_model *model, const char *query,
                                              size_t query_length, const char *document,
                                              size_t document_length, uint32_t flags, infer_error *error);

/* A message of plain text. One with more, such as tool calls, goes in request_json. */
typedef struct infer_message {
    const char *role; /* "system", "user", "assistant" */
    const char *content;
    size_t content_length;
} infer_message;

enum {
    INFER_CHAT_NO_GENERATION_PROMPT = 1 << 0, /* do not open the assistant's turn at the end */
    /* Read request_json as a server does: check `tools`, `tool_choice`, `parallel_tool_calls` and
     * `response_format`, keep them for the reply's grammar and parser, and rewrite the messages into the
     * forms that the template knows. Without it, the text is what transformers renders. */
    INFER_CHAT_OPENAI = 1 << 1,
    INFER_CHAT_MUST_FIT = 1 << 2 /* as INFER_TEXT_MUST_FIT */
};

typedef struct infer_chat {
    size_t size;
    /* An OpenAI-style JSON object, or NULL: `messages`, `tools` and `chat_template_kwargs`. */
    const char *request_json;
    size_t request_json_length;
    const infer_message *messages; /* these follow the messages of request_json */
    size_t n_messages;
    const char *variables_json; /* a JSON object of further template variables, or NULL */
    size_t variables_json_length;
    const char *template_source; /* Jinja; NULL: the model's template, or ChatML if it has none */
    size_t template_source_length;
    int64_t unix_time; /* what the template sees as now; 0: the clock */
    uint32_t flags;    /* INFER_CHAT_* */
    uint32_t reserved;
} infer_chat;

/* Renders a conversation and tokenizes it. Only the template can produce control tokens: one that is spelled
 * inside a message stays plain text. */
INFER_API infer_status infer_prompt_from_chat(infer_prompt **out, const infer_model *model,
                                              const infer_chat *chat, infer_error *error);

/* Both are valid as long as the prompt. The text is followed by a NUL. */
INFER_API const infer_token *infer_prompt_tokens(size_t *n_tokens, const infer_prompt *prompt);
INFER_API const char *infer_prompt_text(size_t *length, const infer_prompt *prompt);

INFER_API void infer_prompt_free(infer_prompt *prompt);

/* ---- Grammars: the replies that a request may give. docs/grammars.md has the notations and limits. ---- */

/* Immutable, and made for one model. Any thread may make one, and any number of requests, engines and threads
 * may share it. */
typedef struct infer_grammar infer_grammar;

/* From GBNF, whose rule `root` is the whole reply. A fault is INFER_ERROR_ARGUMENT, with its line and column,
 * and so is a grammar that nothing satisfies. One that is too large is INFER_ERROR_UNSUPPORTED. */
INFER_API infer_status infer_grammar_from_gbnf(infer_grammar **out, const infer_model *model,
                                               const char *text, size_t length, uint32_t flags,
                                               infer_error *error);

/* Likewise from a JSON Schema, under which the reply is then valid. A keyword that cannot be enforced is
 * INFER_ERROR_UNSUPPORTED, with its name and path. */
INFER_API infer_status infer_grammar_from_json_schema(infer_grammar **out, const infer_model *model,
                                                      const char *text, size_t length, uint32_t flags,
                                                      infer_error *error);

/* For the reply to a prompt that was made with INFER_CHAT_OPENAI: free reasoning, if the model reasons, and
 * then the calls or the answer that the request allows. If it allows anything, this succeeds and `*out` is
 * NULL. docs/tool-calls.md says which schemas are INFER_ERROR_UNSUPPORTED. */
INFER_API infer_status infer_grammar_from_chat(infer_grammar **out, const infer_prompt *prompt,
                                               infer_error *error);

/* Any thread may call it, even while requests use the grammar: they keep it alive until they are over. */
INFER_API void infer_grammar_free(infer_grammar *grammar);

/* ---- Adapters: LoRA weights that a request adds to the model's. docs/adapters.md has the details. ---- */

/* Immutable, and loaded for one model. Any thread may load one, and any number of requests, engines and
 * threads may share it. */
typedef struct infer_adapter infer_adapter;

/* Loads a GGUF adapter onto the model's devices; the file is not needed afterwards. One that does not suit
 * the model is INFER_ERROR_FORMAT, and one that changes what cannot be adapted INFER_ERROR_UNSUPPORTED. */
INFER_API infer_status infer_adapter_load(infer_adapter **out, const infer_model *model, const char *path,
                                          uint32_t flags, infer_error *error);

/* Likewise from the bytes of such a file. */
INFER_API infer_status infer_adapter_from_memory(infer_adapter **out, const infer_model *model,
                                                 const void *bytes, size_t n_bytes, uint32_t flags,
                                                 infer_error *error);

/* Any thread may call it, even while requests use the adapter: they keep it alive until they are over. */
INFER_API void infer_adapter_free(infer_adapter *adapter);

typedef struct infer_adapter_info {
    size_t size;
    const char *name; /* never NULL, but may be empty */
    uint64_t n_parameters;
    uint64_t weight_bytes; /* that it holds, on all devices */
    int32_t rank;          /* the highest */
    int32_t n_matrices;    /* that it adapts */
} infer_adapter_info;

/* Valid as long as the adapter. */
INFER_API const infer_adapter_info *infer_adapter_get_info(const infer_adapter *adapter);

/* The adapters of a request add up, to the same bits in any order. */
typedef struct infer_scaled_adapter {
    const infer_adapter *adapter;
    float scale; /* 1: as it was trained; 0: off */
    uint32_t reserved;
} infer_scaled_adapter;

/* The limits for one request, on the adapters that are not off. Each rank counts as a multiple of 16. */
#define INFER_MAX_ADAPTERS   8
#define INFER_MAX_TOTAL_RANK 512

/* ---- Sampling ---- */

typedef struct infer_logit_bias {
    infer_token token;
    float bias; /* added to its logit; -INFINITY bans it */
} infer_logit_bias;

/* The stages run in this order: biases, penalties, the request's grammar, top-k, top-p, min-p, temperature.
 * Zero turns a stage off, so a zeroed struct is greedy. The same seed and logits give the same tokens. */
typedef struct infer_sampling {
    size_t size;
    uint64_t seed;
    float temperature;       /* 0: always the likeliest token */
    int32_t top_k;           /* keep this many tokens */
    float top_p;             /* keep the fewest tokens that together reach this probability */
    float min_p;             /* keep tokens at least this share as likely as the best */
    float repeat_penalty;    /* divides the positive logits of recent tokens and multiplies negative ones */
    float presence_penalty;  /* subtracted once from each recent token */
    float frequency_penalty; /* subtracted for each recent occurrence */
    int32_t penalty_window;  /* how many tokens are recent, the prompt's included; 0: 64; -1: all */
    const infer_logit_bias *logit_biases; /* those of one token add up */
    size_t n_logit_biases;
    /* If not 0, presence and frequency count every token from this position on, recent or not, and none
     * before it. The prompt's length makes them OpenAI's. */
    size_t counted_from;
} infer_sampling;

/* Fills `out`, whose size must be set, with what the model's file recommends, or else temperature 0.8,
 * top-k 40, top-p 0.95 and min-p 0.05. The seed is 0. */
INFER_API infer_status infer_model_default_sampling(infer_sampling *out, const infer_model *model,
                                                    infer_error *error);

/* ---- Engines ---- */

typedef struct infer_engine infer_engine;
typedef uint64_t infer_request_id; /* never 0, and never reused by an engine */

typedef int32_t infer_cache_type;
enum {
    INFER_CACHE_F16 = 0,
    INFER_CACHE_Q8_0 = 1,
    INFER_CACHE_Q4_0 = 2
};

enum {
    /* Requests may outgrow the context. The cache is held to budget_tokens, or else to the context, and
     * positions are renumbered. */
    INFER_ENGINE_ENDLESS = 1 << 0,
    INFER_ENGINE_DRAFT_NGRAMS = 1 << 1 /* guess that a request's text repeats itself; see draft_model */
};

typedef struct infer_engine_options {
    size_t size;
    uint64_t max_cache_bytes; /* beyond it, requests wait or are recomputed later; 0: no limit */
    int32_t n_threads;        /* 0: the model's */
    /* Bounds the work of one step, and is lowered if memory is short. 0: 512, or a bidirectional model's
     * context if that is more. */
    int32_t max_step_tokens;
    int32_t max_running; /* requests that advance together, while the rest wait; 0: 32 */
    /* 8 may round the inputs of quantized and BF16 weights to that width. 16 rounds none on the CPU, and to
     * half floats on a GPU. 4 applies to W4A4 and Q4_0 weights, and is 8 for the rest. 0: 4 for W4A4 and 8
     * for W4A8; for the rest, 8 on the CPU and 16 on a GPU. */
    int32_t activation_bits;
    /* The most that caches may hold only for later requests' sake, besides a few snapshots of running ones.
     * It is enforced while a request runs, so 1 keeps a cache just until the next one starts. 0: 1 GiB. */
    uint64_t max_reuse_bytes;

    /* The lossy options, which docs/long-context.md prices. All but the types act on full attention alone. */
    infer_cache_type key_type, value_type; /* for quantized keys, creation runs 128 tokens */
    /* "auto", "window", "sepllm", "fastgen", "compactor", "kvcompose" or "random". It needs one of the
     * budgets. NULL: "auto" if there is a budget, but "window" for endless streams. */
    const char *eviction_policy;
    int32_t budget_tokens;    /* a cap on the mean of a request's heads that holds at all times; 64 or more */
    float budget_share;       /* of a request's context, which is evicted once, when it has been read */
    float attention_sparsity; /* the share of the cache that each token after the context skips */
    uint32_t flags;           /* INFER_ENGINE_* */

    /* Speculative decoding, in docs/speculation.md. A step also checks guesses at a request's next tokens,
     * and so may give it several. It changes no logits on the CPU, and no rule of sampling.
     *
     * A smaller model to guess with, or NULL. It must outlive the engine, and have the same vocabulary but
     * for its very end, or creation fails with INFER_ERROR_UNSUPPORTED. */
    const infer_model *draft_model;
    uint64_t max_draft_cache_bytes; /* for that model's own cache; 0: as much again as max_cache_bytes */
    int32_t max_draft_tokens;       /* for one request in one step, and lowered to 32; 0: 15 */
    /* What one more token adds to the time of a step, as a share from 0 to 1 of a step with a single token.
     * The lower it is, the bolder the drafts. 0: an estimate from the model and its placement. */
    float draft_token_cost;
} infer_engine_options;

/* On the CPU, logits depend on the library's version, the model, its kernel layer, a request's adapters,
 * activation_bits and the lossy options. They do not depend on the other options, on what else the engine is
 * running, or on what it has cached. On a GPU their last bits do. The same calls then give the same bits
 * under the same placement and step size. Both follow the free GPU memory, unless n_gpu_layers and
 * context_length are set and one GPU has room for them.
 *
 * The same holds for embeddings and scores. Drafts need a model that gives logits, and the lossy options one
 * that is not bidirectional; otherwise creation fails with INFER_ERROR_UNSUPPORTED.
 *
 * The model must outlive the engine. */
INFER_API infer_status infer_engine_create(infer_engine **out, const infer_model *model,
                                           const infer_engine_options *options, infer_error *error);

/* Drops any requests that are still in flight. */
INFER_API void infer_engine_free(infer_engine *engine);

enum {
    INFER_REQUEST_PROMPT_ONLY = 1 << 0,   /* read the prompt and generate nothing */
    INFER_REQUEST_PROMPT_LOGITS = 1 << 1, /* INFER_EVENT_PROMPT from first_prompt_event on, with logits */
    INFER_REQUEST_LOGPROBS = 1 << 2,      /* fill in `logprob` and `top` of each event */
    INFER_REQUEST_IGNORE_EOS = 1 << 3,    /* go on past end-of-generation tokens */
    INFER_REQUEST_SHOW_CONTROL = 1 << 4,  /* spell control tokens in the text */
    INFER_REQUEST_NO_REUSE = 1 << 5,      /* compute the whole prompt even if its start is cached */
    INFER_REQUEST_LOGITS = 1 << 6         /* fill in `logits` of each event, which costs a GPU a copy */
};

#define INFER_MAX_TOP_LOGPROBS 32

typedef struct infer_request {
    size_t size;
    const infer_token *tokens; /* the prompt: at least one token */
    size_t n_tokens;
    const infer_sampling *sampling; /* NULL: infer_model_default_sampling */
    const char *const *stops;       /* the reply ends before the first of these strings */
    size_t n_stops;
    void *user;                 /* comes back in each event */
    uint32_t flags;             /* INFER_REQUEST_* */
    int32_t max_tokens;         /* to generate; 0: until the model stops or the context is full */
    int32_t n_top_logprobs;     /* up to INFER_MAX_TOP_LOGPROBS; implies INFER_REQUEST_LOGPROBS */
    int32_t first_prompt_event; /* a position in the prompt */
    /* The start of the prompt that is its context, for budget_share and the sparsities. The rest, such as
     * a question, is read as the reply is. 0: all but the last token. */
    int32_t n_context_tokens;
    uint32_t reserved;
    /* What the reply must match, or NULL. It can end by an end-of-generation token only where the grammar
     * does, but max_tokens and the stops may cut it short. If no token fits, this request alone fails. */
    const infer_grammar *grammar;
    const infer_scaled_adapter *adapters; /* the list is copied */
    size_t n_adapters;
} infer_request;

/* Queues a request. Fails with INFER_ERROR_CONTEXT if the prompt is longer than the context, with
 * INFER_ERROR_MEMORY if it alone exceeds max_cache_bytes, and with INFER_ERROR_UNSUPPORTED if the model gives
 * no logits. `id` may be NULL. */
INFER_API infer_status infer_engine_submit(infer_request_id *id, infer_engine *engine,
                                           const infer_request *request, infer_error *error);

enum {
    INFER_EMBEDDING_NO_NORMALIZE = 1 << 0 /* do not scale each row to a Euclidean length of 1 */
};

typedef struct infer_embedding_request {
    size_t size;
    /* At least one. For scores, those after the first separator are the second text of a pair. */
    const infer_token *tokens;
    size_t n_tokens;
    void *user;     /* comes back in the event */
    uint32_t flags; /* INFER_EMBEDDING_* */
    infer_pooling pooling;
    int32_t n_dimensions; /* keep the first so many values of a row, before it is normalized; 0: all */
    uint32_t reserved;
    const infer_scaled_adapter *adapters; /* the list is copied */
    size_t n_adapters;
} infer_embedding_request;

/* Queues a request for a text's embedding or scores, whose only event is INFER_EVENT_FINISHED. It fails as
 * infer_engine_submit does, with INFER_ERROR_CONTEXT also if a bidirectional model's text is longer than
 * max_step_tokens, and with INFER_ERROR_UNSUPPORTED if the model's output does not suit the pooling. */
INFER_API infer_status infer_engine_submit_embedding(infer_request_id *id, infer_engine *engine,
                                                     const infer_embedding_request *request,
                                                     infer_error *error);

/* Advances the requests by at most max_step_tokens in all, and replaces the events with this step's. With
 * nothing to do it returns INFER_OK. A step that fails has changed no request's result and may be retried,
 * except after INFER_ERROR_DEVICE. That drops every request, without events, and each later step or submit
 * fails in the same way. Free the engine, and the model too, since most faults outlast it.
 *
 * When a GPU has no room for more cache, the younger requests wait and are recomputed. One that does not fit
 * alone ends with INFER_FINISH_ERROR. A draft that lacks memory is left out, and is never a failure. */
INFER_API infer_status infer_engine_step(infer_engine *engine, infer_error *error);

/* Holds the next steps to fewer tokens than max_step_tokens, so that a long prompt delays replies less. Each
 * running request still gets one, and a bidirectional model ignores this. 0 lifts the limit. */
INFER_API void infer_engine_limit_step_tokens(infer_engine *engine, int32_t n_tokens);

/* Ends a request at once; no further event names it, not even an unread one of the step that finished it.
 * An unknown id is ignored.
 *
 * However a request ends, the engine keeps its cache until the memory is needed, so that a prompt which
 * begins with the same tokens, such as the next turn of a chat, is not read again under the same adapters and
 * scales. A cache that budget_share has thinned serves only the same context, and a bidirectional model keeps
 * none. */
INFER_API void infer_engine_cancel(infer_engine *engine, infer_request_id id);

typedef int32_t infer_event_kind;
enum {
    INFER_EVENT_PROMPT = 0,  /* the prediction after a prompt's token, unless the reply starts there */
    INFER_EVENT_TOKEN = 1,   /* a generated token, the end-of-generation token included */
    INFER_EVENT_FINISHED = 2 /* a request's last event */
};

typedef int32_t infer_finish_reason;
enum {
    INFER_FINISH_NONE = 0,
    INFER_FINISH_STOP = 1,   /* an end-of-generation token or a stop string */
    INFER_FINISH_LENGTH = 2, /* max_tokens, a full context, INFER_REQUEST_PROMPT_ONLY, or an embedding */
    INFER_FINISH_ERROR = 3   /* this request alone failed: see the event's `error` */
};

typedef struct infer_logprob {
    infer_token token;
    float logprob;
} infer_logprob;

typedef struct infer_event {
    size_t size;
    infer_request_id request;
    void *user;
    infer_event_kind kind;
    infer_finish_reason finish_reason;
    const infer_error *error; /* NULL unless finish_reason is INFER_FINISH_ERROR */
    /* More of the reply, for TOKEN and FINISHED: valid UTF-8 in whole characters, possibly empty. What might
     * still become a stop string is held back. */
    const char *text;
    size_t text_length;
    size_t n_held_bytes; /* for TOKEN: of the reply so far, what is held back */
    /* For PROMPT and TOKEN: the model's output at `position`, before any sampling stage. */
    const float *logits;      /* [n_vocab]; NULL without INFER_REQUEST_LOGITS or _PROMPT_LOGITS */
    const infer_logprob *top; /* [n_top], likeliest first */
    int32_t n_top;
    int32_t position;
    infer_token token; /* the token at position + 1; -1 after the last one of the prompt */
    float logprob;     /* of `token` */
    /* The request's counts so far. */
    int32_t n_prompt_tokens;
    int32_t n_cached_tokens; /* of the prompt, taken from an earlier request instead of computed */
    int32_t n_generated_tokens;
    int32_t n_drafted_tokens;  /* guesses that were checked, all of this step's included */
    int32_t n_accepted_tokens; /* of those, the ones that became generated tokens */

    /* The result of an embedding request, unless it failed. Under INFER_POOLING_RANK, `score` is a document's
     * relevance: the classifier's only output, or else the probability of its label "yes", or of its last. */
    float score;
    const float *embedding; /* [n_embedding_rows][embedding_width]; scores are never normalized */
    int32_t n_embedding_rows, embedding_width;
} infer_event;

/* The next event of the last step, or NULL. It and what it points to are valid until the next step, or until
 * its request is cancelled or the engine freed. Submitting and cancelling between events is allowed. */
INFER_API const infer_event *infer_engine_next_event(infer_engine *engine);

typedef struct infer_engine_stats {
    size_t size;
    int32_t n_threads, max_step_tokens;           /* as they are in force */
    int32_t n_requests;                           /* submitted, and neither finished nor cancelled */
    int32_t n_running;                            /* those of them that hold cache */
    uint64_t cache_bytes;                         /* in the pages and states now held */
    uint64_t kept_cache_bytes;                    /* of those, what is held only for later requests' sake */
    uint64_t draft_cache_bytes;                   /* that the draft model holds besides */
    uint64_t n_drafted_tokens, n_accepted_tokens; /* over all requests so far */
    int64_t n_step_tokens;                        /* that the last step computed */
    /* If the last step lacked memory, the request that is best given up before the next one; else 0. */
    infer_request_id request_to_cancel;
} infer_engine_stats;

/* Valid as long as the engine, and kept up to date by it. */
INFER_API const infer_engine_stats *infer_engine_get_stats(const infer_engine *engine);

/* ---- Parsing a reply into reasoning, content and tool calls. docs/tool-calls.md has the formats. ---- */

/* Follows one reply. One thread at a time may use it. */
typedef struct infer_reply_parser infer_reply_parser;

/* Only a prompt that was made with INFER_CHAT_OPENAI has tools to call, and only a chat has reasoning. The
 * parser may outlive the prompt, but not the model. */
INFER_API infer_status infer_reply_parser_create(infer_reply_parser **out, const infer_prompt *prompt,
                                                 infer_error *error);
INFER_API void infer_reply_parser_free(infer_reply_parser *parser);

/* Takes each event of a request without INFER_REQUEST_SHOW_CONTROL, even one with no text, and replaces the
 * deltas with those that it settles. No text is an error, but an event after INFER_EVENT_FINISHED is. After
 * INFER_ERROR_MEMORY, every call fails.
 *
 * A host may copy an event or make one up: no version reads more than `kind`, `token`, the text and
 * `n_held_bytes`. */
INFER_API infer_status infer_reply_parser_feed(infer_reply_parser *parser, const infer_event *event,
                                               infer_error *error);

typedef int32_t infer_delta_kind;
enum {
    INFER_DELTA_CONTENT = 0,
    INFER_DELTA_REASONING = 1,
    INFER_DELTA_CALL = 2,     /* a call begins, and the text is the tool's whole name */
    INFER_DELTA_CALL_ID = 3,  /* the whole id, if the model wrote one; it may follow the arguments */
    INFER_DELTA_ARGUMENTS = 4 /* more of a JSON object, which stays unclosed if the reply is cut off */
};

/* Joined by kind and call, deltas give the same texts however the reply was divided among events. */
typedef struct infer_delta {
    size_t size;
    infer_delta_kind kind;
    int32_t call;     /* counted from 0; -1 for content and reasoning */
    const char *text; /* whole characters, and at least one */
    size_t text_length;
} infer_delta;

/* The next delta of the last event, or NULL. It and its text are valid until the parser is fed again. */
INFER_API const infer_delta *infer_reply_parser_next(infer_reply_parser *parser);

/* ---- Saved caches ---- */

/* Returns nonzero on failure. */
typedef int infer_write_fn(void *user, const void *bytes, size_t n_bytes);

/* Returns how many bytes it gave, which is less than `n_bytes` only at the end or on failure. */
typedef size_t infer_read_fn(void *user, void *bytes, size_t n_bytes);

/* Writes all the caches that the engine keeps for reuse. An engine's first save or load reads the model's
 * whole file, to tell it from others. The callback must not use the engine. In both, INFER_ERROR_DEVICE does
 * what it does in a step. */
INFER_API infer_status infer_engine_save_cache(infer_engine *engine, infer_write_fn *write, void *user,
                                               uint32_t flags, infer_error *error);

/* Adds saved caches to those that the engine keeps, or on failure none; either way it may drop kept ones to
 * make room. Another version's are taken from any device, and bring that version's last bits with them.
 * - INFER_ERROR_FORMAT: they are damaged, or were made by another model, with other options on which logits
 *   depend, or by this version on another kernel layer or GPU.
 * - INFER_ERROR_CONTEXT, INFER_ERROR_MEMORY: one is longer than the context, or they exceed max_cache_bytes.
 * - INFER_ERROR_UNSUPPORTED: the bytes are something else, or in a later format. */
INFER_API infer_status infer_engine_load_cache(infer_engine *engine, infer_read_fn *read, void *user,
                                               uint32_t flags, infer_error *error);

/* ---- Profiles: where the time of an engine's steps goes ---- */

/* Begins a new profile, to which each step adds until it is stopped. Results do not change. */
INFER_API infer_status infer_engine_start_profile(infer_engine *engine, infer_error *error);
INFER_API void infer_engine_stop_profile(infer_engine *engine);

/* Totals over the profile's steps for one op of the model, or for one of a step's other parts: "schedule",
 * "launch" (with the copies between devices) and "sample". The labels are for people to read, and may change
 * between versions. */
typedef struct infer_profile_entry {
    size_t size;
    const char *op;     /* such as "linear" or "attention" */
    const char *kernel; /* of its products with weights, or else empty */
    const char *shape;  /* such as "Q4_0 2048+512+512 x 2048"; may be empty */
    size_t device;      /* an index for infer_model_get_device */
    uint64_t n_calls;
    uint64_t n_rows; /* the tokens that an op ran on */
    double seconds;
    double integer_macs, float_macs; /* the multiply-adds that it needed */
    double bytes;                    /* of weights and cache that it had to read */
} infer_profile_entry;

/* The ops in the order that they run, then the other parts. NULL past the last, or if no profile was ever
 * started. Valid as long as the engine, and kept up to date by it. */
INFER_API const infer_profile_entry *infer_engine_get_profile_entry(const infer_engine *engine, size_t index);

/* The best rates that a GPU, or an engine's threads on its kernel layer, reach when they do nothing else. */
typedef struct infer_peak_rates {
    size_t size;
    double bytes_per_second; /* read from main memory */
    double integer_macs_per_second, float_macs_per_second;
} infer_peak_rates;

/* Fills `out`, whose size must be set, for a device as infer_model_get_device counts them. It takes about a
 * second and from 256 MiB to 2 GiB of memory, but fails rather than take half of what is free. */
INFER_API infer_status infer_engine_measure_peak_rates(infer_peak_rates *out, const infer_engine *engine,
                                                       size_t device, infer_error *error);

/* ---- One call, with an engine of its own. Any thread may make it. ---- */

/* Receives the reply piece by piece. Return nonzero to end it early, which is not an error. */
typedef int infer_text_fn(void *user, const char *text, size_t length);

/* Answers `text`, as a user's message if the model has a chat template and as plain text to continue if not.
 * `settings` may be NULL; its tokens are ignored, and its `user` goes to the callback. */
INFER_API infer_status infer_generate(const infer_model *model, const char *text, size_t length,
                                      const infer_request *settings, infer_text_fn *on_text,
                                      infer_error *error);

typedef struct infer_text {
    const char *data;
    size_t length;
} infer_text;

/* Fills `out`, [n_texts][n_dimensions, or else the model's output_width]. `flags` are INFER_TEXT_*.
 * `settings` may be NULL; its tokens and `user` are ignored, and its pooling cannot be INFER_POOLING_NONE. If
 * one text fails, the call does, and the message gives its index. */
INFER_API infer_status infer_embed(float *out, const infer_model *model, const infer_text *texts,
                                   size_t n_texts, uint32_t flags, const infer_embedding_request *settings,
                                   infer_error *error);

/* Likewise fills `scores`, [n_documents], with the relevance of each to the query. Higher is better.
 * The pooling of `settings` is ignored too. */
INFER_API infer_status infer_rerank(float *scores, const infer_model *model, const char *query,
                                    size_t query_length, const infer_text *documents, size_t n_documents,
                                    uint32_t flags, const infer_embedding_request *settings,
                                    infer_error *error);

#ifdef __cplusplus
}
#endif

#endif
