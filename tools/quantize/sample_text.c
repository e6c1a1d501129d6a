#include "quantize/sample_text.h"

enum {
    SEQUENCE_TOKENS = 128,
    MAX_TOKENS = 512
};

/* Explanation, talk, numbers and code. Its 300 words make two sequences or more with any vocabulary. */
static const char text[] =
    "A river carries more than water. Every spring, when the snow melts in the mountains, it picks up sand, "
    "clay and gravel, and it drops them again wherever the current slows. Over thousands of years this "
    "builds "
    "the flat, fertile plains on which the first cities were founded. Farmers learned to read the height of "
    "the flood, because a low one meant hunger and a high one swept their houses away. The need to measure "
    "fields again after each flood is often given as the origin of geometry, and the need to record the "
    "harvest as that of writing. Today most large rivers are held back by dams, which supply electricity but "
    "trap the mud that once renewed the soil.\n\n"
    "\"Did you remember to buy the tickets?\" she asked, looking up from the map.\n"
    "\"I thought you had them,\" he said. \"Never mind. The next train leaves at 9:45, so we have twenty "
    "minutes, and two returns should cost about 38 dollars.\"\n"
    "She laughed and folded the map. It had started to rain, and neither of them had brought a coat.\n\n"
    "Question: How can I find the largest number in a list without sorting it?\n"
    "Answer: Keep the best value that you have seen so far, and compare each item with it.\n\n"
    "def largest(numbers):\n"
    "    best = numbers[0]\n"
    "    for number in numbers[1:]:\n"
    "        if number > best:\n"
    "            best = number\n"
    "    return best\n\n"
    "This takes one pass, so a list that is twice as long needs twice the time. The committee met on Tuesday "
    "to discuss the budget for the coming year. Although prices had risen by 4 percent, its members agreed "
    "that the library should stay open in the evenings, and that the repair of the old bridge could wait no "
    "longer. A final vote is expected before the end of the month.\n";

infer_status infer_sample_text(token_set *out, const staged_model *model, infer_error *error) {
    const int32_t length = model->context_length < SEQUENCE_TOKENS ? model->context_length : SEQUENCE_TOKENS;
    return infer_stage_tokenize(out, model, str_from(text), "the built-in text", length, MAX_TOKENS, error);
}
