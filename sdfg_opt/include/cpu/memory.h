// Loads and stores. A lane count `n` is `Full{}` or an int from 1 to N, and memory past those lanes is never touched.
// Pointers need only their element's alignment. Loads give zero in the lanes from n on.
#pragma once

#include "arithmetic.h"
#include "conversion.h"
#include "instructions.h"
#include "vector.h"

namespace so {
namespace detail {

template <class S>
constexpr bool is_16_bit_float = std::is_same_v<S, half> || std::is_same_v<S, bfloat>;

// The arithmetic type that has the bits of an S in memory.
template <class S>
using Stored = std::conditional_t<is_16_bit_float<S>, uint16_t, typename Element<S>::Lane>;

template <class S, class V>
SO_INLINE Vec<Compute<S>, lane_count<V>> from_stored(V bits) {
    if constexpr (is_16_bit_float<S>) {
        return {decode(S{}, bits)};
    } else if constexpr (is_bool<S>) {
        return so::cast<bool>(Vec<int8_t, lane_count<V>>{bits});
    } else {
        return {bits};
    }
}

template <class S, class T, int N>
SO_INLINE Raw<Stored<S>, N> to_stored(Vec<T, N> x) {
    static_assert(std::is_same_v<Compute<S>, Compute<T>>, "cast the value to the pointer's compute type first");
    if constexpr (is_16_bit_float<S>) {
        return encode(S{}, x.raw);
    } else if constexpr (is_bool<S>) {
        return raw_as<bool>(x) & 1;
    } else {
        return x.raw;
    }
}

template <int N>
SO_INLINE int count_of(Full) {
    return N;
}

template <int N>
SO_INLINE int count_of(int n) {
    return n;
}

// All ones in the first n lanes.
template <class V>
SO_INLINE Ints<V> first_lanes(int n) {
    using I = Ints<V>;
    return so::less(Vec<Lane<I>, lane_count<V>>{lane_numbers<I>(IndicesTo<lane_count<V>>{})},
                    splat<Lane<I>, lane_count<V>>(n))
        .raw;
}

// GCC and Clang declare the masked builtins with different pointer types.
struct AnyPointer {
    const void* address;

