// examples/generate.c, as a C++ host would write it.
#include <infer.h>

#include <iostream>
#include <memory>
#include <string>

static int append(void *reply, const char *text, size_t length) {
    static_cast<std::string *>(reply)->append(text, length);
    return 0;
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    const std::string prompt = argv[2];
    std::string reply;
    infer_request settings{};
    settings.size = sizeof settings;
    settings.max_tokens = 256;
    settings.user = &reply;

    infer_error error;
    infer_model *loaded;
    infer_status status = infer_model_load(&loaded, argv[1], nullptr, &error);
    const std::unique_ptr<infer_model, decltype(&infer_model_free)> model(loaded, infer_model_free);
    if (status == INFER_OK)
        status = infer_generate(model.get(), prompt.data(), prompt.size(), &settings, append, &error);
    if (status != INFER_OK) {
        std::cerr << error.message << '\n';
        return 1;
    }
    std::cout << reply << '\n';
}
