target_sources(infer_objects PRIVATE adapter_file.c blocks.c column_map.c dimensions.c hparams.c load.c registry.c
                                     rope.c tables.c tensors.c)
target_sources(infer_objects PRIVATE bert.c bitnet.c deepseek2.c gemma2.c gemma3.c gemma4.c gpt2.c gpt_oss.c gptneox.c
                                     llama.c mistral3.c phi3.c qwen2.c qwen2moe.c qwen3.c qwen3moe.c qwen35.c
                                     qwen35moe.c smollm3.c)
