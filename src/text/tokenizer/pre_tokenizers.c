/* Where llama.cpp and a model's own tokenizer split differently, these patterns follow llama.cpp.
 *
 * Each pattern repeats single characters only, or a group possessively, so a long run needs no backtracking
 * stack. A run that one alternative scans in vain is consumed by a later one, so the time stays linear. */
#include "text/tokenizer/pre_tokenizers.h"

#include "base/memory.h"

/* Unicode's White_Space, for use in a class. PCRE2's \s would add U+180E. */
#define WHITE "\\t-\\r\\x{85}\\p{Z}"
#define SPACE "[" WHITE "]"

/* A run of whitespace leaves its last character to the word that follows. */
#define SPACES           SPACE "+(?![^" WHITE "])|" SPACE "+"
#define LINES_AND_SPACES SPACE "*[\\r\\n]|" SPACES

#define CONTRACTION "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
#define WORD_LEAD   "[^\\r\\n\\p{L}\\p{N}]?"
#define DIGIT       "\\p{N}"
#define DIGITS_3    "\\p{N}{1,3}"

#define GPT2 "'(?:[stmd]|[rv]e|ll)| ?\\p{L}+| ?\\p{N}+| ?[^" WHITE "\\p{L}\\p{N}]+|" SPACES

#define GPT4(letters, number)                                                                                \
    CONTRACTION "|" WORD_LEAD "[" letters "]+|" number "| ?[^" WHITE letters                                 \
                "\\p{N}]+[\\r\\n]*|" LINES_AND_SPACES

/* Letters and marks. Outside ASCII, each counts as both upper and lower case. */
#define UPPER "[^a-z\\p{C}\\p{N}\\p{P}\\p{S}\\p{Z}]"
#define LOWER "[^A-Z\\p{C}\\p{N}\\p{P}\\p{S}\\p{Z}]"

#define GPT4O(word_end, number)                                                                              \
    WORD_LEAD UPPER "*" LOWER "+" word_end "|" WORD_LEAD UPPER "+" LOWER "*" word_end "|" number             \
                    "| ?[^" WHITE "\\p{L}\\p{N}]+[\\r\\n/]*|" LINES_AND_SPACES

#define KANA_AND_HAN "[\\x{3040}-\\x{30FF}\\x{4E00}-\\x{9FA5}]+"

#define DEEPSEEK_V3                                                                                          \
    "[[:punct:]][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| "                                     \
    "?[\\p{P}\\p{S}]+[\\r\\n]*|" LINES_AND_SPACES

/* U+0800 to U+9FA5 without whitespace, and Hangul. */
#define DEEPSEEK_SCRIPTS                                                                                     \
    "[\\x{800}-\\x{167F}\\x{1681}-\\x{1FFF}\\x{200B}-\\x{2027}\\x{202A}-\\x{202E}\\x{2030}-\\x{205E}"        \
    "\\x{2060}-\\x{2FFF}\\x{3001}-\\x{9FA5}\\x{AC00}-\\x{D7FF}]+"

#define DEEPSEEK_SIGNS "!-/:-~\\x{FF01}-\\x{FF0F}\\x{FF1A}-\\x{FF5E}\\x{2018}-\\x{201F}\\x{3001}\\x{3002}"

/* The blocks of CJK ideographs, up to extension F. */
#define HAN                                                                                                  \
    "\\x{3400}-\\x{4DBF}\\x{4E00}-\\x{9FFF}\\x{F900}-\\x{FAFF}\\x{20000}-\\x{2A6DF}\\x{2A700}-\\x{2EBEF}"    \
    "\\x{2F800}-\\x{2FA1F}"

#define KIMI                                                                                                 \
    "[" HAN "]+|" WORD_LEAD "[^\\P{L}" HAN "]+(?:" CONTRACTION ")?|" DIGITS_3 "| ?[^" WHITE                  \
    "\\p{L}\\p{N}]+[\\r\\n]*|" LINES_AND_SPACES

/* Cuts a piece of digits into threes from its end. Only the first cut looks ahead. */
#define THOUSANDS "^" DIGITS_3 "(?=(?:\\p{N}{3})*+\\z)|\\p{N}{3}"