    template <class T>
    SO_INLINE operator T*() const {
        return (T*)address;
    }
};

template <class V>
SO_INLINE V read(const void* p, Full) {
    V v;
    __builtin_memcpy(&v, p, sizeof(V));
    return v;
}

template <class V>
SO_INLINE void write(void* p, V v, Full) {
    __builtin_memcpy(p, &v, sizeof(V));
}

// Whether one instruction can read or write the first lanes of a V.
template <class V>
constexpr bool has_masked_access =
#if defined(SO_AVX512)
    sizeof(V) <= register_bytes;
#elif defined(__AVX2__)
    sizeof(V) <= register_bytes && sizeof(V) >= 16 && sizeof(Lane<V>) >= 4;
#else
    false;
#endif

template <class V>
SO_INLINE V masked_read([[maybe_unused]] AnyPointer p, [[maybe_unused]] int n) {
#if defined(SO_AVX512)
    using Bytes = Raw<char, (sizeof(V) < 16 ? 16 : sizeof(V))>;
    const uint64_t mask = ~uint64_t(0) >> (64 - n * sizeof(Lane<V>));
    Bytes bytes{};
    if constexpr (sizeof(Bytes) == 16) bytes = __builtin_ia32_loaddquqi128_mask(p, bytes, mask);
    if constexpr (sizeof(Bytes) == 32) bytes = __builtin_ia32_loaddquqi256_mask(p, bytes, mask);
    if constexpr (sizeof(Bytes) == 64) bytes = __builtin_ia32_loaddquqi512_mask(p, bytes, mask);
    return resized<lane_count<V>>(Raw<Lane<V>, sizeof(Bytes) / sizeof(Lane<V>)>(bytes));
#elif defined(__AVX2__)
    using Words = Raw<int, sizeof(V) / 4>;
    const Words mask = first_lanes<Words>(n * (sizeof(Lane<V>) / 4));
    if constexpr (sizeof(V) == 16) return V(__builtin_ia32_maskloadd(p, mask));
    if constexpr (sizeof(V) == 32) return V(__builtin_ia32_maskloadd256(p, mask));
#else
    __builtin_unreachable();
#endif
}

template <class V>
SO_INLINE void masked_write([[maybe_unused]] AnyPointer p, [[maybe_unused]] V v, [[maybe_unused]] int n) {
#if defined(SO_AVX512)
    using Bytes = Raw<char, (sizeof(V) < 16 ? 16 : sizeof(V))>;
    const uint64_t mask = ~uint64_t(0) >> (64 - n * sizeof(Lane<V>));
    const Bytes bytes = Bytes(resized<sizeof(Bytes) / sizeof(Lane<V>)>(v));
    if constexpr (sizeof(Bytes) == 16) __builtin_ia32_storedquqi128_mask(p, bytes, mask);
    if constexpr (sizeof(Bytes) == 32) __builtin_ia32_storedquqi256_mask(p, bytes, mask);
    if constexpr (sizeof(Bytes) == 64) __builtin_ia32_storedquqi512_mask(p, bytes, mask);
#elif defined(__AVX2__)
    using Words = Raw<int, sizeof(V) / 4>;
    const Words mask = first_lanes<Words>(n * (sizeof(Lane<V>) / 4));
    if constexpr (sizeof(V) == 16) __builtin_ia32_maskstored(p, mask, Words(v));
    if constexpr (sizeof(V) == 32) __builtin_ia32_maskstored256(p, mask, Words(v));
#endif
}

// Without a masked instruction, a tail is at most one access of each smaller power of two.
template <class V>
SO_INLINE V read(const void* p, int n) {
    constexpr int middle = lane_count<V> / 2;
    if constexpr (middle == 0) {
        return read<V>(p, Full{});
    } else if constexpr (has_masked_access<V>) {
        return masked_read<V>({p}, n);
    } else {
        using Half = Raw<Lane<V>, middle>;
        const int whole = n > middle ? middle : 0;
        const Half rest = read<Half>(static_cast<const Lane<V>*>(p) + whole, n - whole);
        return whole ? join(read<Half>(p, Full{}), rest) : join(rest, Half{});
    }
}

template <class V>
SO_INLINE void write(void* p, V v, int n) {
    constexpr int middle = lane_count<V> / 2;
    if constexpr (middle == 0) {
        write(p, v, Full{});
    } else if constexpr (has_masked_access<V>) {
        masked_write({p}, v, n);
    } else {
        const int whole = n > middle ? middle : 0;
        if (whole) write(p, low_half(v), Full{});
        write(static_cast<Lane<V>*>(p) + whole, whole ? high_half(v) : low_half(v), n - whole);
    }
}

template <class S>
SO_INLINE Stored<S> read_element(const S* p) {
    return read<Stored<S>>(p, Full{});
}

template <class S, int... I>
SO_INLINE Raw<Stored<S>, sizeof...(I)> read_strided(const S* p, int64_t stride, Full, Indices<I...>) {
    return Raw<Stored<S>, sizeof...(I)>{read_element(p + I * stride)...};
}

// Lanes past the end read the first element again, which needs no branch.
template <class S, int... I>
SO_INLINE Raw<Stored<S>, sizeof...(I)> read_strided(const S* p, int64_t stride, int n, Indices<I...>) {
    using V = Raw<Stored<S>, sizeof...(I)>;
    return V(Ints<V>(V{read_element(p + (I < n ? I : 0) * stride)...}) & first_lanes<V>(n));
}

}  // namespace detail

// Runs `body` on the next N of `count` remaining elements, or on fewer. Only CUDA's version looks at the pointers.
template <int N, class Body, class... Pointers>
SO_INLINE __attribute__((flatten)) void lanes(int64_t count, Body&& body, Pointers...) {
    if (__builtin_expect(count >= N, 1)) {
        body(Full{});
    } else if constexpr (N > 1) {
        if (count > 0) body(int(count));
    }
}

template <int N, class S>
SO_INLINE Vec<detail::Compute<S>, N> broadcast(const S* p) {
    return detail::from_stored<S>(detail::filled<detail::Raw<detail::Stored<S>, N>>(detail::read_element(p)));
}

template <int N, class S, class Count>
SO_INLINE Vec<detail::Compute<S>, N> load(const S* p, Count n) {
    return detail::from_stored<S>(detail::read<detail::Raw<detail::Stored<S>, N>>(p, n));
}

// The stride is in elements and may be zero or negative.
template <int N, class S, class Count>
SO_INLINE Vec<detail::Compute<S>, N> gather(const S* p, int64_t stride, Count n) {
    return detail::from_stored<S>(detail::read_strided(p, stride, n, detail::IndicesTo<N>{}));
}

template <class S, class T, int N, class Count>
SO_INLINE void store(S* p, Vec<T, N> x, Count n) {
    detail::write(p, detail::to_stored<S>(x), n);
}

template <class S, class T, int N, class Count>
SO_INLINE void scatter(S* p, int64_t stride, Vec<T, N> x, Count n) {
    const auto bits = detail::to_stored<S>(x);
    for (int i = 0; i < detail::count_of<N>(n); ++i) detail::write(p + i * stride, detail::Stored<S>(bits[i]), Full{});
}

// Whether the next loads from `source` will have the offset within a page that this store has. The processor then takes
// them for the same address and waits for the store, which takes long if that bypasses the cache.
template <class S, class Source>
SO_INLINE bool lies_just_ahead(const S* p, const Source* source) {
    const uintptr_t distance = reinterpret_cast<uintptr_t>(p) - reinterpret_cast<uintptr_t>(source);
    return sizeof(S) == sizeof(Source) && (distance - 1) % 4096 < 192;
}

// A store that bypasses the cache where it can. Call `stream_fence` before another thread reads the result.
template <class S, class T, int N, class Count, class... Sources>
SO_INLINE void stream(S* p, Vec<T, N> x, Count n, [[maybe_unused]] Sources... sources) {
    auto bits = detail::to_stored<S>(x);
#if defined(__SSE2__)
    using V = decltype(bits);
    if constexpr (std::is_same_v<Count, Full> && sizeof(V) >= 16 && sizeof(V) <= register_bytes) {
        const bool aligned = reinterpret_cast<uintptr_t>(p) % sizeof(V) == 0;
        if (__builtin_expect(aligned && !(lies_just_ahead(p, sources) || ...), 1)) {
            typedef V Aliasing __attribute__((may_alias));
            asm(SO_VEX "movntps %1, %0" : "=m"(*reinterpret_cast<Aliasing*>(p)) : SO_REGISTER(bits));
            return;
        }
    }
#endif
    detail::write(p, bits, n);
}

SO_INLINE void stream_fence() {
#if defined(__SSE2__)
    asm volatile("sfence" ::: "memory");
#endif
}

// For a loop that reads a long run of memory: fetches a line of the next block, from each of its parts in turn. A core
// keeps more lines in flight, and so reads half as fast again, when they come from several pages.
SO_INLINE void fetch_ahead(const void* at) {
    constexpr uintptr_t line = 64, parts = 8, part = 8192, block = parts * part;
    const uintptr_t address = reinterpret_cast<uintptr_t>(at), turn = address % block / line;
    const uintptr_t next = address - address % block + block;
    __builtin_prefetch(reinterpret_cast<const void*>(next + turn % parts * part + turn / parts * line), 0, 3);
}

}  // namespace so
