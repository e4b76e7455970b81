// The vector type, and the tools that take compiler vectors apart and put them together.
//
// Kernels hold `Vec`s. Inside `so::detail` values are the compiler's own "raw" vectors, which have operators.
#pragma once

#include <stdint.h>

#include <type_traits>

// No vector crosses a real call, so how the ABI would pass one that is wider than a register does not matter.
// Templates are instantiated after the last header, which is why this is never popped.
#pragma GCC diagnostic ignored "-Wpsabi"

#define SO_INLINE inline __attribute__((always_inline))
#define SO_INLINE_LAMBDA __attribute__((always_inline))

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define SO_AVX512 1
#endif

// The assembly constraint for any x86 vector register.
#if defined(SO_AVX512)
#define SO_REGISTER "v"
#elif defined(__SSE2__)
#define SO_REGISTER "x"
#endif

namespace so {

#if defined(SO_AVX512)
constexpr int register_bytes = 64;
#elif defined(__AVX2__)
constexpr int register_bytes = 32;
#else
constexpr int register_bytes = 16;
#endif

// Storage only: both become float when loaded.
struct half {
    uint16_t bits;
};
struct bfloat {
    uint16_t bits;
};

// The lane count of an access that has no tail.
struct Full {};

namespace detail {

template <int Bytes>
using Signed =
    std::conditional_t<Bytes == 1, int8_t,
                       std::conditional_t<Bytes == 2, int16_t, std::conditional_t<Bytes == 4, int32_t, int64_t>>>;
template <int Bytes>
using Unsigned = std::make_unsigned_t<Signed<Bytes>>;

// A bool lane is all ones or all zeros. It keeps the width of the comparison that made it, so that selecting between
// values of that width needs no conversion.
template <int Bytes>
struct WideBool {};
template <int Bytes>
using Bool = std::conditional_t<Bytes == 1, bool, WideBool<Bytes>>;

// For each element type: what it is computed as, and what a lane of a register holds.
template <class S>
struct Element {
    // Spelling integers by their size makes `long` and `long long` one type.
    using Integer = std::conditional_t<std::is_signed_v<S>, Signed<sizeof(S)>, Unsigned<sizeof(S)>>;
    using Compute = std::conditional_t<std::is_integral_v<S>, Integer, S>;
    using Lane = Compute;
};
template <>
struct Element<half> : Element<float> {};
template <>
struct Element<bfloat> : Element<float> {};
template <>
struct Element<bool> {
    using Compute = bool;
    using Lane = int8_t;
};
template <int Bytes>
struct Element<WideBool<Bytes>> {
    using Compute = bool;
    using Lane = Signed<Bytes>;
};

template <class S>
using Compute = typename Element<S>::Compute;
template <class T>
constexpr bool is_bool = std::is_same_v<Compute<T>, bool>;

template <class T, int N>
struct RawVector {
    typedef T Type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N>
using Raw = typename RawVector<T, N>::Type;

template <class V>
using Lane = std::decay_t<decltype(V{}[0])>;
template <class V>
constexpr int lane_count = sizeof(V) / sizeof(Lane<V>);
template <class V>
constexpr bool is_single = std::is_same_v<Lane<V>, float>;

// Integer vectors of V's shape.
template <class V>
using Ints = Raw<Signed<sizeof(Lane<V>)>, lane_count<V>>;
template <class V>
using Bits = Raw<Unsigned<sizeof(Lane<V>)>, lane_count<V>>;

template <int... I>
struct Indices {};
template <int N, int... I>
struct CountTo : CountTo<N - 1, N - 1, I...> {};
template <int... I>
struct CountTo<0, I...> {
    using Type = Indices<I...>;
};
template <int N>
using IndicesTo = typename CountTo<N>::Type;

// Subtracting zero, unlike adding it, keeps the sign of -0.
template <class V>
SO_INLINE V filled(Lane<V> value) {
    return value - V{};
}

template <class V, int... I>
SO_INLINE V lane_numbers(Indices<I...>) {
    return V{I...};
}

// Lanes First, First + 1, ... of `a` followed by `b`.
template <int First, class V, int... I>
SO_INLINE auto window(V a, V b, Indices<I...>) {
    [[maybe_unused]] constexpr int count = lane_count<V>;
    using Result = Raw<Lane<V>, sizeof...(I)>;
    if constexpr (sizeof(V) > register_bytes || sizeof(Result) > register_bytes) {
        // GCC would shuffle these lane by lane.
        const V both[] = {a, b};
        Result result;
        __builtin_memcpy(&result, reinterpret_cast<const Lane<V>*>(both) + First, sizeof(Result));
        return result;
#if __has_builtin(__builtin_shufflevector)
    } else if constexpr (count > 1 && sizeof...(I) > 1) {
        return Result(__builtin_shufflevector(a, b, (First + I)...));
#endif
    } else {
        return Result{(First + I < count ? a : b)[(First + I) % count]...};
    }
}

template <class V>
SO_INLINE auto low_half(V v) {
    return window<0>(v, v, IndicesTo<lane_count<V> / 2>{});
}

template <class V>
SO_INLINE auto high_half(V v) {
    return window<lane_count<V> / 2>(v, v, IndicesTo<lane_count<V> / 2>{});
}

template <class V>
SO_INLINE auto join(V low, V high) {
    return window<0>(low, high, IndicesTo<lane_count<V> * 2>{});
}

template <int N, class V, int... I>
SO_INLINE Raw<Lane<V>, N> repeated(V v, Indices<I...>) {
#if __has_builtin(__builtin_shufflevector)
    if constexpr (lane_count<V> > 1 && N > 1) return __builtin_shufflevector(v, v, (I % lane_count<V>)...);
#endif
    return Raw<Lane<V>, N>{v[I % lane_count<V>]...};
}

// Cuts v to N lanes or repeats it up to N. Copies, unlike arbitrary padding, take no slow path that v does not take.
template <int N, class V>
SO_INLINE Raw<Lane<V>, N> resized(V v) {
    if constexpr (N == lane_count<V>) {
        return v;
    } else {
        return repeated<N>(v, IndicesTo<N>{});
    }
}

// Applies a lane-wise function to pieces no wider than a register. On wider vectors GCC compares lane by lane.
template <class F, class V, class... Rest>
SO_INLINE auto in_pieces(F f, V v, Rest... rest) {
    if constexpr (sizeof(V) > register_bytes) {
        return join(in_pieces(f, low_half(v), low_half(rest)...), in_pieces(f, high_half(v), high_half(rest)...));
    } else {
        return f(v, rest...);
    }
}

// The same for a function that names instructions, and so needs whole registers: 16 bytes or more.
template <class F, class V, class... Rest>
SO_INLINE auto in_registers(F f, V v, Rest... rest) {
    if constexpr (sizeof(V) < 16) {
        constexpr int padded = 16 / sizeof(Lane<V>);
        return resized<lane_count<V>>(f(resized<padded>(v), resized<padded>(rest)...));
    } else {
        return in_pieces(f, v, rest...);
    }
}

// Whether one instruction changes V's integer lanes to the width of To. GCC 12 takes up to ten for it.
template <class To, class V>
constexpr bool has_width_change() {
    constexpr int from = sizeof(V), to = sizeof(To) * lane_count<V>;
    if (!std::is_integral_v<To> || !std::is_integral_v<Lane<V>>) return false;
    if (from < to) return register_bytes >= 32 && to >= 16 && to <= register_bytes;
    return from > to && register_bytes == 64 && from >= 16 && from <= register_bytes;
}

#define SO_WIDTH_CHANGE(prefix, from, to, letters)                                     \
    if constexpr (sizeof(Lane<V>) == from && sizeof(To) == to) {                       \
        asm(prefix letters " %1, %0" : "=" SO_REGISTER(result) : SO_REGISTER(source)); \
    }
#define SO_WIDEN(prefix)                \
    SO_WIDTH_CHANGE(prefix, 1, 2, "bw") \
    SO_WIDTH_CHANGE(prefix, 1, 4, "bd") \
    SO_WIDTH_CHANGE(prefix, 1, 8, "bq") \
    SO_WIDTH_CHANGE(prefix, 2, 4, "wd") \
    SO_WIDTH_CHANGE(prefix, 2, 8, "wq") \
    SO_WIDTH_CHANGE(prefix, 4, 8, "dq")

template <class To, class V>
SO_INLINE Raw<To, lane_count<V>> change_width([[maybe_unused]] V v) {
    Raw<To, (sizeof(To) * lane_count<V> < 16 ? 16 / sizeof(To) : lane_count<V>)> result{};
#if defined(__AVX2__)
    const auto source = [v]() SO_INLINE_LAMBDA {
        if constexpr (sizeof(V) < 16) {
            return Raw<Unsigned<sizeof(V)>, 16 / sizeof(V)>{Unsigned<sizeof(V)>(v)};
        } else {
            return v;
        }
    }();
    if constexpr (std::is_signed_v<Lane<V>>) {
        SO_WIDEN("vpmovsx")
    } else {
        SO_WIDEN("vpmovzx")
    }
    SO_WIDTH_CHANGE("vpmov", 2, 1, "wb")
    SO_WIDTH_CHANGE("vpmov", 4, 1, "db")
    SO_WIDTH_CHANGE("vpmov", 4, 2, "dw")
    SO_WIDTH_CHANGE("vpmov", 8, 1, "qb")
    SO_WIDTH_CHANGE("vpmov", 8, 2, "qw")
    SO_WIDTH_CHANGE("vpmov", 8, 4, "qd")
#endif
    return resized<lane_count<V>>(result);
}

#undef SO_WIDEN
#undef SO_WIDTH_CHANGE

// Converts each lane as a C cast does. GCC 12 vectorizes a conversion only if it at most doubles or halves the width.
template <class To, class V>
SO_INLINE Raw<To, lane_count<V>> convert(V v) {
    using From = Lane<V>;
    constexpr bool from_integer = std::is_integral_v<From>, to_integer = std::is_integral_v<To>;
    if constexpr (has_width_change<To, V>()) {
        return change_width<To>(v);
    } else if constexpr (from_integer && !to_integer && sizeof(From) < 4) {
        return convert<To>(convert<int32_t>(v));
    } else if constexpr (from_integer && to_integer && sizeof(From) < sizeof(To) / 2) {
        return convert<To>(convert<Signed<2 * sizeof(From)>>(v));
    } else if constexpr (from_integer && to_integer && sizeof(From) > 2 * sizeof(To)) {
        return convert<To>(convert<Signed<sizeof(From) / 2>>(v));
    } else {
        return __builtin_convertvector(v, Raw<To, lane_count<V>>);
    }
}

// `a` where the mask's lane is all ones, `b` where it is zero.
template <class M, class V>
SO_INLINE V select(M mask, V a, V b) {
#if defined(__SSE2__) && !defined(__SSE4_2__)
    // There is no blend here, and testing a 64-bit mask would be done lane by lane.
    return V((M(a) & mask) | (M(b) & ~mask));
#else
    return mask ? a : b;
#endif
}

}  // namespace detail

// N lanes of T; N is a power of two up to 64.
template <class T, int N>
struct Vec {
    using Raw = detail::Raw<typename detail::Element<T>::Lane, N>;
    Raw raw;

