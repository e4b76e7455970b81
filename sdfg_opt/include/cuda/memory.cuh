// Loads and stores: wide for a whole, aligned vector, and element by element for the rest.
#pragma once

#include "conversions.cuh"

namespace so {
namespace detail {

template <class S, int N> constexpr int access_bytes = N * sizeof(S) < 16 ? N * sizeof(S) : 16;

SO_INLINE bool is_active(int, Full) { return true; }
SO_INLINE bool is_active(int lane, int count) { return lane < count; }

template <int N, class S> SO_INLINE bool is_wide(const S* address, UpTo n) {
    return N > 1 && n == N && (uint32_t(uint64_t(address)) & (access_bytes<S, N> - 1)) == 0;
}

// Memory as 32-bit words. Going through CUDA's own vector types is what keeps an access in one piece.
template <int Bytes> struct Words {
    uint32_t word[(Bytes + 3) / 4] = {};
};

template <int Bytes> SO_INLINE Words<Bytes> read_words(const void* address) {
    Words<Bytes> words;
    if constexpr (Bytes >= 16) {
        SO_UNROLLED(i, Bytes / 16) {
            const uint4 quad = static_cast<const uint4*>(address)[i];
            uint32_t* word = words.word + 4 * i;
            word[0] = quad.x, word[1] = quad.y, word[2] = quad.z, word[3] = quad.w;
        }
    } else if constexpr (Bytes == 8) {
        const uint2 pair = *static_cast<const uint2*>(address);
        words.word[0] = pair.x, words.word[1] = pair.y;
    } else {
        words.word[0] = *static_cast<const choose<Bytes == 4, uint32_t, uint16_t>*>(address);
    }
    return words;
}

template <int Bytes> SO_INLINE void write_words(void* address, Words<Bytes> words) {
    if constexpr (Bytes >= 16) {
        SO_UNROLLED(i, Bytes / 16) {
            const uint32_t* word = words.word + 4 * i;
            static_cast<uint4*>(address)[i] = make_uint4(word[0], word[1], word[2], word[3]);
        }
    } else if constexpr (Bytes == 8) {
        *static_cast<uint2*>(address) = make_uint2(words.word[0], words.word[1]);
    } else {
        *static_cast<choose<Bytes == 4, uint32_t, uint16_t>*>(address) = words.word[0];
    }
}

template <class S, int N> SO_INLINE Vec<S, N> unpack(Words<N * sizeof(S)> words) {
    Vec<S, N> result;
    SO_UNROLLED(i, N) {
        const int byte = i * int(sizeof(S));
        const uint32_t bits = words.word[byte / 4] >> (byte % 4 * 8);
        if constexpr (sizeof(S) == 8) {
            const uint64_t both = uint64_t(words.word[2 * i + 1]) << 32 | bits;
            if constexpr (is_same<S, double>) result.lane[i] = __longlong_as_double(both);
            else result.lane[i] = both;
        } else if constexpr (is_same<S, float>) result.lane[i] = __uint_as_float(bits);
        else if constexpr (is_short_float<S>) result.lane[i] = widen(S{uint16_t(bits)});
        else if constexpr (is_same<S, bool>) result.lane[i] = (bits & 0xffu) != 0;
        else result.lane[i] = static_cast<S>(bits);
    }
    return result;
}

template <class S, int N> SO_INLINE Words<N * sizeof(S)> pack(Vec<S, N> value) {
    Words<N * sizeof(S)> words;
    if constexpr (is_short_float<S>) {
        SO_UNROLLED(i, N / 2) words.word[i] = narrow_pair<S>(value.lane[2 * i], value.lane[2 * i + 1]);
    } else if constexpr (is_same<S, float>) {
        SO_UNROLLED(i, N) words.word[i] = __float_as_uint(value.lane[i]);
    } else if constexpr (sizeof(S) == 8) {
        SO_UNROLLED(i, N) {
            uint64_t both;
            if constexpr (is_same<S, double>) both = __double_as_longlong(value.lane[i]);
            else both = value.lane[i];
            words.word[2 * i] = uint32_t(both), words.word[2 * i + 1] = uint32_t(both >> 32);
        }
    } else {
        constexpr uint32_t mask = 0xffffffffu >> (32 - 8 * sizeof(S));
        SO_UNROLLED(i, N) {
            const int byte = i * int(sizeof(S));
            words.word[byte / 4] |= (uint32_t(value.lane[i]) & mask) << (byte % 4 * 8);
        }
    }
    return words;
}

}  // namespace detail

// Runs `body` on the next N of `count` remaining elements, telling it whether `pointers` allow wide accesses.
template <int N, class Count, class Body, class... S>
SO_INLINE void lanes(Count count, Body body, const S*... pointers) {
    if constexpr (N == 1) {
        if (count > 0) body(Full{});
    } else {
        const uint32_t misaligned = (0u | ... | (uint32_t(uint64_t(pointers)) & (detail::access_bytes<S, N> - 1)));
        if (count >= N && misaligned == 0) body(Full{});
        else if (count > 0) body(count < N ? int(count) : N);
    }
}

template <int N, class S> SO_INLINE Vec<S, N> broadcast(const S* address) {
    return splat<S, N>(detail::widen(*address));
}

// Lanes from `n` on are zero.
template <int N, class S, class Stride, class Count>
SO_INLINE Vec<S, N> gather(const S* address, Stride stride, Count n) {
    Vec<S, N> result;
    SO_UNROLLED(i, N) {
        if (detail::is_active(i, n)) result.lane[i] = detail::widen(address[i * stride]);
    }
    return result;
}

template <class S, class Stride, int N, class Count>
SO_INLINE void scatter(S* address, Stride stride, Vec<S, N> value, Count n) {
    SO_UNROLLED(i, N) {
        if (detail::is_active(i, n)) address[i * stride] = detail::narrow<S>(value.lane[i]);
    }
}

template <int N, class S, class Count> SO_INLINE Vec<S, N> load(const S* address, Count n) {
    if constexpr (N == 1 || !detail::is_same<Count, Full>) return gather<N>(address, 1, n);
    else return detail::unpack<S, N>(detail::read_words<N * sizeof(S)>(address));
}

template <class S, int N, class Count> SO_INLINE void store(S* address, Vec<S, N> value, Count n) {
    if constexpr (N == 1 || !detail::is_same<Count, Full>) scatter(address, 1, value, n);
    else detail::write_words(address, detail::pack<S, N>(value));
}

template <int N, class S> SO_INLINE Vec<S, N> load(const S* address, UpTo n) {
    return detail::is_wide<N>(address, n) ? load<N>(address, Full{}) : gather<N>(address, 1, n);
}

template <class S, int N> SO_INLINE void store(S* address, Vec<S, N> value, UpTo n) {
    if (detail::is_wide<N>(address, n)) store(address, value, Full{});
    else scatter(address, 1, value, n);
}

}  // namespace so
