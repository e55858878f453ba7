//! The names of element types and operations.

/// Declares an enum whose values can be listed, printed and looked up by name. The first name is the printed one.
macro_rules! named_enum {
    ($(#[$meta:meta])* $enum:ident { $($(#[$doc:meta])* $variant:ident = $name:literal $(| $alias:literal)*,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        pub enum $enum {
            $($(#[$doc])* $variant,)+
        }

        impl $enum {
            /// Every value, in the order of the discriminants.
            pub const ALL: [Self; [$($name),+].len()] = [$(Self::$variant),+];

            /// The name that `Display` prints.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }

            /// Looks a value up by its name or a common alias, in any letter case.
            pub fn named(name: &str) -> Option<Self> {
                match name.to_ascii_lowercase().as_str() {
                    $($name $(| $alias)* => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }

        impl std::fmt::Display for $enum {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.pad(self.name())
            }
        }
    };
}
pub(crate) use named_enum;

named_enum! {
    /// The type of a buffer's elements.
    #[non_exhaustive]
    DataType {
        /// [`i8`].
        I8 = "i8" | "int8" | "char",
        /// [`u8`].
        U8 = "u8" | "uint8",
        /// [`i16`].
        I16 = "i16" | "int16",
        /// [`u16`].
        U16 = "u16" | "uint16",
        /// [`i32`].
        I32 = "i32" | "int32" | "int",
        /// [`u32`].
        U32 = "u32" | "uint32",
        /// [`i64`].
        I64 = "i64" | "int64",
        /// [`u64`].
        U64 = "u64" | "uint64",
        /// [`f16`](struct@crate::f16), IEEE 754 half precision.
        F16 = "f16" | "half" | "float16",
        /// [`bf16`](crate::bf16), the upper half of an `f32`.
        Bf16 = "bf16" | "bfloat16",
        /// [`f32`].
        F32 = "f32" | "float" | "float32",
        /// [`f64`].
        F64 = "f64" | "double" | "float64",
        /// [`F8E4M3`](crate::F8E4M3), which has no infinities.
        F8E4M3 = "f8e4m3" | "fp8_e4m3" | "float8e4m3",
        /// [`F8E5M2`](crate::F8E5M2), the upper half of an `f16`.
        F8E5M2 = "f8e5m2" | "fp8_e5m2" | "float8e5m2",
    }
}

impl DataType {
    /// The bytes in one value.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// The bytes of a running sum for each byte of an element. Floats narrower than f32 are summed in f32.
    pub const fn widening(self) -> u32 {
        if self.is_float() && self.size() < 4 { (4 / self.size()) as u32 } else { 1 }
    }

    /// The bits in a float's exponent. An integer has none.
    pub const fn exponent_bits(self) -> u32 {
        match self {
            Self::F8E4M3 => 4,
            Self::F16 | Self::F8E5M2 => 5,
            Self::Bf16 | Self::F32 => 8,
            Self::F64 => 11,
            _ => 0,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        self.exponent_bits() > 0
    }
}

named_enum! {
    /// How a reduction combines elements.
    #[non_exhaustive]
    Operation {
        /// The sum.
        Sum = "sum",
        /// The product.
        Product = "product" | "prod",
        /// The least value, or NaN if there is one.
        Min = "min",
        /// The greatest value, or NaN if there is one.
        Max = "max",
        /// The sum, divided by the number of inputs.
        Average = "average" | "avg",
        /// The sum of inputs that are each multiplied by a factor first.
        PremulSum = "premulsum" | "mulsum",
        /// Bitwise and, for integers.
        And = "and" | "band",
        /// Bitwise or, for integers.
        Or = "or" | "bor",
        /// Bitwise exclusive or, for integers.
        Xor = "xor" | "bxor",
        /// The [`Located`](crate::Located) with the least value; of equals, the one with the lowest location.
        MinLoc = "minloc",
        /// The [`Located`](crate::Located) with the greatest value; of equals, the one with the lowest location.
        MaxLoc = "maxloc",
    }
}
