"""Writes the files that the reader and the writer are checked against. Needs numpy and the gguf package."""

from pathlib import Path

import numpy as np

from gguf import GGMLQuantizationType, GGUFEndian, GGUFWriter

HERE = Path(__file__).parent


def write(writer: GGUFWriter) -> None:
    writer.add_uint8("u8", 200)
    writer.add_int8("i8", -100)
    writer.add_uint16("u16", 60000)
    writer.add_int16("i16", -30000)
    writer.add_uint32("u32", 4000000000)
    writer.add_int32("i32", -2000000000)
    writer.add_uint64("u64", 2**64 - 1)
    writer.add_int64("i64", -(2**40))
    writer.add_float32("f32", 0.25)
    writer.add_float64("f64", 1e300)
    writer.add_bool("bool", True)
    writer.add_string("text", "héllo")
    writer.add_array("words", ["a", "", "b\0c"])
    writer.add_array("numbers", [1, -2, 3])
    writer.add_tensor("vector", np.arange(5, dtype=np.float32))
    writer.add_tensor("cube", np.arange(24, dtype=np.float16).reshape(2, 3, 4))
    blocks = np.arange(68, dtype=np.uint8).reshape(2, 34)
    writer.add_tensor("blocks", blocks, raw_dtype=GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    write(GGUFWriter(HERE / "sample.gguf", "sample"))
    write(GGUFWriter(HERE / "big-endian.gguf", "sample", endianess=GGUFEndian.BIG))
    write(GGUFWriter(HERE / "split.gguf", "sample", split_max_tensors=2, small_first_shard=True))


if __name__ == "__main__":
    main()
