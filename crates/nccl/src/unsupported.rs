//! NCCL's functions that Tutti does not offer. They are exported so that programs that link to them load.
//!
//! None looks at its arguments, and in the C calling conventions of Linux it is the caller that removes those.

use crate::group;
use crate::result::{Code, export, misuse, report};

const ONE_SIDED: &str = "one-sided communication";
const DEVICE_SIDE: &str = "NCCL's device-side API";
const PARAMETERS: &str = "NCCL's parameters; `tutti settings` lists its own";

fn refusal(name: &str, feature: &str) -> tutti_core::Error {
    misuse(&format!("{name}: this library is Tutti, which does not have {feature}"))
}

macro_rules! refuse {
    ($($feature:ident: $($name:ident)+;)+) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> Code {
            export(|| group::submit(|_| Err(refusal(stringify!($name), $feature))))
        }
    )+)+};
}

refuse! {
    ONE_SIDED: ncclPutSignal ncclSignal ncclWaitSignal;
    DEVICE_SIDE:
        ncclDevCommCreate ncclDevCommDestroy
        ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer ncclGetMultimemDevicePointer ncclGetPeerDevicePointer
        ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo
        ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement
        ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement;
    PARAMETERS:
        ncclParamBind ncclParamGet ncclParamGetStr ncclParamGetParameter ncclParamGetAllParameterKeys ncclParamDumpAll
        ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64
        ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64;
}

/// This function returns a count, so it returns zero. An error code would be mistaken for a count.
#[unsafe(no_mangle)]
extern "C" fn ncclLLA2ACalcSlots() -> std::ffi::c_int {
    report(&refusal("ncclLLA2ACalcSlots", DEVICE_SIDE));
    0
}
