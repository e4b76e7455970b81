// Written by scripts/fit_polynomials.py; edit that instead. Coefficients start at the constant term.
// clang-format off
#pragma once

namespace so::detail::tables {

// log(2). An exponent times the first part is exact.
struct Ln2 {
    static constexpr float for_float[] = {
        0x1.62e4p-1f, 0x1.7f7d1cp-20f,
    };
    static constexpr double for_double[] = {
        0x1.62e42fefa4p-1, -0x1.8432a1b0e2634p-43,
    };
};

// log10(2). An exponent times the first part is exact.
struct Log10Of2 {
    static constexpr float for_float[] = {
        0x1.344p-2f, 0x1.3509f8p-18f,
    };
    static constexpr double for_double[] = {
        0x1.34413509f8p-2, -0x1.80433b83b532ap-44,
    };
};

// 2 / 3.
struct TwoThirds {
    static constexpr float for_float[] = {
        0x1.555556p-1f, -0x1.555556p-26f,
    };
    static constexpr double for_double[] = {
        0x1.5555555555555p-1, 0x1.5555555555555p-55,
    };
};

// pi / 2.
struct HalfPi {
    static constexpr float for_float[] = {
        0x1.921fb6p+0f, -0x1.777a5cp-25f, -0x1.ee59dap-50f,
    };
    static constexpr double for_double[] = {
        0x1.921fb54442d18p+0, 0x1.1a62633145c07p-54, -0x1.f1976b7ed8fbcp-110,
    };
};

// pi / 2, in parts whose small multiples are exact without an FMA.
struct HalfPiInShortParts {
    static constexpr float for_float[] = {
        0x1.922p+0f, -0x1.2aep-18f, -0x1.deap-31f, 0x1.184698p-44f,
    };
    static constexpr double for_double[] = {
        0x1.921fb544p+0, 0x1.0b4611a8p-34, -0x1.d9cceba4p-66, 0x1.b839a252049c1p-104,
    };
};

// e^r - 1 = r + r^2 P(r)
struct Exp {
    // On [-0.347, 0.347], relative error 2^-26.1.
    static constexpr float for_float[] = {
        0x1.fffffep-2f, 0x1.5554bp-3f, 0x1.555718p-5f, 0x1.1227c2p-7f, 0x1.6b71a8p-10f,
    };
    // On [-0.347, 0.347], relative error 2^-55.5.
    static constexpr double for_double[] = {
        0x1.0000000000005p-1, 0x1.555555555553ep-3, 0x1.55555555520e3p-5, 0x1.1111111117c14p-7, 0x1.6c16c17f3fc42p-10,
        0x1.a01a017c1bebap-13, 0x1.a019a6621e801p-16, 0x1.71de77897d7a6p-19, 0x1.28a2d86f3b805p-22,
        0x1.ae86e8d49bad8p-26,
    };
};

// 2^r = 1 + r P(r)
struct Exp2 {
    // On [-0.5, 0.5], relative error 2^-27.9.
    static constexpr float for_float[] = {
        0x1.62e43p-1f, 0x1.ebfbd6p-3f, 0x1.c6af76p-5f, 0x1.3b3208p-7f, 0x1.5f0b86p-10f, 0x1.3eb4ccp-13f,
    };
    // On [-0.5, 0.5], relative error 2^-57.4.
    static constexpr double for_double[] = {
        0x1.62e42fefa39efp-1, 0x1.ebfbdff82c5a4p-3, 0x1.c6b08d704a127p-5, 0x1.3b2ab6fba01b2p-7, 0x1.5d87fe78a0012p-10,
        0x1.4309130ebe981p-13, 0x1.ffcbfc5e693fap-17, 0x1.62bfc7d7dee4dp-20, 0x1.b525354c54d8cp-24,
        0x1.e61af3c2bdd02p-28, 0x1.e9558cbf9725ep-32,
    };
};

// log(1 + f) = f + f^2 P(f)
struct Log {
    // On [-0.25, 0.5], relative error 2^-25.1.
    static constexpr float for_float[] = {
        -0x1.000014p-1f, 0x1.5555e8p-2f, -0x1.ffdde6p-3f, 0x1.9920fep-3f, -0x1.58831cp-3f, 0x1.32dee8p-3f,
        -0x1.ee822ap-4f, 0x1.bbfa16p-5f,
    };
};

// log((1 + s) / (1 - s)) = 2 s + s z P(z), where z = s^2
struct LogOfRatio {
    // On [0, 0.04], relative error 2^-55.9.
    static constexpr double for_double[] = {
        0x1.5555555555776p-1, 0x1.99999998f0bdbp-2, 0x1.249249b22294dp-2, 0x1.c71c016599d05p-3, 0x1.7474e25c7be91p-3,
        0x1.3852e12469fffp-3, 0x1.3abdc77bc10ffp-3,
    };
};

// log((1 + s) / (1 - s)) = 2 s + 2 s^3 / 3 + s^5 P(z), where z = s^2
struct PreciseLogOfRatio {
    // On [0, 0.04], relative error 2^-34.5.
    static constexpr float for_float[] = {
        0x1.999aap-2f, 0x1.241a4ep-2f, 0x1.e8e492p-3f,
    };
    // On [0, 0.04], relative error 2^-69.1.
    static constexpr double for_double[] = {
        0x1.9999999999968p-2, 0x1.2492492498d37p-2, 0x1.c71c71bc78f3ap-3, 0x1.745d1bc26d301p-3, 0x1.3b12992ae787bp-3,
        0x1.113a024912cc3p-3, 0x1.dad2fe59f391ap-4, 0x1.0175a0ba8e78p-3,
    };
};

// sin r = r + r z P(z), where z = r^2
struct Sin {
    // On [0, 0.64], relative error 2^-27.7.
    static constexpr float for_float[] = {
        -0x1.555544p-3f, 0x1.1106bp-7f, -0x1.99106cp-13f,
    };
    // On [0, 0.62], relative error 2^-57.9.
    static constexpr double for_double[] = {
        -0x1.5555555555548p-3, 0x1.111111110f72ep-7, -0x1.a01a019be8bbcp-13, 0x1.71de3554bcbf1p-19,
        -0x1.ae5e4b20293c2p-26, 0x1.5d8b35a237dadp-33,
    };
};

// cos r = 1 + z P(z), where z = r^2
struct Cos {
    // On [0, 0.64], relative error 2^-32.6.
    static constexpr float for_float[] = {
        -0x1p-1f, 0x1.555548p-5f, -0x1.6c0b08p-10f, 0x1.999a6cp-16f,
    };
    // On [0, 0.62], relative error 2^-63.8.
    static constexpr double for_double[] = {
        -0x1p-1, 0x1.555555555554ap-5, -0x1.6c16c16c14e28p-10, 0x1.a01a019c62e6cp-16, -0x1.27e4f7d389a14p-22,
        0x1.1ee9c85771fcap-29, -0x1.8f9ccd315b274p-37,
    };
};

// asin x = x + x z P(z), where z = x^2
struct Asin {
    // On [0, 0.25], relative error 2^-27.6.
    static constexpr float for_float[] = {
        0x1.5555c8p-3f, 0x1.330206p-4f, 0x1.747b72p-5f, 0x1.8c415ap-6f, 0x1.5959aap-5f,
    };
    // On [0, 0.25], relative error 2^-55.9.
    static constexpr double for_double[] = {
        0x1.555555555539p-3, 0x1.333333336e7fp-4, 0x1.6db6db427c348p-5, 0x1.f1c72c3840961p-6, 0x1.6e89f45346b01p-6,
        0x1.1c6be075edff8p-6, 0x1.c6fdd9de973d2p-7, 0x1.8ec25b40d6f28p-7, 0x1.abd4da43b63d6p-8, 0x1.3ff0e73d0adb8p-6,
        -0x1.09cd46f5f05e9p-6, 0x1.056b6bbac01a5p-5,
    };
};

// atan x = x + x z P(z), where z = x^2
struct Atan {
    // On [0, 1], relative error 2^-25.8.
    static constexpr float for_float[] = {
        -0x1.5554dcp-2f, 0x1.9978ecp-3f, -0x1.230a98p-3f, 0x1.b4defep-4f, -0x1.3551f4p-4f, 0x1.61f27p-5f,
        -0x1.0c1de8p-6f, 0x1.7eb5b4p-9f,
    };
    // On [0, 1], relative error 2^-57.6.
    static constexpr double for_double[] = {
        -0x1.5555555555525p-2, 0x1.99999999954cp-3, -0x1.249249237c8cap-3, 0x1.c71c717f42da6p-4, -0x1.745d11a5de8d9p-4,
        0x1.3b13663f8a2bp-4, -0x1.110e4e7e2cbf7p-4, 0x1.e1bb88f1b0c35p-5, -0x1.ae5df7378e869p-5, 0x1.82d94981bb0fdp-5,
        -0x1.59a01a06f51abp-5, 0x1.2c26bd04d3e7p-5, -0x1.e9e2b7a4f60cfp-6, 0x1.682100259cc14p-6, -0x1.c75ce58f1d8c4p-7,
        0x1.d772d7dc076e5p-8, -0x1.79f2d1d81613fp-9, 0x1.b398cf07c927cp-11, -0x1.3ee2f44610ed8p-13,
        0x1.bb6a4d08c5a6cp-17,
    };
};

// erf x = x + x P(z), where z = x^2
struct ErfNearZero {
    // On [0, 1], relative error 2^-24.6.
    static constexpr float for_float[] = {
        0x1.06eba2p-3f, -0x1.812674p-2f, 0x1.ce0936p-4f, -0x1.b5a302p-6f, 0x1.4245bp-8f, -0x1.273ce8p-11f,
    };
    // On [0, 1], relative error 2^-56.0.
    static constexpr double for_double[] = {
        0x1.06eba8214db68p-3, -0x1.812746b0379b2p-2, 0x1.ce2f21a0408cfp-4, -0x1.b82ce311edfd3p-6, 0x1.565bccf7e097bp-8,
        -0x1.c02db0144c896p-11, 0x1.f9a2b74d41c63p-14, -0x1.f4ca1fcfb3304p-17, 0x1.b97e3f4e3a5ecp-20,
        -0x1.5bfe588500a7cp-23, 0x1.d6e311c60f273p-27, -0x1.ab136970f52b5p-31,
    };
};

// erf(1 + t) = 1 - 2^P(t)
struct ErfTail {
    // On [0, 3], relative error 2^-27.5.
    static constexpr float for_float[] = {
        -0x1.558eaep+1f, -0x1.e75318p+1f, -0x1.376416p+0f, -0x1.ea4274p-5f, 0x1.d24f5cp-7f, -0x1.55fa3p-9f,
        0x1.125bap-12f,
    };
    // On [0, 5], relative error 2^-54.8.
    static constexpr double for_double[] = {
        -0x1.558eada6637f3p+1, -0x1.e75328fe78bcbp+1, -0x1.37627e9b60bfbp+0, -0x1.eb31367cab5a5p-5,
        0x1.da57626c540d5p-7, -0x1.7603ae9ef0569p-9, 0x1.66fc09ba470a9p-12, 0x1.3ebd69a692f8ap-15,
        -0x1.4a2641be23604p-15, 0x1.d9befde4ac5a5p-17, -0x1.b3bd60856f8a7p-19, 0x1.c7215752e89ebp-22,
        0x1.cdf2496b4281p-27, -0x1.61b384ffd3393p-26, 0x1.457d940ff946dp-28, -0x1.27347a8813f58p-31,
        0x1.c5ffe0aaf857bp-36,
    };
};

// erfc x = e^(-x^2) (1 + P(t)) / (1 + 2 x), where t = (x - 2) / (x + 2)
struct Erfc {
    // On [-1, 0.67], relative error 2^-25.8.
    static constexpr float for_float[] = {
        0x1.1ba03ap-2f, -0x1.7bf5fep-4f, -0x1.540866p-3f, 0x1.4ffb04p-3f, -0x1.bc0858p-5f, -0x1.078c88p-7f,
        0x1.1ae80ap-7f, 0x1.4c4236p-10f, -0x1.47c9e6p-10f, -0x1.779ecap-12f, 0x1.e1bbf2p-16f,
    };
    // On [-1, 0.864], relative error 2^-55.7.
    static constexpr double for_double[] = {
        0x1.1ba03889de54ep-2, -0x1.7bf5ec170063p-4, -0x1.5407bebf324dap-3, 0x1.4ffa1e14e2719p-3, -0x1.bc2b956190c51p-5,
        -0x1.0742340469046p-7, 0x1.1dd2ec8db0ce6p-7, 0x1.4d461d1d25deep-10, -0x1.7de51fc2ebd21p-10,
        -0x1.dc692fb3072b1p-12, 0x1.b0c83890cb021p-13, 0x1.3cc081278d994p-13, -0x1.94640e5aa9f01p-20,
        -0x1.3189748f16857p-15, -0x1.c5291f13c1a9ap-17, 0x1.f1b2c3b176515p-19, 0x1.609f62b314636p-18,
        0x1.9609d04115628p-20, -0x1.90a4457ba926ap-21, -0x1.ca4a2ce88897fp-21, -0x1.bf16e184035b1p-23,
        0x1.5ff6d99e14dd7p-23, 0x1.10fe8056911a1p-23, 0x1.8ab345d826f1dp-28, -0x1.70dabe9bdba03p-26,
        -0x1.9ba37004283f1p-28, 0x1.fdf1d35e31215p-36,
    };
};

}  // namespace so::detail::tables
