/* Recognizes what people save as .gguf by mistake, so that the error can say what to do. */
#include "gguf/internal.h"

#define DOWNLOAD_AGAIN "; download the model again, from a resolve/ URL"
#define USE_QUANTIZE   "; convert the checkpoint's folder with `quantize FOLDER OUT.gguf TYPE`"
#define OLD_GGML       "is in the old GGML format that came before GGUF; get a GGUF version of the model"
#define COMPRESSED     "is a compressed file, not a GGUF file; unpack it first"

static const struct {
    const char *start, *verdict;
} signatures[] = {
    {"version https://git-lfs",
     "is a Git LFS pointer, not the model; run `git lfs pull` to get the real file"},
    {"<", "is an HTML or XML page, not a GGUF file" DOWNLOAD_AGAIN},
    {"{", "is JSON text, perhaps a server's error message, not a GGUF file" DOWNLOAD_AGAIN},
    {"lmgg", OLD_GGML},
    {"fmgg", OLD_GGML},
    {"tjgg", OLD_GGML},
    {"algg", OLD_GGML},
    {"PK\3\4", "is a zip archive or a PyTorch checkpoint, not a GGUF file; unpack it, or get the model as "
               "GGUF or safetensors"},
    {"\x1F\x8B", COMPRESSED},
    {"\x28\xB5\x2F\xFD", COMPRESSED},
    {"\xFD\x37zXZ", COMPRESSED},
};

const char *infer_gguf_identify(const uint8_t *data, size_t n_bytes) {
    static const uint8_t zeros[16];
    if (n_bytes >= sizeof zeros && memcmp(data, zeros, sizeof zeros) == 0)
        return "starts with zeros, as an unfinished download can; download it again";
    /* A 64-bit length far below 2^32, then a JSON object. */
    if (n_bytes > 8 && memcmp(data + 4, zeros, 4) == 0 && data[8] == '{')
        return "is a safetensors file, not a GGUF file" USE_QUANTIZE;
    str text = str_trim_start(str_without_bom((str){(const char *)data, n_bytes}));
    for (size_t i = 0; i < COUNT(signatures); i++)
        if (str_starts_with(text, str_from(signatures[i].start)))
            return signatures[i].verdict;
    return "is not a GGUF file: it does not start with \"GGUF\"";
}