    // Any bool vector can be assigned to any other, such as a variable declared `Vec<bool, N>`.
    template <class U, class = std::enable_if_t<detail::is_bool<T> && detail::is_bool<U>>>
    SO_INLINE operator Vec<U, N>() const {
        return {detail::convert<typename detail::Element<U>::Lane>(raw)};
    }
};

namespace detail {

// The bool vector that goes with Vec<T, N>.
template <class T, int N>
using Mask = Vec<Bool<sizeof(typename Element<T>::Lane)>, N>;

// What two operands are brought to: their one numeric type, or the wider of two bool types.
template <class A, class B>
struct CommonType {
    static_assert(std::is_same_v<A, B> || (is_bool<A> && is_bool<B>), "the operands have different element types");
    using Type = std::conditional_t<(sizeof(typename Element<A>::Lane) < sizeof(typename Element<B>::Lane)), B, A>;
};
template <class A, class B>
using Common = typename CommonType<A, B>::Type;

template <class T, class U, int N>
SO_INLINE typename Vec<T, N>::Raw raw_as(Vec<U, N> v) {
    return convert<typename Element<T>::Lane>(v.raw);
}

}  // namespace detail

template <class T, int N, class Value>
SO_INLINE Vec<detail::Compute<T>, N> splat(Value value) {
    using V = typename Vec<detail::Compute<T>, N>::Raw;
    if constexpr (detail::is_bool<T>) {
        return {detail::filled<V>(value ? -1 : 0)};
    } else {
        return {detail::filled<V>(detail::Compute<T>(value))};
    }
}

}  // namespace so

// Define the public function `name` on Vecs of float or double from `detail::name`, which works on one register.
#define SO_UNARY_FLOAT_FUNCTION(name)                                                                  \
    template <class T, int N>                                                                          \
    SO_INLINE Vec<T, N> name(Vec<T, N> x) {                                                            \
        static_assert(std::is_floating_point_v<T>, #name " needs float or double");                    \
        return {detail::in_registers([](auto v) SO_INLINE_LAMBDA { return detail::name(v); }, x.raw)}; \
    }
#define SO_BINARY_FLOAT_FUNCTION(name)                                                     \
    template <class T, int N>                                                              \
    SO_INLINE Vec<T, N> name(Vec<T, N> a, Vec<T, N> b) {                                   \
        static_assert(std::is_floating_point_v<T>, #name " needs float or double");        \
        const auto f = [](auto u, auto v) SO_INLINE_LAMBDA { return detail::name(u, v); }; \
        return {detail::in_registers(f, a.raw, b.raw)};                                    \
    }
