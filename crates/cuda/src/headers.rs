//! Compares every function, constant and struct that this crate declares with NVIDIA's own headers, by having the C++
//! compiler assert each.

use crate::shape::{Shape, signature};
use std::io::Write;
use std::process::{Command, Stdio};

use crate::{api, constants, nvml, nvrtc};

impl Shape for api::IpcHandle {}

/// Later headers keep the functions of CUDA 12.0 under this switch.
const PRELUDE: &str = "
#define __CUDA_API_VERSION_INTERNAL
#include <cstddef>
#include <cuda.h>
#include <nvml.h>
#include <nvrtc.h>
#include <type_traits>

template <size_t SIZE, size_t TARGET> struct Shape {
    template <class T> static constexpr bool fits() {
        if constexpr (TARGET == 0) return sizeof(T) == SIZE && !std::is_floating_point_v<T>;
        else return std::is_pointer_v<T> && sizeof(std::remove_pointer_t<T>) == TARGET;
    }
};

template <class Status, class... Arguments, class... Shapes> constexpr bool takes(Status (*)(Arguments...), Shapes...) {
    return sizeof(Status) == sizeof(int) && (Shapes::template fits<Arguments>() && ...);
}
";

/// What the compiler says of the assertions, unless the test must be skipped.
fn complaints(assertions: &[String]) -> Option<String> {
    let include = tutti_mock_cuda::nvidia_file("cu13/include")?;
    let lines = Vec::from_iter(assertions.iter().map(|it| format!("static_assert({it}, \"{it}\");\n")));
    let mut command = Command::new("c++");
    command.args(["-std=c++17", "-fsyntax-only", "-w", "-xc++", "-", "-I"]).arg(include);
    let mut compiler = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    compiler.stdin.take().unwrap().write_all((PRELUDE.to_owned() + &lines.concat()).as_bytes()).unwrap();
    Some(String::from_utf8_lossy(&compiler.wait_with_output().unwrap().stderr).into())
}

#[test]
fn the_bindings_are_those_of_nvidias_headers() {
    let assertions = [
        api::Api::assertions(),
        api::LaunchConfig::assertions(),
        api::LaunchAttribute::assertions(),
        api::HostCall::assertions(),
        constants::constant_assertions(),
        nvrtc::Functions::assertions(),
        nvml::Functions::assertions(),
        nvml::PciInfo::assertions(),
        nvml::Field::assertions(),
        nvml::constant_assertions(),
    ];
    if let Some(complaints) = complaints(&assertions.concat()) {
        assert!(complaints.is_empty(), "{complaints}");
    }
}

#[test]
fn a_wrong_binding_is_noticed() {
    let wrong = [signature("cuDeviceGetCount", &[<*mut usize>::shape()]), signature("cuInit", &[usize::shape()])];
    if let Some(complaints) = complaints(&wrong) {
        assert_eq!(complaints.matches("static assertion failed").count(), 2, "{complaints}");
    }
}
