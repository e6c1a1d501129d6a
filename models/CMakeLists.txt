target_sources(infer_objects PRIVATE blocks.c column_map.c hparams.c load.c registry.c rope.c tensors.c)
target_sources(infer_objects PRIVATE gemma3.c gpt2.c gptneox.c llama.c phi3.c qwen2.c qwen3.c qwen3moe.c qwen35.c)
