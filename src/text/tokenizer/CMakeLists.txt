target_sources(infer_objects PRIVATE byte_bpe.c merge.c pre_tokenizers.c roles.c sentencepiece.c special.c
                                     splitter.c string_index.c vocabulary.c)
