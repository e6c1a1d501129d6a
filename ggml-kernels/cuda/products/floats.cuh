/* The float types. A panel is its rows as the file has them, each padded with zeros to whole octets. So a
 * matrix is one that cuBLAS can read. */
#ifndef INFER_CUDA_PRODUCTS_FLOATS_CUH
#define INFER_CUDA_PRODUCTS_FLOATS_CUH

#include "cuda/products/input.cuh"

namespace infer {

ANYWHERE int32_t count_octets(int32_t n_cols) {
    return divide_up(n_cols, 8);
}

/* Eight weights as they are stored. */
template <tensor_type STORED_TYPE> struct float_octet {
    static constexpr tensor_type TYPE = STORED_TYPE;
    static constexpr int BYTES = TYPE == TYPE_F32 ? 32 : TYPE == TYPE_F8_E4M3 ? 8 : 16;
    uint32_t words[BYTES / 4];

    /* Past the L1 cache, which is better spent on activations. */
    static DEVICE float_octet load(const uint8_t *octets, int32_t index) {
        const uint8_t *start = octets + (size_t)index * BYTES;
        if constexpr (BYTES == 8) {
            const uint2 a = __ldcg((const uint2 *)start);
            return {{a.x, a.y}};
        } else if constexpr (BYTES == 16) {
            const uint4 a = __ldcg((const uint4 *)start);
            return {{a.x, a.y, a.z, a.w}};
        } else {
            const uint4 a = __ldcg((const uint4 *)start), b = __ldcg((const uint4 *)start + 1);
            return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
        }
    }

    /* Weights 2j and 2j + 1 in 16 bits each: BF16 if they are stored so, and otherwise F16. */
    DEVICE half_pair pair(int j) const {
        if constexpr (TYPE != TYPE_F8_E4M3)
            return words[j];
        /* As in e4m3_to_float. Only the magnitude of a NaN carries when 1 is added. */
        constexpr half_pair TIMES_256 = 0x5C005C00;
        const uint32_t bytes = __byte_perm(words[j / 2], 0, j % 2 ? 0x3424 : 0x1404);
        const uint32_t magnitudes = bytes >> 1 & 0x3F803F80, nans = (magnitudes + 0x00800080) & 0x40004000;
        return pair_multiply((bytes & 0x80008000) | magnitudes | nans, TIMES_256);
    }

    DEVICE octet widen() const {
        octet out;
#pragma unroll
        for (int j = 0; j < 4; j++) {
            float2 both;
            if constexpr (TYPE == TYPE_F32)
                both = {__uint_as_float(words[2 * j]), __uint_as_float(words[2 * j + 1])};
            else if constexpr (TYPE == TYPE_BF16)
                both = {__uint_as_float(words[j] << 16), __uint_as_float(words[j] & 0xFFFF0000)};
            else
                both = floats_of(pair(j));
            out.values[2 * j] = both.x, out.values[2 * j + 1] = both.y;
        }
        return out;
    }
};

/* Calls visit(float_octet) for a float type, and returns whether it is one. */
template <class Visitor> ANYWHERE bool with_float_octet(tensor_type type, Visitor &&visit) {
    switch (type) {
    case TYPE_F32: return visit(float_octet<TYPE_F32>{}), true;
    case TYPE_F16: return visit(float_octet<TYPE_F16>{}), true;
    case TYPE_BF16: return visit(float_octet<TYPE_BF16>{}), true;
    case TYPE_F8_E4M3: return visit(float_octet<TYPE_F8_E4M3>{}), true;
    default: return false;
    }
}

} // namespace infer

#endif
