target_sources(infer_objects PRIVATE basis.c cache_file.c compaction.c eviction.c keys.c leverage.c pool.c prefixes.c ranking.c
               records.c sequence.c
               policies/auto.c policies/compactor.c policies/fastgen.c policies/kvcompose.c policies/policy.c
               policies/random.c policies/sepllm.c policies/window.c)
