// Storage types, their compute types, and the vector that holds a thread's lanes.
#pragma once

// These repeat the C library's definitions, which nvcc includes unasked and NVRTC does not have.
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;
#ifdef __LP64__
typedef long int64_t;
typedef unsigned long uint64_t;
#else
typedef long long int64_t;
typedef unsigned long long uint64_t;
#endif

#define SO_INLINE __device__ __forceinline__

// Lanes stay in registers only if every loop over them is unrolled.
#define SO_UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

namespace so {

struct half {
    uint16_t bits;
};

struct bfloat {
    uint16_t bits;
};

// The lane count of a whole, aligned vector. Any other count is an int.
struct Full {};

// A lane count with which each load and store checks for itself whether it can be wide.
struct UpTo {
    int count;
    SO_INLINE operator int() const { return count; }
};

namespace detail {

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <bool Condition, class A, class B> struct Choose { using type = A; };
template <class A, class B> struct Choose<false, A, B> { using type = B; };
template <bool Condition, class A, class B> using choose = typename Choose<Condition, A, B>::type;

template <class S> constexpr bool is_short_float = is_same<S, half> || is_same<S, bfloat>;
template <class T> constexpr bool is_float = is_same<T, float> || is_same<T, double>;
template <class T> constexpr bool is_signed = T(-1) < T(1) && !is_same<T, bool>;

template <class S> struct Compute { using type = S; };
template <> struct Compute<half> { using type = float; };
template <> struct Compute<bfloat> { using type = float; };
template <> struct Compute<long long> { using type = int64_t; };
template <> struct Compute<unsigned long long> { using type = uint64_t; };

}  // namespace detail

template <class S> using compute_t = typename detail::Compute<S>::type;

template <class T, int N> struct Lanes {
    static_assert(N >= 1 && N <= 16 && (N & (N - 1)) == 0, "a vector has 1, 2, 4, 8 or 16 lanes");
    T lane[N] = {};
};

// An alias, so that vectors of long and of long long are one type.
template <class T, int N> using Vec = Lanes<compute_t<T>, N>;

template <class T> SO_INLINE T infinity() {
    if constexpr (sizeof(T) == 4) return __uint_as_float(0x7f800000u);
    else return __longlong_as_double(0x7ff0000000000000LL);
}

template <class T> SO_INLINE T not_a_number() {
    if constexpr (sizeof(T) == 4) return __uint_as_float(0x7fc00000u);
    else return __longlong_as_double(0x7ff8000000000000LL);
}

template <class T, int N, class Value> SO_INLINE Vec<T, N> splat(Value value) {
    Vec<T, N> result;
    SO_UNROLLED(i, N) result.lane[i] = static_cast<compute_t<T>>(value);
    return result;
}

}  // namespace so

// These define `name` for vectors of T by an expression in the lanes `a` and `b`.
#define SO_UNARY(name, Result, expression)                                        \
    template <class T, int N> SO_INLINE Lanes<Result, N> name(Lanes<T, N> left) { \
        Lanes<Result, N> result;                                                  \
        SO_UNROLLED(i, N) {                                                       \
            const T a = left.lane[i];                                             \
            result.lane[i] = static_cast<Result>(expression);                     \
        }                                                                         \
        return result;                                                            \
    }

#define SO_BINARY(name, Result, expression)                                                          \
    template <class T, int N> SO_INLINE Lanes<Result, N> name(Lanes<T, N> left, Lanes<T, N> right) { \
        Lanes<Result, N> result;                                                                     \
        SO_UNROLLED(i, N) {                                                                          \
            const T a = left.lane[i], b = right.lane[i];                                             \
            result.lane[i] = static_cast<Result>(expression);                                        \
        }                                                                                            \
        return result;                                                                               \
    }