/* Hangul, wide punctuation, Bopomofo, and ideographs with kana. */
#define YOUTU_SCRIPTS                                                                                        \
    "[\\x{AC00}-\\x{D7A3}\\x{3131}-\\x{318E}]+|[\\x{2014}\\x{2018}\\x{2019}\\x{201C}\\x{201D}\\x{2026}"      \
    "\\x{3001}-\\x{303F}\\x{FE30}-\\x{FE4F}\\x{FF01}\\x{FF0C}\\x{FF1A}\\x{FF1B}]+|[\\x{3105}-\\x{312F}]+"    \
    "|" KANA_AND_HAN

#define YOUTU                                                                                                \
    WORD_LEAD "[\\p{L}\\p{M}]+(?:" CONTRACTION ")?|\\p{N}| ?[^" WHITE                                        \
              "\\p{L}\\p{N}]+[\\r\\n/]*|" LINES_AND_SPACES

/* The passes are joined from the parts above on purpose. NOLINTBEGIN(bugprone-suspicious-missing-comma) */
static const pre_tokenizer pre_tokenizers[] = {
    {"default", {"[\\p{P}$+<=>^~|]+", GPT2, "\\p{N}+", "[0-9]{3}"}},
    {"gpt-2 a.x-4.0 exaone4 gigachat granite-docling jais jina-de jina-es jina-v2-de jina-v2-es mellum "
     "modern-bert mpt olmo phi-2 trillion",
     {GPT2}},
    {"roberta-bpe jina-v1-en jina-v2-code", {GPT2}, .adds_sep = true},
    {"smollm codeshell command-r exaone mellum2 minerva-7b refact starcoder", {DIGIT, GPT2}},
    {"falcon", {"[\\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"}},

    {"llama-bpe falcon-h1 falcon3 jina-v5-nano lfm2 llama-v3 llama3 midm-2.0",
     {GPT4("\\p{L}", DIGITS_3)},
     .prefers_whole_words = true,
     .adds_bos = true},
    {"glm4 glm5", {GPT4("\\p{L}", DIGITS_3)}, .prefers_whole_words = true},
    {"dbrx chatglm-bpe smaug-bpe", {GPT4("\\p{L}", DIGITS_3)}},
    {"qwen2 bailingmoe bailingmoe2 deepseek-r1-qwen domyn-edge f2llmv2 grok-2 hunyuan kormo llada-moe megrez "
     "solar-open stablelm2",
     {GPT4("\\p{L}", DIGIT)}},
    {"qwen35", {GPT4("\\p{L}\\p{M}", DIGIT)}},

    {"gpt-4o kanana2 llama4 minimax-m2 talkie", {GPT4O("(?:" CONTRACTION ")?", DIGITS_3)}},
    {"inkling2 granite-embed-multi-97m",
     {GPT4O("(?:" CONTRACTION ")?", DIGITS_3)},
     .prefers_whole_words = true},
    {"tekken pixtral", {GPT4O("", DIGIT)}, .prefers_whole_words = true, .adds_bos = true},
    {"tekken-num3", {GPT4O("", "\\p{N}+"), THOUSANDS}, .prefers_whole_words = true, .adds_bos = true},
    {"kimi-k2", {KIMI}},
    {"youtu", {YOUTU_SCRIPTS, YOUTU}, .prefers_whole_words = true},

    {"deepseek-v3 hunyuan-dense hy_v4 joyai-llm", {DIGITS_3, KANA_AND_HAN, DEEPSEEK_V3}},
    {"deepseek-coder", {"[\\r\\n]", SPACE "?\\p{L}+", SPACE "?\\p{P}+", DEEPSEEK_SCRIPTS, DIGIT}},
    /* Without (*SKIP), a run of spaces that is not at the end would be scanned from each of its characters.
     */
    {"deepseek-llm",
     {"[\\r\\n]", SPACE "?[" DEEPSEEK_LETTERS "]+", SPACE "?[" DEEPSEEK_SIGNS "]+", SPACE "++(*SKIP)\\z",
      DEEPSEEK_SCRIPTS, "\\p{N}+"}},
};
/* NOLINTEND(bugprone-suspicious-missing-comma) */

const pre_tokenizer *infer_pre_tokenizer_find(str name) {
    for (size_t i = 0; i < COUNT(pre_tokenizers); i++) {
        for (const char *rest = pre_tokenizers[i].names; *rest; rest += *rest == ' ') {
            str known = {rest, strcspn(rest, " ")};
            if (str_equal(known, name))
                return &pre_tokenizers[i];
            rest += known.length;
        }
    }
    return NULL;
}
