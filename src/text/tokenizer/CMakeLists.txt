target_sources(infer_objects PRIVATE byte_bpe.c piece_bpe.c sentencepiece.c wordpiece.c)
target_sources(infer_objects PRIVATE merge.c pieces.c pre_tokenizers.c roles.c special.c splitter.c string_index.c
                                     vocabulary.c)
