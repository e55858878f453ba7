//! Which instruction sets this processor has.

use std::sync::LazyLock;

use crate::types::named_enum;

named_enum! {
    /// An instruction set that kernels are compiled for.
    Isa {
        /// Only what every processor of the architecture has.
        Scalar = "scalar",
        /// x86-64 with AVX2 and F16C.
        Avx2 = "avx2",
        /// x86-64 with AVX-512 F, BW, VL and DQ.
        Avx512 = "avx512" | "avx-512",
        /// Little-endian AArch64 with Advanced SIMD.
        Neon = "neon",
    }
}

impl Isa {
    /// The widest instruction set that this processor has.
    pub fn best() -> Self {
        static BEST: LazyLock<Isa> =
            LazyLock::new(|| Isa::ALL.into_iter().rfind(|isa| isa.is_available()).unwrap_or(Isa::Scalar));
        *BEST
    }

    /// Whether this processor can run the kernels for this instruction set.
    pub fn is_available(self) -> bool {
        match self {
            Self::Scalar => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                Self::Avx2.is_available()
                    && is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512vl")
                    && is_x86_feature_detected!("avx512dq")
            }
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Self::Neon => std::arch::is_aarch64_feature_detected!("neon"),
            _ => false,
        }
    }
}
